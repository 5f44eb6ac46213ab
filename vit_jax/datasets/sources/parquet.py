"""Parquet files in the Hugging Face layout: a column of encoded images, and one of labels."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from vit_jax.cache import digest, file_stamp
from vit_jax.data.decoding import DecodeOptions, decoded
from vit_jax.data.examples import Source
from vit_jax.data.joining import BLOCK_BYTES
from vit_jax.data.sources import identities_of
from vit_jax.data.threads import on_all_cores
from vit_jax.datasets.blocks import BLOCK, CACHE
from vit_jax.datasets.sources.cells import IMAGE, PATHS, as_cells, unclear
from vit_jax.datasets.sources.indexed import Shard
from vit_jax.datasets.sources.label_columns import LABELS
from vit_jax.datasets.sources.labels import ClassNames, numbered
from vit_jax.datasets.sources.names import plain, split_named
from vit_jax.datasets.sources.options import TableOptions
from vit_jax.datasets.sources.shards import (
    ShardWithCells,
    is_needed,
    shards_by_split,
    source_of_cells,
)
from vit_jax.messages import InputError, UnreadableImage, cause_of

MAX_ROW_GROUP_BYTES = 2**31


def open_parquet(path: Path, kind: str, options: TableOptions) -> Source:
    """Opens parquet files. No image is read until it is needed."""
    splits = shards_by_split(path, ".parquet")
    identities = dict(zip(splits, identities_of(list(splits)), strict=True))

    def open_one(file: Path) -> tuple[str, ShardWithCells]:
        with _reading(file), pyarrow.parquet.ParquetFile(file) as parquet:
            image = _image_column(file, parquet.schema_arrow, options.path_column)
            shard = _shard(file, parquet.metadata, image, splits[file], identities[file])
            cells, class_names = _cells(parquet, image, options)
            return image, ShardWithCells(shard, parquet.metadata.num_rows, cells, class_names)

    images, shards = zip(*on_all_cores(open_one, splits), strict=True)
    usual_label = "label" if any("label" in each.class_names for each in shards) else ""
    return source_of_cells(
        path, shards, kind, options, image_header=images[0], usual_label=usual_label
    )


def read_values(file: Path) -> dict[str, list[Any]]:
    """Returns every column of a parquet file that is a table of file names."""
    with _reading(file):
        return pyarrow.parquet.read_table(file).to_pydict()


def encoded_columns(file: Path) -> list[str]:
    """Returns the names of the columns that hold files, such as images."""
    with _reading(file):
        return [field.name for field in pyarrow.parquet.read_schema(file) if _holds_bytes(field)]


def read_cell(file: str, column: str, row: int) -> bytes:
    """Returns the content of the file in one cell."""
    stamp = file_stamp(file)
    cell = _cached_reader(file, column, stamp)(row)
    return (Path(file).parent / cell).read_bytes() if isinstance(cell, str) else cell


@functools.lru_cache(maxsize=256)
def _cached_reader(file: str, column: str, stamp: object) -> Callable[[int], bytes | str]:
    with _reading(Path(file)):
        footer = pyarrow.parquet.read_metadata(file)
    return _cell_reader(Path(file), footer, column, digest(stamp))[0]


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(
            f"{path} is cut short or damaged ({cause_of(error)}). Copy it again."
        ) from error


def _holds_bytes(field: pyarrow.Field) -> bool:
    if pyarrow.types.is_struct(field.type):
        return field.type.get_field_index("bytes") >= 0
    return pyarrow.types.is_binary(field.type) or pyarrow.types.is_large_binary(field.type)


def _image_column(file: Path, schema: pyarrow.Schema, given: str) -> str:
    """Returns the column that holds the images, or else their files' names."""
    if given:
        found = [name for name in schema.names if plain(name) == plain(given)]
    else:
        encoded = [x.name for x in schema if _holds_bytes(x) and plain(x.name) not in LABELS]
        found = encoded or [name for name in schema.names if plain(name) in PATHS]
    usual = given or "image"
    if usual in found or len(found) == 1:
        return usual if usual in found else found[0]
    problem = "has several columns of images" if found else f"has no column {usual!r} of images"
    raise unclear(file, schema.names, problem, "path_column")


def _cells(
    parquet: pyarrow.parquet.ParquetFile, image: str, options: TableOptions
) -> tuple[dict[str, list[str]], dict[str, ClassNames]]:
    """Returns the other columns as text, and the class names that the file has for them."""
    about = json.loads((parquet.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    class_names = _class_names(about.get("info", {}).get("features", {}))
    values: dict[str, list[Any]] = {}
    for field in parquet.schema_arrow:
        if field.name == image:
            continue
        is_wanted = field.name in class_names or is_needed(field.name, options)
        is_image = _holds_bytes(field) and (pyarrow.types.is_struct(field.type) or not is_wanted)
        if is_image:
            values[field.name] = [IMAGE] * parquet.metadata.num_rows
        elif is_wanted or not _is_bulky(field.type):
            values[field.name] = parquet.read([field.name], use_threads=False)[0].to_pylist()
        else:
            values[field.name] = [None] * parquet.metadata.num_rows
    for header, names in list(class_names.items()):
        if header in values and all(map(split_named, names.values())):  # Numbered splits.
            values[header] = [names.get(value, value) for value in values[header]]
            del class_names[header]
    return as_cells(values), class_names


def _is_bulky(kind: pyarrow.DataType) -> bool:
    """Says whether a column holds times, records, or measurements such as boxes or embeddings."""
    item = getattr(kind, "value_type", None)
    if item is None:
        return pyarrow.types.is_nested(kind) or pyarrow.types.is_timestamp(kind)
    return pyarrow.types.is_nested(item) or pyarrow.types.is_floating(item)


def _class_names(feature: Any, header: str = "") -> dict[str, ClassNames]:
    """Finds the ClassLabels in Hugging Face's description of the columns, by their headers.

    A list is described as `[item]` or as `{"feature": item}`, and a record as a dict of its fields.
    """
    if isinstance(feature, list):
        return _class_names(feature[0], header) if feature else {}
    if not isinstance(feature, dict):
        return {}
    names = feature.get("names")
    if isinstance(names, list) and names and not isinstance(names[0], dict | list):
        return {header: numbered(names)}
    if header and "feature" in feature:
        return _class_names(feature["feature"], header)
    found: dict[str, ClassNames] = {}
    for field, inner in feature.items():
        found |= _class_names(inner, f"{header}.{field}" if header else field)
    return found


def _shard(path: Path, footer: Any, image: str, split: str, identity: str) -> Shard:
    cell_in, columns = _cell_reader(path, footer, image, identity)

    def read(row: int, reading: DecodeOptions) -> Any:
        cell = cell_in(row)
        return decoded(path.parent / cell if isinstance(cell, str) else cell, reading)

    return Shard(str(path), split, digest(identity, image)[:16], read, columns=columns)


def _cell_reader(
    path: Path, footer: Any, image: str, identity: str
) -> tuple[Callable[[int], bytes | str], dict[str, np.ndarray]]:
    """Returns a function from a row to its cell in the column `image`, and each row's block.

    The function reads a row group at a time, which is parquet's smallest unit.
    """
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

    def read(row: int) -> bytes | str:
        number = int(starts.searchsorted(row, "right")) - 1
        cells = CACHE.get(blocks[number], sizes[number], lambda: read_group(number))
        if not (cell := cells[row - int(starts[number])]):
            raise UnreadableImage(f"its column {image} is empty")
        return cell

    columns = {
        BLOCK: np.repeat(np.array(blocks, np.int64), counts),
        BLOCK_BYTES: np.repeat(np.array(sizes, np.int64), counts),
    }
    return read, columns
