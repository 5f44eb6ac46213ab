"""Sends the logged lines to clu's metric writers: TensorBoard's, and one of the user's own."""

import inspect
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from vit_jax import own_code
from vit_jax.config.keys import flatten
from vit_jax.messages import RunError, cause_of
from vit_jax.tensorflow import import_tensorflow
from vit_jax.workdir import runs


class Writer:
    """A writer on a thread of its own, since importing TensorFlow takes as long as compiling."""

    def __init__(self, open_writer: Callable[[], Any], what: str, to_go_without: str) -> None:
        self._what, self._to_go_without = what, to_go_without
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._writer = self._thread.submit(open_writer)
        self._writes: list[Future[None]] = []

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
                f"Could not write {self._what}: {cause_of(error)}. Fix that, or go on without: "
                f"run again with --config.{self._to_go_without}."
            ) from error


def open_writers(config: ConfigDict, workdir: Path) -> list[Writer]:
    writers = [_tensorboard(workdir)] if config.runtime.tensorboard else []
    return [*writers, _own(config, workdir)] if config.runtime.writer else writers


def _tensorboard(workdir: Path) -> Writer:
    folder = workdir / runs.TENSORBOARD_FOLDER

    def open_writer() -> Any:
        import_tensorflow()
        from clu import metric_writers

        shutil.rmtree(folder, ignore_errors=True)
        return metric_writers.SummaryWriter(str(folder))

    writer = Writer(open_writer, f"the TensorBoard files in {folder}", "runtime.tensorboard=false")
    # Events can't be cut back to a step, so they are written anew, and a run has one curve.
    for line in runs.read_metrics(workdir):
        writer.write(line)
    return writer


def _own(config: ConfigDict, workdir: Path) -> Writer:
    make = find_writer(config.runtime.writer)

    def open_writer() -> Any:
        takes_workdir = bool(inspect.signature(make).parameters)
        writer = make(str(workdir.absolute())) if takes_workdir else make()
        writer.write_hparams(
            {
                n: x if isinstance(x, int | float | str) else str(x)
                for n, x in flatten(config).items()
            }
        )
        return writer

    return Writer(open_writer, f"to {config.runtime.writer}", "runtime.writer=")


def find_writer(reference: str) -> Any:
    import_tensorflow()  # clu's writers would import it, and leave it on the accelerator.
    return own_code.find(reference)
