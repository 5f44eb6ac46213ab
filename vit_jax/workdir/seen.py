"""`seen.safetensors`: the examples that a model has been trained on, by a hash of their content."""

import dataclasses
from pathlib import Path
from typing import Self

import numpy as np

from vit_jax.workdir.metadata import read_arrays, write_arrays

SEEN_FILE = "seen.safetensors"


def _nothing() -> np.ndarray:
    return np.zeros(0, np.uint64)


@dataclasses.dataclass(frozen=True)
class Seen:
    """It includes what the model's own starting weights and teacher were trained on."""

    body: np.ndarray = dataclasses.field(default_factory=_nothing)
    head: np.ndarray = dataclasses.field(default_factory=_nothing)  # A new head forgets these.

    @property
    def all(self) -> np.ndarray:
        return np.union1d(self.body, self.head)

    def after(self, hashes: np.ndarray, *, head_only: bool = False) -> "Seen":
        """Gives what the model has seen once it is trained on these examples too."""
        if head_only:
            return Seen(self.body, np.unique(hashes))
        return Seen(np.union1d(self.all, hashes))

    def write(self, folder: Path) -> None:
        write_arrays(folder / SEEN_FILE, vars(self))

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        return cls(**read_arrays(file)) if (file := folder / SEEN_FILE).is_file() else None
