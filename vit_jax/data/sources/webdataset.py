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
from vit_jax.data.sources.identity import identities_of
from vit_jax.data.sources.indexed import (
    Shard,
    class_names_beside,
    shards_by_split,
    source_of_shards,
    subject_columns,
)
from vit_jax.data.sources.table import NONE, TableOptions
from vit_jax.data.threads import cores
from vit_jax.messages import InputError, listed, progress_bar

PARALLEL_BYTES = 2**28  # From so many on, the indexing is worth a process on each core.


def open_webdataset(path: Path, kind: str, options: TableOptions) -> Source:
    import joblib

    splits, names = shards_by_split(path, ".tar"), class_names_beside(path)
    fields = options.path_column, options.label_column or "cls", options.group
    identities = dict(zip(splits, identities_of(list(splits)), strict=True))
    keys = {shard: digest("tar index", identities[shard], fields) for shard in splits}
    indexes = {shard: recall(key) for shard, key in keys.items()}
    if new := [shard for shard in splits if indexes[shard] is None]:
        jobs = cores() if sum(map(os.path.getsize, new)) > PARALLEL_BYTES else 1
        made = joblib.Parallel(min(jobs, len(new)), return_as="generator")(
            joblib.delayed(_index)(shard, *fields) for shard in new
        )
        bar = progress_bar(
            made, total=len(new), desc="Indexing", unit=" shards", leave=False, delay=1
        )
        for shard, index in zip(new, bar, strict=True):
            remember(keys[shard], index)
            indexes[shard] = index
    shards = [_shard(x, split, keys[x], indexes[x], names) for x, split in splits.items()]
    for each in shards:
        if kind == "required" and each.split != "test" and set(each.labels) == {""}:
            raise InputError(
                f"{each.name} has no KEY.{fields[1]} beside its images. If another file holds the "
                "labels, give its extension as --config.data.label_column. If this is an archive "
                "of class folders, unpack it."
            )
    return source_of_shards(shards, kind)


def _shard(path: Path, split: str, key: str, index: Any, names: list[str]) -> Shard:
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
            forget(key)
            raise InputError(f"{path} has changed since it was indexed. Restore it, or run again.")
        return decoded(data[image_start - start : image_end - start], reading)

    texts = index["texts"].tolist()
    values = [
        int(x)
        if names and x.lstrip("-").isdecimal()
        else ""
        if x == "-1" and split == "test"
        else x
        for x in texts
    ]
    labels = [values[number] for number in index["labels"].tolist()]
    columns = {name: cells for name, cells in index.items() if name.startswith("subject:")}
    return Shard(str(path), split, key[:16], read, labels, names, columns)


def _index(path: Path, image_field: str, label_field: str, group: str) -> Arrays:
    """Gives where each example lies, its CRC, its label, and any subjects that its JSON names."""
    spans, labels, abouts = [], [], []
    try:
        with open(path, "rb") as file:
            for key, members in itertools.groupby(
                _members(file), lambda x: _key_and_field(x.name)[0]
            ):
                fields = {_key_and_field(x.name)[1]: x for x in members}
                start = min(x.offset_data for x in fields.values())
                end = max(x.offset_data + x.size for x in fields.values())
                file.seek(start)
                data = file.read(end - start)
                parts = {n: data[x.offset_data - start :][: x.size] for n, x in fields.items()}
                images = [
                    n
                    for n in fields
                    if n == image_field
                    or (not image_field and f".{n}".endswith((*EXTENSIONS, ".npy")))
                ]
                if not images and label_field not in fields:  # Such as a README.
                    continue
                if len(images) != 1:
                    raise InputError(
                        f"In {path}, {key} has {len(images)} images among these:{listed(fields)}\n"
                        "An example's files must follow each other. Choose one of several with "
                        "--config.data.path_column."
                    )
                image, about = fields[images[0]], json.loads(parts.get("json", "{}"))
                about = about if isinstance(about, dict) else {}
                spans.append(
                    (
                        start,
                        end,
                        image.offset_data,
                        image.offset_data + image.size,
                        zlib.crc32(data),
                    )
                )
                label = (
                    parts[label_field].decode("utf-8-sig")
                    if label_field in parts
                    else about.get(label_field, "")
                )
                labels.append(
                    "" if label_field == NONE else ";".join(map(str, np.ravel(label))).strip()
                )
                abouts.append(
                    {name: str(about[name]) for name in subject_columns(about, group, path)}
                )
    except InputError:
        raise
    except (tarfile.TarError, OSError, ValueError) as error:
        raise InputError(
            f"{path} is cut short, damaged or compressed ({error}). Copy it again."
        ) from error
    texts, numbers = np.unique(np.array(labels, str), return_inverse=True)
    subjects = {
        f"subject:{name}": np.array([x.get(name, "") for x in abouts])
        for name in set().union(*abouts)
    }
    return {
        "spans": np.array(spans, np.int64).reshape(-1, 5),
        "texts": texts,
        "labels": numbers,
    } | subjects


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
