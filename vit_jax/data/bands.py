"""Images that are not RGB: any number of channels, with their values as they are stored."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, BinaryIO, Self

import numpy as np
from PIL import Image

from vit_jax.data.rgb import check_size, to_rgb, upright
from vit_jax.messages import UnreadableImage

if TYPE_CHECKING:
    from vit_jax.data.decoding import DecodeOptions

ANY_CHANNELS = -1
KINDS = {
    "uint8": "integers from 0 to 255",
    "integer": "integers of over 8 bits",
    "unit": "floats from 0 to 1",
    "float": "floats",
}


@dataclasses.dataclass(frozen=True)
class Bands:
    """An image of any channels, with the few methods of a Pillow image that our code uses."""

    values: np.ndarray  # float32 [rows, columns, channels]
    kind: str  # One of KINDS.
    layout: str = "array"  # Or how a file has it: "samples", "alpha", "pages" or "colour pages".
    info: dict[str, Any] = dataclasses.field(default_factory=dict)
    stored: np.ndarray | None = None  # The file's own values, if missing ones were filled in.

    @classmethod
    def of(cls, array: np.ndarray, channels: int, layout: str = "array") -> Self:
        """Takes [rows, columns] or [rows, columns, channels]. The channels may come first."""
        array = array[..., None] if array.ndim == 2 else array
        if array.ndim != 3 or not array.size or array.dtype.kind not in "biuf":
            raise UnreadableImage(f"a {array.dtype} array of shape {array.shape} is not an image")
        first, second, last = array.shape
        if first == channels != last:
            array = np.moveaxis(array, 0, -1)
        elif channels == ANY_CHANNELS and layout == "array" and first < last and first != second:
            raise UnreadableImage(
                f"an array of shape {array.shape} may have {first} channels or {last}; say which, "
                "with --config.data.channels=N"
            )
        if channels not in (ANY_CHANNELS, array.shape[2]):
            raise UnreadableImage(f"it has {array.shape[2]} channel(s), and not {channels}")
        values = np.ascontiguousarray(array, np.float32)
        if not np.isfinite(values).all():
            raise UnreadableImage("some of its values are NaN or infinite; fill them in")
        if array.dtype.kind == "f":
            is_unit = 0 <= values.min() <= values.max() <= 1
            return cls(values, "unit" if is_unit else "float", layout)
        # NumPy's default integer says nothing of the depth.
        is_small = array.itemsize == 1 or (array.itemsize == 8 and values.max() <= 255)
        return cls(values, "uint8" if is_small and values.min() >= 0 else "integer", layout)

    def as_kind(self, kind: str) -> Self:
        """Returns the values on the scale that a model was trained on, if that is beyond doubt."""
        if kind in ("", self.kind) or not self.values.any():
            return self
        if {kind, self.kind} == {"uint8", "unit"}:
            scaled = self.values * 255 if kind == "uint8" else self.values / 255
            return dataclasses.replace(self, values=scaled, kind=kind)
        low = self.values.min()
        high = self.values.max()
        fits = {
            "uint8": 0 <= low <= high <= 255,
            "integer": self.kind == "float",
            "unit": self.kind == "float" and high < 16,  # A reflectance may be a little over 1.
            "float": self.kind != "uint8",
        }
        if not fits[kind]:
            raise UnreadableImage(
                f"it has {KINDS[self.kind]} ({low:g} to {high:g}), and the training images have "
                f"{KINDS[kind]}"
            )
        return self

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def width(self) -> int:
        return self.values.shape[1]

    @property
    def height(self) -> int:
        return self.values.shape[0]

    def tobytes(self) -> bytes:
        """Returns the bytes to hash, which do not depend on how missing values are filled in."""
        return np.asarray(self.values if self.stored is None else self.stored, np.float32).tobytes()

    def by_channel(self, change: Callable[[Image.Image], Any]) -> np.ndarray:
        """Applies a geometric change to one channel at a time, which is how Pillow takes floats."""
        planes = np.ascontiguousarray(np.moveaxis(self.values, -1, 0))
        return np.stack([np.asarray(change(Image.fromarray(plane))) for plane in planes], axis=-1)

    def convert(self, mode: str) -> Image.Image:
        return Image.fromarray(in_false_colour(self.values)).convert(mode)


AnyImage = Image.Image | Bands


def to_bands(image: Image.Image, reading: "DecodeOptions", stream: BinaryIO | None) -> Bands:
    """Returns an ordinary image's channels as numbers. For one channel, the image is made grey."""
    check_size(image)
    is_deep_grey = image.mode.startswith(("I", "F"))
    is_colour = reading.channels in (1, 3, ANY_CHANNELS) or image.mode == "P"
    if is_colour and not is_deep_grey:
        image = to_rgb(image, reading, stream).convert("L" if reading.channels == 1 else "RGB")
    array = np.asarray(upright(image))
    return Bands.of(array, reading.channels, "samples").as_kind(reading.values)


def in_false_colour(values: np.ndarray) -> np.ndarray:
    """Returns RGB to look at: the means of three groups of channels, stretched to their range."""
    values = np.repeat(values, 3, axis=-1) if values.shape[-1] < 3 else values
    colours = np.stack([x.mean(axis=-1) for x in np.array_split(values, 3, axis=-1)], axis=-1)
    return np.rint((colours - colours.min()) / (np.ptp(colours) or 1) * 255).astype(np.uint8)
