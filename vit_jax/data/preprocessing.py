"""From an image of any size to the numbers that a model was trained on."""

import dataclasses
from typing import TYPE_CHECKING, Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped, UInt8
from PIL import Image

from vit_jax.data.decoding import DecodeOptions, decoded

if TYPE_CHECKING:
    from vit_jax.data.bands import AnyImage


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """How a model's images are resized (`fit`, on the host) and normalised (on the device)."""

    size: tuple[int, int]  # The rows and columns of the model's input.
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
        """The number of channels, and the kind of their values."""
        return len(self.mean), self.values

    @property
    def dtype(self) -> type:
        return np.float32 if self.values else np.uint8

    @property
    def reading(self) -> dict[str, Any]:
        """The fields of a `DecodeOptions` that gives `fit` all that it needs."""
        return {
            "bit_depth": self.bit_depth,
            "check_depth": True,
            "side": round(max(self.size) / self.crop_fraction),
            "first_page": self.first_page,
            "channels": len(self.mean) if self.values else 0,
            "values": self.values,
        }

    @property
    def geometry(self) -> Self:
        """A copy with only what `fit` depends on, so that models can share cached pixels."""
        plain = (0.5,) * len(self.mean)
        return dataclasses.replace(self, mean=plain, std=plain, bit_depth=0)

    def fit(self, image: "AnyImage") -> Shaped[np.ndarray, "rows columns channels"]:
        """Returns a Pillow image or `Bands` as pixels of the model's `shape`."""
        rows, columns = self.size
        if isinstance(image, Image.Image) and (self.values or image.mode != "RGB"):
            image = decoded(image, DecodeOptions(**self.reading))  # Such as grey, or transparent.
        if image.size == (columns, rows) and self.crop_fraction == 1 and not any(self.trim):
            return np.asarray(image) if isinstance(image, Image.Image) else image.values
        from vit_jax.data.resizing import resized

        if isinstance(image, Image.Image):
            return np.asarray(resized(image, self))[:rows, :columns]
        return image.by_channel(lambda plane: resized(plane, self))[:rows, :columns]

    def normalize(
        self, pixels: Shaped[Array, "batch rows columns channels"]
    ) -> Float[Array, "batch rows columns channels"]:
        """Turns what `fit` gives, which for RGB is between 0 and 255, into the model's input."""
        mean = jnp.array(self.mean).reshape(1, 1, 1, -1)
        std = jnp.array(self.std).reshape(1, 1, 1, -1)
        return (pixels.astype(jnp.float32) / 255 - mean) / std

    def unnormalize(self, images: Any) -> Any:
        """Reverses `normalize`."""
        mean = np.array(self.mean, np.float32).reshape(1, 1, 1, -1)
        std = np.array(self.std, np.float32).reshape(1, 1, 1, -1)
        return (images * std + mean) * 255

    def shown(self, pixels: np.ndarray) -> UInt8[np.ndarray, "*batch rows columns 3"]:
        """Returns fitted pixels as RGB, to draw."""
        if self.values:
            from vit_jax.data.bands import in_false_colour

            return in_false_colour((pixels / 255 - self.mean) / self.std)
        return np.rint(pixels).clip(0, 255).astype(np.uint8)

    def noise(self, count: int, seed: int = 0) -> np.ndarray:
        """Returns random pixels like those of `fit`, for checks."""
        levels = np.random.RandomState(seed).randint(256, size=(count, *self.shape))
        pixels = self.unnormalize(levels / 64 - 2) if self.values else levels
        return pixels.astype(self.dtype)

    def measured_on(self, pixels: Shaped[np.ndarray, "batch rows columns channels"]) -> Self:
        """Returns a copy that normalises these pixels to mean 0 and standard deviation 1."""
        if self.values:
            values = pixels.reshape(-1, pixels.shape[-1]).astype(float) / 255
            mean = values.mean(axis=0)
            std = values.std(axis=0)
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
