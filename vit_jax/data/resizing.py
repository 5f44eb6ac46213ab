"""Resizes an image to a model's size, to the very pixel that transformers or timm would give."""

from typing import TYPE_CHECKING

from PIL import Image, ImageOps

if TYPE_CHECKING:
    from vit_jax.data.preprocessing import Preprocessing

MAX_OVERHANG = 8  # An image up to this many times as long as its crop is scaled whole.


def resized(image: Image.Image, fit: "Preprocessing") -> Image.Image:
    """Crops, pads or squashes an image to the model's size, before any `trim` is cut off."""
    rows = fit.size[0] + fit.trim[0]
    columns = fit.size[1] + fit.trim[1]
    if image.size == (columns, rows) and fit.crop_fraction == 1:
        return image
    method = Image.Resampling[fit.interpolation.upper()]
    if fit.resize == "pad":
        scale = min(columns / image.width, rows / image.height)
        inner = [max(1, round(side * scale)) for side in image.size]
        return ImageOps.pad(image.resize(inner, method), (columns, rows))

    width, height = _scaled_size(image, fit, rows, columns)
    to_pixels = round if fit.rounding == "timm" else int
    left = to_pixels((width - columns) / 2)
    top = to_pixels((height - rows) / 2)
    if max(width / columns, height / rows) <= MAX_OVERHANG:
        whole = image.resize((width, height), method)
        return whole.crop((left, top, left + columns, top + rows))
    # Only the middle of a long strip is scaled, which rounds differently but needs no memory.
    x_scale = image.width / width
    y_scale = image.height / height
    right = min((left + columns) * x_scale, image.width)
    bottom = min((top + rows) * y_scale, image.height)
    return image.resize((columns, rows), method, (left * x_scale, top * y_scale, right, bottom))


def _scaled_size(
    image: Image.Image, fit: "Preprocessing", rows: int, columns: int
) -> tuple[int, int]:
    """Returns the width and height before the crop, rounded as the weights' library does."""
    is_timm = fit.rounding == "timm"
    slack = 0 if is_timm else 1e-6
    width = int(columns / fit.crop_fraction + slack)
    height = int(rows / fit.crop_fraction + slack)
    if fit.resize == "squash":
        return width, height
    if is_timm and width != height:
        ratio = min(image.width / width, image.height / height)
        return round(image.width / ratio), round(image.height / ratio)
    scale = max(width / image.width, height / image.height)
    return int(image.width * scale + 1e-6), int(image.height * scale + 1e-6)
