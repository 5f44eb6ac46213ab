"""A linear head on a frozen model. Each picture goes through that model only once.

The model is still called whole, with the stored features put in at its head. So an edit anywhere
in it takes effect, and what comes before the head, which nothing then reads, is never computed.
"""

import dataclasses
import functools
import re
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.interpreters.partial_eval import dce_jaxpr

from vit_jax.cache import Arrays, cached_arrays, checksum, digest
from vit_jax.data.images.splits import DECODER, Split
from vit_jax.inference.heads import HEADS, at_the_head
from vit_jax.inference.image_runner import ImageRunner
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
        self._backbone = self._describe_backbone()

    def rate_scale(self, name: str) -> float:
        return float(name.startswith("params/head/"))

    def _describe_backbone(self) -> str:
        """A digest of the operations that lead to the head, which any edit to them changes."""

        def outputs(variables: Variables, pixels: jax.Array, features: Any = None) -> Any:
            with at_the_head(features) as seen:
                images = self.preprocessing.normalize(pixels)
                return self.module.apply(variables, images, train=False), seen[0]

        variables = unflatten_dict(self.weights, sep="/")
        pixels = jax.ShapeDtypeStruct((1, *self.preprocessing.size, 3), "uint8")
        whole, (_, self._feature) = jax.make_jaxpr(outputs, return_shape=True)(variables, pixels)
        fed = jax.make_jaxpr(outputs)(variables, pixels, self._feature)
        if dce_jaxpr(fed.jaxpr, [True, False])[1][-2]:
            raise InputError(
                "A linear probe needs a model whose outputs follow from what its head reads, and "
                "this one's do not. Use --config=finetune."
            )
        operations = re.sub(r" at 0x\w+", "", str(dce_jaxpr(whole.jaxpr, [False, True])[0]))
        return digest(operations, *map(np.asarray, whole.consts))

    def prepare(self, placement: Placement) -> None:
        weights = {name: x for name, x in self.weights.items() if not name.startswith(HEADS)}
        fitting = DECODER, dataclasses.astuple(self.preprocessing)
        model = digest(checksum(weights), self._backbone, fitting)

        @functools.cache
        def backbone() -> ImageRunner:
            """Cached features need no weights on the devices."""
            fast = placement.layers.fast_on is not None
            return ImageRunner(self.module, self.weights, self.preprocessing, fast)

        def features(name: str, split: Split) -> np.ndarray:
            key = digest("features", model, split.hashes, jax.default_backend())

            def compute() -> Arrays:
                return {"features": backbone().head_inputs(split, f"Features of {name}")}

            # Hosts compute together, so none may skip it because its own cache is warm.
            found = compute() if jax.process_count() > 1 else cached_arrays(key, compute)
            return found["features"]

        started = time.perf_counter()
        self.features = {"train": features("train", self.splits["train"])}
        self.loading_seconds += time.perf_counter() - started
        self.features |= {n: features(n, split) for n, split in self.splits.items() if n != "train"}

    def read(self, rows: np.ndarray, step: int) -> Batch:
        targets = self.targets(self.splits["train"].labels[rows])
        return {"features": self.features["train"][rows], "targets": targets}

    def sample_batch(self) -> Batch:
        targets = self.targets(self.splits["train"].labels[[0, 0]])
        return {"features": np.zeros((2, *self._feature.shape[1:]), "f"), "targets": targets}

    def augment(self, key: jax.Array, batch: Batch) -> Batch:
        return batch

    def training_flops(self, variables: Variables, steps: int) -> float:
        head = 2 * variables["params"]["head"]["kernel"].size
        once = self.forward_flops(variables, self.sample_batch()) - head
        return once * len(self.splits["train"]) + 3 * head * self.sampler.examples_in(steps)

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
