"""A task's training pass, from plain pixels to outputs. The step runs it; the report shows it."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax

from vit_jax.data.images.augment import Augmentation
from vit_jax.data.images.preprocessing import Preprocessing
from vit_jax.tasks import Task

HELPER = "training_only"  # Under this name, the parameters hold those of the task's helper.
Batch = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class TrainingPass:
    task: Task
    helper: nn.Module | None
    augmentation: Augmentation
    preprocessing: Preprocessing
    precision: str = "float32"

    def views(self, key: jax.Array, batch: Batch) -> Batch:
        """A picture's keys follow from its `place` in the whole batch, whichever device has it."""

        def keys(stream: int) -> jax.Array:
            each = jax.vmap(jax.random.fold_in, (None, 0))(key, batch["place"])
            return jax.vmap(jax.random.fold_in, (0, None))(each, 2**30 + stream) if stream else each

        def augment(pixels: jax.Array, targets: jax.Array, view: int, gently: bool = False) -> Any:
            change = self.augmentation.gentle() if gently else self.augmentation
            return change(keys(view), pixels, targets, batch["visits"] + view)

        return self.task.views(batch | {"keys": keys(-1)}, augment)

    def with_images(self, views: Batch) -> Batch:
        return views | {
            name.replace("pixels", "images"): self.preprocessing.normalize(x).astype(self.precision)
            for name, x in views.items()
            if name.endswith("pixels")
        }

    def inputs(self, model: Any, views: Batch) -> Batch:
        """What the task's `forward` takes. `model` has its weights, and the helper's among them."""
        batch = {"average": model} | self.with_images(views)
        if self.helper is None:
            return batch
        helper = self.helper.bind({"params": model.variables["params"][HELPER]})
        return batch | {"helper": helper}

    def with_helper(self, key: jax.Array, module: nn.Module, variables: Any, views: Batch) -> Any:
        """The model's variables, and first weights for the helper."""
        if self.helper is None:
            return variables

        def run(helper: nn.Module) -> None:
            model = module.bind(variables, rngs={"params": key}, mutable=True)
            self.task.forward(model, self.with_images(views) | {"average": model, "helper": helper})

        params = self.helper.init(key, method=run)["params"]
        return variables | {"params": variables["params"] | {HELPER: params}}
