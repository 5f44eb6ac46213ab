"""A huge PNG is shrunk as it is read, and still gives the pixels that a viewer would show."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.support import scene
from vit_jax.data.decoding import DecodeOptions, read_image
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.inference import huge_images
from vit_jax.inference.inputs import fitted, fitted_file
from vit_jax.messages import UnreadableImage

FIT = Preprocessing((16, 16), "squash")


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(huge_images, "HUGE_PIXELS", 50_000)
    monkeypatch.setattr(huge_images, "STRIP_PIXELS", 5_000)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "P"])
def test_a_shrunk_image_keeps_its_colours_transparency_and_orientation(mode, tmp_path):
    image = scene(0).resize((400, 300)).convert(mode)
    if mode.endswith("A"):
        image.putalpha(Image.linear_gradient("L").resize(image.size))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    transparency = {"transparency": image.getpixel((0, 0))} if mode == "P" else {}
    file = tmp_path / "a.png"
    image.save(file, exif=exif, **transparency)
    assert huge_images.shrunk_if_huge(file, DecodeOptions(**FIT.reading)).size == (100, 75)
    from_all_pixels = FIT.fit(read_image(file)).astype(int)
    np.testing.assert_allclose(fitted(file.read_bytes(), FIT), from_all_pixels, atol=2)


def test_a_huge_image_that_is_cut_short_is_refused(tmp_path):
    file = tmp_path / "a.png"
    scene(0, 400).save(file)
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(UnreadableImage, match="damaged"):
        fitted_file(str(file), FIT)
