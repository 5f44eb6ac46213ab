"""The ONNX snippet gives the graph the very pixels that `predict` gives the model."""

import io
import sys
import types

import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.data.test_decoding import COLOUR, RAMP, SRGB, SWAPPED, deep_png, encoded, tiff
from tests.data.test_tiff import EXTRA_PAGES, tile, with_strip, write
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.export.card import onnx_snippet
from vit_jax.inference.inputs import fitted

PHOTO = Image.fromarray(tile(bands=3, dtype=np.uint8)[:20])
ON_ITS_SIDE = Image.Exif()
ON_ITS_SIDE[0x0112] = 6
GREY_12 = Image.fromarray(tile(bands=1, dtype=np.uint16)[:20, :, 0])
MASK_PAGE = EXTRA_PAGES["mask and overviews"]


def saved(save, *arguments, **options):
    save(file := io.BytesIO(), *arguments, **options)
    return file.getvalue()


def large_jpeg():
    return encoded(Image.fromarray(np.tile(np.asarray(PHOTO), (70, 50, 1))), "JPEG")


# By the file's name: what makes its content, and the model's bit depth.
RGB_FILES = {
    "turned.jpg": (lambda: encoded(PHOTO, "JPEG", exif=ON_ITS_SIDE), 0),
    "large.jpg": (large_jpeg, 0),
    "cmyk.jpg": (lambda: encoded(PHOTO.convert("CMYK"), "JPEG"), 0),
    "profile.png": (lambda: encoded(PHOTO, "PNG", icc_profile=SWAPPED), 0),
    "srgb.png": (lambda: encoded(PHOTO, "PNG", icc_profile=SRGB), 0),
    "bad profile.png": (lambda: encoded(PHOTO, "PNG", icc_profile=b"no profile"), 0),
    "clear.png": (lambda: encoded(Image.new("RGBA", (9, 9), (200, 0, 0, 90)), "PNG"), 0),
    "8 bits.png": (lambda: encoded(PHOTO, "PNG"), 12),
    "12 in 16.png": (lambda: encoded(GREY_12, "PNG"), 12),
    "turned 12 in 16.png": (lambda: encoded(GREY_12, "PNG", exif=ON_ITS_SIDE), 12),
    "turned 12 in 16.tif": (lambda: encoded(GREY_12, "TIFF", exif=ON_ITS_SIDE), 12),
    "12 in 16.pgm": (lambda: encoded(GREY_12, "PPM"), 12),
    "12 in 16.ppm": (lambda: b"P6 16 4 65535\n" + (COLOUR * 4095).astype(">u2").tobytes(), 12),
    "own white.pgm": (lambda: b"P5 16 4 1023\n" + (RAMP * 1023).astype(">u2").tobytes(), 12),
    "colour 12 in 16.png": (lambda: deep_png(COLOUR * 4095), 12),
    "colour 12 in 16.tif": (lambda: tiff(COLOUR * 4095, 16), 12),
    "16 bits.png": (lambda: deep_png(RAMP * 65535), 0),
    "sBIT.png": (lambda: deep_png(RAMP * 1023, sBIT=b"\x0a"), 0),
    "scaled sBIT.png": (lambda: deep_png(RAMP * 65535, sBIT=b"\x0a"), 0),
    "packed.tif": (lambda: tiff(RAMP * 4095, 12), 0),
    "inverted.tif": (lambda: tiff(RAMP * 65535, 16, {262: 0}), 0),
    "largest.tif": (lambda: tiff(RAMP * 1023, 16, {281: 1023}), 0),
    "signed.tif": (lambda: tiff(RAMP * 32767, 16, {339: 2}), 0),
    "float.tif": (lambda: encoded(Image.fromarray(np.float32(RAMP)), "TIFF"), 0),
    "nodata.tif": (lambda: saved(write, with_strip(tile(bands=1), -9999), "-9999"), 12),
    "mask.tif": (lambda: saved(write, tile(0, 3, np.uint8), None, MASK_PAGE, "rgb"), 0),
    "floats.npy": (lambda: saved(np.save, np.asarray(PHOTO) / 255), 0),
    "12 in 16.npy": (lambda: saved(np.save, np.asarray(GREY_12)), 12),
}
FIRST = np.moveaxis(tile(bands=6), -1, 0)
# By the file's name: what makes its content, and the model's channels and their kind.
BAND_FILES = {
    "nodata.tif": (lambda: saved(write, with_strip(tile(), -9999), "-9999"), 4, "integer"),
    "mask.tif": (lambda: saved(write, tile(bands=1), None, MASK_PAGE), 1, "integer"),
    "pages.tif": (lambda: saved(tifffile.imwrite, FIRST, metadata=None), 6, "integer"),
    "planes.tif": (lambda: saved(tifffile.imwrite, FIRST, planarconfig="separate"), 6, "integer"),
    "array.tif": (lambda: saved(tifffile.imwrite, tile(bands=6)), 6, "integer"),
    "colour pages.tif": (
        lambda: saved(tifffile.imwrite, np.stack([PHOTO, PHOTO.rotate(9)]), photometric="rgb"),
        6,
        "uint8",
    ),
    "first.npy": (lambda: saved(np.save, FIRST), 6, "integer"),
    "floats.npy": (lambda: saved(np.save, tile(dtype=np.uint8) / 255), 4, "uint8"),
    "deep.png": (lambda: encoded(GREY_12, "PNG"), 1, "integer"),
    "clear.png": (lambda: encoded(Image.new("RGBA", (9, 9), (200, 0, 0, 90)), "PNG"), 1, "uint8"),
}


@pytest.fixture
def snippet_pixels(monkeypatch):
    """Runs the snippet with a stand-in for ONNX Runtime, and returns what the graph was given."""

    def run(preprocessing, path):
        given = {}

        def run_graph(names, inputs):
            given.update(inputs)
            return [np.zeros((1, 2))]

        session = types.SimpleNamespace(run=run_graph)
        runtime = types.SimpleNamespace(InferenceSession=lambda file: session)
        monkeypatch.setitem(sys.modules, "onnxruntime", runtime)
        monkeypatch.setattr(sys, "argv", ["snippet.py", str(path)])
        model = types.SimpleNamespace(
            preprocessing=preprocessing, class_names=[], is_segmenter=False, familiarity=None
        )
        exec(onnx_snippet(model, "model.onnx"), {})
        return given["pixels"][0]

    return run


@pytest.mark.parametrize("name", RGB_FILES)
def test_the_snippet_reads_an_image_as_predict_does(name, snippet_pixels, tmp_path):
    content, bit_depth = RGB_FILES[name]
    (path := tmp_path / name).write_bytes(content())
    model = Preprocessing((12, 16), "squash", bit_depth=bit_depth)
    np.testing.assert_array_equal(snippet_pixels(model, path), fitted(path, model))


@pytest.mark.parametrize("name", BAND_FILES)
def test_the_snippet_reads_other_channels_as_predict_does(name, snippet_pixels, tmp_path):
    content, channels, kind = BAND_FILES[name]
    (path := tmp_path / name).write_bytes(content())
    model = Preprocessing((12, 16), mean=(0.5,) * channels, first_page=False, values=kind)
    np.testing.assert_allclose(snippet_pixels(model, path), fitted(path, model), rtol=1e-5)


def test_the_snippet_refuses_an_unclear_depth_as_predict_does(snippet_pixels, tmp_path):
    GREY_12.save(tmp_path / "a.png")
    with pytest.raises(SystemExit, match="--bit-depth"):
        snippet_pixels(Preprocessing((12, 16)), tmp_path / "a.png")
