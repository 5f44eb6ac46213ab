"""A workdir as a training run sees it: who may write to it, and what it logged."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from vit_jax.files import DRAFT_PATTERN, acquire_lock, local_path, remove
from vit_jax.messages import InputError, cannot_write
from vit_jax.workdir.code import CODE_FOLDER, Code
from vit_jax.workdir.metadata import (
    FAMILIARITY_FILE,
    METADATA_FILE,
    OUT_OF_FOLD_FILE,
    WEIGHTS_FILE,
    Metadata,
)

METRICS_FILE = "metrics.jsonl"
RESULTS_FILE = "results.json"
DIVERGED_FILE = "diverged.json"
CURVES_FILE = "curves.png"
TENSORBOARD_FOLDER = "tensorboard"
KEPT_FOLDER = "kept"
CHECKPOINTS_FOLDER = "checkpoints"

WRITTEN_AT_THE_END = (RESULTS_FILE, DIVERGED_FILE, FAMILIARITY_FILE, OUT_OF_FOLD_FILE)


def as_workdir(name: str | Path) -> Path:
    return local_path(name, "--workdir")


def stored_run(workdir: Path) -> Metadata | None:
    """Returns the metadata of the run that has begun in this folder, if there is one."""
    is_run = (workdir / METADATA_FILE).is_file() and _has_begun(workdir)
    return Metadata.read(workdir) if is_run else None


def check_location(workdir: Path, metadata: Metadata) -> None:
    """Refuses a folder in which a run would overwrite files that are not a run's."""
    _require_outside_the_images(workdir, metadata)
    if not (workdir / METADATA_FILE).exists():
        _require_nothing_to_overwrite(workdir, metadata)
        return
    Metadata.read(workdir)  # Another program's file of this name is refused here.
    if (workdir / WEIGHTS_FILE).exists():
        raise InputError(
            f"{workdir} holds an export. To continue training from it, give it as "
            "--config.init_from, with another --workdir."
        )


def _require_outside_the_images(workdir: Path, metadata: Metadata) -> None:
    if metadata.reads_text:
        return
    for key in ("data.source", "data.unlabelled"):
        source = Path(metadata.config.get(key, ""))
        if source.is_absolute() and workdir.resolve().is_relative_to(source.resolve()):
            raise InputError(
                f"--workdir={workdir} is in the folder of images, where its files would be taken "
                "for a class. Choose one outside it."
            )


def _require_nothing_to_overwrite(workdir: Path, metadata: Metadata) -> None:
    """Checks a folder that holds no run, whose files are therefore someone else's."""
    if any(path.is_file() for path in (workdir, *workdir.parents)):
        raise InputError(f"--workdir={workdir} is a file, or inside one. Name a folder.")
    written = [METRICS_FILE, RESULTS_FILE, DIVERGED_FILE, CURVES_FILE]
    written += [TENSORBOARD_FOLDER, CHECKPOINTS_FOLDER]
    if metadata.config.get("train.keep_every"):
        written.append(KEPT_FOLDER)
    if taken := [name for name in written if (workdir / name).exists()]:
        raise InputError(
            f"{workdir} has {', '.join(taken)} but no {METADATA_FILE}, so it is not a run that "
            "can be resumed. Choose another --workdir."
        )


def note_code(workdir: Path, stored: Metadata, code: Code, step: int) -> None:
    """Writes the metadata, with the code that trains from `step` on."""
    entries = [entry for entry in stored.code if entry["from_step"] < step]
    if not entries or entries[-1]["source"] != code.source:
        entries.append({"from_step": step} | code.write(workdir))
    dataclasses.replace(stored, code=entries).write(workdir)


def _has_begun(workdir: Path) -> bool:
    """Says whether a run has logged or saved anything. One that has not may be overwritten."""
    traces = (METRICS_FILE, RESULTS_FILE, CHECKPOINTS_FOLDER)
    return any((workdir / name).exists() for name in traces)


@contextlib.contextmanager
def locked(workdir: Path) -> Iterator[None]:
    """Holds the workdir for this process."""
    try:
        workdir.mkdir(parents=True, exist_ok=True)
        lock = acquire_lock(workdir / ".lock")
    except filelock.Timeout:
        raise InputError(
            f"Another process is training in {workdir}. Stop it, or choose another --workdir."
        ) from None
    except OSError as error:
        raise cannot_write(workdir, error, "--workdir") from error
    try:
        yield
    finally:
        lock.release()


def remove_drafts(workdir: Path) -> None:
    """Clears away what a killed process left half written."""
    if not (workdir / METADATA_FILE).exists():  # The folder's files are not a run's.
        return
    from vit_jax.workdir.checkpoints import Checkpoints  # Orbax is slow to import.

    Checkpoints(workdir).remove_leftovers()
    for folder in (".", f"{CODE_FOLDER}/*", f"{KEPT_FOLDER}/*"):
        for draft in workdir.glob(f"{folder}/{DRAFT_PATTERN}"):
            remove(draft)


def read_metrics(workdir: Path) -> list[dict[str, Any]]:
    """Returns the lines of `metrics.jsonl`, without a last one that is only partly written."""
    return [line for line, _ in whole_lines(workdir / METRICS_FILE)]


def append_metrics(workdir: Path, line: dict[str, Any]) -> None:
    with open(workdir / METRICS_FILE, "a", encoding="utf-8") as file:
        file.write(json.dumps(line) + "\n")


def whole_lines(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Yields each line that is complete, with the offset at which it ends."""
    if not path.exists():
        return
    end = 0
    for text in path.read_bytes().splitlines(keepends=True):
        end += len(text)
        with contextlib.suppress(ValueError):
            line = json.loads(text)
            if text.endswith(b"\n") and isinstance(line, dict) and "step" in line:
                yield line, end
