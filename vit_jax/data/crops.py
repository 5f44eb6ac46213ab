"""Random crops from the whole image, on the host (Szegedy et al. 2015, section 6).

Evaluation sees the middle of an image, at the model's size. A crop from that would never show the
image's sides, and a small one would be blurred. So training crops first, and resizes afterwards.
"""

import dataclasses
import importlib.util
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from vit_jax.data.bands import AnyImage
from vit_jax.data.colour_profiles import in_srgb
from vit_jax.data.decoding import Needed
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.data.resizing import resized
from vit_jax.data.strong_augment import MAX_STRETCH

if TYPE_CHECKING:
    from vit_jax.data.image_split import ImageSplit

# The fast resizer has no wheel for Linux on Arm.
simd: Any = importlib.util.find_spec("cykooz_resizer") and importlib.import_module("cykooz_resizer")
_FILTERS = {"bilinear": "bilinear", "bicubic": "catmull_rom"}

Size = tuple[int, int]  # Width and height, as Pillow has them.
Box = tuple[float, float, float, float]  # Left, top, right and bottom.
Draws = Sequence[Sequence[float]]  # For each crop, four random numbers from 0 to 1.


@dataclasses.dataclass(frozen=True)
class RandomCrop:
    preprocessing: Preprocessing
    least_area: float  # With 1, the crop is as large as evaluation's, and only its position varies.
    # Which size of the crop is drawn uniformly: its "area", or as in TensorFlow its "side".
    uniform: str = "area"

    def box(self, size: Size, draws: Sequence[float]) -> Box:
        """Returns the crop that four random numbers give in an image of this size."""
        width, height = size
        fit = self.preprocessing
        extent, stretch, across, down = draws
        aspect = fit.size[1] / fit.size[0] if fit.resize == "crop" else width / height
        if self.least_area < 1 and self.uniform == "side":
            aspect *= 1 / MAX_STRETCH + stretch * (MAX_STRETCH - 1 / MAX_STRETCH)
        elif self.least_area < 1:
            aspect *= MAX_STRETCH ** (2 * stretch - 1)
        largest_area = min(width / (height * aspect), height * aspect / width)
        if self.least_area < 1:
            power = 2 if self.uniform == "side" else 1
            low = min(self.least_area, largest_area) ** (1 / power)
            high = largest_area ** (1 / power)
            area = (low + extent * (high - low)) ** power
        else:
            area = largest_area * fit.crop_fraction**2
        columns = min(math.sqrt(area * width * height * aspect), width)
        rows = min(columns / aspect, height)
        left = across * (width - columns)
        top = down * (height - rows)
        return left, top, left + columns, top + rows

    def needs(self, draws: Draws) -> Needed:
        """Tells the decoder how much of an image these crops need."""
        rows, columns = self.preprocessing.size

        def needed(size: Size) -> tuple[float, float]:
            boxes = [self.box(size, each) for each in draws]
            scale = max(max(columns / (x1 - x0), rows / (y1 - y0)) for x0, y0, x1, y1 in boxes)
            return scale, max(box[3] for box in boxes)

        return needed

    def _corners(self, image: AnyImage, draws: Sequence[float]) -> tuple[int, int, int, int]:
        """Returns the box in whole pixels of the image, which may be only the needed part."""
        info = image.info
        box = self.box(info.get("whole_size", image.size), draws)
        left, top, right, bottom = (round(x * info.get("scale", 1)) for x in box)
        left = min(left, image.width - 1)
        top = min(top, image.height - 1)
        return left, top, max(right, left + 1), max(bottom, top + 1)

    def part(self, image: AnyImage, draws: Sequence[float]) -> list[float]:
        """Returns the same box as fractions of the whole image's width and height."""
        whole = np.multiply(image.info.get("whole_size", image.size), image.info.get("scale", 1))
        return np.minimum(self._corners(image, draws) / np.tile(whole, 2), 1).tolist()

    def cut(self, image: AnyImage, draws: Sequence[float]) -> np.ndarray:
        """Returns the crop at the model's size."""
        fit = self.preprocessing
        profile = image.info.get("profile")
        corners = self._corners(image, draws)

        def cut(whole: Image.Image) -> np.ndarray:
            is_padded = fit.resize == "pad"
            part = whole.crop(corners) if is_padded else _resized_box(whole, corners, fit)
            if profile:
                part = in_srgb(part, profile)
            if is_padded:
                part = resized(part, fit)
            return np.asarray(part)[: fit.size[0], : fit.size[1]]

        return cut(image) if isinstance(image, Image.Image) else image.by_channel(cut)

    def example(self, split: "ImageSplit", row: int, draws: Draws, fitted: bool) -> dict[str, Any]:
        """Returns an example with random `crops`. Unless `fitted`, `pixels` is the first crop."""
        pixels = None
        if fitted:
            whole = split[row]
            row = whole["row"]  # A split that is not scanned may give another row's example.
            pixels = whole["pixels"]
        reading = dataclasses.replace(split.examples.reading, needed=self.needs(draws))
        row, image = split.open(row, reading)
        crops = [self.cut(image, each) for each in draws]
        example = split.example(row, crops[0] if pixels is None else pixels)
        example["crops"] = crops
        if split.examples.dense:
            example["part"] = self.part(image, draws[0])
        return example

    def shows_more_than(self, sizes: np.ndarray) -> bool:
        """Says whether images of these sizes, [images, 2], have more than `fit` keeps of them."""
        fit = self.preprocessing
        widths, heights = sizes.T
        rows, columns = fit.size
        is_longer = np.abs(np.log(widths * rows / (heights * columns))).max() > 0.01
        is_cut = fit.resize != "pad" and (
            fit.crop_fraction < 1 or (fit.resize == "crop" and is_longer)
        )
        is_shrunk = widths.max() > columns or heights.max() > rows
        return bool(is_cut or (self.least_area < 1 and (is_shrunk or self.uniform != "area")))


def _resized_box(image: Image.Image, corners: tuple[int, ...], fit: Preprocessing) -> Image.Image:
    """Resizes a box as Pillow does, to within a level, with a library that takes half the time."""
    left, top, right, bottom = corners
    size = fit.size[::-1]
    if not (simd and image.mode == "RGB" and fit.interpolation in _FILTERS):
        return image.crop((left, top, right, bottom)).resize(
            size, Image.Resampling[fit.interpolation.upper()]
        )
    options = simd.ResizeOptions(
        simd.ResizeAlg.convolution(simd.FilterType[_FILTERS[fit.interpolation]]),
        use_alpha=False,
        crop_box=simd.CropBox(
            left, top, min(right, image.width) - left, min(bottom, image.height) - top
        ),
    )
    part = Image.new("RGB", size, None)
    simd.Resizer().resize_pil(image, part, options)
    return part
