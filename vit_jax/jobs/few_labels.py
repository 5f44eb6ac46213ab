"""A task with labels for only some pictures. An epoch shows each picture beside a labelled one."""

import functools

import numpy as np

from vit_jax.data.images.examples import NO_LABEL
from vit_jax.jobs.images import ImageJob
from vit_jax.jobs.job import Batch


class FewLabelsJob(ImageJob):
    def read(self, rows: np.ndarray, step: int) -> Batch:
        train, epoch = self.splits["train"], step // self.sampler.steps_per_epoch
        labelled = np.flatnonzero(train.labels != NO_LABEL)
        partners = labelled[_shuffled(len(train), self.sampler.seed, epoch)[rows] % len(labelled)]
        visits = (rows + epoch).astype(np.int32)
        return super().read(partners, step) | {
            "unlabelled_pixels": train.pixels(rows),
            "visits": visits,
        }


@functools.lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch, 1]).permutation(count)
