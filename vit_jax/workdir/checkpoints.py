"""Every Orbax call. Checkpoints hold NumPy arrays, and so know nothing of the devices.

A step is written as a draft, and moved into place once it is whole. A bucket mount moves a folder
file by file, so during a move an empty file STEP.unfinished says that the step does not count.
"""

import contextlib
import glob
import logging
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from flax.traverse_util import flatten_dict, unflatten_dict

from vit_jax.cache import checksum
from vit_jax.files import remove
from vit_jax.messages import InputError, RunError, cause_of
from vit_jax.workdir.metadata import FORMAT_VERSION, Weights, is_intact, sealed

Record = dict[str, Any]

KEPT = 2  # Training falls back to the step before the newest, if the newest is damaged.


class Checkpoints:
    """A workdir's checkpoints. Each has `model` (for inference), `state` and `record`."""

    def __init__(self, workdir: Path) -> None:
        self.folder = workdir.absolute() / "checkpoints"
        self._has_read_one_back = False
        if "\\" in self.folder.as_posix():  # Orbax would take the backslash for a separator.
            raise InputError(f"A workdir's path cannot contain a backslash. Rename {workdir}.")

    def steps(self) -> list[int]:
        """Lists the steps that are complete, oldest first."""
        names = {path.name for path in self.folder.glob("*")}
        return sorted(int(x) for x in names if x.isdecimal() and f"{x}.unfinished" not in names)

    def save(
        self,
        step: int,
        model: Weights,
        state: Weights,
        progress: Record,
        reference_outputs: Record,
        parts: Sequence[Record] = (),
    ) -> None:
        """Writes a checkpoint, and deletes an older one only once the new one is complete.

        `parts` describe the slices of the state that several hosts have written (`host_parts.py`).
        """
        record = {"progress": progress, "witness": reference_outputs, "parts": list(parts)}
        with self.explaining_failure(step):
            if step in self.steps():
                raise FileExistsError("it exists already")
            drafts = self.drafts_of(step)
            drafts.mkdir(parents=True, exist_ok=True)
            remove(drafts / str(step))  # A kill may have left a part of it.
            _write(drafts, step, {"model": model, "state": state}, record)
            for part in drafts.glob("*.safetensors"):
                part.rename(drafts / str(step) / part.name)
            self._read_back_the_first(step)
            with self._unfinished(step) as step_folder:
                remove(step_folder)
                shutil.move(drafts / str(step), step_folder)
            for old in self.steps()[:-KEPT]:
                with self._unfinished(old) as step_folder:
                    with contextlib.suppress(OSError):  # Where it can, the step goes all at once.
                        step_folder.rename(self.folder / f"deleted-{old}")
                    remove(step_folder)
            self.remove_leftovers()

    def remove_leftovers(self) -> None:
        """Removes what a kill or a failed save left. Only the workdir's holder may call this."""
        for marker in self.folder.glob("*.unfinished"):
            remove(marker.with_suffix(""))
            marker.unlink()
        for path in [*self.folder.glob("draft-*"), *self.folder.glob("deleted-*")]:
            remove(path)

    def drafts_of(self, step: int) -> Path:
        return self.folder / f"draft-{step}"

    @contextlib.contextmanager
    def _unfinished(self, step: int) -> Iterator[Path]:
        """Yields a step's folder, which does not count until the block has ended without error."""
        marker = self.folder / f"{step}.unfinished"
        marker.touch()
        yield self.folder / str(step)
        marker.unlink()

    def _read_back_the_first(self, step: int) -> None:
        """Checks a process's first checkpoint, since a run that can't be loaded must not go on."""
        if self._has_read_one_back:
            return
        try:
            read_step(self.drafts_of(step), step, "model", "state")
        except Exception as error:
            raise OSError(f"it does not read back ({cause_of(error)})") from error
        self._has_read_one_back = True

    @contextlib.contextmanager
    def explaining_failure(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if jax.process_index() == 0:  # Only the first host holds the workdir.
                with contextlib.suppress(OSError):
                    self.remove_leftovers()
            raise RunError(
                f"Could not save step {step} in {self.folder}: {cause_of(error)}. Fix that, and "
                f"run the same command again to go on from step {max(self.steps(), default=0)}."
            ) from error


def _write(folder: Path, step: int, items: dict[str, Weights], record: Record) -> None:
    """Writes a step with checksums, since Orbax would restore a flipped bit without an error."""
    record = record | {name: checksum(arrays) for name, arrays in items.items()}
    record |= {"format_version": FORMAT_VERSION}
    args: dict[str, Any] = {"record": ocp.args.JsonSave(sealed(record))}
    for name, arrays in items.items():
        args[name] = ocp.args.StandardSave(unflatten_dict(arrays, sep="/"))
    with _manager(folder, read_only=False) as manager:
        if not manager.save(step, args=ocp.args.Composite(**args), force=True):
            raise OSError("Orbax declined to write it")


def read_step(folder: Path, step: int, *names: str) -> tuple[dict[str, Weights], Record]:
    """Reads a step's record and the named items, and raises if a checksum is wrong."""
    args: dict[str, Any] = {name: ocp.args.StandardRestore() for name in names}
    args["record"] = ocp.args.JsonRestore()
    with _manager(folder, read_only=True) as manager:
        restored = manager.restore(step, args=ocp.args.Composite(**args))
    record = restored["record"]
    items = {name: flatten_dict(restored[name], sep="/") for name in names}
    if not is_intact(record) or any(checksum(items[name]) != record[name] for name in names):
        raise ValueError("its checksum is wrong")
    if "state" in names and record.get("parts"):
        from vit_jax.workdir import host_parts

        items["state"] |= host_parts.read(folder / str(step), record["parts"])
    return items, record


class _Manager(ocp.CheckpointManager):
    def reached_preemption(self, step: int) -> bool:
        """Orbax 0.11 would ask JAX's preemption service, which is off: we handle SIGTERM."""
        return False


@contextlib.contextmanager
def _manager(folder: Path, *, read_only: bool) -> Iterator[ocp.CheckpointManager]:
    this_host_alone = ocp.options.MultiprocessingOptions()
    if jax.process_count() > 1:  # Orbax's own barriers would wait long for a host that has failed.
        host = jax.process_index()
        this_host_alone = ocp.options.MultiprocessingOptions(host, {host}, f"process{host}")
    in_place = ocp.path.atomicity.CommitFileTemporaryPath  # Orbax's default renames folders.
    with _quiet(), _plainly_named(folder) as plain_folder:
        options = ocp.CheckpointManagerOptions(
            create=False,
            read_only=read_only,
            temporary_path_class=None if read_only else in_place,
            enable_async_checkpointing=False,  # The caller runs the whole save on a thread.
            multiprocessing_options=this_host_alone,
        )
        with _Manager(plain_folder, options=options) as manager:
            yield manager


@contextlib.contextmanager
def _plainly_named(folder: Path) -> Iterator[Path]:
    """Yields a path to the folder without [ ] * ? or |, which Orbax and TensorStore misread."""
    if not glob.has_magic(str(folder)) and "|" not in str(folder) and str(folder).isprintable():
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch, "checkpoints")
        link.symlink_to(folder, target_is_directory=True)
        yield link


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silences the tracebacks that Orbax's threads print for the other arrays when one fails."""

    def is_news(record: logging.LogRecord) -> bool:
        return "exception was never retrieved" not in record.getMessage()

    def report_unraisable(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            hook_before(unraisable)

    orbax_logger = logging.getLogger("absl")
    level_before = orbax_logger.level
    hook_before = sys.unraisablehook
    logging.getLogger("asyncio").addFilter(is_news)
    orbax_logger.setLevel(logging.CRITICAL)
    sys.unraisablehook = report_unraisable
    yield
    # After a failure the silence stays, since Orbax's threads outlive the call.
    logging.getLogger("asyncio").removeFilter(is_news)
    orbax_logger.setLevel(level_before)
    sys.unraisablehook = hook_before
