"""Identifies a source by its content, so that a copy on another disk finds what is cached."""

import dataclasses
import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vit_jax.cache import digest, file_checksums
from vit_jax.data.examples import Examples
from vit_jax.messages import InputError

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
