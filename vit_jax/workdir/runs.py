"""A workdir as a training run sees it: who may write to it, and what it logged."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from vit_jax.files import local_path
from vit_jax.messages import InputError, cannot_write, listed
from vit_jax.own_code import is_reference
from vit_jax.workdir.checkpoints import Checkpoints
from vit_jax.workdir.code import Code
from vit_jax.workdir.metadata import LOCATIONS, METADATA_FILE, WEIGHTS_FILE, Metadata, length_key

METRICS_FILE = "metrics.jsonl"
RESULTS_FILE = "results.json"
DIVERGED_FILE = "diverged.json"
CURVES_FILE = "curves.png"
TENSORBOARD_FOLDER = "tensorboard"
KEPT_FOLDER = "kept"


# These do not change what a run that has begun computes. Nor do the `runtime` keys.
MAY_CHANGE = (*LOCATIONS, "data.skip_unreadable", "train.keep_every")

Completer = Callable[[Metadata], Metadata]  # Gives a stored run what may differ when it resumes.


def as_workdir(name: str | Path) -> Path:
    return local_path(name, "--workdir")


def stored_run(workdir: Path) -> Metadata | None:
    """The run that has begun in this folder, if there is one."""
    is_run = (workdir / METADATA_FILE).is_file() and _has_begun(workdir)
    return Metadata.read(workdir) if is_run else None


def crops_originals(workdir: Path) -> bool:
    """A run that has begun goes on with the kind of random crops that it began with."""
    return not (stored := stored_run(workdir)) or stored.crops_originals


def check_reusable(workdir: Path, metadata: Metadata, complete: Completer) -> None:
    """Refuses a folder that holds another run, or files that a run would overwrite."""
    checkpoints = Checkpoints(workdir)
    sources = [Path(metadata.config.get(key, "")) for key in ("data.source", "data.unlabelled")]
    in_source = any(
        x.is_absolute() and workdir.resolve().is_relative_to(x.resolve()) for x in sources
    )
    if in_source and not metadata.reads_text:
        raise InputError(
            f"--workdir={workdir} is in the folder of images, where its files would be taken for "
            "a class. Choose one outside it."
        )
    if not (workdir / METADATA_FILE).exists():
        if any(path.is_file() for path in (workdir, *workdir.parents)):
            raise InputError(f"--workdir={workdir} is a file, or inside one. Name a folder.")
        ours: tuple[str, ...] = (
            METRICS_FILE,
            RESULTS_FILE,
            CURVES_FILE,
            TENSORBOARD_FOLDER,
            "checkpoints",
        )
        ours += (KEPT_FOLDER,) if metadata.config.get("train.keep_every") else ()
        if taken := [name for name in ours if (workdir / name).exists()]:
            raise InputError(
                f"{workdir} has {', '.join(taken)} but no {METADATA_FILE}, so it is not a run that "
                "can be resumed. Choose another --workdir."
            )
        return
    old, new = complete(Metadata.read(workdir)).to_json(), metadata.to_json()
    if (workdir / WEIGHTS_FILE).exists():
        raise InputError(
            f"{workdir} holds an export. To train on from it, give it as --config.init_from, with "
            "another --workdir."
        )
    if not _has_begun(workdir):
        return
    if (workdir / RESULTS_FILE).exists() and not checkpoints.steps():
        raise InputError(
            f"{workdir} holds a finished run whose checkpoints are gone. Training again would "
            "overwrite its results: choose another --workdir."
        )
    changes = [
        f"{name}: {before!r} -> {now!r}"
        for name, now in new["config"].items()
        if setting(name, before := old["config"].get(name)) != setting(name, now)
    ]
    changes += [
        f"{name}: {old['inputs'].get(name, 'none')} -> {new['inputs'].get(name, 'none')}"
        for name in old["inputs"] | new["inputs"]
        if old["inputs"].get(name) != new["inputs"].get(name)
    ]
    if old["class_names"] != new["class_names"]:
        changes.append(f"class names: {old['class_names'][:20]} -> {new['class_names'][:20]}")
    if not changes and old["model"] != new["model"]:
        changes.append(f"model: {old['model']} -> {new['model']}")
    if changes:
        longer = is_longer(new["config"], old["config"]) and len(changes) == 1
        raise InputError(
            f"{workdir} holds a different run, and was left as it is. What differs "
            f"(stored -> now):{listed(changes)}\nUndo that to resume, or choose another --workdir."
            + (" To train it for longer, add --extend." if longer else "")
        )


def is_longer(config: dict[str, Any], stored: dict[str, Any]) -> bool:
    key = length_key(stored)
    return key == length_key(config) and stored[key] < config[key]


def setting(key: str, value: Any) -> Any:
    """Gives the part of a config value that decides a run's result. A file's path does not."""
    if key.startswith(("runtime.", *MAY_CHANGE)):
        return None
    return value.rpartition(":")[2] if is_reference(value) else value


def note_code(workdir: Path, stored: Metadata, code: Code, step: int) -> None:
    """Writes the metadata, with the code that trains from `step` on."""
    entries = [entry for entry in stored.code if entry["from_step"] < step]
    if not entries or entries[-1]["source"] != code.source:
        entries.append({"from_step": step} | code.write(workdir))
    dataclasses.replace(stored, code=entries).write(workdir)


def _has_begun(workdir: Path) -> bool:
    """Says whether a run has logged or saved anything. One that has not may be overwritten."""
    return any((workdir / name).exists() for name in (METRICS_FILE, RESULTS_FILE, "checkpoints"))


@contextlib.contextmanager
def claim(workdir: Path, metadata: Metadata, complete: Completer) -> Iterator[None]:
    """Holds the workdir for this process. The system frees the lock however the process ends."""
    check_reusable(workdir, metadata, complete)
    lock = filelock.FileLock(workdir / ".lock", blocking=False)
    try:
        workdir.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"Another process is training in {workdir}. Stop it, or choose another --workdir."
        ) from None
    except OSError as error:
        raise cannot_write(workdir, error, "--workdir") from error
    try:
        # Another process may have come and gone meanwhile.
        check_reusable(workdir, metadata, complete)
        if not _has_begun(workdir):
            metadata.write(workdir)
        yield
    finally:
        lock.release()


def read_metrics(workdir: Path) -> list[dict[str, Any]]:
    """The whole lines of `metrics.jsonl`. A run may be writing the last, or was killed in it."""
    return [line for line, _ in _whole_lines(workdir / METRICS_FILE)]


def append_metrics(workdir: Path, line: dict[str, Any]) -> None:
    with open(workdir / METRICS_FILE, "a", encoding="utf-8") as file:
        file.write(json.dumps(line) + "\n")


def rewind_metrics(workdir: Path, step: int) -> None:
    """Drops the lines after `step`, which a resumed run is about to log again."""
    path = workdir / METRICS_FILE
    if path.exists():
        ends = [end for line, end in _whole_lines(path) if line["step"] <= step]
        os.truncate(path, max(ends, default=0))


def _whole_lines(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Each line that is complete, with the offset at which it ends."""
    end = 0
    for text in path.read_bytes().splitlines(keepends=True) if path.exists() else ():
        end += len(text)
        with contextlib.suppress(ValueError):
            line = json.loads(text)
            if text.endswith(b"\n") and isinstance(line, dict) and "step" in line:
                yield line, end
