"""Which examples make up each step. A batch is a function of the seed and the step, nothing else.

So a run resumes exactly with no iterator to save, and every host knows every other host's batch.
"""

import bisect
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from vit_jax.data.blocks import Window
from vit_jax.data.crops import RandomCrop
from vit_jax.data.threads import in_parallel

Batch = dict[str, Any]  # Arrays with a row for each example.


def epoch_random(seed: int, epoch: int) -> np.random.RandomState:
    """Gives an epoch's random numbers. Only `RandomState` is stable across NumPy's versions."""
    return np.random.RandomState([seed, epoch])


@dataclasses.dataclass(eq=False)
class Sampler:
    """Cuts each epoch into equal batches of at most `batch_size`, and drops no example."""

    labels: np.ndarray
    batch_size: int
    seed: int
    repeats: int = 1
    balance: bool = False  # Draw each label equally often.
    group: bool = False  # Put examples of one label in one batch.
    window: Window | None = None  # For examples that are read in blocks.

    def __post_init__(self) -> None:
        self.steps_per_epoch = math.ceil(len(self.labels) / self.batch_size)
        self.largest_batch = math.ceil(len(self.labels) / self.steps_per_epoch)
        self.smallest_batch = len(self.labels) // self.steps_per_epoch
        # The step's own epoch and its candidates', each with the next, which is read ahead.
        self._epoch = functools.lru_cache(maxsize=4)(self._shuffle)

    def rows(self, step: int) -> np.ndarray:
        epoch, index = divmod(step, self.steps_per_epoch)
        rows = self._epoch(epoch)[index]
        # Repeated augmentation (Hoffer et al. 2020): fewer images, each in several versions.
        return np.resize(rows[: math.ceil(len(rows) / self.repeats)], len(rows))

    def examples_in(self, steps: int) -> int:
        epochs, rest = divmod(steps, self.steps_per_epoch)
        return epochs * len(self.labels) + sum(map(len, self._epoch(epochs)[:rest]))

    def _shuffle(self, epoch: int) -> list[np.ndarray]:
        random, count = epoch_random(self.seed, epoch), len(self.labels)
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


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class ImageSize:
    """The resolution to train a batch at. It is static, so each size gets a compiled step."""

    rows: int
    columns: int


@dataclasses.dataclass(frozen=True)
class Cropping:
    """The crops that a task's views ask for, by the name of the pixels, such as "pixels"."""

    crop: RandomCrop
    views: dict[str, list[int]]
    also_fitted: frozenset[str]  # These pixels are also used as evaluation would see them.


@dataclasses.dataclass(frozen=True)
class Loader:
    """Makes each step's batch from the training split, whose examples are dicts."""

    split: Any
    collate: Callable[[list[dict[str, Any]]], Batch]  # The task's.
    sampler: Sampler
    # With these rows given, each example is one of them, and has the sampled image beside it.
    labelled_rows: np.ndarray | None = None
    sizes: Sequence[ImageSize] = ()  # A growing resolution: one for each equal part of
    planned_steps: int = 1  # so many steps.
    cropping: Cropping | None = None
    candidates: int = 1  # For each place in a batch. See `tasks/hard_examples.py`.

    @property
    def streamed(self) -> bool:
        return self.split.streamed or bool(self.cropping)

    def batch(self, step: int, indices: np.ndarray) -> Batch:
        """These rows of the step's batch. Those past its end are copies, which are masked out."""
        draws = range(step * self.candidates, (step + 1) * self.candidates)
        batch, *rivals = (self._drawn(draw, indices) for draw in draws)
        batch |= {"example_index": indices, "example_mask": indices < len(self.sampler.rows(step))}
        if rivals:
            batch["rivals"] = rivals
        if self.sizes:
            batch["size"] = self.sizes[bisect.bisect(self.first_steps(), step) - 1]
        return batch

    def _drawn(self, draw: int, indices: np.ndarray) -> Batch:
        rows = self.sampler.rows(draw)
        wanted = indices % len(rows)
        if self.streamed:  # Decoding is slow, so each host reads only its own rows.
            return self.read(rows, draw, wanted)
        # The whole batch decides how far sentences are padded.
        return {name: x[wanted] for name, x in self.read(rows, draw).items()}

    def read(self, rows: np.ndarray, step: int = 0, wanted: Any = slice(None)) -> Batch:
        epoch, sides = step // self.sampler.steps_per_epoch, {"pixels": rows}
        if self.labelled_rows is not None:
            order = _partner_order(len(self.split), self.sampler.seed, epoch)
            partners = self.labelled_rows[order[rows] % len(self.labelled_rows)]
            sides = {"pixels": partners, "unlabelled_pixels": rows}
        random = np.random.RandomState([self.sampler.seed, step, 2]) if self.cropping else None
        found = {name: self._examples(name, x, wanted, random) for name, x in sides.items()}
        examples = found["pixels"]
        for example, other in zip(examples, found.get("unlabelled_pixels", ()), strict=False):
            example["unlabelled_pixels"] = other["pixels"]

        crops: Batch = {}
        for name, views in self.cropping.views.items() if self.cropping else ():
            for number, view in enumerate(views):
                cuts = [x["crops"][number] for x in found[name]]
                crops[f"{name} {view}"] = None  # The batch may have it under that name already.
                if cuts[0] is not examples[0][name]:
                    cropped = [x | {name: cut} for x, cut in zip(examples, cuts, strict=True)]
                    crops[f"{name} {view}"] = self.collate(cropped)[name]
        row = rows[wanted].astype(np.int32)
        # `visits` goes up by one each time that an example comes round again.
        batch = self.collate(examples) | {"row": row, "visits": row + epoch}
        return batch | {"crops": crops} if self.cropping else batch

    def _examples(
        self, name: str, rows: np.ndarray, wanted: Any, random: Any
    ) -> list[dict[str, Any]]:
        if not (self.cropping and (views := self.cropping.views.get(name))):
            each: Any = in_parallel if self.split.streamed else map
            return list(each(self.split.__getitem__, rows[wanted].tolist()))
        # They are drawn for the whole batch, so that a crop does not depend on which host cuts it.
        draws = random.random_sample((len(rows), len(views), 4))[wanted].tolist()
        crop, fitted = self.cropping.crop, name in self.cropping.also_fitted
        pairs = list(zip(rows[wanted].tolist(), draws, strict=True))
        return in_parallel(lambda pair: self.split.cropped(*pair, crop, fitted), pairs)

    def sample(self, rows: np.ndarray) -> Batch:
        """A batch of these rows, for checks and counts. It reads no other example."""
        alone = None if self.labelled_rows is None else np.arange(len(rows))
        if self.labelled_rows is not None:
            rows = np.resize(self.labelled_rows, len(rows))
        few = dataclasses.replace(self, split=self.split.take(rows), labelled_rows=alone)
        indices = np.arange(len(rows), dtype=np.int32)
        return few.read(indices) | {"example_index": indices, "example_mask": indices >= 0}

    def first_steps(self) -> list[int]:
        """The step at which each of the `sizes` begins."""
        parts = max(len(self.sizes), 1)
        return [-(-part * self.planned_steps // parts) for part in range(parts)]


@functools.lru_cache(maxsize=2)
def _partner_order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch, 1]).permutation(count)
