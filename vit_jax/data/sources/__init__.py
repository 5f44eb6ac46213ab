"""Packaged datasets, which have a name and not a path: `tfds:NAME` and `digits`."""

import dataclasses
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax import registry
from vit_jax.cache import digest, file_checksums
from vit_jax.data.examples import Examples, Source
from vit_jax.files import local_path
from vit_jax.messages import InputError

FROM_PYTHON = "python:"  # What a run records in place of the objects that it was given.


def is_packaged(source: str) -> bool:
    return kind_of(source) in registry.PACKAGED_SOURCES


def open_packaged(source: str, archive: str = "") -> Source:
    """Finds a packaged dataset's examples. `archive` is the config's `data.archive`."""
    kind = kind_of(source)
    if archive and kind != "tfds:":
        raise InputError(f"data.archive is for a tfds: source, and not for {source}. Leave it out.")
    splits = registry.find(registry.PACKAGED_SOURCES[kind])(source.removeprefix(kind), archive)
    return {name: identified(examples) for name, examples in splits.items()}


def kind_of(source: str) -> str:
    """Returns a source's name up to and with its first colon."""
    return "".join(source.partition(":")[:2])


def is_files(source: Any) -> bool:
    """Says whether a source is a path. `FILE.py:name` starts with one."""
    is_text = isinstance(source, str) and source not in ("", FROM_PYTHON, *registry.NAMED_CORPORA)
    return is_text and not is_packaged(source)


def name_of_source(source: Any) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else FROM_PYTHON


def absolute_source(source: str, key: str = "data.source") -> str:
    """Returns the same source, named so that it is found from any working directory."""
    return str(local_path(source, key)) if is_files(source) else source


# A source is identified by its content, so that a copy on another disk finds what is cached.


MAX_HASHED_BYTES = 2**30  # The files of a larger source are known by samples of their bytes.
SAMPLES = 32
SAMPLE_BYTES = 4096


def identities_of(files: Sequence[Path]) -> list[str]:
    """Returns a hash of each file."""
    try:
        sizes = [file.stat().st_size for file in files]
        if sum(sizes) <= MAX_HASHED_BYTES:
            return [f"{x:016x}" for x in file_checksums(list(map(str, files))).tolist()]
        return list(map(_hash_of_samples, files, sizes))
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error


def _hash_of_samples(file: Path, size: int) -> str:
    total = hashlib.sha256(str(size).encode())
    with open(file, "rb", buffering=0) as stream:
        for start in np.linspace(0, max(size - SAMPLE_BYTES, 0), SAMPLES, dtype=int).tolist():
            stream.seek(start)
            total.update(stream.read(SAMPLE_BYTES))
    return total.hexdigest()[:16]


def identified(examples: Examples) -> Examples:
    """Gives examples that have no identity one from their stamps and labels, so a change shows."""
    if examples.identities:
        return examples
    stamps = [(id, examples.stamp(id)) for id in examples.ids]
    identity = digest(stamps, examples.labels, examples.class_names)
    return dataclasses.replace(examples, identities=frozenset([identity]))
