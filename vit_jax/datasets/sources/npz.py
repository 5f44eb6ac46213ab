"""A NumPy archive of `images` and `labels`, or of `SPLIT_images` and `SPLIT_labels`."""

import functools
import struct
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.cache import digest
from vit_jax.data.decoding import DecodeOptions, decoded
from vit_jax.data.examples import SPLIT_NAMES, UNSPLIT, Source
from vit_jax.data.sources import MAX_HASHED_BYTES
from vit_jax.datasets.sources.cells import IMAGE, as_cells, unclear
from vit_jax.datasets.sources.indexed import Shard
from vit_jax.datasets.sources.labels import numbered
from vit_jax.datasets.sources.names import require_one_set_each, split_and_rest
from vit_jax.datasets.sources.options import TableOptions
from vit_jax.datasets.sources.shards import (
    ShardWithCells,
    is_needed,
    shards_by_split,
    source_of_cells,
)
from vit_jax.messages import InputError, cause_of

CLASS_NAMES = "class_names"


def open_npz(path: Path, kind: str, options: TableOptions) -> Source:
    """Opens archives. Each array that is as long as the images is a column."""
    images = options.path_column or "images"
    shards = []
    for file, split in shards_by_split(path, ".npz").items():
        try:
            with np.load(file) as archive:
                prefixes = _prefixes(file, archive, images, split)
                shards += [_shard(file, archive, x, prefixes, images, options) for x in prefixes]
        except InputError:
            raise
        except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(
                f"{file} is cut short, damaged or holds Python objects ({cause_of(error)}). Save "
                "it again, as arrays of numbers or text."
            ) from error
    return source_of_cells(path, shards, kind, options, image_header=images, usual_label="labels")


def _prefixes(file: Path, archive: np.lib.npyio.NpzFile, images: str, split: str) -> dict[str, str]:
    """Returns the split of each prefix that an array of images has, such as `train_`."""
    starts = [name.removesuffix(images) for name in archive if name.endswith(f"_{images}")]
    order = [f"{name}_" for name in SPLIT_NAMES]
    starts.sort(key=lambda start: order.index(start) if start in order else len(order))
    prefixes = {start: found for start in starts if (found := split_and_rest(start)[0])}
    require_one_set_each(file, prefixes)
    if images in archive:
        prefixes[""] = "train" if prefixes and split == UNSPLIT else split
    if not prefixes:
        raise unclear(file, list(archive), f"has no array {images!r}", "path_column")
    return prefixes


def _shard(
    file: Path,
    archive: np.lib.npyio.NpzFile,
    prefix: str,
    prefixes: dict[str, str],
    images: str,
    options: TableOptions,
) -> ShardWithCells:
    pixels, member = _mapped(file, archive, prefix + images)
    if pixels.ndim not in (3, 4):
        raise InputError(
            f"{file} has {prefix + images} of shape {pixels.shape}. That must be [images, rows, "
            "columns] or [images, rows, columns, channels]."
        )
    values: dict[str, list[Any]] = {}
    for name in archive:
        header = name.removeprefix(prefix)
        own_prefix = max(filter(name.startswith, prefixes), key=len, default=None)
        if own_prefix != prefix or header in (images, CLASS_NAMES):
            continue
        shape, dtype = _shape_and_dtype(archive, name)
        is_wanted = is_needed(header, options)
        if shape[:1] != pixels.shape[:1]:
            if header == (options.label_column or "labels"):
                raise InputError(f"{file} has {len(pixels):,} images, and {name} of shape {shape}.")
        elif len(shape) > 2:
            values[header] = [IMAGE] * len(pixels)
        elif is_wanted or (len(shape) == 1 and not dtype.hasobject):
            values[header] = archive[name].tolist()
        else:
            values[header] = [None] * len(pixels)

    class_names = {}
    if CLASS_NAMES in archive:
        class_names[options.label_column or "labels"] = numbered(
            archive[CLASS_NAMES].astype(str).tolist()
        )
    identity = digest(member.CRC, pixels.shape, pixels.dtype.str, np.array(pixels[0]))[:16]
    name = f"{file}:{prefix[:-1]}" if prefix else str(file)
    shard = Shard(name, prefixes[prefix], identity, functools.partial(_read, pixels))
    return ShardWithCells(shard, len(pixels), as_cells(values), dict(class_names))


def _shape_and_dtype(archive: np.lib.npyio.NpzFile, name: str) -> tuple[tuple[int, ...], np.dtype]:
    """Reads only an array's header, since the array may be as large as the images."""
    with archive.zip.open(f"{name}.npy") as stream:  # type: ignore[union-attr]
        np.lib.format.read_magic(stream)
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    return shape, dtype


def _read(pixels: np.ndarray, row: int, reading: DecodeOptions) -> Any:
    return decoded(np.array(pixels[row]), reading)


def _mapped(
    file: Path, archive: np.lib.npyio.NpzFile, name: str
) -> tuple[np.ndarray, zipfile.ZipInfo]:
    """Maps a large array into memory, which `np.load` does not do within an archive."""
    member = archive.zip.getinfo(f"{name}.npy")  # type: ignore[union-attr]
    if member.compress_type != zipfile.ZIP_STORED or member.file_size <= MAX_HASHED_BYTES:
        return archive[name], member
    with open(file, "rb") as stream:
        stream.seek(member.header_offset)
        stream.seek(sum(struct.unpack("<26x2H", stream.read(30))), 1)  # Past the member's name.
        np.lib.format.read_magic(stream)
        shape, by_column, dtype = np.lib.format.read_array_header_1_0(stream)
        return np.memmap(file, dtype, "r", stream.tell(), shape, "F" if by_column else "C"), member
