"""Callbacks that send the logged lines to clu's metric writers, such as TensorBoard's."""

import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from vit_jax.messages import RunError, cause_of
from vit_jax.runtime import hosts
from vit_jax.tensorflow import import_tensorflow
from vit_jax.training.callbacks import Callback, Outcome, Run
from vit_jax.training.experiment import Experiment
from vit_jax.training.state import TrainState
from vit_jax.workdir import runs


class Writer(Callback):
    """Runs a clu writer on a thread, since importing TensorFlow takes as long as compiling."""

    def __init__(self, experiment: Any, run: Run) -> None:
        super().__init__(experiment, run)
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._writer = self._thread.submit(self.open) if hosts.is_primary() else None
        self._jobs: list[Future[Any]] = [self._writer] if self._writer else []

    def open(self) -> Any:
        """Returns the clu `MetricWriter`."""
        raise NotImplementedError

    def explain(self, cause: str) -> str:
        """Returns the message for a write that has failed."""
        raise NotImplementedError

    def on_start(self, state: TrainState) -> None:
        self._wait()

    def on_log(self, line: dict[str, Any]) -> None:
        if self._writer:
            self._jobs.append(self._thread.submit(_write, self._writer, line))

    def on_end(self, outcome: Outcome) -> Outcome:
        self.close()  # A run whose logs could not be written has no results yet.
        return outcome

    def close(self) -> None:
        if writer := self._writer:
            self._writer = None
            self._jobs.append(self._thread.submit(lambda: writer.result().close()))
        self._thread.shutdown()
        self._wait()

    def _wait(self) -> None:
        while self._jobs:
            if error := self._jobs.pop(0).exception():
                self._jobs.clear()
                raise RunError(self.explain(cause_of(error))) from error


def _write(writer: Future[Any], line: dict[str, Any]) -> None:
    scalars = {name: value for name, value in line.items() if name != "step"}
    writer.result().write_scalars(line["step"], scalars)
    writer.result().flush()


class TensorBoard(Writer):
    def __init__(self, experiment: Any, run: Run) -> None:
        self._folder = run.workdir / runs.TENSORBOARD_FOLDER
        super().__init__(experiment, run)
        # Events can't be cut back to a step, so they are all written anew, and a run has one curve.
        for line in runs.read_metrics(run.workdir):
            self.on_log(line)

    def open(self) -> Any:
        import_tensorflow()
        from clu import metric_writers

        shutil.rmtree(self._folder, ignore_errors=True)
        return metric_writers.SummaryWriter(str(self._folder))

    def explain(self, cause: str) -> str:
        return (
            f"Could not write the TensorBoard files in {self._folder}: {cause}. Fix that, or go on "
            "without: run again with --config.runtime.tensorboard=false."
        )


def with_tensorboard(experiment: Experiment) -> Experiment:
    return experiment.with_callback(TensorBoard)
