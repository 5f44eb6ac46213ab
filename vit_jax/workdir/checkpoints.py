"""Every Orbax call. Checkpoints hold NumPy arrays, and so know nothing of the devices.

A step is written under another name, and gets its own only once it is whole. Where several hosts
each hold a slice of the state, each writes a part of the step, and then the first one the rest.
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
import numpy as np
import orbax.checkpoint as ocp
from flax.traverse_util import flatten_dict, unflatten_dict

from vit_jax.cache import checksum
from vit_jax.messages import InputError, RunError, cause_of, say
from vit_jax.workdir import upgrade
from vit_jax.workdir.metadata import (
    FORMAT_VERSION,
    Weights,
    is_intact,
    read_arrays,
    sealed,
    write_arrays,
)

Record = dict[str, Any]

_PART = "host_{}.safetensors"
KEPT = 2  # The one before the newest is what training falls back to.


class DamagedCheckpoint(InputError):
    pass


class Checkpoints:
    """A workdir's checkpoints. Each has `model` (for inference), `state` and `record`."""

    def __init__(self, workdir: Path) -> None:
        self.folder = workdir.absolute() / "checkpoints"
        self._read_back = False
        if "\\" in self.folder.as_posix():  # Orbax would take it for a separator.
            raise InputError(f"A workdir's path cannot contain a backslash. Rename {workdir}.")

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self.folder.glob("*") if path.name.isdecimal())

    def save_part(self, step: int, host: int, slices: Weights, axes: dict[str, int]) -> Record:
        """Writes one host's slices of the state, and describes them, for `save`.

        Orbax writes NumPy arrays only on the first host, so a part is a safetensors file. It holds
        the arrays' bits, since that format's NumPy reader lacks bfloat16.
        """
        bits = {name: x.view(f"u{x.itemsize}") for name, x in slices.items()}
        with self._writing(step) as draft:
            write_arrays(draft / _PART.format(host), bits)
        arrays = {name: [axes[name], x.dtype.name] for name, x in slices.items()}
        return {"checksum": checksum(bits), "arrays": arrays}

    def save(
        self,
        step: int,
        model: Weights,
        state: Weights,
        progress: Record,
        witness: Record,
        parts: Sequence[Record] = (),
    ) -> None:
        """Returns once the checkpoint is complete. Only then is an older one deleted."""
        record = {"progress": progress, "witness": witness, "parts": list(parts)}
        with self._writing(step) as draft:
            shutil.rmtree(draft / str(step), ignore_errors=True)  # A kill may have left it.
            _write(draft, step, {"model": model, "state": state}, record)
            for name in map(_PART.format, range(len(parts))):
                (draft / name).rename(draft / str(step) / name)
            if not self._read_back:  # A run that could never be loaded must not train on.
                try:
                    _read(draft, step, "model", "state")
                except Exception as error:
                    raise OSError(f"it does not read back ({cause_of(error)})") from error
                self._read_back = True
            (draft / str(step)).rename(self.folder / str(step))
            for old in self.steps()[:-KEPT]:
                # Renamed first, since a half-deleted step would still look like a checkpoint.
                (self.folder / str(old)).rename(self.folder / f"deleted-{old}")
            for path in [*self.folder.glob("deleted-*"), *self.folder.glob("draft-*")]:
                shutil.rmtree(path)

    @contextlib.contextmanager
    def _writing(self, step: int) -> Iterator[Path]:
        """Gives the folder in which a step is put together."""
        draft = self.folder / f"draft-{step}"
        try:
            draft.mkdir(parents=True, exist_ok=True)
            yield draft
        except Exception as error:
            shutil.rmtree(draft, ignore_errors=True)
            earlier = [kept for kept in self.steps() if kept < step]
            raise RunError(
                f"Could not save step {step} in {self.folder}: {cause_of(error)}. Fix that, and "
                f"run the same command again to go on from step {max(earlier, default=0)}."
            ) from error

    def newest_intact_model(self) -> tuple[Weights, Record] | None:
        """What `resume` would go on from, without moving anything."""
        for step in reversed(self.steps()):
            with contextlib.suppress(DamagedCheckpoint):
                return self._model(step)
        return None

    def _model(self, step: int) -> tuple[Weights, Record]:
        items, record = self._restore(step, "model")
        return items["model"], record["witness"]

    def newest_model(self) -> tuple[Weights, Record]:
        """Gives the newest weights, and their reference outputs."""
        while steps := self.steps():
            try:
                return self._model(steps[-1])
            except DamagedCheckpoint as error:
                if steps[-1] in self.steps():  # Otherwise a live run deleted it as it was read.
                    raise DamagedCheckpoint(
                        f"{error} Restore it from a good copy, or run the training command again, "
                        "which goes back to the checkpoint before."
                    ) from error
        raise InputError(
            f"{self.folder.parent} has no checkpoint yet. Wait for the run's first one, or train."
        )

    def newest_state(self) -> Weights:
        return self._restore(self.steps()[-1], "state")[0]["state"]

    def resume(self) -> tuple[Weights, dict[str, Any]] | None:
        """The state and progress of the newest intact step. Damaged ones are moved aside."""
        damaged: dict[int, DamagedCheckpoint] = {}
        for step in reversed(self.steps()):
            try:
                items, record = self._restore(step, "model", "state")
            except DamagedCheckpoint as error:
                damaged[step] = error
                continue
            for bad, why in damaged.items():
                aside = Path(tempfile.mkdtemp(prefix="damaged-", dir=self.folder))
                (self.folder / str(bad)).rename(aside / str(bad))
                say(f"Warning: {why} It is now in {aside}. Falling back to step {step}.")
            return items["state"], record["progress"]
        if damaged:
            raise DamagedCheckpoint(
                f"{' '.join(map(str, damaged.values()))} There is no earlier one to fall back to. "
                "Restore it from a good copy, or start again in another --workdir."
            )
        return None

    def _restore(self, step: int, *names: str) -> tuple[dict[str, Weights], Record]:
        try:
            items, record = _read(self.folder, step, *names)
        except MemoryError:
            raise
        except Exception as error:  # A cut file raises one of many kinds.
            raise DamagedCheckpoint(
                f"The checkpoint {self.folder / str(step)} is damaged ({cause_of(error)[:120]})."
            ) from error
        return items, upgrade.record(record, self.folder.parent)


def _write(folder: Path, step: int, items: dict[str, Weights], record: Record) -> None:
    record = record | {name: checksum(arrays) for name, arrays in items.items()}
    record |= {"format_version": FORMAT_VERSION}
    args: dict[str, Any] = {"record": ocp.args.JsonSave(sealed(record))}
    for name, arrays in items.items():
        args[name] = ocp.args.StandardSave(unflatten_dict(arrays, sep="/"))
    with _manager(folder, read_only=False) as manager:
        if not manager.save(step, args=ocp.args.Composite(**args), force=True):
            raise OSError("Orbax declined to write it")


def _read(folder: Path, step: int, *names: str) -> tuple[dict[str, Weights], Record]:
    args: dict[str, Any] = {name: ocp.args.StandardRestore() for name in names}
    with _manager(folder, read_only=True) as manager:
        restored = manager.restore(
            step, args=ocp.args.Composite(record=ocp.args.JsonRestore(), **args)
        )
    record = restored["record"]
    items = {name: flatten_dict(restored[name], sep="/") for name in names}
    if not is_intact(record) or any(checksum(items[name]) != record[name] for name in names):
        raise ValueError("its checksum is wrong")
    if "state" in names and (parts := record.get("parts")):
        slices = [read_arrays(folder / str(step) / _PART.format(n)) for n in range(len(parts))]
        if list(map(checksum, slices)) != [part["checksum"] for part in parts]:
            raise ValueError("a host's part is from another run")
        for name, (axis, dtype) in parts[0]["arrays"].items():
            items["state"][name] = np.concatenate([x.pop(name) for x in slices], axis).view(dtype)
    return items, record


@contextlib.contextmanager
def _manager(folder: Path, *, read_only: bool) -> Iterator[ocp.CheckpointManager]:
    alone = ocp.options.MultiprocessingOptions()
    if jax.process_count() > 1:  # Orbax's own barriers would wait long for a host that has failed.
        me = jax.process_index()
        alone = ocp.options.MultiprocessingOptions(me, {me}, f"process{me}")
    with _quiet(), _plainly_named(folder) as plain:
        options = ocp.CheckpointManagerOptions(
            create=False,
            read_only=read_only,
            cleanup_tmp_directories=not read_only,
            enable_async_checkpointing=False,  # All of a save runs on a thread: see `saving.py`.
            multiprocessing_options=alone,
        )
        with ocp.CheckpointManager(plain, options=options) as manager:
            yield manager


@contextlib.contextmanager
def _plainly_named(folder: Path) -> Iterator[Path]:
    """Gives a path to the folder without [ ] * ? or |, which Orbax and TensorStore misread."""
    if not glob.has_magic(str(folder)) and "|" not in str(folder) and str(folder).isprintable():
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        (link := Path(scratch, "checkpoints")).symlink_to(folder, target_is_directory=True)
        yield link


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silences the tracebacks that Orbax's threads print for the other arrays when one fails."""

    def is_news(record: logging.LogRecord) -> bool:
        return "exception was never retrieved" not in record.getMessage()

    logging.getLogger("asyncio").addFilter(is_news)
    logger, hook = logging.getLogger("absl"), sys.unraisablehook
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    sys.unraisablehook = lambda e: None if str(e.exc_value) == "Event loop is closed" else hook(e)
    yield
    # Not reached after a failure, since those threads outlive the call.
    logging.getLogger("asyncio").removeFilter(is_news)
    logger.setLevel(level)
    sys.unraisablehook = hook
