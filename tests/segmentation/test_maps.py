"""GeoTIFFs: their missing pixels, their scale, and their masks' place on the ground."""

import json

import numpy as np
import pytest
import tifffile
from PIL import Image

import vit_jax
from tests.segmentation.test_layouts import opened
from tests.segmentation.test_segmentation import SCRATCH, painting
from tests.support import ROOT, assert_equal, tiny_config
from vit_jax import InputError
from vit_jax.data.decoding import DecodeOptions, read_image
from vit_jax.segmentation.legend import legend_of
from vit_jax.segmentation.masks_of_images import tile_size
from vit_jax.tasks import Segmentation

UTM_33N = (1, 1, 0, 3, 1024, 0, 1, 1, 1025, 0, 1, 1, 3072, 0, 1, 32633)
STRIP = 6  # How many columns have no data.


def write_geotiff(file, values, nodata, metres=10.0, **options):
    tags = [(33550, "d", 3, (metres, metres, 0)), (34735, "H", len(UTM_33N), UTM_33N)]
    tags += [(33922, "d", 6, (0, 0, 0, 500_000, 4_000_000, 0)), (42113, "s", 0, str(nodata))]
    file.parent.mkdir(parents=True, exist_ok=True)
    options = {"photometric": "minisblack", "planarconfig": "contig"} | options
    tifffile.imwrite(file, values, metadata=None, extratags=tags, **options)
    return file


def four_bands(image):
    """Returns reflectances, with a strip that has no data."""
    pixels = np.asarray(image, np.int16)
    values = 500 + 10 * np.dstack([pixels, 255 - pixels[..., 0]])
    values[:, :STRIP] = -9999
    return values


def write_tiles(root):
    for n in range(16):
        folder = root / ("train" if n < 12 else "test")
        image, mask = painting(n)
        write_geotiff(folder / f"images/{n}.tif", four_bands(image), -9999)
        write_geotiff(folder / f"masks/{n}.tif", mask, 255)
    return root


def first_mask(root):
    source = opened(root)
    examples = next(iter(source.values()))
    task = Segmentation(legend_of([examples]))
    task.study([examples.label(row) for row in range(len(examples))])
    return task.mask(examples.label(0))


def test_a_pixel_without_data_has_no_label(tmp_path):
    image, mask = painting(1)
    write_geotiff(tmp_path / "images/a.tif", four_bands(image), -9999)
    write_geotiff(tmp_path / "masks/a.tif", mask, 255)
    found = first_mask(tmp_path)
    assert (found[:, :STRIP] == -1).all()
    assert_equal(found[:, STRIP:], mask[:, STRIP:])


@pytest.mark.parametrize(
    ("values", "nodata", "names", "expected"),
    [
        (np.int16([0, 1, -9999]), -9999, "", [0, 1, -1]),
        (np.float32([0, 1, np.nan]), "nan", "", [0, 1, -1]),
        (np.uint8([0, 1, 99]), 99, "", [0, 1, -1]),
        (np.uint8([0, 1, 2]), 0, "field\nwood", [-1, 0, 1]),
        (np.uint8([0, 1, 2]), 0, "bare\nfield\nwood", [0, 1, 2]),
        (np.uint8([0, 1, 1]), 0, "", [0, 1, 1]),
    ],
)
def test_a_masks_missing_value_has_no_label_unless_it_is_a_class(
    values, nodata, names, expected, tmp_path
):
    write_geotiff(tmp_path / "images/a.tif", np.ones((1, 3, 4), np.int16), -9999)
    write_geotiff(tmp_path / "masks/a.tif", values[None], nodata)
    if names:
        (tmp_path / "classes.txt").write_text(names)
    assert first_mask(tmp_path).tolist() == [expected]


@pytest.mark.parametrize(
    ("trained_metres", "metres", "expected"),
    [(10, 10, (24, 36)), (10, 5, (48, 72)), (10, 1, (240, 360)), (0, 5, (24, 36))],
)
def test_a_large_maps_tile_covers_as_much_ground_as_a_training_image(
    trained_metres, metres, expected, tmp_path
):
    task = Segmentation(tile=[24, 36], largest=24 * 36, pixel_metres=trained_metres)
    file = write_geotiff(tmp_path / "a.tif", np.ones((240, 360, 4), np.int16), -9999, metres)
    assert tile_size(task, read_image(file, DecodeOptions(channels=4)), large="") == expected


def test_training_images_of_many_sizes_settle_that_a_large_one_is_resized_whole(tmp_path):
    def studied(*sides):
        for side in sides:
            Image.fromarray(painting(1, (side, side), cell=4)[1]).save(tmp_path / f"{side}.png")
        task = Segmentation()
        task.study([str(tmp_path / f"{side}.png") for side in sides])
        return task

    photograph = Image.new("RGB", (400, 300))
    assert tile_size(studied(12, 16, 30, 50, 60), photograph, large="") == (300, 400)
    with pytest.raises(InputError, match="--large"):
        tile_size(studied(50, 55, 60), photograph, large="")


@pytest.fixture(scope="module")
def mapper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mapper")
    vit_jax.train(tiny_config(write_tiles(folder / "tiles"), SCRATCH), folder / "run")
    return folder / "run"


@pytest.mark.slow
def test_missing_pixels_are_not_scored_or_counted_in_the_mean(mapper):
    model = vit_jax.load(mapper)
    scores = model.evaluate()
    assert sum(row["pixels"] for row in scores["per_class"].values()) == 4 * 24 * (36 - STRIP)
    assert min(model.preprocessing.mean) * 255 > 500


@pytest.mark.slow
def test_gdal_finds_a_mosaics_mask_in_the_mosaics_place(mapper, tmp_path, cli):
    rasterio = pytest.importorskip("rasterio", reason="needs the maps extra")
    image, mask = painting(99, (96, 120), cell=24)
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 612_340, 0, -10, 4_100_000)}
    shape = {"height": 96, "width": 120, "count": 4, "dtype": "int16", "nodata": -9999}
    with rasterio.open(tmp_path / "new.tif", "w", driver="GTiff", **shape, **place) as file:
        file.write(np.moveaxis(four_bands(image), -1, 0))
    status, output, _ = cli(
        "predict", mapper, tmp_path / "new.tif", f"--out={tmp_path}/a", "--json"
    )
    line = json.loads(output)
    assert (status, sum(line["fractions"])) == (0, pytest.approx(1))
    with rasterio.open(line["geotiff"]) as found:
        assert (found.crs.to_epsg(), found.transform) == (32633, place["transform"])
        values = found.read(1, masked=True)
    assert_equal(values.mask, np.indices(mask.shape)[1] < STRIP)
    assert_equal(values.data, np.asarray(Image.open(line["mask"])))
    assert (values == mask).mean() > 0.85


@pytest.mark.slow
def test_gdal_reads_a_rotated_rgb_map_with_a_projection_of_its_own(tmp_path, cli):
    rasterio = pytest.importorskip("rasterio", reason="needs the maps extra")
    crs = rasterio.CRS.from_proj4("+proj=laea +lat_0=47.3 +lon_0=8.1 +ellps=GRS80 +units=m")
    place = {"crs": crs, "transform": rasterio.Affine(0.4, 0.3, 1234.5, 0.3, -0.4, 987.6)}
    shape = {"height": 24, "width": 36, "count": 3, "dtype": "uint8", "nodata": 0}
    pixels = np.array(painting(1)[0])
    pixels[:, :STRIP] = 0
    with rasterio.open(tmp_path / "new.tif", "w", driver="GTiff", **shape, **place) as file:
        file.write(np.moveaxis(pixels, -1, 0))
    model = ROOT / "tests/fixtures/format_3/masks"
    assert cli("predict", model, tmp_path / "new.tif", f"--out={tmp_path}/found")[0] == 0
    with (
        rasterio.open(tmp_path / "new.tif") as new,
        rasterio.open(tmp_path / "found/new.tif") as found,
    ):
        assert (found.crs, found.transform) == (new.crs, new.transform)
        assert_equal(found.dataset_mask(), new.dataset_mask())
