"""`splits.json.gz` and `seen.safetensors`: which examples a run has on which side.

While its source is unchanged, a run resumes and is scored on the examples that are listed here. So
a later change to a reader, or to the way that splits are chosen, cannot move an example.
"""

import dataclasses
import gzip
import json
import zlib
from pathlib import Path
from typing import Any, Self

import numpy as np

from vit_jax.cache import digest, file_checksums
from vit_jax.data.examples import Source
from vit_jax.files import write_whole
from vit_jax.messages import InputError
from vit_jax.workdir.metadata import write_arrays

SPLITS_FILE = "splits.json.gz"
SEEN_FILE = "seen.safetensors"


@dataclasses.dataclass(frozen=True)
class StoredSplits:
    contents: str  # A hash of the source's loose files. See `hash_of_files`.
    ids: dict[str, list[str]]  # By split, in order. Paths are relative to the source's folder.
    labels: dict[str, list[int]]
    class_names: list[str]
    columns: dict[str, dict[str, list[Any]]]  # By split: what else is known of each example.
    left_out: dict[str, int]  # How many examples were left out, by the reason.
    identities: list[str]  # Of the sources that have an index.
    scanned: bool  # Whether the training images were all read before the first step.

    @classmethod
    def of(cls, splits: Source, left_out: dict[str, int]) -> Self:
        """Lists the splits of a packaged dataset, which has no loose files."""
        return cls(
            contents=hash_of_files([], []),
            ids={name: list(x.ids) for name, x in splits.items()},
            labels={name: x.labels.tolist() for name, x in splits.items()},
            class_names=list(splits["train"].class_names),
            columns={name: {} for name in splits},
            left_out=left_out,
            identities=sorted({each for x in splits.values() for each in x.identities}),
            scanned=True,
        )

    def encoded(self) -> bytes:
        return gzip.compress(json.dumps(vars(self)).encode(), compresslevel=1, mtime=0)

    @classmethod
    def decoded(cls, data: bytes) -> Self:
        return cls(**json.loads(gzip.decompress(data)))

    def write(self, folder: Path) -> None:
        write_whole(folder / SPLITS_FILE, self.encoded())

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        file = folder / SPLITS_FILE
        try:
            return cls.decoded(file.read_bytes()) if file.is_file() else None
        except (OSError, EOFError, ValueError, TypeError, zlib.error) as error:
            raise InputError(f"{file} is damaged ({error}). Restore it, or delete it.") from error


def hash_of_files(sizes: list[tuple[str, int]], used: list[str]) -> str:
    """Hashes the name and size of each file in a source, and the bytes of those that are used."""
    return digest(sizes, file_checksums(used))[:32]


def write_seen(folder: Path, hashes: np.ndarray) -> None:
    """Records that a model knows the examples with these hashes, and nothing else."""
    nothing_lacking = np.zeros(2, bool)
    arrays = {"body": np.unique(hashes), "body_lacks": nothing_lacking}
    write_arrays(folder / SEEN_FILE, arrays | {"head": hashes[:0], "head_lacks": nothing_lacking})
