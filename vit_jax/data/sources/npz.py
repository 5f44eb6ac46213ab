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
from vit_jax.data.examples import UNSPLIT, Source
from vit_jax.data.sources.identity import MAX_HASHED_BYTES
from vit_jax.data.sources.indexed import (
    Shard,
    class_names_beside,
    shards_by_split,
    source_of_shards,
    subject_columns,
    tags_of_marks,
)
from vit_jax.data.sources.names import SPLIT_NAMES
from vit_jax.data.sources.table import NONE, TableOptions
from vit_jax.messages import InputError, cause_of, printable


def open_npz(path: Path, kind: str, options: TableOptions) -> Source:
    shards = []
    for file, split in shards_by_split(path, ".npz").items():
        try:
            with np.load(file) as archive:
                shards += _shards(file, archive, split, class_names_beside(path), kind, options)
        except InputError:
            raise
        except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(
                f"{file} is cut short, damaged or holds Python objects ({cause_of(error)}). Save "
                "it again, as arrays of numbers or text."
            ) from error
    return source_of_shards(shards, kind)


def _shards(
    file: Path,
    archive: np.lib.npyio.NpzFile,
    split: str,
    names: list[str],
    kind: str,
    options: TableOptions,
) -> list[Shard]:
    def missing(name: str, key: str) -> InputError:
        return InputError(
            printable(f"{file} has no array {name!r}. Its arrays are: {', '.join(archive)}.")
            + f"\nName another, with --config.data.{key}=NAME."
        )

    images, labels = options.path_column or "images", options.label_column or "labels"
    prefixes = {f"{name}_": x for name, x in SPLIT_NAMES.items()} | {"": split}
    if not (prefixes := {x: name for x, name in prefixes.items() if x + images in archive}):
        raise missing(images, "path_column")
    if len(prefixes) > 1 and UNSPLIT in prefixes.values():
        prefixes[""] = "train"
    names = list(map(str, archive["class_names"])) if "class_names" in archive else names
    shards = []
    for prefix, split in prefixes.items():
        pixels, member = _mapped(file, archive, prefix + images)
        if prefix + labels in archive:
            found = tags_of_marks(archive[prefix + labels], names, kind, file)
        elif kind == "optional" or labels == NONE or split == "test":
            found = [None] * len(pixels)
        else:
            raise missing(prefix + labels, "label_column")
        if pixels.ndim not in (3, 4) or len(found) != len(pixels):
            raise InputError(
                f"{file} has {len(found):,} labels, and {prefix + images} of shape {pixels.shape}. "
                "That must be [images, rows, columns] or [images, rows, columns, channels]."
            )
        own = [name.removeprefix(prefix) for name in archive if name.startswith(prefix)]
        subjects = {
            f"subject:{x}": archive[prefix + x].astype(str)
            for x in subject_columns(own, options.group, file)
        }
        identity = digest(member.CRC, pixels.shape, pixels.dtype.str, np.array(pixels[0]))[:16]
        read = functools.partial(_read, pixels)
        name = f"{file}:{prefix[:-1]}" if prefix else str(file)
        shards.append(Shard(name, split, identity, read, found, names, subjects))
    return shards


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
