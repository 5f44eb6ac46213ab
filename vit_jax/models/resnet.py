"""A small residual CNN (after He et al. 2016): the baseline for the ViT, and a teacher for it.

The CNN has the same stages as a hybrid's stem, so that a comparison of the two shows what
the Transformer changes and nothing else.
"""

import flax.linen as nn
from jaxtyping import Array, Float

from vit_jax.models.stems import ConvStem, Maps


class ResNet(nn.Module):
    """Maps normalised images to class logits: convolutions, a mean over positions, a head."""

    num_classes: int
    stem: ConvStem

    @nn.compact
    def __call__(self, images: Maps, *, train: bool) -> Float[Array, "batch classes"]:
        features = self.stem(images, train=train).mean(axis=(1, 2))
        self.sow("outputs", "features", features)
        return nn.Dense(self.num_classes, name="head")(features) if self.num_classes else features
