"""Makes `Examples` out of lists of files, and out of other `Examples`."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from vit_jax.data.examples import Examples, Source

# The columns of examples that can only be read many at a time. Block 0 stands for none.
BLOCK = "block"
BLOCK_BYTES = "block bytes"


def source_of_files(splits: dict[str, list[tuple[str, str]]], dense: bool = False) -> Source:
    """Makes a source from each split's (path, label) pairs."""
    class_names = sorted({label for pairs in splits.values() for _, label in pairs})
    index = {name: number for number, name in enumerate(class_names)}
    return {
        split: Examples(
            [path for path, _ in pairs],
            np.array([index[label] for _, label in pairs], np.int32),
            class_names,
            dense=dense,
        )
        for split, pairs in splits.items()
        if pairs
    }


def joined(parts: Iterable[Examples]) -> Examples:
    """Joins parts under the first one's class names. Each image is read by its own source."""
    parts = list(parts)
    first = parts[0]
    shared = set.intersection(*(set(part.columns) for part in parts))
    if any(BLOCK in part.columns for part in parts):  # The other parts' examples are in block 0.
        shared |= {BLOCK, BLOCK_BYTES}
    whole = dataclasses.replace(
        first,
        ids=[id for part in parts for id in part.ids],
        labels=np.concatenate([part.labels for part in parts]),
        columns={
            name: np.concatenate([x.columns.get(name, np.zeros(len(x), int)) for x in parts])
            for name in sorted(shared)
        },
        identities=frozenset().union(*(part.identities for part in parts)),
        curated=all(part.curated for part in parts),
    )
    if all(part.decode == first.decode and part.stamp == first.stamp for part in parts):
        return whole
    owners = {id: part for part in parts for id in part.ids}
    return dataclasses.replace(
        whole,
        decode=lambda id, reading: owners[id].decode(id, reading),
        stamp=lambda id: owners[id].stamp(id),
    )
