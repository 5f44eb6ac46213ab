"""The callbacks that write a run's logs: `metrics.jsonl`, headlines, curves and TensorBoard."""

import io
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from vit_jax.files import write_whole
from vit_jax.messages import RunError, as_text, cause_of, say
from vit_jax.runtime import hosts
from vit_jax.tensorflow import import_tensorflow
from vit_jax.training.callbacks import Callback, Outcome, Run
from vit_jax.training.experiment import Experiment
from vit_jax.training.objective import NORMS
from vit_jax.training.state import TrainState
from vit_jax.workdir import runs
from vit_jax.workdir.curves import draw_curves, metric_names


class Logs(Callback):
    def on_log(self, line: dict[str, Any]) -> None:
        if hosts.is_primary():
            runs.append_metrics(self.run.workdir, line)

    def on_evaluation(self, step: int, state: TrainState, scores: dict[str, float]) -> None:
        if not hosts.is_primary() or self.run.brief:
            return
        keys = self.experiment.config.train
        if keys.steps or keys.tflop:
            when = f"Step {step}/{self.experiment.total_steps}"
        else:
            when = f"Epoch {step // self.experiment.loader.sampler.steps_per_epoch}/{keys.epochs}"
        metrics = [name for name in metric_names([scores]) if name not in NORMS]
        names = [name for name in scores if name.partition("_")[2] in metrics]
        texts = [f"{name.replace('_', ' ')} {as_text(name, scores[name])}" for name in names]
        say(f"{when}: {', '.join(texts)}")
        if step < self.experiment.total_steps:  # The last curves are drawn at the end.
            self._draw_curves()

    def on_end(self, outcome: Outcome) -> Outcome:
        if hosts.is_primary():
            self._draw_curves()
        return outcome

    def _draw_curves(self) -> None:
        if lines := runs.read_metrics(self.run.workdir):
            png = io.BytesIO()
            draw_curves({"": lines}).savefig(png, format="png")
            write_whole(self.run.workdir / runs.CURVES_FILE, png.getvalue())


# The logged lines also go to clu's metric writers, such as TensorBoard's.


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
