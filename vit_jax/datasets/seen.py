"""`seen.safetensors`: the examples and the subjects that a model has been trained on."""

import dataclasses
from pathlib import Path

import numpy as np

from vit_jax import registry
from vit_jax.cache import checksum, digest, recall, remember
from vit_jax.datasets.copies import SKETCH
from vit_jax.datasets.memory import Memory
from vit_jax.tasks import Task
from vit_jax.workdir.metadata import WEIGHTS_FILE, Metadata, Weights, read_arrays, write_arrays
from vit_jax.workdir.splits import SEEN_FILE

PARTS = ("body", "head")


@dataclasses.dataclass(frozen=True)
class Seen:
    """What a model was trained on, with what its starting weights and its teacher were."""

    body: Memory = dataclasses.field(default_factory=Memory)
    head: Memory = dataclasses.field(default_factory=Memory)  # A new head forgets this.

    @property
    def whole(self) -> Memory:
        return self.body | self.head

    @property
    def all(self) -> np.ndarray:
        """The hashes of all the examples."""
        return np.union1d(self.body.hashes, self.head.hashes)

    def after(self, trained: Memory, *, head_only: bool = False) -> "Seen":
        """Returns what the model has seen once it is trained on these examples too."""
        return Seen(self.body, trained) if head_only else Seen(self.whole | trained)

    def settled(self) -> "Seen":
        return Seen(self.body.settled(), self.head.settled())

    def write(self, folder: Path) -> None:
        write_arrays(folder / SEEN_FILE, self._arrays())

    def export(self, folder: Path) -> None:
        """Writes what may be passed on. The rest stays in this machine's cache."""
        public = Seen(self.body.for_export(), self.head.for_export())
        public.write(folder)
        remember(_cache_key(public._arrays(), Metadata.read(folder)), self._arrays())

    def _arrays(self) -> Weights:
        arrays = {}
        for part in PARTS:
            memory = getattr(self, part)
            arrays[part] = memory.hashes
            arrays[f"{part}_lacks"] = np.array([memory.has_gaps, memory.lost_subjects])
            if len(memory.subjects):
                arrays[f"{part}_subjects"] = memory.subjects
            if len(memory.sketches):
                arrays[f"{part}_sketches"] = memory.sketches.view(np.uint8)
        return arrays

    @classmethod
    def of_model(cls, folder: Path | None, metadata: Metadata, task: Task) -> "Seen":
        """Reads a stored model's record. An imported model's training images are not known."""
        if not (folder and metadata.config):
            return cls()
        file = folder / SEEN_FILE
        arrays = read_arrays(file) if file.is_file() else {}
        if (folder / WEIGHTS_FILE).is_file():
            arrays = recall(_cache_key(arrays, metadata)) or arrays
        memories = {part: _memory(arrays, part) for part in PARTS if part in arrays}
        if "body_lacks" not in arrays:
            upgrade = registry.module(registry.UPGRADE)
            memories = upgrade.seen(memories, folder, metadata.as_config(), task)
        return cls(**memories)


def _cache_key(exported: Weights, metadata: Metadata) -> str:
    return digest("seen by", checksum(exported), sorted(metadata.inputs.items()))


def _memory(arrays: Weights, part: str) -> Memory:
    has_gaps, lost_subjects = arrays.get(f"{part}_lacks", np.zeros(2, bool)).tolist()
    return Memory(
        arrays[part],
        arrays.get(f"{part}_subjects", np.zeros(0, np.uint64)),
        arrays.get(f"{part}_sketches", np.zeros(0, np.uint8)).view(SKETCH),
        has_gaps,
        lost_subjects,
    )
