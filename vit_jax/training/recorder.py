"""What a run leaves in its workdir as it goes. On many hosts, only the primary writes."""

import contextlib
import dataclasses
import io
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.files import write_whole
from vit_jax.messages import RunError, cause_of
from vit_jax.parallel import hosts
from vit_jax.tensorflow import import_tensorflow
from vit_jax.training.progress import Progress, diverged
from vit_jax.training.state import TrainState
from vit_jax.viz.curves import draw_curves
from vit_jax.workdir import runs
from vit_jax.workdir.checkpoints import Checkpoints
from vit_jax.workdir.exported import write_arrays
from vit_jax.workdir.metadata import Weights, write_json


class Recorder:
    """A `brief` one, as in a sweep, leaves the curves and the scores for the end."""

    def __init__(
        self, workdir: Path, witness: Callable[[Weights], dict[str, Any]], brief: bool = False
    ) -> None:
        self.workdir, self.checkpoints = workdir, Checkpoints(workdir)
        self.witness, self.brief = witness, brief
        self._tensorboard: _TensorBoard | None = None

    def restore(self, shapes: TrainState) -> tuple[Weights | None, Progress]:
        """The newest checkpoint, if any. What was logged after it is dropped."""
        stored: Weights = {}

        def read() -> dict[str, Any]:
            state, progress = self.checkpoints.resume() or ({}, {})
            stored.update(state)
            # Work that a kill undid still took time.
            seconds = [line["seconds"] for line in runs.read_metrics(self.workdir)]
            runs.rewind_metrics(self.workdir, progress.get("step", 0))
            progress.setdefault("step_seconds", progress.get("training_seconds", 0.0))
            return progress | {"seconds": max([*seconds, progress.get("seconds", 0.0)])}

        progress = Progress(**hosts.on_primary(read))
        if not progress.step:
            return None, progress
        blank = {name: np.zeros(x.shape, x.dtype) for name, x in shapes.named_arrays().items()}
        return hosts.from_primary(stored or blank), progress

    def restore_model(self, shapes: TrainState) -> Weights:
        """The `model` of the checkpoint that `restore` found."""
        blank = {name: np.zeros(x.shape, x.dtype) for name, x in shapes.weights().items()}
        return hosts.from_primary(
            self.checkpoints.newest_model()[0] if hosts.is_primary() else blank
        )

    @contextlib.contextmanager
    def writing(self, *, tensorboard: bool) -> Iterator[None]:
        if tensorboard and hosts.is_primary():
            self._tensorboard = _TensorBoard(self.workdir)
        try:
            yield
        finally:
            if self._tensorboard:
                self._tensorboard.close()

    def wait_until_ready(self) -> None:
        if self._tensorboard:
            self._tensorboard.wait()

    def log(self, line: dict[str, Any]) -> None:
        if hosts.is_primary():
            runs.append_metrics(self.workdir, line)
        if self._tensorboard:
            self._tensorboard.write(line)

    def draw(self) -> None:
        if hosts.is_primary() and (lines := runs.read_metrics(self.workdir)):
            draw_curves({"": lines}).savefig(drawn := io.BytesIO(), format="png")
            write_whole(self.workdir / runs.CURVES_FILE, drawn.getvalue())

    def save(self, state: TrainState, progress: Progress, best: Weights | None = None) -> None:
        arrays = {name: hosts.to_host(array) for name, array in state.named_arrays().items()}
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise diverged(f"The weights are not finite at step {progress.step}")
        model = best or {name: hosts.to_host(array) for name, array in state.weights().items()}
        record = dataclasses.asdict(progress)
        hosts.on_primary(
            lambda: self.checkpoints.save(progress.step, model, arrays, record, self.witness(model))
        )

    def finish(self, results: dict[str, Any], companions: dict[str, Weights]) -> None:
        if hosts.is_primary():
            for name, arrays in companions.items():
                write_arrays(self.workdir / name, arrays)
            write_json(self.workdir / runs.RESULTS_FILE, results)


class _TensorBoard:
    """clu's writer, on a thread of its own: importing TensorFlow takes as long as compiling."""

    def __init__(self, workdir: Path) -> None:
        self._folder = workdir / runs.TENSORBOARD_FOLDER
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._writer = self._thread.submit(self._open)
        self._writes: list[Future[None]] = []
        # Events can't be cut back to a step, so they are written anew, and a run has one curve.
        for line in runs.read_metrics(workdir):
            self.write(line)

    def _open(self) -> Any:
        import_tensorflow()
        from clu import metric_writers

        shutil.rmtree(self._folder, ignore_errors=True)
        return metric_writers.SummaryWriter(str(self._folder))

    def write(self, line: dict[str, Any]) -> None:
        def write() -> None:
            scalars = {name: value for name, value in line.items() if name != "step"}
            self._writer.result().write_scalars(line["step"], scalars)
            self._writer.result().flush()

        self._writes.append(self._thread.submit(write))

    def close(self) -> None:
        self._writes.append(self._thread.submit(lambda: self._writer.result().close()))
        self._thread.shutdown()
        self.wait()

    def wait(self) -> None:
        errors = (future.exception() for future in (self._writer, *self._writes))
        if error := next(filter(None, errors), None):
            raise RunError(
                f"Could not write the TensorBoard files in {self._folder}: {cause_of(error)}. Fix "
                "that, or go on without them: run again with --config.runtime.tensorboard=false."
            ) from error
