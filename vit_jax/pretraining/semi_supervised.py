"""Few labels beside many images without: the model labels those itself.

It guesses each one's class from a barely changed view, which is easy, and must then give the same
answer for a much changed view, which is not. Only guesses that it is sure of count (FixMatch: Sohn
et al. 2020, arXiv:2001.07685). Blending such an image with a labelled one is from MixMatch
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
    threshold: float = 0.8  # The least probability at which a guess counts.
    temperature: float = 0.5  # Below 1, it makes a guess surer than the model was.
    weight: float = 1.0  # Of the guesses' loss, beside the labels'.
    mixup_alpha: float = 0.0  # 0: no blending.
    limits: ClassVar = {
        "threshold": (0, 1),
        "temperature": (0.01, 1),
        "weight": (0, 1000),
        "mixup_alpha": (0, 100),
    }

    def views(self, batch: dict[str, Any], augment: Augment) -> dict[str, Any]:
        changed, _ = augment(batch["unlabelled_pixels"], batch["targets"], 1)
        # Another shift and flip in each epoch: the model learns the mean of its guesses for them.
        plain, _ = augment(batch["unlabelled_pixels"], batch["targets"], 2, gently=True)
        more = {"plain_pixels": plain, "changed_pixels": changed, "keys": batch["keys"]}
        return super().views(batch, augment) | more

    def forward(self, model: Any, batch: dict[str, Any]) -> Any:
        # With `train.ema_decay`, the moving average guesses. It is steadier than the model, whose
        # weights are shaken by each step (Tarvainen and Valpola 2017, arXiv:1703.01780).
        guesser = batch["average"]
        guess = jax.lax.stop_gradient(guesser(batch["plain_images"], train=False)).astype("f")
        sure = jax.nn.softmax(guess).max(axis=-1) >= self.threshold

        labelled, changed = batch["images"], batch["changed_images"]
        blend = jnp.zeros(len(guess))  # Of the other image in each blend.
        if alpha := self.mixup_alpha:
            drawn = jax.vmap(lambda key: jax.random.beta(key, alpha, alpha))(batch["keys"])
            blend = jnp.minimum(drawn, 1 - drawn) * sure
        step = blend[:, None, None, None].astype(changed.dtype) * (changed - labelled)
        logits = model(labelled + step, train=True), model(changed - step, train=True)
        return *logits, jax.nn.softmax(guess / self.temperature), sure, blend

    def loss(self, outputs: Any, targets: jax.Array) -> dict[str, jax.Array]:
        for_labelled, for_changed, guessed, sure, blend = outputs
        step = blend[:, None] * (guessed - targets)
        known = super().loss(for_labelled, targets + step)
        taught = sure * super().loss(for_changed, guessed - step)["loss"]
        return known | {"loss": known["loss"] + self.weight * taught, "sure_share": sure}

    def pictures(self, outputs: Any, batch: dict[str, Any]) -> dict[str, jax.Array]:
        return {
            "Labelled images, as augmented": batch["images"],
            "Images whose class is guessed": batch["plain_images"],
            "Their views, which must get the same answer": batch["changed_images"],
        }
