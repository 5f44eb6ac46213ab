"""Makes a source of examples that are read by their row: those of arrays, objects or shards."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vit_jax.cache import digest
from vit_jax.data.decoding import DecodeOptions
from vit_jax.data.examples import NO_LABEL, Examples, Source
from vit_jax.messages import InputError, listed, say


@dataclasses.dataclass(frozen=True)
class Shard:
    """The examples of one file or object. Their ids are `NAME#ROW`."""

    name: str
    split: str  # The split that the shard's name gives, or UNSPLIT.
    identity: str
    read: Callable[[int, DecodeOptions], Any]  # From a row to its image.
    labels: Sequence[str | None] = ()  # None where an example has no label.
    splits: Sequence[str] = ()  # Each example's split, which a column may have given.
    class_names: Sequence[str] = ()  # The order of the classes, if the source has one.
    columns: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)


def source_of_shards(shards: Sequence[Shard], kind: str, label_column: str = "") -> Source:
    """Joins shards. Examples with no label are left out, unless `kind` is "optional"."""
    by_name = {shard.name: shard for shard in shards}

    def decode(id: str, reading: DecodeOptions) -> Any:
        name, _, row = id.rpartition("#")
        return by_name[name].read(int(row), reading)

    def stamp(id: str) -> tuple[str, str]:
        name, _, row = id.rpartition("#")
        return by_name[name].identity, row

    texts = [[usable_label(label, kind) for label in shard.labels] for shard in shards]
    names = _class_names(shards, {text for each in texts for text in each if text is not None})
    index = {None: NO_LABEL} | {name: number for number, name in enumerate(names)}
    labels = [np.fromiter(map(index.__getitem__, each), np.int32, len(each)) for each in texts]
    identity = digest(names, [(shard.split, shard.identity) for shard in shards], *labels)
    shared = [key for key in shards[0].columns if all(key in shard.columns for shard in shards)]
    examples = Examples(
        [f"{shard.name}#{row}" for shard in shards for row in range(len(shard.labels))],
        np.concatenate(labels),
        names,
        decode,
        stamp,
        columns={key: np.concatenate([shard.columns[key] for shard in shards]) for key in shared},
        identities=frozenset([identity]),
        label_column=label_column,
    )

    source: Source = {}
    splits = [split for shard in shards for split in shard.splits]
    split_of_row = np.array(splits, object)
    for split in dict.fromkeys(splits):
        in_split = split_of_row == split
        rows = np.flatnonzero(in_split & (examples.labels != NO_LABEL))
        if missing := in_split.sum() - len(rows):
            say(f"Leaving out {missing:,} example(s) of {split} that have no label.")
        if len(rows):
            source[split] = examples.take(rows)
    if not source:
        raise InputError(f"There are no examples with labels in:{listed(by_name, 3)}")
    return source


def usable_label(label: str | None, kind: str) -> str | None:
    """Returns a label as a task of this kind takes it, or None if the example must be left out."""
    if kind == "optional":
        return label or ""
    return label if kind == "tags" else label or None


def _class_names(shards: Sequence[Shard], present: set[str]) -> list[str]:
    """Orders the labels: the named classes first, and the others by number or by alphabet."""
    declared = [name for shard in shards for name in shard.class_names if name in present]
    if all(name.isdecimal() for name in present - {""}):
        others = sorted(present, key=lambda name: (len(name), name))
    else:
        others = sorted(present)
    return list(dict.fromkeys([*declared, *others]))
