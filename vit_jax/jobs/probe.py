"""A linear head on a frozen model. Each picture goes through that model only once.

The model is still called whole, with the stored features put in at its head. So an edit anywhere
in it takes effect, and what comes before the head, which nothing then reads, is never computed.
"""

import functools
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.interpreters.partial_eval import dce_jaxpr

from vit_jax.inference.features import cached_features
from vit_jax.inference.heads import at_the_head
from vit_jax.inference.image_runner import ImageRunner, picked, the_head_inputs
from vit_jax.jobs import flops
from vit_jax.jobs.images import ImageJob
from vit_jax.jobs.job import Batch, Variables
from vit_jax.messages import InputError
from vit_jax.parallel.placement import Placement


class ProbeJob(ImageJob):
    """Its state is the whole model with only the head trained, so its workdir is ordinary."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.weights = self.init_inputs
        self.streamed, self.cpu_micro_batch = False, self.sampler.largest_batch
        self._require_separable()

    def rate_scale(self, name: str) -> float:
        return float(name.startswith("params/head/"))

    def _require_separable(self) -> None:
        def outputs(variables: Variables, pixels: jax.Array, features: Any = None) -> Any:
            with at_the_head(features) as seen:
                images = self.preprocessing.normalize(pixels)
                return self.module.apply(variables, images, train=False), seen[0]

        variables = unflatten_dict(self.weights, sep="/")
        pixels = jax.ShapeDtypeStruct((1, *self.preprocessing.size, 3), "uint8")
        _, self._feature = jax.eval_shape(outputs, variables, pixels)
        fed = jax.make_jaxpr(outputs)(variables, pixels, self._feature)
        if dce_jaxpr(fed.jaxpr, [True, False])[1][-2]:
            raise InputError(
                "A linear probe needs a model whose outputs follow from what its head reads, and "
                "this one's do not. Use --config=finetune."
            )

    def prepare(self, placement: Placement) -> None:
        fast, precision = placement.layers.fast_on is not None, self.options.feature_precision
        backbone = ImageRunner(self.module, self.weights, self.preprocessing, fast, precision)
        features, self.features = cached_features(backbone, the_head_inputs), {}
        for name, split in self.splits.items():
            started = time.perf_counter()
            self.features[name] = features(split, f"Features of {name}")
            self.loading_seconds += (time.perf_counter() - started) * (name == "train")

    def read(self, rows: np.ndarray, step: int) -> Batch:
        targets = self.targets(self.splits["train"].labels[rows])
        return {"features": self.features["train"][rows], "targets": targets}

    def sample_batch(self) -> Batch:
        targets = self.targets(self.splits["train"].labels[[0, 0]])
        return {"features": np.zeros((2, *self._feature.shape[1:]), "f"), "targets": targets}

    def augment(self, key: jax.Array, batch: Batch) -> Batch:
        return batch

    def training_flops(self, state: Any, steps: int) -> float:
        features = picked(self.module, self.preprocessing, the_head_inputs)
        pixels = np.zeros((1, *self.preprocessing.size, 3), np.uint8)
        once = flops.product_flops(
            flops.needed(jax.make_jaxpr(features)(state.variables(), pixels))
        )
        head = self.step_flops(state, self.sample_batch() | {"real": np.ones(2, bool)})
        return once * len(self.splits["train"]) + head * self.sampler.examples_in(steps)

    def _blank(self, features: jax.Array) -> jax.Array:
        return jnp.zeros((len(features), *self.preprocessing.size, 3))

    def call(self, model: Any, inputs: Any, batch: Batch) -> Any:
        with at_the_head(batch["features"]):
            return super().call(model, inputs, batch | {"pixels": self._blank(batch["features"])})

    def forward(self, variables: Variables, inputs: Any, batch: Batch, key: jax.Array) -> Any:
        unchanged = {name: variables[name] for name in variables if name == "batch_stats"}
        return super().forward(variables, inputs, batch, key)[0], {}, unchanged

    @functools.cached_property
    def _from_features(self) -> Any:
        def outputs(variables: Variables, features: jax.Array) -> Any:
            with at_the_head(features):
                return self.module.apply(variables, self._blank(features), train=False)

        return jax.jit(outputs)

    def outputs(self, variables: Variables, name: str) -> np.ndarray:
        return np.asarray(self._from_features(variables, self.features[name]))

    def features_of(self, variables: Variables, name: str, rows: np.ndarray) -> np.ndarray:
        return self.features[name][rows]
