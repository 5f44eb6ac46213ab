"""Parquet files in the Hugging Face layout: a column of encoded images, and one of labels."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.cache import digest
from vit_jax.data.blocks import BLOCK, BLOCK_BYTES, CACHE
from vit_jax.data.decoding import DecodeOptions, decoded
from vit_jax.data.examples import Source
from vit_jax.data.sources.identity import identities_of
from vit_jax.data.sources.indexed import (
    Shard,
    class_names_beside,
    shards_by_split,
    source_of_shards,
    subject_columns,
)
from vit_jax.data.sources.table import LABELS, NONE, TableOptions, plain
from vit_jax.data.threads import on_all_cores
from vit_jax.messages import InputError, UnreadableImage, cause_of, printable

MAX_ROW_GROUP_BYTES = 2**31


def open_parquet(path: Path, kind: str, options: TableOptions) -> Source:
    """Reads only the footers and the labels."""
    splits, names = shards_by_split(path, ".parquet"), class_names_beside(path)

    def shard(pair: tuple[Path, str]) -> Shard:
        with _reading(pair[0]):
            return _shard(*pair, splits[pair[0]], names, kind, options)

    pairs = zip(splits, identities_of(list(splits)), strict=True)
    return source_of_shards(list(on_all_cores(shard, pairs)), kind)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(
            f"{path} is cut short or damaged ({cause_of(error)}). Copy it again."
        ) from error


def _shard(
    path: Path, identity: str, split: str, names: list[str], kind: str, options: TableOptions
) -> Shard:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        schema, footer = file.schema_arrow, file.metadata
        about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        declared = {
            column: feature.get("feature", feature).get("names")
            for column, x in about.get("info", {}).get("features", {}).items()
            for feature in [x[0] if isinstance(x, list) else x]
        }
        image = _column(path, schema, "path_column", options.path_column, _images_in(schema))
        label = _label_column(path, schema, declared, kind, options.label_column)
        subjects = subject_columns(schema.names, options.group, path)
        table = file.read([*([label] if label else []), *subjects], use_threads=False)
    groups = [footer.row_group(n) for n in range(footer.num_row_groups)]
    counts = np.array([group.num_rows for group in groups], int)
    sizes = [group.total_byte_size for group in groups]
    if max(sizes, default=0) > MAX_ROW_GROUP_BYTES:
        raise InputError(
            f"{path} has a row group of {max(sizes) >> 20:,} MiB, and the limit is "
            f"{MAX_ROW_GROUP_BYTES >> 20:,}. Write it again with row_group_size=100."
        )
    blocks = [int(digest(identity, image, n)[:15], 16) | 1 for n in range(len(groups))]
    starts = np.cumsum(counts) - counts

    def read_group(number: int) -> Any:
        with (
            _reading(path),
            pyarrow.parquet.ParquetFile(
                path, metadata=footer, page_checksum_verification=True
            ) as file,
        ):
            cells = file.read_row_group(number, [image], use_threads=False)[0].to_pylist()
        # A cell has the image's bytes, or else the name of its file.
        return [(x["bytes"] or x.get("path")) if isinstance(x, dict) else x for x in cells]

    def read(row: int, reading: DecodeOptions) -> Any:
        number = int(starts.searchsorted(row, "right")) - 1
        cells = CACHE.get(blocks[number], sizes[number], lambda: read_group(number))
        if not (cell := cells[row - int(starts[number])]):
            raise UnreadableImage(f"its column {image} is empty")
        return decoded(path.parent / cell if isinstance(cell, str) else cell, reading)

    columns = {
        BLOCK: np.repeat(np.array(blocks, np.int64), counts),
        BLOCK_BYTES: np.repeat(np.array(sizes, np.int64), counts),
    }
    for name in subjects:
        columns[f"subject:{name}"] = np.array(
            ["" if x is None else str(x) for x in table[name].to_pylist()]
        )
    labels = table[label].to_pylist() if label else [None] * footer.num_rows
    return Shard(
        str(path),
        split,
        digest(identity, image)[:16],
        read,
        labels,
        declared.get(label) or names,
        columns,
    )


def _images_in(schema: Any) -> list[str]:
    import pyarrow.types

    def holds_bytes(kind: Any) -> bool:
        if pyarrow.types.is_struct(kind):
            return kind.get_field_index("bytes") >= 0
        return pyarrow.types.is_binary(kind) or pyarrow.types.is_large_binary(kind)

    found = [field.name for field in schema if holds_bytes(field.type)]
    return ["image"] if "image" in found else found


def _label_column(path: Path, schema: Any, declared: dict[str, Any], kind: str, given: str) -> str:
    found = [name for name in schema.names if plain(name) in LABELS or declared.get(name)]
    if given == NONE or (kind == "optional" and not (given or found)):
        return ""
    return _column(path, schema, "label_column", given, ["label"] if "label" in found else found)


def _column(path: Path, schema: Any, key: str, given: str, candidates: list[str]) -> str:
    if given in schema.names or (not given and len(candidates) == 1):
        return given or candidates[0]
    what = {"path_column": "images", "label_column": "labels"}[key]
    usual = {"path_column": "image", "label_column": "label"}[key]
    problem = (
        f"has several columns of {what}"
        if candidates and not given
        else f"has no column {given or usual!r} of {what}"
    )
    raise InputError(
        printable(f"{path} {problem}. Its columns are: {', '.join(schema.names)}.")
        + f"\nName one, with --config.data.{key}=NAME (for evaluate, report and audit: "
        f"--{key.replace('_', '-')})."
    )
