"""From an image of any size to the numbers that a model was trained on."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped, UInt8
from PIL import Image, ImageOps

from vit_jax.data.bands import AnyImage, Bands, by_channel, in_false_colour

MAX_OVERHANG = 8  # An image up to this many times as long as its crop is scaled whole.


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """How a model's images are resized (`fit`, on the host) and normalised (on the device)."""

    size: tuple[int, int]  # Rows, columns.
    resize: str = "crop"  # "crop" keeps the middle, "pad" adds black bars, "squash" distorts.
    crop_fraction: float = 1.0  # Scale to size / crop_fraction first, then keep the middle.
    interpolation: str = "bicubic"
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)  # Of each channel, on a scale from 0 to 1.
    std: tuple[float, ...] = (0.5, 0.5, 0.5)
    bit_depth: int = 0  # Of deep files, which are scaled as they are read. 0: as each declares.
    rounding: str = "transformers"  # Or "timm": whose rules give sizes and offsets in whole pixels.
    trim: tuple[int, int] = (0, 0)  # Rows and columns that are fitted too, and cut from the end.

    first_page: bool = True  # See `DecodeOptions`.
    # Empty for RGB. Otherwise the kind of the channels' values, which `fit` gives as they are.
    values: str = ""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        tuples: dict[str, Any] = {
            name: tuple(value) for name, value in fields.items() if isinstance(value, list)
        }
        return cls(**(fields | tuples))

    @property
    def shape(self) -> tuple[int, int, int]:
        """The rows, columns and channels of what `fit` gives."""
        return *self.size, len(self.mean)

    @property
    def channels(self) -> tuple[int, str]:
        """How many there are, and their kind."""
        return len(self.mean), self.values

    @property
    def dtype(self) -> type:
        return np.float32 if self.values else np.uint8

    @property
    def reading(self) -> dict[str, Any]:
        """The fields of a `DecodeOptions` that gives `fit` all that it needs."""
        side = round(max(self.size) / self.crop_fraction)
        bands = {"channels": len(self.mean) if self.values else 0, "values": self.values}
        return {"bit_depth": self.bit_depth, "side": side, "first_page": self.first_page} | bands

    @property
    def geometry(self) -> Self:
        """A copy with only what `fit` depends on, so that models can share cached pixels."""
        plain = (0.5,) * len(self.mean)
        return dataclasses.replace(self, mean=plain, std=plain, bit_depth=0)

    def in_whole_patches(self, patch_size: int) -> Self:
        """Trims the size to whole patches, as PyTorch does: 384 pixels lose 6 in patches of 14."""
        rows, columns = self.size
        trim = (rows % patch_size, columns % patch_size)
        return dataclasses.replace(self, size=(rows - trim[0], columns - trim[1]), trim=trim)

    def fit(self, image: AnyImage) -> Shaped[np.ndarray, "rows columns channels"]:
        rows, columns = self.size
        whole = rows + self.trim[0], columns + self.trim[1]
        if isinstance(image, Bands) and image.size == (columns, rows) and self.crop_fraction == 1:
            return image.values
        return by_channel(lambda x: self._fit(x, *whole), image)[:rows, :columns]

    def _fit(self, image: Image.Image, rows: int, columns: int) -> np.ndarray:
        if image.size == (columns, rows) and self.crop_fraction == 1:
            return np.asarray(image)
        method = Image.Resampling[self.interpolation.upper()]
        if self.resize == "pad":
            scale = min(columns / image.width, rows / image.height)
            inner = [max(1, round(side * scale)) for side in image.size]
            return np.asarray(ImageOps.pad(image.resize(inner, method), (columns, rows)))
        # Sizes and offsets are rounded as in the library that the weights come from.
        timm = self.rounding == "timm"
        slack = 0 if timm else 1e-6
        width, height = (int(side / self.crop_fraction + slack) for side in (columns, rows))
        if self.resize != "squash" and timm and width != height:
            ratio = min(image.width / width, image.height / height)
            width, height = (round(side / ratio) for side in image.size)
        elif self.resize != "squash":
            scale = max(width / image.width, height / image.height)
            width, height = (int(side * scale + 1e-6) for side in image.size)
        left, top = (round(x / 2) if timm else x // 2 for x in (width - columns, height - rows))
        if max(width / columns, height / rows) <= MAX_OVERHANG:
            whole = image.resize((width, height), method)
            return np.asarray(whole.crop((left, top, left + columns, top + rows)))
        # Only the middle of a long strip is scaled. That rounds differently, and needs no memory.
        across, down = image.width / width, image.height / height
        right = min((left + columns) * across, image.width)
        bottom = min((top + rows) * down, image.height)
        box = (left * across, top * down, right, bottom)
        return np.asarray(image.resize((columns, rows), method, box))

    def normalize(
        self, pixels: Shaped[Array, "batch rows columns channels"]
    ) -> Float[Array, "batch rows columns channels"]:
        """From what `fit` gives, which for RGB is between 0 and 255, to the model's input."""
        mean, std = (jnp.array(values).reshape(1, 1, 1, -1) for values in (self.mean, self.std))
        return (pixels.astype(jnp.float32) / 255 - mean) / std

    def unnormalize(self, images: Any) -> Any:
        """The reverse of `normalize`."""
        mean, std = (
            np.array(values, np.float32).reshape(1, 1, 1, -1) for values in (self.mean, self.std)
        )
        return (images * std + mean) * 255

    def shown(self, pixels: np.ndarray) -> UInt8[np.ndarray, "*batch rows columns 3"]:
        """Gives fitted pixels as RGB, to draw."""
        if self.values:
            return in_false_colour((pixels / 255 - self.mean) / self.std)
        return np.rint(pixels).clip(0, 255).astype(np.uint8)

    def noise(self, count: int, seed: int = 0) -> np.ndarray:
        """Gives random pixels like those of `fit`, for checks."""
        levels = np.random.RandomState(seed).randint(256, size=(count, *self.shape))
        return (self.unnormalize(levels / 64 - 2) if self.values else levels).astype(self.dtype)

    def measured_on(self, pixels: Shaped[np.ndarray, "batch rows columns channels"]) -> Self:
        """Gives a copy that normalises these pixels to mean 0 and standard deviation 1."""
        if self.values:
            values = pixels.reshape(-1, pixels.shape[-1]).astype(float) / 255
            mean, std = values.mean(axis=0), values.std(axis=0)
            std[std == 0] = std.max() or 1
            return dataclasses.replace(self, mean=tuple(mean.tolist()), std=tuple(std.tolist()))
        # Through a histogram: a float32 sum over millions of pixels is off by tens of levels.
        levels = np.arange(256) / 255
        histogram = np.stack([np.bincount(pixels[..., c].ravel(), minlength=256) for c in range(3)])
        histogram = histogram / histogram.sum(axis=1, keepdims=True)
        mean = histogram @ levels
        std = np.sqrt(np.maximum(histogram @ levels**2 - mean**2, 1e-4))
        return dataclasses.replace(
            self, mean=tuple(mean.round(4).tolist()), std=tuple(std.round(4).tolist())
        )
