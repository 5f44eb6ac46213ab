import contextlib
import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, PngImagePlugin

from vit_jax.data.decoding import DecodeOptions, decoded, read_image
from vit_jax.data.examples import Examples
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.data.summaries import bit_depth_of
from vit_jax.datasets.sources.folder import find_images
from vit_jax.inference.inputs import fitted
from vit_jax.messages import InputError, UnreadableImage

PIXELS = np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype=np.uint8)
GREY = PIXELS[..., 0]
# How a camera stores an upright image, under each EXIF orientation.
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
    return np.asarray(read_image(io.BytesIO(encoded(image, form, **options))))


@pytest.mark.parametrize("form", ["PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", STORED)
def test_every_orientation_comes_out_upright(form, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = Image.fromarray(STORED[orientation])
    np.testing.assert_array_equal(through(stored, form, exif=exif, lossless=True), PIXELS)


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP"])
def test_a_mistyped_tag_or_unreadable_exif_loses_no_image(form):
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
    np.testing.assert_array_equal(np.asarray(read_image(tmp_path / "a.tif"))[..., 0], GREY)


def test_32_bit_integers_are_not_taken_for_black():
    with pytest.raises(UnreadableImage, match="what white is"):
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
    with pytest.raises(UnreadableImage, match="not from 0 to 1"):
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
        with pytest.raises(UnreadableImage, match="pip install pillow-heif"):
            read_image(file)
    else:
        pillow_heif.from_pillow(Image.new("RGB", (64, 64), (200, 50, 20))).save(file)
        np.testing.assert_allclose(np.asarray(read_image(file))[9, 9], (200, 50, 20), atol=6)


@pytest.mark.parametrize("side", [12_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(side):
    data = encoded(Image.new("L", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    data = data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
    with pytest.raises(UnreadableImage, match="limit of 120,000,000 pixels"):
        read_image(io.BytesIO(data))


@given(
    st.sampled_from(["PNG", "JPEG", "GIF", "WEBP", "TIFF"]),
    st.integers(0, 700),
    st.binary(max_size=3),
)
def test_damage_gives_rgb_or_our_error(form, place, junk):
    data = encoded(Image.fromarray(PIXELS), form)
    data = data[:place] + junk + data[place + len(junk) :] if junk else data[:place]
    with contextlib.suppress(UnreadableImage):
        assert read_image(io.BytesIO(data)).mode == "RGB"


RAMP = np.tile(np.linspace(0, 1, 16), (4, 1))


def read(data, **reading):
    return np.asarray(read_image(io.BytesIO(data), DecodeOptions(**reading)))


def tiff(values, bits, more=None):
    """Written by hand, since Pillow saves neither 12 bits nor 16-bit colour."""
    digits = "".join(f"{value:0{bits}b}" for value in np.rint(values).astype(int).ravel())
    data, order = int(digits, 2).to_bytes(len(digits) // 8), "<" if bits == 12 else ">"
    samples = values.size // 64
    tags = {256: 16, 257: 4, 258: bits, 259: 1, 262: 1 + (samples == 3), 273: 8, 277: samples}
    tags = sorted((tags | {278: 4, 279: len(data)} | (more or {})).items())
    if more and more.get(262) == 0:  # Pillow knows only the little-endian kind.
        data, order = np.frombuffer(data, ">u2").astype("<u2").tobytes(), "<"
    entries = b"".join(struct.pack(f"{order}HHIHxx", tag, 3, 1, value) for tag, value in tags)
    start = struct.pack(f"{order}2sHI", b"II" if order == "<" else b"MM", 42, 8 + len(data))
    return start + data + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def deep_png(values, **chunks):
    rows = b"".join(b"\0" + row.tobytes() for row in np.rint(values).astype(">u2"))
    header = struct.pack(">IIBBxxx", 16, 4, 16, 2 * (values.ndim == 3))
    parts = {"IHDR": header} | chunks | {"IDAT": zlib.compress(rows), "IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        len(body).to_bytes(4) + kind.encode() + body + zlib.crc32(kind.encode() + body).to_bytes(4)
        for kind, body in parts.items()
    )


COLOUR = np.dstack([RAMP, RAMP, RAMP])


@pytest.mark.parametrize(
    ("data", "bit_depth"),
    [
        (tiff(RAMP * 4095, 12), 0),
        (tiff((1 - RAMP) * 65535, 16, {262: 0}), 0),
        (tiff(RAMP * 1023, 16, {281: 1023}), 0),
        (tiff(RAMP * 32767, 16, {339: 2}), 0),
        (tiff(COLOUR * 4095, 16), 12),
        (deep_png(RAMP * 1023), 10),
        (deep_png(RAMP * 1023, sBIT=b"\x0a"), 0),
        (deep_png(RAMP * 65535, sBIT=b"\x0a"), 0),
        (deep_png(COLOUR * 1023), 10),
        (deep_png(COLOUR * 4095, sBIT=b"\x0c" * 3), 0),
        (b"P6 16 4 65535\n" + np.rint(COLOUR * 4095).astype(">u2").tobytes(), 12),
        (tiff(RAMP * 4095, 16, {341: 4095}), 0),
        (b"P5 16 4 1023\n" + np.rint(RAMP * 1023).astype(">u2").tobytes(), 10),
        (encoded(Image.fromarray(np.rint(RAMP * 255).astype(np.uint8)), "PNG"), 10),
    ],
    ids=range(14),
)
def test_a_deep_ramp_goes_from_black_to_white(data, bit_depth):
    np.testing.assert_allclose(read(data, bit_depth=bit_depth), COLOUR * 255, atol=1)


def test_values_past_the_given_depth_are_refused():
    with pytest.raises(UnreadableImage, match=r"not from 0 to 1023; give its depth"):
        read(deep_png(RAMP * 4095), bit_depth=10)


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
SWAPPED = SRGB.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_a_colour_profile_is_honoured(mode):
    red = Image.new("RGB", (4, 4), "red").convert(mode)
    np.testing.assert_allclose(through(red, "PNG", icc_profile=SWAPPED)[0, 0], (0, 0, 255), atol=2)
    for harmless in (SRGB, b"no profile"):
        assert (through(Image.fromarray(PIXELS), "PNG", icc_profile=harmless) == PIXELS).all()


def test_large_metadata_loses_no_png_and_no_profile():
    (text := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", "edit" * 300_000, zip=True)
    image = Image.fromarray(PIXELS)
    np.testing.assert_array_equal(through(image, "PNG", pnginfo=text), PIXELS)
    large = encoded(image, "PNG", icc_profile=SWAPPED + bytes(1_200_000))
    np.testing.assert_allclose(read(large), PIXELS[..., ::-1], atol=2)
    with pytest.raises(UnreadableImage, match="damaged"):
        read(large[:-60])


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixel(options):
    data = encoded(Image.fromarray(np.tile(PIXELS, (6, 2, 1))), "JPEG", **options)
    for end in (-1, -2):
        np.testing.assert_array_equal(read(data[:end]), read(data))
    for end in range(len(data) // 2, len(data) - 2):
        with contextlib.suppress(UnreadableImage):
            np.testing.assert_array_equal(read(data[:end]), read(data), f"cut at {end}")


def test_finding_images(tmp_path):
    kept = ["a/B.JPG", "a/deep/猫.png", "c.webp"]
    for name in [
        *kept,
        "a/._B.JPG",
        ".DS_Store",
        ".git/x.png",
        "__MACOSX/y.png",
        "a/notes.txt",
        "a/@eaDir/B.JPG/thumb.jpg",
        "#recycle/z.png",
    ]:
        (tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "root" / name).touch()
    (tmp_path / "root/a/self").symlink_to("self")
    (tmp_path / "root/a/loop").symlink_to(tmp_path / "root")
    (tmp_path / "root/link").symlink_to(tmp_path / "root/a/deep")
    expected = [str(tmp_path / "root" / name) for name in [*kept, "link/猫.png"]]
    assert list(find_images(tmp_path / "root")) == expected


def test_crop_pad_and_squash():
    stripes = Image.fromarray(np.uint8([[50] * 4 + [100] * 4 + [200] * 4] * 4)).convert("RGB")

    def fit(resize, size):
        return Preprocessing((size, size), resize, interpolation="nearest").fit(stripes)[..., 0]

    assert fit("crop", 4).tolist() == [[100] * 4] * 4
    assert fit("squash", 3).tolist() == [[50, 100, 200]] * 3
    assert fit("pad", 3).tolist() == [[0, 0, 0], [50, 100, 200], [0, 0, 0]]


def test_a_crop_has_the_pixels_of_scaling_the_whole_image_first():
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


@pytest.mark.parametrize("mode", ["L", "LA", "P", "1", "RGBA", "RGB"])
@pytest.mark.parametrize(("channels", "values"), [(3, ""), (1, "uint8")])
def test_fit_gives_the_models_shape_from_any_mode(mode, channels, values):
    model = Preprocessing((4, 4), mean=(0.5,) * channels, std=(0.5,) * channels, values=values)
    pixels = model.fit(Image.new("L", (7, 5), 255).convert(mode))
    assert (pixels.shape, pixels.dtype) == (model.shape, model.dtype)
    np.testing.assert_allclose(pixels, 255)


@pytest.mark.parametrize("shape", [(4, 4, 3), (3, 3, 3), (1, 5, 3), (3, 4, 1)])
def test_an_array_with_few_rows_has_its_channels_last(shape):
    array = np.resize(PIXELS, shape)
    np.testing.assert_array_equal(decoded(array), np.broadcast_to(array, (*shape[:2], 3)))


@pytest.mark.parametrize(
    "data",
    [
        deep_png(RAMP * 4095),
        deep_png(COLOUR * 4095),
        tiff(RAMP * 4095, 16),
        tiff(RAMP * 4095, 16, {339: 2}),
        tiff(COLOUR * 4095, 16),
        b"P5 16 4 65535\n" + np.rint(RAMP * 4095).astype(">u2").tobytes(),
    ],
    ids=["grey PNG", "colour PNG", "grey TIFF", "signed TIFF", "colour TIFF", "PGM"],
)
@pytest.mark.parametrize("opened", [bytes, lambda data: Image.open(io.BytesIO(data))])
def test_a_model_refuses_an_unclear_depth_until_it_is_given(data, opened):
    with pytest.raises(InputError, match=r"only 12 of its 16 bits.*--bit-depth=12"):
        fitted(opened(data), Preprocessing((4, 16)))
    pixels = fitted(opened(data), Preprocessing((4, 16), bit_depth=12))
    np.testing.assert_allclose(pixels, COLOUR * 255, atol=0.6)


@pytest.mark.parametrize(
    "data",
    [deep_png(RAMP * 65535), deep_png(RAMP * 4095, sBIT=b"\x0c"), tiff(RAMP * 4095, 12)],
    ids=["all 16 bits", "sBIT", "packed"],
)
def test_a_model_reads_a_clear_depth_unasked(data):
    np.testing.assert_allclose(fitted(data, Preprocessing((4, 16))), COLOUR * 255, atol=0.6)


def test_a_uint16_array_is_read_at_the_models_depth_however_dark():
    pixels = fitted(np.full((4, 4), 160, np.uint16), Preprocessing((4, 4), bit_depth=12))
    assert (pixels == 10).all()


@pytest.mark.parametrize(
    ("peaks", "depth"), [((900, 2100), 12), ((4000, 60_000), 16), ((40_000, 60_000), 0)]
)
def test_a_training_set_gives_a_depth_at_which_all_of_it_is_read(peaks, depth, tmp_path):
    for peak in peaks:
        (tmp_path / f"{peak}.png").write_bytes(deep_png(RAMP * peak))
    paths = [str(path) for path in tmp_path.iterdir()]
    assert bit_depth_of(Examples.of_files(paths)) == depth
    for path in paths:
        assert fitted(path, Preprocessing((4, 16), bit_depth=depth)).any()
