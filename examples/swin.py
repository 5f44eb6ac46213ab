"""A hierarchical model after Swin (Liu et al. 2021, arXiv:2103.14030): windows, and merged patches.

python main.py --config=quickstart --workdir=/tmp/swin --config.model.name=examples/swin.py:Swin
python main.py explain /tmp/swin digit.png --code=examples/swin.py --out=swin.html
"""

import functools

import flax.linen as nn
from jax import Array

from vit_jax.models import Attention, EncoderBlock, Windows


class WindowBlock(nn.Module):
    """A block on maps, [batch, rows, columns, width], whose shape tells the tools its grid."""

    num_heads: int
    window: int
    shift: int

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        batch, rows, columns, width = x.shape
        # Depthwise convolutions tell each token of its neighbours, in place of Swin's learned bias.
        x = x + nn.Conv(width, (3, 3), feature_group_count=width, name="neighbours")(x)
        windows = Windows(self.window, (rows, columns), shift=self.shift)
        attention = functools.partial(Attention, windows=windows)
        block = EncoderBlock(self.num_heads, attention_cls=attention, name="encoder")
        return block(x.reshape(batch, rows * columns, width), train=train).reshape(x.shape)


class Swin(nn.Module):
    """Each stage has a quarter of the tokens of the one before, at twice the width."""

    num_classes: int
    first_patch: int = 2
    first_width: int = 32
    stages: tuple[int, ...] = (2, 2)  # The number of blocks in each stage.
    heads: int = 2
    window_side: int = 2

    @nn.compact
    def __call__(self, images: Array, *, train: bool) -> Array:
        x = images
        count = 0  # Of the blocks so far.
        for stage, blocks in enumerate(self.stages):
            # Cutting pixels into patches and merging 2x2 tokens are the same operation.
            size = (2, 2) if stage else (self.first_patch, self.first_patch)
            x = nn.Conv(self.first_width * 2**stage, size, strides=size, name=f"merge_{stage}")(x)
            for index in range(blocks):
                # Every other block's windows straddle the borders of the last one's.
                shift = index % 2 * (self.window_side // 2)
                block = WindowBlock(self.heads, self.window_side, shift, name=f"block_{count}")
                x = block(x, train=train)
                count += 1
        features = nn.LayerNorm(name="norm")(x).mean(axis=(1, 2))
        return nn.Dense(self.num_classes, name="head")(features)
