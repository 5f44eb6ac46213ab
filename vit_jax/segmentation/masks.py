"""Reads a mask's values as they are stored: indices, a palette, grey levels, colours or shapes."""

import contextlib
import dataclasses
from collections.abc import Sequence

import numpy as np
from PIL import ExifTags, Image

from vit_jax.data.decoding import as_unreadable, formats
from vit_jax.data.examples import NO_LABEL
from vit_jax.data.rgb import check_size, orientation_of, upright
from vit_jax.data.tiff import GDAL_NODATA, missing_pixels
from vit_jax.messages import InputError, UnreadableImage
from vit_jax.segmentation.labels import MaskLabel
from vit_jax.segmentation.legend import COLOUR
from vit_jax.segmentation.polygons import drawn_mask

IGNORED = NO_LABEL  # The value and the index of a pixel that has no label.
MAX_TINT = 32  # In a lossy image that was grey, a pixel's channels differ by less than this.


@dataclasses.dataclass(frozen=True)
class Mask:
    values: np.ndarray  # int32 [rows, columns]
    palette: np.ndarray | None = None  # The colour of each value, if the values index a palette.
    is_lossy: bool = False
    nodata: int | None = None  # The value that a GeoTIFF declares as missing.
    is_tagged: bool = False  # Whether the file has an EXIF orientation of its own.


def read_mask(label: MaskLabel, by_colour: bool = False, names: Sequence[str] = ()) -> Mask:
    """Returns an image's mask, upright, with IGNORED where the image has no data.

    With `by_colour`, a palette or an RGB file gives colours. Shapes give indices into `names`.
    """
    if label.is_polygons:
        mask = Mask(drawn_mask(label, names))
    else:
        mask, *further = (_read_file(label, file, by_colour) for file in label.files)
        for other in further:
            if other.values.shape != mask.values.shape:
                raise InputError(f"The masks {label} differ in size. Make them the same size.")
            mask = dataclasses.replace(mask, values=np.maximum(mask.values, other.values))
    values = turned(mask.values, label.orientation)
    if label.image:
        missing = None
        # An image that cannot be read is reported when all of them are read.
        with contextlib.suppress(UnreadableImage), as_unreadable(), label.open_image() as image:
            missing = missing_pixels(image)
        if missing is not None and missing.shape == values.shape:  # Sizes are checked later.
            values = np.where(missing, IGNORED, values)
    return dataclasses.replace(mask, values=values)


def turned(values: np.ndarray, orientation: int) -> np.ndarray:
    """Turns a mask as a viewer turns a photograph that has this EXIF orientation."""
    if orientation == 1:
        return values
    image = Image.fromarray(values)
    image.getexif()[ExifTags.Base.Orientation] = orientation
    return np.asarray(upright(image))


def lossy_mask(name: object) -> InputError:
    return InputError(
        f"The mask {name} cannot be used: it is in a lossy format such as JPEG, which blurs its "
        "classes. Only black and white masks survive that. Export the masks again, as PNG."
    )


def _read_file(label: MaskLabel, path: str, by_colour: bool) -> Mask:
    name = label if label.key else path
    try:
        with as_unreadable(path), label.open_mask(path) as file:
            start = file.read(64)
            stored: Image.Image = Image.open(file, formats=formats())
            check_size(stored)
            is_lossy = (
                stored.format in ("JPEG", "MPO", "AVIF", "HEIF")
                or (stored.format == "WEBP" and b"VP8 " in start)
                or "jpeg" in str(stored.info.get("compression"))
            )
            declared = str(getattr(stored, "tag_v2", {}).get(GDAL_NODATA, "")).strip()
            nodata = float(declared.replace(",", ".")) if declared else None
            is_tagged = orientation_of(stored) != 1
            image = upright(stored)
    except UnreadableImage as error:
        raise InputError(f"The mask {name} cannot be used: {error}.") from error

    if is_lossy:
        colours = np.asarray(image.convert("RGB"))
        if np.ptp(colours, axis=-1).max() >= MAX_TINT:
            raise lossy_mask(name)
        return Mask(np.asarray(image.convert("L"), np.int32), is_lossy=True, is_tagged=is_tagged)
    values, palette = _values(image, by_colour)
    # A missing value that could be a class's is left to `meaning.py`, since tools often declare 0.
    may_be_class = nodata is not None and 0 <= nodata < 2**16
    is_missing = np.zeros(values.shape, bool)
    if nodata is not None and not may_be_class:
        is_missing = np.isclose(values, nodata, rtol=2e-6, atol=0) | np.isnan(values)
    if image.mode in ("I", "F"):
        known = values[~is_missing]
        if not ((known == np.round(known)) & (known >= 0) & (known < 2**16)).all():
            raise InputError(f"The mask {name} must hold whole numbers from 0 to 65,535.")
    values = np.where(is_missing, np.int32(IGNORED), values).astype(np.int32, copy=False)
    return Mask(values, palette, False, int(nodata or 0) if may_be_class else None, is_tagged)


def _values(image: Image.Image, by_colour: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns each pixel's value and, if the values index a palette, the palette's colours."""
    if image.mode == "P" and not by_colour:
        palette = np.reshape(image.getpalette() or (), (-1, 3))
        if np.ptp(palette, axis=1).any():  # A palette of greys is an optimised grey image.
            return np.asarray(image), _packed(palette)
    if image.mode in ("L", "I", "F") or image.mode.startswith("I;"):
        return np.asarray(image), None
    colours = np.array(image.convert("RGBA"))
    colours = colours[..., :3] * (colours[..., 3:] > 0)  # A transparent pixel is black.
    is_grey = not by_colour and (colours[..., :2] == colours[..., 1:]).all()
    return (colours[..., 0] if is_grey else _packed(colours)), None


def _packed(colours: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(colours.astype(np.int32), -1, 0)
    return COLOUR | red << 16 | green << 8 | blue
