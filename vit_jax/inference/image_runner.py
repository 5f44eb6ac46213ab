"""An image model's forward pass over pixels that already have its size, on every device."""

from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from vit_jax.config import default_config
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.data.splits import Split
from vit_jax.inference.inputs import FittedImages
from vit_jax.messages import InputError
from vit_jax.runtime.forward import Forward
from vit_jax.runtime.micro_batch import cpu_micro_batch
from vit_jax.runtime.placement import Placement
from vit_jax.workdir.metadata import Weights

Pixels = Split | FittedImages | np.ndarray  # The last is uint8 [images, rows, columns, 3].


class ImageRunner:
    def __init__(self, module: nn.Module, weights: Weights, preprocessing: Preprocessing) -> None:
        size = sum(array.nbytes for array in weights.values())
        micro_batch = cpu_micro_batch(module, preprocessing.size)
        placement = Placement.choose(default_config().runtime, micro_batch, size)
        self._placed = placement.put_weights(unflatten_dict(weights, sep="/"))

        def apply(variables: Any, pixels: jax.Array, **options: Any) -> Any:
            return module.apply(variables, preprocessing.normalize(pixels), train=False, **options)

        def features(variables: Any, pixels: jax.Array) -> jax.Array:
            _, sown = apply(variables, pixels, mutable="outputs")
            if "features" not in sown.get("outputs", {}):
                raise InputError('For embed, a module must self.sow("outputs", "features", x).')
            return sown["outputs"]["features"][0]

        self._logits, self._features = Forward(apply, placement), Forward(features, placement)

    def logits(self, pixels: Pixels, title: str | None = None) -> np.ndarray:
        """A model with no head gives its features."""
        return self._run(self._logits, pixels, title)

    def features(self, pixels: Pixels, title: str | None = None) -> np.ndarray:
        return self._run(self._features, pixels, title)

    def _run(self, forward: Forward, pixels: Pixels, title: str | None) -> np.ndarray:
        if isinstance(pixels, Split):
            return forward(
                self._placed, pixels.pixels, len(pixels), streamed=pixels.streamed, title=title
            )
        return forward(self._placed, pixels.__getitem__, len(pixels), title=title)
