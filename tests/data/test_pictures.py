import contextlib
import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from vit_jax.data.images.pictures import UnreadablePicture, find_pictures, read_picture
from vit_jax.data.images.preprocessing import Preprocessing

PIXELS = np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype=np.uint8)
GREY = PIXELS[..., 0]
# How a camera stores an upright picture, under each EXIF orientation.
STORED = {
    1: PIXELS,
    2: PIXELS[:, ::-1],
    3: PIXELS[::-1, ::-1],
    4: PIXELS[::-1],
    5: PIXELS.swapaxes(0, 1),
    6: np.rot90(PIXELS),
    7: PIXELS[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(PIXELS, -1),
}


def encoded(image, form, **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def through(image, form, **options):
    return np.asarray(read_picture(io.BytesIO(encoded(image, form, **options))))


@pytest.mark.parametrize("form", ["PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", STORED)
def test_every_orientation_comes_out_upright(form, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = Image.fromarray(STORED[orientation])
    np.testing.assert_array_equal(through(stored, form, exif=exif, lossless=True), PIXELS)


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP"])
def test_a_mistyped_tag_or_unreadable_exif_loses_no_picture(form):
    # Orientation 6, and a resolution that a camera wrote as text.
    tags = struct.pack(">HHHIHHHHI4sI", 2, 0x0112, 3, 1, 6, 0, 0x011A, 2, 3, b"72", 0)
    stored = Image.fromarray(STORED[6])
    plain = through(stored, form)
    turned = through(stored, form, exif=b"Exif\0\0MM\0*\0\0\0\x08" + tags)
    np.testing.assert_array_equal(turned, np.rot90(plain, -1))
    np.testing.assert_array_equal(through(stored, form, exif=b"Exif\0\0nonsense"), plain)


@pytest.mark.parametrize("mode", ["L", "RGBA", "CMYK"])
def test_a_rotated_tiff_on_disk(tmp_path, mode):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GREY)).convert(mode).save(tmp_path / "a.tif", exif=exif)
    np.testing.assert_array_equal(np.asarray(read_picture(tmp_path / "a.tif"))[..., 0], GREY)


def test_32_bit_integers_are_not_taken_for_black():
    with pytest.raises(UnreadablePicture, match="what white is"):
        through(Image.fromarray(GREY.astype(np.int32)), "TIFF")


@pytest.mark.parametrize(
    ("mode", "form"),
    [("RGB", "BMP"), ("RGB", "PPM"), ("RGBA", "PNG"), ("CMYK", "TIFF"), ("RGB", "GIF")],
)
def test_formats_and_modes(mode, form):
    np.testing.assert_array_equal(through(Image.fromarray(PIXELS).convert(mode), form), PIXELS)


def test_cmyk_jpeg_is_not_inverted():
    pixels = through(Image.new("RGB", (8, 8), (200, 50, 20)).convert("CMYK"), "JPEG")
    np.testing.assert_allclose(pixels[4, 4], (200, 50, 20), atol=3)


@pytest.mark.parametrize("form", ["PNG", "TIFF", "PPM"])
@pytest.mark.parametrize("grey", [GREY, GREY.astype(np.uint16) * 257], ids=["8", "16"])
def test_grey_keeps_its_range(form, grey):
    np.testing.assert_array_equal(through(Image.fromarray(grey), form), np.dstack([GREY] * 3))


def test_floats_outside_their_range_are_refused():
    np.testing.assert_array_equal(
        through(Image.fromarray(GREY / np.float32(255)), "TIFF")[..., 0], GREY
    )
    with pytest.raises(UnreadablePicture, match="not from 0 to 1"):
        through(Image.fromarray(GREY.astype(np.float32)), "TIFF")


def test_what_is_hidden_under_transparency_stays_hidden():
    palette = Image.new("P", (2, 2), 0)
    palette.putpalette([255, 0, 0])
    for pixels in (
        through(Image.new("RGBA", (2, 2), (255, 0, 0, 0)), "PNG"),
        through(Image.new("LA", (2, 2), (9, 0)), "PNG"),
        through(palette, "GIF", transparency=0),
    ):
        assert (pixels == 255).all()


def test_heic_is_read_or_names_its_extra(tmp_path):
    file = tmp_path / "IMG_1.HEIC"
    try:
        import pillow_heif
    except ImportError:
        file.write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
        with pytest.raises(UnreadablePicture, match="pip install pillow-heif"):
            read_picture(file)
    else:
        pillow_heif.from_pillow(Image.new("RGB", (64, 64), (200, 50, 20))).save(file)
        np.testing.assert_allclose(np.asarray(read_picture(file))[9, 9], (200, 50, 20), atol=6)


@pytest.mark.parametrize("side", [12_000, 60_000])
def test_a_huge_picture_is_refused_from_its_header(side):
    data = encoded(Image.new("L", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    data = data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
    with pytest.raises(UnreadablePicture, match="limit of 120,000,000 pixels"):
        read_picture(io.BytesIO(data))


@given(
    st.sampled_from(["PNG", "JPEG", "GIF", "WEBP", "TIFF"]),
    st.integers(0, 700),
    st.binary(max_size=3),
)
def test_damage_gives_rgb_or_our_error(form, place, junk):
    data = encoded(Image.fromarray(PIXELS), form)
    data = data[:place] + junk + data[place + len(junk) :] if junk else data[:place]
    with contextlib.suppress(UnreadablePicture):
        assert read_picture(io.BytesIO(data)).mode == "RGB"


def test_finding_pictures(tmp_path):
    kept = ["a/B.JPG", "a/deep/猫.png", "c.webp"]
    for name in [*kept, "a/._B.JPG", ".DS_Store", ".git/x.png", "__MACOSX/y.png", "a/notes.txt"]:
        (tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "root" / name).touch()
    (tmp_path / "root/a/loop").symlink_to(tmp_path / "root")
    (tmp_path / "root/link").symlink_to(tmp_path / "root/a/deep")
    expected = [str(tmp_path / "root" / name) for name in [*kept, "link/猫.png"]]
    assert list(find_pictures(tmp_path / "root")) == expected


def test_crop_pad_and_squash():
    stripes = Image.fromarray(np.uint8([[50] * 4 + [100] * 4 + [200] * 4] * 4)).convert("RGB")

    def fit(resize, size):
        return Preprocessing((size, size), resize, interpolation="nearest").fit(stripes)[..., 0]

    assert fit("crop", 4).tolist() == [[100] * 4] * 4
    assert fit("squash", 3).tolist() == [[50, 100, 200]] * 3
    assert fit("pad", 3).tolist() == [[0, 0, 0], [50, 100, 200], [0, 0, 0]]


def test_a_crop_has_the_pixels_of_scaling_the_whole_picture_first():
    noise = np.random.default_rng(0).integers(256, size=(500, 300, 3), dtype=np.uint8)
    expected = np.asarray(Image.fromarray(noise).resize((256, 426)))[101:325, 16:240]
    actual = Preprocessing((224, 224), crop_fraction=0.875).fit(Image.fromarray(noise))
    np.testing.assert_array_equal(actual, expected)


def test_a_long_strip_gives_its_middle():
    strip = np.zeros((1, 900_000, 3), np.uint8)
    strip[:, 449_990:450_010] = 200
    assert (Preprocessing((224, 224)).fit(Image.fromarray(strip)) == 200).all()


@given(st.tuples(*[st.integers(1, 300)] * 4), st.sampled_from(["crop", "pad", "squash"]))
def test_any_size_fits_any_size(sides, resize):
    pixels = Preprocessing(sides[:2], resize).fit(Image.new("RGB", sides[2:], "white"))
    assert pixels.shape == (*sides[:2], 3)
    assert pixels.max() == 255


def test_channel_statistics_do_not_lose_precision():
    pixels = np.tile(PIXELS, (2000, 5, 5, 1))
    measured = Preprocessing((30, 50)).measured_on(pixels)
    np.testing.assert_allclose(measured.mean, PIXELS.mean((0, 1)) / 255, atol=1e-4)
    np.testing.assert_allclose(measured.std, PIXELS.std((0, 1)) / 255, atol=1e-4)
