"""TIFFs: their bands and pages, and the pixels that a GeoTIFF marks as missing.

A page that is an overview (a smaller copy) or a mask is no channel. A pixel is missing if it has
the value that the tag GDAL_NODATA names, or if it is 0 in a mask page.

A decoded GeoTIFF's `info` has its "georeference", and as "missing" the pixels that have no data.
"""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
import tifffile
from PIL import ExifTags, Image, UnidentifiedImageError

from vit_jax.data.bands import ANY_CHANNELS, AnyImage, Bands
from vit_jax.data.rgb import check_size, is_deep, orientation_of, to_rgb
from vit_jax.messages import UnreadableImage

if TYPE_CHECKING:
    from vit_jax.data.decoding import DecodeOptions

MAX_VALUES = 2**29  # In one image: 2 GiB as floats.
GDAL_NODATA = 42113
# The tags that place a GeoTIFF on the ground, with the type of each in tifffile's notation.
GEO_TAGS = {33550: "d", 33922: "d", 34264: "d", 34735: "H", 34736: "d", 34737: "s"}


def read_tiff(stream: BinaryIO, reading: "DecodeOptions") -> AnyImage:
    """Decodes a TIFF as `Bands` if `reading` asks for channels, and otherwise as RGB."""
    if reading.channels:
        return _read_bands(stream, reading.channels, reading.first_page).as_kind(reading.values)
    image: Any = _open_as_colour(stream, reading.first_page)
    check_size(image)
    may_have_missing = GDAL_NODATA in image.tag_v2 or image.is_animated
    is_as_stored = orientation_of(image) == 1  # Pillow turns the image, but would not turn a mask.
    missing = _missing_in_first_page(stream) if may_have_missing and is_as_stored else None
    info = _map_info(image.tag_v2.get, missing)
    if missing is None:
        result = to_rgb(image, reading, stream)
    elif is_deep(image):
        result = to_rgb(image, reading, stream, lambda values: _filled(values, missing))
    else:
        as_stored = to_rgb(image)
        whole_pixels = np.all(missing, axis=-1)[..., None]
        result = Image.fromarray(_filled(np.asarray(as_stored), whole_pixels))
        result.info["to_hash"] = lambda: as_stored
    result.info.update(info.items())
    return result


def missing_pixels(stream: BinaryIO) -> np.ndarray | None:
    """Says which pixels lack data in every band. Returns None if none does, or for no TIFF."""
    try:
        file = _opened(stream)
    except tifffile.TiffFileError:
        return None
    with file:
        if GDAL_NODATA not in file.pages.first.tags and not _masks(file):
            return None
        missing = _missing_values(file, _read_array(file, ANY_CHANNELS, first_page=False)[0])
    return _map_info(lambda code: None, missing).get("missing")


def _map_info(tag: Callable[[int], Any], missing: np.ndarray | None) -> dict[str, Any]:
    """Returns what an image's `info` says of it as a map. `tag` gives a tag's value, or None."""
    info: dict[str, Any] = {}
    tags = {code: value for code in GEO_TAGS if (value := tag(code)) is not None}
    if tags:
        info["georeference"] = {
            code: value.encode() if isinstance(value, str) else np.ravel(value).tolist()
            for code, value in tags.items()
        }
    if missing is not None and (in_every_band := np.all(missing, axis=-1)).any():
        info["missing"] = in_every_band
    return info


def _read_bands(stream: BinaryIO, channels: int, first_page: bool) -> Bands:
    """Reads every sample of every image page, with the missing values filled in."""
    with _opened(stream) as file:
        if sum(series.size for series in file.series) > MAX_VALUES:
            raise UnreadableImage(f"more than the limit of {MAX_VALUES:,} values; cut it in tiles")
        array, layout = _read_array(file, channels, first_page)
        missing = _missing_values(file, array)
        info = _map_info(file.pages.first.tags.valueof, missing)
    if missing is None:
        return dataclasses.replace(Bands.of(array, channels, layout), info=info)
    bands = Bands.of(_filled(array, missing), channels, layout)
    return dataclasses.replace(bands, stored=array, info=info)


def _read_array(file: Any, channels: int, first_page: bool) -> tuple[np.ndarray, str]:
    """Returns the values as [rows, columns, channels], and the `Bands.layout` that they had."""
    first = file.series[0]
    if first.axes == "QYX" and first.kind == "shaped":  # An array that was saved as it stood.
        array = first.asarray()
        if channels == ANY_CHANNELS:
            channels_come_first = (
                array.shape[0] < array.shape[2] and array.shape[0] != array.shape[1]
            )
        else:
            channels_come_first = array.shape[0] == channels != array.shape[2]
        return np.moveaxis(array, 0, -1) if channels_come_first else array, "pages"

    page = file.pages.first
    if all(_is_image(each, page) for each in file.pages):
        # A series also has the planes that ImageJ stores without pages of their own.
        parts = [series for series in file.series if series.keyframe.shape == page.shape]
    else:
        parts = [each for each in file.pages if _is_image(each, page)]
    array = np.concatenate([_channels_last(part) for part in parts], axis=-1)
    samples = page.samplesperpixel
    if array.shape[2] > samples and not first_page:
        return array, "colour pages" if samples > 1 else "pages"
    return array[..., :samples], "alpha" if any(page.extrasamples) else "samples"


def _channels_last(part: Any) -> np.ndarray:
    """Reads a page or a series of pages as [rows, columns, channels]."""
    array = np.moveaxis(part.asarray(), (part.axes.index("Y"), part.axes.index("X")), (0, 1))
    return array.reshape(*array.shape[:2], -1)


def _open_as_colour(stream: BinaryIO, first_page: bool) -> Image.Image:
    """Opens a TIFF in Pillow. Unless `first_page`, refuses one with more than Pillow shows."""
    try:
        image: Any = Image.open(stream, formats=["TIFF"])
    except UnidentifiedImageError:
        count = _read_bands(stream, ANY_CHANNELS, first_page=False).values.shape[2]
        raise UnreadableImage(f"its {count} channel(s) are not RGB") from None
    if first_page:
        return image
    if image.is_animated and (pages := _count_image_pages(stream)) > 1:
        raise UnreadableImage(
            f"it has {pages} pages, and only the first would be seen; train with "
            "--config.data.channels=N to take them all, or with --config.data.first_page=true"
        )
    samples = image.tag_v2.get(ExifTags.Base.SamplesPerPixel, 1)
    if samples > len(image.mode.partition(";")[0].rstrip("X")):
        raise UnreadableImage(f"its {samples} channels are not RGB")
    return image


def _count_image_pages(stream: BinaryIO) -> int:
    with _opened(stream) as file:
        return sum(_is_image(page, file.pages.first) for page in file.pages)


def _is_image(page: Any, first: Any) -> bool:
    """Says whether a page is part of the image, and so is neither a mask nor an overview."""
    if page.index == first.index:
        return True
    return _size(page) == _size(first) and not (_is_mask(page) or page.keyframe.is_reduced)


def _is_mask(page: Any) -> bool:
    return page.keyframe.is_mask or page.keyframe.photometric == tifffile.PHOTOMETRIC.MASK


def _size(page: Any) -> tuple[int, int]:
    return page.keyframe.imagelength, page.keyframe.imagewidth


def _opened(stream: BinaryIO) -> tifffile.TiffFile:
    stream.seek(0)  # tifffile takes the present position for the file's start.
    return tifffile.TiffFile(stream)


# Missing pixels.


def _filled(values: np.ndarray, missing: np.ndarray) -> np.ndarray:
    """Gives each missing value the mean of the rest of its channel, so that it adds no pattern."""
    planes = np.atleast_3d(values)
    missing = np.broadcast_to(missing[..., : planes.shape[2]], planes.shape)
    if missing.all(axis=(0, 1)).any():
        raise UnreadableImage("it has no data, since a whole channel is marked as missing")
    means = planes.mean(axis=(0, 1), dtype=np.float64, where=~missing)
    if values.dtype.kind != "f":
        means = means.round()
    return np.where(missing, means.astype(values.dtype), planes).reshape(values.shape)


def _missing_in_first_page(stream: BinaryIO) -> np.ndarray | None:
    with _opened(stream) as file:
        if GDAL_NODATA not in file.pages.first.tags and not _masks(file):
            return None
        return _missing_values(file, _channels_last(file.pages.first))


def _missing_values(file: Any, array: np.ndarray) -> np.ndarray | None:
    """Returns which of the values, [rows, columns, channels], are missing, or None if none is."""
    missing = np.zeros(array.shape, bool)
    if text := str(file.pages.first.tags.valueof(GDAL_NODATA, "")).strip():
        nodata = float(text.replace(",", "."))  # Some writers follow the machine's locale.
        if array.dtype.kind == "f":
            # GDAL writes the lowest float with too few digits, and so compares loosely too.
            limits = np.finfo(array.dtype)
            nodata = (
                nodata
                if np.isinf(nodata)
                else np.clip(nodata, float(limits.min), float(limits.max))
            )
            with np.errstate(over="ignore"):
                missing = np.isclose(array, nodata, rtol=2e-6, atol=0) | np.isnan(array)
        else:
            missing = array == nodata
        if array.itemsize == 1:  # In 8 bits, a single channel of a real colour is often 0 or 255.
            missing &= missing.all(axis=-1, keepdims=True)
    for mask in _masks(file):
        missing |= (_channels_last(mask) == 0).all(axis=-1, keepdims=True)
    return missing if missing.any() else None


def _masks(file: Any) -> list[Any]:
    first = file.pages.first
    return [page for page in file.pages[1:] if _is_mask(page) and _size(page) == _size(first)]
