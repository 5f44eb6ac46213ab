"""WebDataset's tar files, in which an example is `KEY.jpg` beside `KEY.cls`.

A tar has no index. So each is read once, and where its examples lie is kept in the cache. From then
on any example takes one seek, and an epoch is a full shuffle.
"""

import itertools
import json
import os
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from vit_jax.cache import Arrays, digest, forget, recall, remember
from vit_jax.data.decoding import EXTENSIONS, DecodeOptions, decoded
from vit_jax.data.examples import Source
from vit_jax.data.sources import identities_of
from vit_jax.data.threads import cores
from vit_jax.datasets.sources.cells import IMAGE, as_cells, columns_of_records
from vit_jax.datasets.sources.indexed import Shard
from vit_jax.datasets.sources.options import TableOptions
from vit_jax.datasets.sources.shards import ShardWithCells, shards_by_split, source_of_cells
from vit_jax.messages import InputError, listed, progress_bar

PARALLEL_BYTES = 2**28  # From so many on, the indexing is worth a process on each core.
TEXT_FIELDS = ("cls", "txt", "text", "label", "labels", "class", "split")


def open_webdataset(path: Path, kind: str, options: TableOptions) -> Source:
    """Opens tars. An example's text files, and the fields of its JSON, are its columns."""
    splits = shards_by_split(path, ".tar")
    label_field = options.label_column or "cls"
    fields = (options.path_column, label_field, options.group)
    identities = {
        file: digest("tar index", identity, fields)
        for file, identity in zip(splits, identities_of(list(splits)), strict=True)
    }
    indexes = _indexes(identities, options.path_column, label_field)
    shards = [_shard(file, splits[file], identities[file], indexes[file]) for file in splits]
    if kind != "optional" and not any(each.cells for each in shards):
        raise InputError(
            f"{path} has no KEY.{label_field} beside its images. If another file holds the "
            "labels, give its extension as --config.data.label_column. If this is an archive "
            "of class folders, unpack it."
        )
    return source_of_cells(path, shards, kind, options, image_header="KEY", usual_label="cls")


def _cache_key(identity: str) -> str:
    return digest("tar columns", identity)


def _indexes(identities: dict[Path, str], image_field: str, label_field: str) -> dict[Path, Arrays]:
    """Returns each tar's index, from the cache if it is there."""
    import joblib

    indexes = {file: x for file, key in identities.items() if (x := recall(_cache_key(key)))}
    if new := [file for file in identities if file not in indexes]:
        jobs = cores() if sum(map(os.path.getsize, new)) > PARALLEL_BYTES else 1
        made = joblib.Parallel(min(jobs, len(new)), return_as="generator")(
            joblib.delayed(_index)(file, image_field, label_field) for file in new
        )
        bar = progress_bar(
            made, total=len(new), desc="Indexing", unit=" shards", leave=False, delay=1
        )
        for file, index in zip(new, bar, strict=True):
            remember(_cache_key(identities[file]), index)
            indexes[file] = index
    return indexes


def _shard(path: Path, split: str, identity: str, index: Arrays) -> ShardWithCells:
    spans = index["spans"]

    def read(row: int, reading: DecodeOptions) -> Any:
        start, end, image_start, image_end, crc = spans[row].tolist()
        try:
            with open(path, "rb", buffering=0) as file:
                file.seek(start)
                data = file.read(end - start)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        if zlib.crc32(data) != crc:
            forget(_cache_key(identity))
            raise InputError(f"{path} has changed since it was indexed. Restore it, or run again.")
        return decoded(data[image_start - start : image_end - start], reading)

    cells = json.loads(index["cells"].tobytes())
    return ShardWithCells(Shard(str(path), split, identity[:16], read), len(spans), cells)


def _index(path: Path, image_field: str, label_field: str) -> Arrays:
    """Returns where each example lies, with its CRC, and the examples' columns as JSON."""
    spans = []
    records = []
    try:
        with open(path, "rb") as file:
            for key, members in itertools.groupby(
                _members(file), lambda x: _key_and_field(x.name)[0]
            ):
                fields = {_key_and_field(x.name)[1]: x for x in members}
                image = _image_among(fields, image_field, label_field, f"In {path}, {key}")
                if image is None:
                    continue
                start = min(x.offset_data for x in fields.values())
                end = max(x.offset_data + x.size for x in fields.values())
                file.seek(start)
                data = file.read(end - start)
                image_end = image.offset_data + image.size
                spans.append((start, end, image.offset_data, image_end, zlib.crc32(data)))
                contents = {n: data[x.offset_data - start :][: x.size] for n, x in fields.items()}
                records.append(_record(contents, label_field))
    except InputError:
        raise
    except (tarfile.TarError, OSError, ValueError) as error:
        raise InputError(
            f"{path} is cut short, damaged or compressed ({error}). Copy it again."
        ) from error
    cells = json.dumps(as_cells(columns_of_records(records))).encode()
    return {
        "spans": np.array(spans, np.int64).reshape(-1, 5),
        "cells": np.frombuffer(cells, np.uint8),
    }


def _is_image(field: str) -> bool:
    return f".{field}".endswith((*EXTENSIONS, ".npy"))


def _image_among(
    fields: dict[str, tarfile.TarInfo], image_field: str, label_field: str, where: str
) -> tarfile.TarInfo | None:
    """Returns an example's image, or None for a file that is no example, such as a README."""
    if image_field:
        images = [field for field in fields if field == image_field.lower()]
    else:
        images = [field for field in fields if _is_image(field) and field != label_field]
    if len(images) == 1:
        return fields[images[0]]
    if not any(map(_is_image, fields)) and label_field not in fields:
        return None
    raise InputError(
        f"{where} has {len(images)} images among these:{listed(fields)}\nAn example's files must "
        "follow each other. Choose one of several with --config.data.path_column. For masks, "
        "unpack them and use --config=segmentation."
    )


def _record(contents: dict[str, bytes], label_field: str) -> dict[str, Any]:
    """Returns an example's values by their headers, from its files by their extensions."""
    about = json.loads(contents.get("json", "{}"))
    record = about if isinstance(about, dict) else {"json": about}
    for field, content in contents.items():
        if field == label_field and _is_image(field):
            record[field] = IMAGE
        elif field != "json" and field in (*TEXT_FIELDS, label_field.lower()):
            record[field] = content.decode("utf-8-sig", errors="replace")
    return record


def _members(file: BinaryIO) -> Iterator[tarfile.TarInfo]:
    with tarfile.open(fileobj=file, mode="r:") as archive:
        for member in iter(archive.next, None):
            if member.isfile() and not os.path.basename(member.name).startswith("."):
                yield member
        file.seek(archive.offset)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # The library lets that pass.
            raise tarfile.ReadError("it has no end marker")


def _key_and_field(name: str) -> tuple[str, str]:
    """Splits at the first point of the file's own name, as WebDataset does."""
    folder, slash, own = name.rpartition("/")
    stem, _, field = own.partition(".")
    return folder + slash + stem, field.lower()
