"""Images that have a place on the ground: their scale, and their masks as GeoTIFFs."""

import contextlib
import io
import math

import numpy as np
import tifffile

from vit_jax.data.bands import AnyImage
from vit_jax.data.decoding import as_unreadable
from vit_jax.data.tiff import GDAL_NODATA, GEO_TAGS
from vit_jax.messages import UnreadableImage

NO_CLASS = 255  # In a predicted mask, the value of a pixel that has no data.

# GeoTIFF's tags, and two of the keys in its directory.
_PIXEL_SCALE = 33550
_TRANSFORMATION = 34264
_KEY_DIRECTORY = 34735
_MODEL_TYPE = 1024
_LINEAR_UNIT = 3076
_GEOGRAPHIC = 2  # A model type.
_METRES = {9001: 1.0, 9002: 0.3048, 9003: 1200 / 3937}  # In a metre, a foot and a survey foot.
_METRES_IN_A_DEGREE = 111_195


def is_map(image: AnyImage) -> bool:
    return bool(image.info.get("georeference"))


def has_georeference(path: str) -> bool:
    """Says whether a file is a GeoTIFF, from its header alone."""
    with contextlib.suppress(UnreadableImage), as_unreadable(), tifffile.TiffFile(path) as file:
        return any(code in file.pages.first.tags for code in GEO_TAGS)
    return False


def pixel_metres(image: AnyImage) -> float:
    """Returns the height of an image's pixels on the ground, or 0 if that is not known."""
    tags = image.info.get("georeference", {})
    if _PIXEL_SCALE in tags:
        height = abs(tags[_PIXEL_SCALE][1])
    elif _TRANSFORMATION in tags:
        height = math.hypot(tags[_TRANSFORMATION][1], tags[_TRANSFORMATION][5])
    else:
        return 0.0
    directory = tags.get(_KEY_DIRECTORY, [])  # Four numbers for each key, with its value last.
    keys = dict(zip(directory[4::4], directory[7::4], strict=False))
    if keys.get(_MODEL_TYPE) == _GEOGRAPHIC:
        return height * _METRES_IN_A_DEGREE
    return height * _METRES.get(keys.get(_LINEAR_UNIT, 9001), 0.0) if keys else 0.0


def geotiff_of(mask: np.ndarray, image: AnyImage, colours: np.ndarray, description: str) -> bytes:
    """Returns a GeoTIFF of a mask's indices, in the same place as its image."""
    tags = [(GDAL_NODATA, "s", 0, str(NO_CLASS), True)]
    for code, value in image.info["georeference"].items():
        tags.append((code, GEO_TAGS[code], len(value), value, True))
    colour_map = np.zeros((3, 256), np.uint16)
    colour_map[:, : len(colours)] = 257 * colours.T.astype(np.uint16)
    file = io.BytesIO()
    tifffile.imwrite(
        file,
        mask,
        photometric="palette",
        colormap=colour_map,
        compression="zlib",
        description=description,
        metadata=None,
        extratags=tags,
    )
    return file.getvalue()
