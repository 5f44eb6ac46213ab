"""Parquet files with a column of images and a column of masks, as on the Hugging Face Hub."""

import dataclasses
import re
from pathlib import Path

from vit_jax.data.examples import Source
from vit_jax.datasets.sources.cells import unclear
from vit_jax.datasets.sources.names import plain
from vit_jax.datasets.sources.options import NONE, TableOptions
from vit_jax.datasets.sources.parquet import encoded_columns, open_parquet
from vit_jax.datasets.sources.shards import shards_by_split
from vit_jax.segmentation.labels import MaskLabel

_MASKS = re.compile(r"label|mask|annot|seg|truth|^gt$|target")
_IMAGES = re.compile(r"images?|img|pixelvalues")


def open_parquet_masks(path: Path, options: TableOptions) -> tuple[Source, list[MaskLabel]]:
    """Returns the images of each split, and the label of each image in that order."""
    first = next(iter(shards_by_split(path, ".parquet")))
    columns = encoded_columns(first)
    masks = _column(first, columns, "label_column", options.label_column, "masks")
    others = [name for name in columns if name != masks]
    images = _column(first, others, "path_column", options.path_column, "images")

    unlabelled = dataclasses.replace(options, path_column=images, label_column=NONE)
    source = open_parquet(path, "optional", unlabelled)
    labels = []
    for id in (id for examples in source.values() for id in examples.ids):
        file, _, row = id.rpartition("#")
        labels.append(MaskLabel((file,), f"{masks}#{row}", image=f"{images}#{row}"))
    return source, labels


def _column(file: Path, columns: list[str], key: str, given: str, kind: str) -> str:
    """Returns the column that a key names, or else the one whose header fits the `kind`."""
    if given:
        found = [name for name in columns if plain(name) == plain(given)]
    elif kind == "masks":
        found = [name for name in columns if _MASKS.search(plain(name))]
    else:
        found = [name for name in columns if _IMAGES.fullmatch(plain(name))] or columns
    if len(found) == 1:
        return found[0]
    problem = f"has several columns of {kind}" if found else f"has no column of encoded {kind}"
    raise unclear(file, found or columns, problem, key)
