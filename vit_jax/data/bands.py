"""Images that are not RGB: any number of channels, with their values as they are stored."""

import dataclasses
from collections.abc import Callable
from typing import Any, BinaryIO, Self

import numpy as np
from PIL import Image

from vit_jax.messages import UnreadableImage

ANY_CHANNELS = -1
MAX_VALUES = 2**29  # In one image: 2 GiB as floats.
KINDS = {
    "uint8": "integers from 0 to 255",
    "integer": "integers of over 8 bits",
    "unit": "floats from 0 to 1",
    "float": "floats",
}


@dataclasses.dataclass(frozen=True)
class Bands:
    """It has the few methods of a Pillow image that the rest of the code uses."""

    values: np.ndarray  # float32 [rows, columns, channels]
    kind: str  # One of KINDS.
    layout: str = "array"  # Or how a file has it: "samples", "alpha", "pages" or "colour pages".
    info: dict[str, Any] = dataclasses.field(default_factory=dict)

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
            return cls(
                values, "unit" if 0 <= values.min() <= values.max() <= 1 else "float", layout
            )
        # NumPy's default integer says nothing of the depth.
        is_small = array.itemsize == 1 or (array.itemsize == 8 and values.max() <= 255)
        return cls(values, "uint8" if is_small and values.min() >= 0 else "integer", layout)

    def as_kind(self, kind: str) -> Self:
        """Gives the values on the scale that a model was trained on, if that is beyond doubt."""
        if kind in ("", self.kind) or not self.values.any():
            return self
        if {kind, self.kind} == {"uint8", "unit"}:
            scaled = self.values * 255 if kind == "uint8" else self.values / 255
            return dataclasses.replace(self, values=scaled, kind=kind)
        low, high = self.values.min(), self.values.max()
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
        return self.values.tobytes()

    def convert(self, mode: str) -> Image.Image:
        return Image.fromarray(in_false_colour(self.values)).convert(mode)


AnyImage = Image.Image | Bands


def by_channel(change: Callable[[Image.Image], Any], image: AnyImage) -> np.ndarray:
    """Applies a geometric change. Pillow takes RGB whole, and floats a plane at a time."""
    if isinstance(image, Image.Image):
        return np.asarray(change(image))
    planes = np.ascontiguousarray(np.moveaxis(image.values, -1, 0))
    return np.stack([np.asarray(change(Image.fromarray(plane))) for plane in planes], axis=-1)


def in_false_colour(values: np.ndarray) -> np.ndarray:
    """Gives RGB to look at: the means of three groups of channels, over the range of all three."""
    values = np.repeat(values, 3, axis=-1) if values.shape[-1] < 3 else values
    colours = np.stack([x.mean(axis=-1) for x in np.array_split(values, 3, axis=-1)], axis=-1)
    return np.rint((colours - colours.min()) / (np.ptp(colours) or 1) * 255).astype(np.uint8)


def read_tiff(stream: BinaryIO, channels: int, first_page: bool) -> Bands:
    """Reads every sample of every page of full size. The smaller pages are previews."""
    import tifffile

    with tifffile.TiffFile(stream) as file:
        first, page = file.series[0], file.pages.first
        if sum(x.size for x in file.series) > MAX_VALUES:
            raise UnreadableImage(f"more than the limit of {MAX_VALUES:,} values; cut it in tiles")
        if first.axes == "QYX" and first.kind == "shaped":  # An array that was saved as it stood.
            array = first.asarray()
            comes_first = array.shape[0] < array.shape[2] and array.shape[0] != array.shape[1]
            moves = comes_first and channels == ANY_CHANNELS
            return Bands.of(np.moveaxis(array, 0, -1) if moves else array, channels, "pages")
        parts = [
            np.moveaxis(x.asarray(), (x.axes.index("Y"), x.axes.index("X")), (0, 1))
            for x in file.series
            if x.keyframe.shape == page.shape
        ]
        array = np.concatenate([x.reshape(*x.shape[:2], -1) for x in parts], axis=-1)
        samples, has_alpha = page.samplesperpixel, any(page.extrasamples)
    if array.shape[2] > samples and not first_page:
        return Bands.of(array, channels, "colour pages" if samples > 1 else "pages")
    return Bands.of(array[..., :samples], channels, "alpha" if has_alpha else "samples")
