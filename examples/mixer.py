"""An MLP-Mixer (Tolstikhin et al. 2021, arXiv:2105.01601): a ViT with an MLP in attention's place.

python main.py --config=quickstart --workdir=/tmp/mixer --config.model.name=examples/mixer.py:Mixer
python main.py evaluate /tmp/mixer --code=examples/mixer.py
"""

import flax.linen as nn
from jax import Array

from vit_jax.models import Mlp


class Mixer(nn.Module):
    """The run sets `num_classes`. The other fields are config keys: --config.model.depth=8."""

    num_classes: int
    patch_size: int = 4
    width: int = 128
    depth: int = 4
    mlp_ratio: float = 4.0
    token_hidden: int = 64  # The hidden units of the MLP that mixes the patches.

    @nn.compact
    def __call__(self, images: Array, *, train: bool) -> Array:
        patch = (self.patch_size, self.patch_size)
        x = nn.Conv(self.width, patch, strides=patch, name="patches")(images)
        x = x.reshape(x.shape[0], -1, self.width)  # [batch, patches, width]
        for index in range(self.depth):
            # With the axes swapped, the same kind of MLP works across the patches.
            y = nn.LayerNorm(name=f"token_norm_{index}")(x).swapaxes(1, 2)
            y = Mlp(self.token_hidden, name=f"token_mlp_{index}")(y, train=train)
            x = x + y.swapaxes(1, 2)

            y = nn.LayerNorm(name=f"channel_norm_{index}")(x)
            hidden = round(self.width * self.mlp_ratio)
            x = x + Mlp(hidden, name=f"channel_mlp_{index}")(y, train=train)

        # A last layer called "head" lets `embed`, a probe and fine-tuning find the features.
        features = nn.LayerNorm(name="norm")(x).mean(axis=1)
        return nn.Dense(self.num_classes, name="head")(features)
