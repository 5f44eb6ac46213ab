"""A loader that cuts each example's random crops from the whole image, as it decodes it."""

import dataclasses
from typing import Any

import numpy as np

from vit_jax.data.crops import RandomCrop
from vit_jax.data.loader import Batch, Example, Loader, paired
from vit_jax.data.threads import in_parallel


@dataclasses.dataclass(frozen=True, kw_only=True)
class CroppingLoader(Loader):
    """Adds `crops` to each batch, by the name of the pixels and the number of the view."""

    crop: RandomCrop
    views: dict[str, list[int]]  # The views to crop, by the name of their pixels.
    also_fitted: frozenset[str]  # These pixels are also needed as evaluation would see them.

    @property
    def streamed(self) -> bool:
        return True

    def _collated(self, sources: dict[str, np.ndarray], step: int, wanted: Any) -> Batch:
        random = np.random.RandomState([self.sampler.seed, step, 2])
        found = {name: self._cropped(name, rows, wanted, random) for name, rows in sources.items()}
        examples = paired(found)
        crops: Batch = {}
        for name, views in self.views.items():
            for number, view in enumerate(views):
                cuts = [example["crops"][number] for example in found[name]]
                if cuts[0] is examples[0][name]:  # The batch has this crop under `name` already.
                    crops[f"{name} {view}"] = None
                else:
                    cropped = [x | {name: cut} for x, cut in zip(examples, cuts, strict=True)]
                    crops[f"{name} {view}"] = self.collate(cropped)[name]
        return self.collate(examples) | {"crops": crops}

    def _cropped(
        self, name: str, rows: np.ndarray, wanted: Any, random: np.random.RandomState
    ) -> list[Example]:
        if name not in self.views:
            return self._examples(rows[wanted])
        # Numbers are drawn for the whole batch, so that a crop does not depend on who cuts it.
        draws = random.random_sample((len(rows), len(self.views[name]), 4))[wanted].tolist()
        is_fitted = name in self.also_fitted

        def crop_one(pair: tuple[int, Any]) -> Example:
            row, its_draws = pair
            return self.crop.example(self.split, row, its_draws, is_fitted)

        pairs = list(zip(rows[wanted].tolist(), draws, strict=True))
        return in_parallel(crop_one, pairs)
