"""SimCLR (Chen et al. 2020, arXiv:2002.05709): find an image's other view among the whole batch.

Each image is cropped and recoloured twice. The two views share little but the image's content, so
features that match them must describe that content.
"""

from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.messages import InputError
from vit_jax.pretraining.task import Pretraining
from vit_jax.tasks.task import Augment


class Projection(nn.Module):
    """The projection head (section 4.2).

    The loss rewards outputs that ignore colour and position. These layers learn to drop both, so
    the features before them can keep that information.
    """

    hidden: int
    outputs: int

    @nn.compact
    def __call__(self, features: Float[Array, "batch features"]) -> Float[Array, "batch outputs"]:
        x = nn.relu(nn.Dense(self.hidden, name="hidden")(features))
        return nn.Dense(self.outputs, name="project")(x)


class Simclr(Pretraining):
    whole_batch = True
    temperature: float = 0.5  # The loss's temperature. A lower one stresses hard negatives.
    hidden: int = 512  # The size of the projection head's hidden layer.
    projection: int = 128  # The size of the vectors that the loss compares.
    limits: ClassVar = {"temperature": (0.01, 10), "hidden": (1, 2**16), "projection": (2, 2**16)}

    def helper(self, model: nn.Module, size: tuple[int, int]) -> nn.Module:
        return Projection(self.hidden, self.projection)

    def views(self, batch: dict[str, Any], augment: Augment) -> dict[str, Any]:
        first, _ = augment(batch["pixels"], batch["targets"], 0)
        second, _ = augment(batch["pixels"], batch["targets"], 1)
        return {"pixels": first, "second_pixels": second, "targets": batch["targets"]}

    def forward(self, model: Any, batch: dict[str, Any]) -> Any:
        features = [model(batch[view], train=True) for view in ("images", "second_images")]
        if not features[0].shape[-1]:
            raise InputError("For simclr, a model with num_classes=0 must return its features.")
        return tuple(map(batch["helper"], features))

    def loss(self, outputs: Any, targets: jax.Array) -> dict[str, jax.Array]:
        """The NT-Xent loss of equation 1: each view must pick its partner from all other views."""
        z = jnp.concatenate(outputs)  # [2 x batch, projection]
        z = z * jax.lax.rsqrt((z * z).sum(axis=-1, keepdims=True) + 1e-12)
        scores = jnp.where(jnp.eye(len(z), dtype=bool), -1e30, z @ z.T / self.temperature)
        views = jnp.arange(len(z))
        partners = jnp.roll(views, len(z) // 2)
        each_view = {
            "loss": -jax.nn.log_softmax(scores)[views, partners],
            "match_accuracy": scores.argmax(axis=-1) == partners,
        }
        return {name: x.reshape(2, -1).mean(axis=0) for name, x in each_view.items()}

    def pictures(self, outputs: Any, batch: dict[str, Any]) -> dict[str, jax.Array]:
        return {"One view": batch["images"], "The other view": batch["second_images"]}
