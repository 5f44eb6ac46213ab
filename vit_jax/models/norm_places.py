"""A ViT whose outer norms are in other places than the paper's, as in many pretrained models.

CLIP (Radford et al. 2021, arXiv:2103.00020) has one more norm, before the blocks. Models that pool
by a mean often apply the last norm to that mean, and not to each token. A few have no last norm.
"""

from typing import ClassVar

import flax.linen as nn
from jaxtyping import Array, Float

from vit_jax.models.blocks import Tokens
from vit_jax.models.options import ViT
from vit_jax.models.vit import Images


class NormPlacesViT(ViT):
    norm_before_blocks: bool = False
    last_norm: str = "tokens"  # What the last norm acts on.

    choices: ClassVar = ViT.choices | {"last_norm": ("tokens", "pooled", "nothing")}

    @nn.compact
    def embed(self, images: Images, *, train: bool) -> Tokens:
        x = super().embed(images, train=train)
        return self.make_norm("first_norm")(x) if self.norm_before_blocks else x

    @nn.compact
    def pooled(self, x: Tokens, *, train: bool) -> Float[Array, "batch features"]:
        features = super().pooled(x, train=train)
        return self.make_norm("pooled_norm")(features) if self.last_norm == "pooled" else features

    @nn.nowrap
    def make_norm(self, name: str) -> nn.Module:
        if name == "norm" and self.last_norm != "tokens":
            return Identity(name=name)
        return super().make_norm(name)


class Identity(nn.Module):
    def __call__(self, x: Array) -> Array:
        return x
