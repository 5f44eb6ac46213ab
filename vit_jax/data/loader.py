"""Which examples make up each step. A batch is a function of the seed and the step, nothing else.

So a run resumes exactly with no iterator to save, and every host knows every other host's batch.
"""

import bisect
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
BATCHES_AHEAD = 3

Batch = dict[str, Any]  # Arrays with a row for each example.
Example = dict[str, Any]


@dataclasses.dataclass(eq=False)
class Sampler:
    """Cuts each epoch into equal batches of at most `batch_size`, and drops no example."""

    labels: np.ndarray
    batch_size: int
    seed: int
    repeats: int = 1
    balance: bool = False  # Draw each label equally often.
    group: bool = False  # Put examples of one label in one batch.
    window: Any = None  # Where examples are read in blocks, this cuts an epoch into batches.

    def __post_init__(self) -> None:
        self.steps_per_epoch = math.ceil(len(self.labels) / self.batch_size)
        self.largest_batch = math.ceil(len(self.labels) / self.steps_per_epoch)
        self.smallest_batch = len(self.labels) // self.steps_per_epoch
        self._epoch = functools.lru_cache(maxsize=4)(self._shuffle)  # Batches are read ahead.

    def rows(self, step: int) -> np.ndarray:
        epoch, index = divmod(step, self.steps_per_epoch)
        rows = self._epoch(epoch)[index]
        # Repeated augmentation (Hoffer et al. 2020): fewer images, each in several versions.
        return np.resize(rows[: math.ceil(len(rows) / self.repeats)], len(rows))

    def examples_in(self, steps: int) -> int:
        epochs, rest = divmod(steps, self.steps_per_epoch)
        return epochs * len(self.labels) + sum(map(len, self._epoch(epochs)[:rest]))

    def _shuffle(self, epoch: int) -> list[np.ndarray]:
        # Only `RandomState` gives the same numbers in every version of NumPy.
        random = np.random.RandomState([self.seed, epoch])
        count = len(self.labels)
        if self.balance:
            weights = 1 / np.bincount(self.labels)[self.labels]
            order = random.choice(count, count, p=weights / weights.sum())
        else:
            order = random.permutation(count)
        if self.window:
            return self.window.batches(order, self.steps_per_epoch, random)
        if not self.group:
            return np.array_split(order, self.steps_per_epoch)
        order = order[np.argsort(self.labels[order], kind="stable")]
        batches = np.array_split(order, self.steps_per_epoch)
        return [batches[index] for index in random.permutation(len(batches))]


@dataclasses.dataclass(frozen=True)
class Loader:
    """Makes each step's batch from the training split, whose examples are dicts."""

    split: Any
    collate: Callable[[list[Example]], Batch]  # The task's.
    sampler: Sampler
    # Where only these rows have labels, each example is one of them, and has the sampled image
    # beside it as `unlabelled_pixels`.
    labelled_rows: np.ndarray | None = None
    sizes: Sequence[Any] = ()  # The resolutions to train at, each for an equal part of the run.
    planned_steps: int = 1  # The length of that run.
    # A function of the loader, the step and the indices, to take the place of `draw`.
    draw_with: Callable[["Loader", int, np.ndarray], Batch] | None = None

    @property
    def streamed(self) -> bool:
        """Whether making a batch means decoding files."""
        return self.split.streamed

    def batch(self, step: int, indices: np.ndarray) -> Batch:
        """Returns these rows of the step's batch. Rows past its end are padding, and masked out."""
        batch = (self.draw_with or Loader.draw)(self, step, indices)
        batch["example_index"] = indices
        batch["example_mask"] = indices < len(self.sampler.rows(step))
        if self.sizes:
            batch["size"] = self.sizes[bisect.bisect(self.first_steps(), step) - 1]
        return batch

    def draw(self, step: int, indices: np.ndarray) -> Batch:
        rows = self.sampler.rows(step)
        wanted = indices % len(rows)
        if self.streamed:  # Decoding is slow, so each host reads only its own rows.
            return self.read(rows, step, wanted)
        # The whole batch is collated, since its longest example may decide the padding.
        return {name: x[wanted] for name, x in self.read(rows, step).items()}

    def read(self, rows: np.ndarray, step: int = 0, wanted: Any = slice(None)) -> Batch:
        """Returns the `wanted` ones among these rows of the split, as a batch."""
        epoch = step // self.sampler.steps_per_epoch
        sources = {"pixels": rows}
        if self.labelled_rows is not None:
            order = _partner_order(len(self.split), self.sampler.seed, epoch)
            partners = self.labelled_rows[order[rows] % len(self.labelled_rows)]
            sources = {"pixels": partners, "unlabelled_pixels": rows}
        row = rows[wanted].astype(np.int32)
        # `visits` goes up by one each time that an example comes round again.
        return self._collated(sources, step, wanted) | {"row": row, "visits": row + epoch}

    def sample(self, rows: np.ndarray) -> Batch:
        """Returns a batch of these rows, for checks and counts. It reads no other example."""
        indices = np.arange(len(rows), dtype=np.int32)
        labelled_rows = None
        if self.labelled_rows is not None:
            rows = np.resize(self.labelled_rows, len(rows))
            labelled_rows = indices
        few = dataclasses.replace(self, split=self.split.take(rows), labelled_rows=labelled_rows)
        return few.read(indices) | {"example_index": indices, "example_mask": indices >= 0}

    def first_steps(self) -> list[int]:
        """Returns the step at which each of the `sizes` begins."""
        parts = max(len(self.sizes), 1)
        return [math.ceil(part * self.planned_steps / parts) for part in range(parts)]

    def _collated(self, sources: dict[str, np.ndarray], step: int, wanted: Any) -> Batch:
        found = {name: self._examples(rows[wanted]) for name, rows in sources.items()}
        return self.collate(paired(found))

    def _examples(self, rows: np.ndarray) -> list[Example]:
        if not self.split.streamed:
            return [self.split[row] for row in rows.tolist()]
        from vit_jax.data.threads import in_parallel

        return in_parallel(self.split.__getitem__, rows.tolist())


def paired(found: dict[str, list[Example]]) -> list[Example]:
    """Returns the examples under "pixels", each with its unlabelled partner's pixels, if any."""
    if "unlabelled_pixels" not in found:
        return found["pixels"]
    pairs = zip(found["pixels"], found["unlabelled_pixels"], strict=True)
    return [example | {"unlabelled_pixels": other["pixels"]} for example, other in pairs]


@functools.lru_cache(maxsize=2)
def _partner_order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch, 1]).permutation(count)


def read_batches(read: Callable[[int], T], steps: range, *, streamed: bool) -> Iterator[T]:
    """`read(step)` for each step. When that means decoding files, Grain's threads work ahead."""
    if not streamed or len(steps) < 2:
        return map(read, steps)
    import grain

    options = grain.ReadOptions(num_threads=BATCHES_AHEAD, prefetch_buffer_size=BATCHES_AHEAD)
    return iter(grain.MapDataset.source(steps).map(read).to_iter_dataset(options))
