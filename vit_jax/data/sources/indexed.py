"""What the sources with an index share: finding shards, knowing them by content, and labels."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.cache import digest
from vit_jax.data.decoding import DecodeOptions
from vit_jax.data.examples import UNSPLIT, Examples, Source
from vit_jax.data.sources.folder import is_folder, visible
from vit_jax.data.sources.names import split_and_rest, tidy_label
from vit_jax.data.sources.table import NONE, SUBJECTS, plain
from vit_jax.files import read_lines
from vit_jax.messages import InputError, listed, say, say_once

CLASSES_FILE = "classes.txt"


def shards_below(folder: Path, suffix: str, depth: int = 3) -> list[Path]:
    found = []
    for entry in visible(folder):
        if is_folder(entry):
            found += shards_below(Path(entry.path), suffix, depth - 1) if depth else []
        elif entry.name.lower().endswith(suffix):
            found.append(Path(entry.path))
    return found


def shards_by_split(path: Path, suffix: str) -> dict[Path, str]:
    """Gives each shard's split. Shards lie in `SPLIT/`, or have it in their names."""
    if path.is_file():
        return {path: UNSPLIT}
    found, homes = {}, set()
    for shard in shards_below(path, suffix):
        names = [*shard.relative_to(path).parts[:-1], shard.stem]
        splits = [split_and_rest(name)[0] for name in names]
        found[shard] = split = next(filter(None, splits), UNSPLIT)
        homes |= {(split, *names[: splits.index(split)])} if split != UNSPLIT else set()
    if len(homes) > len({home[0] for home in homes}):
        others = listed(sorted({path.joinpath(*home[1:]) for home in homes}))
        raise InputError(f"{path} has several sets of shards. Name one as the source:{others}")
    if homes and (others := listed(shard for shard in found if found[shard] == UNSPLIT)):
        say_once(f"Warning: leaving out these shards, which name no split:{others}")
        found = {shard: split for shard, split in found.items() if split != UNSPLIT}
    _require_all(list(found))
    return found


def _require_all(shards: list[Path]) -> None:
    """Refuses a gap among names such as `train-00003-of-00008`."""
    series: dict[tuple[str, int], set[int]] = {}
    for shard in shards:
        if found := re.match(r"(.*?)(\d+)-of-(\d+)[^/]*$", shard.as_posix()):
            series.setdefault((found[1], int(found[3])), set()).add(int(found[2]))
    for (start, count), numbers in series.items():
        if len(numbers) < count:
            missing = min(set(range(count)) - numbers)
            raise InputError(
                f"Only {len(numbers)} of the {count} shards {start}* are there, and number "
                f"{missing} is not. Copy the others, or rename these to use only them."
            )


def class_names_beside(path: Path) -> list[str]:
    """Reads the `classes.txt` at the top of a source, which has a name on each line."""
    file = (path if path.is_dir() else path.parent) / CLASSES_FILE
    names = list(map(tidy_label, read_lines(file))) if file.is_file() else []
    while names and not names[-1]:
        names.pop()
    if "" in names:
        raise InputError(f"{file}, line {names.index('') + 1} is empty. Each line names a class.")
    return names


def subject_columns(columns: Iterable[str], group: str, where: object) -> list[str]:
    """Picks the columns that relate examples. `group` is `data.group`."""
    columns = list(columns)
    if group in (NONE, "folder"):
        return []
    if group != "auto" and group not in columns:
        raise InputError(f"{where} has no column {group!r} for data.group:{listed(columns)}")
    return [group] if group != "auto" else [x for x in columns if plain(x) in (*SUBJECTS, "group")]


@dataclasses.dataclass(frozen=True)
class Shard:
    """Some examples of one split. Their ids are `NAME#ROW`."""

    name: str
    split: str
    identity: str
    read: Callable[[int, DecodeOptions], Any]  # From a row to its image.
    labels: Sequence[Any]  # Numbers, text, lists of those, or None.
    class_names: Sequence[str] = ()  # What whole numbers among the labels stand for.
    columns: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)


def source_of_shards(shards: Sequence[Shard], kind: str) -> Source:
    """`kind` is the task's `labels`. If they are required, an example without one is left out."""
    by_name = {shard.name: shard for shard in shards}

    def decode(id: str, reading: DecodeOptions) -> Any:
        name, _, row = id.rpartition("#")
        return by_name[name].read(int(row), reading)

    def stamp(id: str) -> tuple[str, str]:
        name, _, row = id.rpartition("#")
        return by_name[name].identity, row

    texts = [_texts(shard) for shard in shards]
    present = set().union(*texts) - ({""} if kind == "required" else set())
    declared = [
        name for shard in shards for name in _distinct(shard.class_names) if name in present
    ]
    is_counted = all(x.isdecimal() for x in present - {""})
    others = sorted(present, key=lambda x: (len(x) * is_counted, x))
    names = list(dict.fromkeys([*declared, *others]))
    index = {"": -1} | {name: number for number, name in enumerate(names)}
    labels = [np.fromiter(map(index.__getitem__, each), np.int32, len(each)) for each in texts]
    identity = digest(names, [(x.split, x.identity) for x in shards], *labels)

    source: Source = {}
    for split in dict.fromkeys(shard.split for shard in shards):
        own = [shard for shard in shards if shard.split == split]
        shared = [key for key in own[0].columns if all(key in shard.columns for shard in own)]
        examples = Examples(
            [f"{shard.name}#{row}" for shard in own for row in range(len(shard.labels))],
            np.concatenate(
                [x for shard, x in zip(shards, labels, strict=True) if shard.split == split]
            ),
            names,
            decode,
            stamp,
            columns={key: np.concatenate([shard.columns[key] for shard in own]) for key in shared},
            identities=frozenset([identity]),
        )
        if missing := int((examples.labels < 0).sum()):
            say(f"Leaving out {missing:,} example(s) of {split} that have no label.")
            examples = examples.labelled()
        source |= {split: examples} if len(examples) else {}
    if not source:
        raise InputError(f"There are no examples with labels in:{listed(by_name, 3)}")
    return source


def _distinct(names: Sequence[str]) -> list[str]:
    """ImageNet has two classes called "crane". Each of such gets its number."""
    if len(set(names)) == len(names):
        return list(names)
    return [f"{name} ({n})" if names.count(name) > 1 else name for n, name in enumerate(names)]


def _texts(shard: Shard) -> list[str]:
    names = _distinct(shard.class_names)

    def text(label: Any) -> str:
        if isinstance(label, tuple):
            return ";".join(map(text, label))
        if label is None or label != label:
            return ""
        if isinstance(label, float) and label.is_integer():
            label = int(label)
        if isinstance(label, bytes):
            label = label.decode(errors="replace")
        if not names or type(label) is not int:
            return tidy_label(str(label))
        if not -1 <= label < len(names):
            raise InputError(
                f"{shard.name} has the label {label}, and only {len(names)} class names."
            )
        return names[label] if label >= 0 else ""  # A test split whose labels are secret has -1.

    labels = [tuple(x) if isinstance(x, list) else x for x in shard.labels]
    found = {label: text(label) for label in set(labels)}
    return [found[label] for label in labels]


def tags_of_marks(labels: np.ndarray, names: Sequence[str], kind: str, where: object) -> list[Any]:
    """Gives an array of labels as a list. Rows of 0 and 1 become the numbers of their ones."""
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.ndim not in (1, 2):
        raise InputError(
            f"The labels of {where} have the shape {labels.shape}. Give one for each image."
        )
    if labels.ndim == 2 and labels.dtype.kind in "biuf" and np.isin(labels, (0, 1)).all():
        if (labels.sum(axis=1) == 1).all():
            return labels.argmax(axis=1).tolist()
        if kind == "tags" or len(names) == labels.shape[1]:
            return [np.flatnonzero(row).tolist() for row in labels]
    return labels.tolist()
