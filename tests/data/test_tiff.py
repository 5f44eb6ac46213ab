"""A TIFF's missing values, masks and overviews are not part of its image."""

import io

import numpy as np
import pytest
import tifffile
from PIL import Image

from vit_jax.data.decoding import DecodeOptions, image_hash, read_image
from vit_jax.data.examples import Examples
from vit_jax.data.image_split import read_splits
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.datasets.channels import channels_of
from vit_jax.datasets.copies import copy_links
from vit_jax.messages import UnreadableImage

STRIP = 14  # So many columns are missing.
MASK = np.tile(np.arange(32) >= STRIP, (32, 1))


def tile(seed=0, bands=4, dtype=np.int16):
    coarse = np.random.default_rng(seed).uniform(60, 200, (bands, 6, 6)).astype(np.float32)
    planes = [Image.fromarray(x).resize((32, 32), Image.Resampling.BILINEAR) for x in coarse]
    return (np.dstack(planes) * (1 if dtype == np.uint8 else 15)).astype(dtype)


def write(path, values, nodata=None, more_pages=(), photometric="minisblack"):
    """Writes the pages as GDAL does, with no description of their shape."""
    tags = [(42113, "s", 0, nodata)] if nodata else []
    layout = {"planarconfig": "contig"} if values.shape[2] > 1 else {}
    values = values if layout else values[..., 0]
    with tifffile.TiffWriter(path) as file:
        file.write(values, photometric=photometric, metadata=None, extratags=tags, **layout)
        for page, options in more_pages:
            file.write(page, metadata=None, **options)
    return str(path)


def with_strip(values, nodata):
    return np.where(MASK[..., None], values, np.array(nodata, values.dtype))


@pytest.mark.parametrize(
    ("dtype", "nodata", "text"),
    [
        (np.int16, -9999, "-9999"),
        (np.uint16, 65535, "65535"),
        (np.float32, np.nan, "nan"),
        (np.float32, np.finfo(np.float32).min, "-3.40282e+38"),
        (np.float32, np.finfo(np.float32).min, "-3.4028234663852886e+38"),
    ],
)
def test_missing_values_stay_out_of_the_mean(dtype, nodata, text, tmp_path):
    values = tile(dtype=dtype)
    path = write(tmp_path / "a.tif", with_strip(values, nodata), text)
    plain = Preprocessing((32, 32), mean=(0.5,) * 4, std=(0.5,) * 4, values="float")
    split = read_splits({"train": Examples.of_files([path])}, plain)["train"]
    mean = np.multiply(plain.measured_on(split.even_sample()).mean, 255)
    np.testing.assert_allclose(mean, values[MASK].mean(axis=0), atol=0.5)
    np.testing.assert_array_equal(split.array[0][MASK], values[MASK])


@pytest.mark.parametrize(
    ("bands", "dtype", "nodata"),
    [(3, np.uint8, 0), (1, np.uint8, 255), (1, np.int16, -9999), (3, np.uint16, 65535)],
)
def test_missing_pixels_of_a_grey_or_colour_tiff_take_the_mean(bands, dtype, nodata, tmp_path):
    values = tile(bands=bands, dtype=dtype)
    photometric = "rgb" if bands == 3 else "minisblack"
    path = write(tmp_path / "a.tif", with_strip(values, nodata), str(nodata), (), photometric)
    found = np.asarray(read_image(path, DecodeOptions(bit_depth=12)))
    levels = np.broadcast_to(values if dtype == np.uint8 else values / 4095 * 255, found.shape)
    np.testing.assert_allclose(found[MASK], levels[MASK], atol=0.51)
    np.testing.assert_allclose(found[0, 0], levels[MASK].mean(axis=0), atol=0.6)


def test_an_8_bit_colour_with_one_channel_of_the_missing_value_is_data(tmp_path):
    red = np.zeros((8, 8, 3), np.uint8)
    red[..., 0] = 200
    np.testing.assert_array_equal(read_image(write(tmp_path / "a.tif", red, "0", (), "rgb")), red)


def test_a_tile_with_no_data_is_refused(tmp_path):
    path = write(tmp_path / "a.tif", np.full((8, 8, 4), -9999, np.int16), "-9999")
    with pytest.raises(UnreadableImage, match="no data"):
        read_image(path, DecodeOptions(channels=4))


@pytest.mark.parametrize(("bands", "photometric"), [(4, "minisblack"), (3, "rgb")])
def test_filling_leaves_an_images_hash_as_it_was(bands, photometric, tmp_path):
    values = with_strip(tile(bands=bands, dtype=np.uint8), 0)
    reading = DecodeOptions(channels=0 if bands == 3 else bands)
    tagged = write(tmp_path / "a.tif", values, "0", (), photometric)
    plain = write(tmp_path / "b.tif", values, None, (), photometric)
    assert image_hash(read_image(tagged, reading)) == image_hash(read_image(plain, reading))


def test_tiles_that_share_a_missing_strip_are_no_copies(tmp_path):
    tiles = [tile(seed) if seed % 5 else with_strip(tile(seed), -9999) for seed in range(30)]
    tiles.append(np.where(tiles[0] > 0, tiles[0] + 1, tiles[0]))  # This one is a copy.
    paths = [write(tmp_path / f"{n}.tif", x, "-9999") for n, x in enumerate(tiles)]
    examples = Examples.of_files(paths).read_with(channels=4)
    assert [sorted(pair) for pair in copy_links(examples)] == [[0, 30]]


EXTRA_PAGES = {
    "GDAL's mask": [(MASK, {"subfiletype": 4, "photometric": "mask"})],
    "mask and overviews": [
        (MASK, {"subfiletype": 4, "photometric": "mask"}),
        (np.zeros((16, 16), np.uint8), {"subfiletype": 1}),
        (MASK[::2, ::2], {"subfiletype": 5, "photometric": "mask"}),
    ],
    "preview of full size": [(np.zeros((32, 32), np.uint8), {"subfiletype": 1})],
}


@pytest.mark.parametrize("pages", EXTRA_PAGES)
@pytest.mark.parametrize("bands", [1, 5])
def test_a_mask_or_an_overview_is_no_channel(bands, pages, tmp_path):
    values = tile(bands=bands, dtype=np.uint8)
    path = write(tmp_path / "a.tif", values, None, EXTRA_PAGES[pages])
    channels, _ = channels_of(Examples.of_files([path]), 0, first_page=False)
    assert channels == (0 if bands == 1 else bands)

    image = read_image(path, DecodeOptions(channels=channels, first_page=False))
    found = image.values if channels else np.asarray(image)[..., :1]
    fill = values[MASK].mean(axis=0).round() if "mask" in pages else values
    np.testing.assert_array_equal(found, np.where(MASK[..., None], values, fill))


def test_pages_beside_a_mask_are_still_channels():
    values = tile(bands=2)
    pages = [(values[..., 1], {}), *EXTRA_PAGES["GDAL's mask"]]
    write(file := io.BytesIO(), values[..., :1], None, pages)
    image = read_image(io.BytesIO(file.getvalue()), DecodeOptions(channels=2, first_page=False))
    np.testing.assert_array_equal(image.values[MASK], values[MASK])
