"""A class for every pixel, from the patch tokens of any backbone.

A token knows well what its patch shows, but only roughly where in the patch each thing is. The
pixels know where the edges are, but not what they are edges of. The head brings the two together.
"""

import functools
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.models.backbone import largest_grid
from vit_jax.models.conventions import is_block

Maps = Float[Array, "batch rows columns channels"]
Logits = Float[Array, "batch new_rows new_columns classes"]
DROPOUT = 0.2  # The head drops whole channels, which matters when there are few masks.


class Segmenter(nn.Module):
    """Maps normalised images to logits, at about half of their resolution."""

    backbone: nn.Module
    num_classes: int
    layers: int = 4  # How many of the backbone's blocks are read, evenly spaced up to the last.
    hidden: int = 128
    detail: int = 16  # How many numbers describe each cell of pixels.
    labels_each_pixel: ClassVar = True
    wraps_backbone: ClassVar = True  # See `models/wrapped.py`.

    @nn.compact
    def __call__(self, images: Maps, *, train: bool) -> Logits:
        maps = feature_maps(self.backbone, images, train=train)
        maps = maps[:: -max(len(maps) // self.layers, 1)][: self.layers]
        grid = maps[-1].shape[1:3]  # The list runs backwards, and the earliest map is the finest.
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

    @nn.nowrap
    def head_alone(self, image: tuple[int, ...], grid: tuple[int, ...]) -> "HeadAlone":
        return HeadAlone(self.head_for(image, grid, parent=None))


class HeadAlone(nn.Module):
    """The head, for training on cached maps. Its parameters have the same names as in the model."""

    head: "SegmentationHead"

    def __call__(self, maps: Maps, *, train: bool) -> Logits:
        return self.head(maps, train=train)

    @nn.nowrap
    def pooled(self, maps: Any) -> Any:
        """Returns the mean of one image's features, without the pixels that come before them."""
        pixel_values = self.head.side**2 * self.head.channels
        return maps[..., pixel_values:].mean((0, 1), dtype="float32")


class SegmentationHead(nn.Module):
    """Each token gives its patch's logits, and also a small linear classifier for its own pixels.

    That classifier can say, for one patch, "the dark upright streak here is a pole".
    """

    num_classes: int
    hidden: int
    detail: int
    side: int  # A patch's side, in pixels.
    channels: int  # The image's number of channels.

    @nn.compact
    def __call__(self, x: Maps, *, train: bool) -> Logits:
        pixels, features = jnp.split(x, [self.side**2 * self.channels], axis=-1)
        features = nn.Dropout(DROPOUT, broadcast_dims=(1, 2))(features, deterministic=not train)
        tokens = nn.gelu(nn.Dense(self.hidden, name="hidden")(features))

        # Describe each cell of 2x2 pixels by how it differs from its patch, and by where it lies.
        cell = 1 if self.side % 2 else 2
        count = self.side // cell  # Cells along a patch's side.
        grid = x.shape[:3]
        cells = nn.Dense(self.detail, name="cells")(patches_of(pixels_of(pixels, self.side), cell))
        cells = nn.gelu(nn.Conv(self.detail, (3, 3), name="edges")(nn.gelu(cells)))
        cells = patches_of(cells, count).reshape(*grid, count**2, self.detail)
        positions = self.param(
            "positions", nn.initializers.normal(0.3), (1, 1, 1, *cells.shape[3:])
        )
        cells = cells - cells.mean(axis=3, keepdims=True) + positions

        from_zero = functools.partial(nn.Dense, kernel_init=nn.initializers.zeros)
        coarse = from_zero(self.num_classes, name="coarse")(tokens)
        weights = from_zero(self.detail * self.num_classes, name="classifiers")(tokens)
        fine = cells @ weights.reshape(*grid, self.detail, self.num_classes)
        fine = pixels_of(fine.reshape(*grid, count**2 * self.num_classes), count)
        return resized(coarse, fine.shape[1:3]) + fine


def feature_maps(module: Any, images: jax.Array, *, train: bool) -> list[jax.Array]:
    """Runs a model inside another, and returns each block's output as a map.

    For a model without blocks, the one map is the last that any of its layers gives. The model's
    head is not run.
    """
    blocks: dict[tuple[str, ...], jax.Array] = {}
    others: list[jax.Array] = []

    def record(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        is_call = context.method_name == "__call__"
        if is_call and layer.path == (*module.path, "head"):
            return args[0]
        output = method(*args, **kwargs)
        if is_call and is_block(layer):
            for inner in [path for path in blocks if path[: len(layer.path)] == layer.path]:
                del blocks[inner]
            blocks[layer.path] = output
        elif is_call and getattr(output, "ndim", 0) > 2:
            others.append(output)
        return output

    with nn.intercept_methods(record):
        module(images, train=train)
    return [_on_grid(x, module, images.shape[1:3]) for x in [*blocks.values()] or others[-1:]]


def _on_grid(x: jax.Array, module: Any, image_size: Any) -> jax.Array:
    """Returns the patch tokens as [batch, rows, columns, width]."""
    if x.ndim == 4:
        return x
    end = x.shape[1] - getattr(module, "registers", 0)
    if hasattr(module, "patch_grid"):
        rows, columns = module.patch_grid(image_size)
    else:
        rows, columns = largest_grid(image_size, end) or (1, 1)
    if end < rows * columns:
        raise ValueError("A segmenter needs a token for every patch, and this model drops some.")
    return x[:, end - rows * columns : end].reshape(x.shape[0], rows, columns, x.shape[-1])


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
    if x.shape[1:3] == size:
        return x
    return jax.image.resize(x, (x.shape[0], *size, x.shape[3]), "bilinear")
