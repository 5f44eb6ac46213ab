"""A class for every pixel, from the patch tokens of any backbone.

A token knows well what its patch shows, but only roughly where in the patch each thing is. The
pixels know where the edges are, but not what they are edges of. The head brings the two together.
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.models.backbone import feature_maps

Maps = Float[Array, "batch rows columns channels"]
Logits = Float[Array, "batch new_rows new_columns classes"]
DROPOUT = 0.2  # Of whole channels, which matters when there are few masks.


class Segmenter(nn.Module):
    """Maps normalised images to logits, at about half of their resolution."""

    backbone: nn.Module
    num_classes: int
    layers: int = 4  # How many of the backbone's blocks are read, evenly spaced up to the last.
    hidden: int = 128
    detail: int = 16  # How many numbers describe each cell of pixels.

    @nn.compact
    def __call__(self, images: Maps, *, train: bool) -> Logits:
        maps = feature_maps(self.backbone, images, train=train)
        maps = maps[:: -max(len(maps) // self.layers, 1)][: self.layers]
        grid = maps[-1].shape[1:3]  # The earliest is the finest.
        maps = [resized(nn.standardize(x), grid) for x in maps]
        self.sow("outputs", "features", maps[0].mean(axis=(1, 2)))

        # Each patch's pixels go along with its features, so that one array is all the head needs.
        head = self.head_for(images.shape[1:], grid, name="head")
        pixels = patches_of(resized(images, (grid[0] * head.side, grid[1] * head.side)), head.side)
        return head(jnp.concatenate([pixels, *maps], axis=-1), train=train)

    @nn.nowrap
    def head_for(
        self, image: tuple[int, ...], grid: tuple[int, ...], **place: Any
    ) -> "SegmentationHead":
        side = max(image[0] // grid[0], 1)
        return SegmentationHead(self.num_classes, self.hidden, self.detail, side, image[2], **place)


class SegmentationHead(nn.Module):
    """Each token gives its patch's logits, and also a small linear classifier for its own pixels.

    That classifier can say, for one patch, "the dark upright streak here is a pole".
    """

    num_classes: int
    hidden: int
    detail: int
    side: int  # Of a patch.
    channels: int  # Of the image.

    @nn.compact
    def __call__(self, x: Maps, *, train: bool) -> Logits:
        pixels, features = jnp.split(x, [self.side**2 * self.channels], axis=-1)
        features = nn.Dropout(DROPOUT, broadcast_dims=(1, 2))(features, deterministic=not train)
        tokens = nn.gelu(nn.Dense(self.hidden, name="hidden")(features))

        # Describe each cell of 2x2 pixels by how it differs from its patch, and by where it lies.
        cell = 1 if self.side % 2 else 2
        count, grid = self.side // cell, x.shape[:3]  # Cells along a patch's side.
        cells = nn.Dense(self.detail, name="cells")(patches_of(pixels_of(pixels, self.side), cell))
        cells = nn.gelu(nn.Conv(self.detail, (3, 3), name="edges")(nn.gelu(cells)))
        cells = patches_of(cells, count).reshape(*grid, count**2, self.detail)
        places = self.param("positions", nn.initializers.normal(0.3), (1, 1, 1, *cells.shape[3:]))
        cells = cells - cells.mean(axis=3, keepdims=True) + places

        from_zero = functools.partial(nn.Dense, kernel_init=nn.initializers.zeros)
        coarse = from_zero(self.num_classes, name="coarse")(tokens)
        weights = from_zero(self.detail * self.num_classes, name="classifiers")(tokens)
        fine = cells @ weights.reshape(*grid, self.detail, self.num_classes)
        fine = pixels_of(fine.reshape(*grid, count**2 * self.num_classes), count)
        return resized(coarse, fine.shape[1:3]) + fine


def patches_of(x: Maps, side: int) -> Float[Array, "batch down across values"]:
    batch, rows, columns, channels = x.shape
    x = x.reshape(batch, rows // side, side, columns // side, side * channels).swapaxes(2, 3)
    return x.reshape(batch, rows // side, columns // side, side * side * channels)


def pixels_of(x: Maps, side: int) -> Float[Array, "batch new_rows new_columns values"]:
    """The reverse of `patches_of`."""
    batch, down, across, values = x.shape
    x = x.reshape(batch, down, across, side, values // side).swapaxes(2, 3)
    return x.reshape(batch, down * side, across * side, values // side**2)


def resized(x: Maps, size: tuple[int, ...]) -> Float[Array, "batch new_rows new_columns channels"]:
    return (
        x
        if x.shape[1:3] == size
        else jax.image.resize(x, (x.shape[0], *size, x.shape[3]), "bilinear")
    )
