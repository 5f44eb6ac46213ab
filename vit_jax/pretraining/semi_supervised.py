"""Semi-supervised learning: the model gives pseudo-labels to the images that have no label.

The model predicts each unlabelled image's class from a weakly augmented view, and is then trained
to give that answer for a strongly augmented view. Only confident pseudo-labels count (FixMatch:
Sohn et al. 2020, arXiv:2001.07685). Mixing such an image with a labelled one is from MixMatch
(Berthelot et al. 2019, arXiv:1905.02249).
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from vit_jax.tasks.classification import Classification
from vit_jax.tasks.task import Augment


class SemiSupervised(Classification):
    """Each row of a batch is a labelled image, and one whose label is not used."""

    labels = "optional"
    threshold: float = 0.8  # The least probability at which a pseudo-label counts.
    temperature: float = 0.5  # A temperature below 1 sharpens the pseudo-labels.
    weight: float = 1.0  # The weight of the unlabelled images' loss. The labelled ones' is 1.
    mixup_alpha: float = 0.0  # The alpha of Mixup. 0: off.
    limits: ClassVar = {
        "threshold": (0, 1),
        "temperature": (0.01, 1),
        "weight": (0, 1000),
        "mixup_alpha": (0, 100),
    }

    def views(self, batch: dict[str, Any], augment: Augment) -> dict[str, Any]:
        strong, _ = augment(batch["unlabelled_pixels"], batch["targets"], 1)
        # The weak view has a new shift and flip in each epoch, so pseudo-labels average over them.
        weak, _ = augment(batch["unlabelled_pixels"], batch["targets"], 2, gently=True)
        more = {"plain_pixels": weak, "changed_pixels": strong, "keys": batch["keys"]}
        return super().views(batch, augment) | more

    def forward(self, model: Any, batch: dict[str, Any]) -> Any:
        # With `train.ema_decay`, the teacher is the weights' moving average. It is steadier than
        # the model, which each step shakes (Tarvainen and Valpola 2017, arXiv:1703.01780).
        teacher = batch["average"]
        weak_logits = jax.lax.stop_gradient(teacher(batch["plain_images"], train=False))
        weak_logits = weak_logits.astype(jnp.float32)
        is_confident = jax.nn.softmax(weak_logits).max(axis=-1) >= self.threshold

        labelled = batch["images"]
        strong = batch["changed_images"]
        mix = jnp.zeros(len(weak_logits))  # Mixup gives each image this fraction of the other.
        if alpha := self.mixup_alpha:
            drawn = jax.vmap(lambda key: jax.random.beta(key, alpha, alpha))(batch["keys"])
            mix = jnp.minimum(drawn, 1 - drawn) * is_confident
        shift = mix[:, None, None, None].astype(strong.dtype) * (strong - labelled)
        labelled_logits = model(labelled + shift, train=True)
        strong_logits = model(strong - shift, train=True)
        pseudo_labels = jax.nn.softmax(weak_logits / self.temperature)
        return labelled_logits, strong_logits, pseudo_labels, is_confident, mix

    def loss(self, outputs: Any, targets: jax.Array) -> dict[str, jax.Array]:
        labelled_logits, strong_logits, pseudo_labels, is_confident, mix = outputs
        shift = mix[:, None] * (pseudo_labels - targets)
        supervised = super().loss(labelled_logits, targets + shift)
        unsupervised = is_confident * super().loss(strong_logits, pseudo_labels - shift)["loss"]
        total = supervised["loss"] + self.weight * unsupervised
        return supervised | {"loss": total, "sure_share": is_confident}

    def pictures(self, outputs: Any, batch: dict[str, Any]) -> dict[str, jax.Array]:
        return {
            "Labelled images, as augmented": batch["images"],
            "Images whose class is guessed": batch["plain_images"],
            "Their views, which must get the same answer": batch["changed_images"],
        }
