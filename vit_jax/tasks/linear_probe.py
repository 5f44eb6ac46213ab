"""A linear head on a frozen model. Each picture goes through that model only once."""

import dataclasses
import functools
import time
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from vit_jax.cache import Arrays, cached_arrays, checksum, digest
from vit_jax.data.splits import ImageData, Split
from vit_jax.inference.image_runner import ImageRunner
from vit_jax.runtime.placement import Placement
from vit_jax.tasks.classification import Classification
from vit_jax.tasks.starts import HEADS, Pretrained
from vit_jax.tasks.task import Batch, Metrics, Variables


class LinearProbe(Classification):
    """Its state is the whole model with only the head trained, so its workdir is ordinary."""

    def __init__(self, config: ConfigDict, data: ImageData, start: Pretrained) -> None:
        super().__init__(config, data, start)
        self.weights = start.weights
        self.streamed, self.cpu_micro_batch = False, self.largest_batch

    def rate_scale(self, name: str) -> float:
        return float(name.startswith("params/head/"))

    def prepare(self, placement: Placement) -> None:
        weights = {name: x for name, x in self.weights.items() if not name.startswith(HEADS)}
        spec = self.metadata.model | {"num_classes": 0}
        model = digest(checksum(weights), spec, dataclasses.astuple(self.preprocessing))

        @functools.cache
        def backbone() -> ImageRunner:
            """Cached features need no weights on the devices."""
            return ImageRunner(self.module, self.weights, self.preprocessing)

        def features(name: str, split: Split) -> np.ndarray:
            key = digest("features", model, split.hashes, jax.default_backend())

            def compute() -> Arrays:
                return {"features": backbone().features(split, f"Features of {name}")}

            # Hosts compute together, so none may skip it because its own cache is warm.
            return (compute() if jax.process_count() > 1 else cached_arrays(key, compute))[
                "features"
            ]

        started = time.perf_counter()
        self.features = {"train": features("train", self.splits["train"])}
        self.loading_seconds += time.perf_counter() - started
        self.features |= {n: features(n, split) for n, split in self.splits.items() if n != "train"}

    def read(self, rows: np.ndarray, step: int) -> Batch:
        return {
            "features": self.features["train"][rows],
            "labels": self.splits["train"].labels[rows],
        }

    def augment(self, key: jax.Array, batch: Batch) -> Batch:
        return batch | {"targets": jax.nn.one_hot(batch["labels"], self.num_classes)}

    def loss(
        self, variables: Variables, inputs: Any, batch: Batch, key: jax.Array
    ) -> tuple[Metrics, Variables]:
        logits = self._head(variables["params"]["head"], batch["features"])
        unchanged = {name: variables[name] for name in variables if name == "batch_stats"}
        return self.metrics(logits, {}, inputs, batch), unchanged

    def split_logits(self, variables: Variables, name: str) -> np.ndarray:
        return self._head(jax.device_get(variables["params"]["head"]), self.features[name])

    def _head(self, head: dict[str, Any], features: Any) -> Any:
        # A distilled model averages this head with its other one, which stays at zero.
        share = 0.5 if getattr(self.module, "distill_token", False) else 1.0
        return share * (features @ head["kernel"] + head["bias"][None])
