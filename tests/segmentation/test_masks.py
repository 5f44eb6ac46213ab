"""Masks as people have them all give the same classes, and move with their images."""

import itertools
import re

import jax
import numpy as np
import pytest
from PIL import Image, ImageFilter

from tests.support import assert_equal
from vit_jax import InputError, load_config
from vit_jax.config import typed
from vit_jax.segmentation.augment import MaskAugmentation
from vit_jax.segmentation.drawing import class_colours
from vit_jax.segmentation.legend import COLOUR, read_legend
from vit_jax.segmentation.masks import IGNORED
from vit_jax.tasks import Segmentation

CLASSES = np.arange(48).reshape(6, 8) % 3
COLOURS = np.uint8([[0, 0, 0], [128, 64, 128], [70, 70, 70]])
NAMES = "sky\nroad\ntraffic light 2\n"


def with_palette(indices, colours):
    image = Image.fromarray(np.uint8(indices))
    image.putpalette(np.uint8(colours).tobytes())
    return image


def grey(*values, dtype="uint8"):
    return Image.fromarray(np.array(values, dtype)[CLASSES])


def studied(tmp_path, images, legend="", ignore=-1, name="classes.txt", extension="png"):
    paths = [str(tmp_path / f"{number}.{extension}") for number in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        image.save(path)
    if legend:
        (tmp_path / name).write_text(legend, encoding="utf-8")
    task = Segmentation(read_legend(tmp_path / name) if legend else [], ignore)
    task.study(paths)
    return task, task.targets(paths)


@pytest.mark.parametrize("legend", ["", NAMES])
@pytest.mark.parametrize(
    "image",
    [
        grey(0, 1, 2),
        grey(0, 1, 2, dtype="uint16"),
        grey(0, 128, 255),
        grey(0, 128, 255).convert("RGB"),
        with_palette(CLASSES, COLOURS),
        with_palette(2 - CLASSES, [[255] * 3, [128] * 3, [0] * 3]),
    ],
)
def test_indices_palettes_and_grey_levels(image, legend, tmp_path):
    task, targets = studied(tmp_path, [image], legend)
    assert_equal(targets[0], CLASSES)
    assert len(task.names) == 3
    assert not legend or task.names == NAMES.splitlines()


@pytest.mark.parametrize(
    ("name", "legend"),
    [
        ("classes.txt", "sky 0,0,0\nroad #804080\nlight 2 (70, 70, 70)\n"),
        (
            "class_dict.csv",
            '\ufeffname,r,g,b\r\nsky,0,0,0\r\nroad, 128, 64, 128\r\n"light 2",70,70,70',
        ),
        (
            "labelmap.txt",
            "# label:color_rgb:parts:actions\nsky:0,0,0::\nroad:128,64,128::\nlight 2:70,70,70::",
        ),
        ("label_colors.txt", "0 0 0\tsky\n128 64 128\troad\n70 70 70\t\tlight 2\n\n"),
    ],
)
def test_colours_with_a_table(name, legend, tmp_path):
    images = [Image.fromarray(COLOURS[CLASSES]), with_palette(2 - CLASSES, COLOURS[::-1])]
    task, targets = studied(tmp_path, images, legend, name=name)
    assert task.names == ["sky", "road", "light 2"]
    assert_equal(targets, np.array([CLASSES] * 2))


@pytest.mark.parametrize(
    ("image", "ignore"), [(grey(0, 1, 255), -1), (grey(0, 1, 2), 2), (grey(0, 255, 128), 128)]
)
def test_pixels_without_a_label(image, ignore, tmp_path):
    task, targets = studied(tmp_path, [image], "sky\nroad", ignore)
    assert_equal(targets[0], np.array([0, 1, IGNORED])[CLASSES])
    assert task.names == ["sky", "road"]


@pytest.mark.parametrize(
    ("images", "legend", "cause"),
    [
        ([grey(0, 1, 2), grey(0, 1, 7)], NAMES, "has the value 7"),
        ([grey(0, 128, 255), grey(0, 77, 255), grey(0, 128, 255)], NAMES, "Name each"),
        ([grey(0, 0, 255), grey(0, 1, 254)], "", "has the value 254"),
        ([grey(0, 1, 2), Image.fromarray(COLOURS[CLASSES])], "", "is in colour"),
        ([with_palette(CLASSES, COLOURS), with_palette(CLASSES, COLOURS[::-1])], "", "palette"),
        ([grey(0, 0, 1), Image.fromarray(COLOURS[CLASSES])], "a 0,0,0\nb 70,70,70", "#804080"),
    ],
)
def test_a_doubtful_mask_is_named(images, legend, cause, tmp_path):
    with pytest.raises(InputError, match=rf"1\.png.*{cause}"):
        studied(tmp_path, images, legend)


def test_the_table_gives_each_values_class_and_fraction(tmp_path, capsys):
    studied(tmp_path, [grey(0, 1, 255)], "sky\nroad")
    rows = [line.split(maxsplit=2) for line in capsys.readouterr().err.splitlines()[-3:]]
    assert rows[:2] == [["0", "33.33%", "sky"], ["1", "33.33%", "road"]]
    assert rows[2][:2] == ["255", "33.33%"]
    assert "no label" in rows[2][2]


@pytest.mark.parametrize(("legend", "index"), [("", 15), ("background\nperson", 1)])
def test_a_palettes_few_indices_are_no_grey_levels(legend, index, tmp_path):
    palette = np.random.default_rng(0).integers(256, size=(256, 3))
    image = with_palette(np.array([0, 15, 255])[CLASSES], palette)
    assert_equal(studied(tmp_path, [image], legend)[1][0], np.array([0, index, IGNORED])[CLASSES])


def disc(row=20, column=20, radius=11):
    rows, columns = np.indices((64, 64))
    return np.uint8(np.hypot(rows - row, columns - column) < radius)


def blurred(values):
    return Image.fromarray(np.uint8(values)).filter(ImageFilter.GaussianBlur(0.8))


def halved(values):
    doubled = np.kron(values, np.ones((2, 2), np.uint8))
    return Image.fromarray(np.roll(doubled, (1, 1), (0, 1))).reduce(2)


@pytest.mark.parametrize("legend", ["", "leaf\nrust", "leaf 0,0,0\nrust 255,255,255"])
@pytest.mark.parametrize(
    ("soften", "extension"), [(blurred, "png"), (halved, "png"), (Image.fromarray, "jpg")]
)
def test_two_classes_with_soft_edges_are_cut_at_the_middle(soften, extension, legend, tmp_path):
    images = [soften(255 * disc()), soften(0 * disc())]
    task, targets = studied(tmp_path, images, legend, extension=extension)
    assert len(task.names) == 2
    assert_equal(targets[0], np.asarray(Image.open(tmp_path / f"0.{extension}")) >= 128)
    assert (targets[0] == disc()).mean() > 0.98
    assert not targets[1].any()


def test_a_jpeg_mask_that_was_saved_again_as_png_has_two_classes(tmp_path):
    Image.fromarray(255 * disc()).save(tmp_path / "mask.jpg", quality=95)
    assert_equal(studied(tmp_path, [Image.open(tmp_path / "mask.jpg")])[1][0], disc())


def test_a_held_out_mask_may_be_soft_where_the_training_masks_are_not(tmp_path):
    task, _ = studied(tmp_path, [Image.fromarray(255 * disc())])
    blurred(255 * disc()).save(tmp_path / "held.png")
    assert (task.mask(str(tmp_path / "held.png")) == disc()).mean() > 0.99


@pytest.mark.parametrize(
    ("image", "extension", "cause"),
    [
        (Image.fromarray(255 * disc() + 128 * disc(44, 44)), "jpg", "in a lossy format"),
        (Image.fromarray(disc() + 2 * disc(44, 44)), "jpg", "in a lossy format"),
        (Image.fromarray(COLOURS[disc() + 2 * disc(44, 44)]), "jpg", "in a lossy format"),
        (blurred(255 * disc() + 128 * disc(44, 44)), "png", "resized with blending"),
        (blurred(255 * disc() + 2 * disc(44, 44)), "png", "resized with blending"),
    ],
)
def test_three_blurred_classes_are_refused(image, extension, cause, tmp_path):
    with pytest.raises(InputError, match=cause) as refusal:
        studied(tmp_path, [image], extension=extension)
    assert "ignore_index" not in str(refusal.value)


def test_thin_classes_are_no_soft_edges(tmp_path):
    values = 255 * disc()
    values[50] = 85
    values[:, 50] = 170
    assert_equal(studied(tmp_path, [Image.fromarray(values)])[1][0], values // 85)


def refusal_of(*arguments):
    with pytest.raises(InputError) as refusal:
        studied(*arguments)
    return str(refusal.value)


def test_masks_of_1_and_of_255_are_one_class_by_the_refusals_list(tmp_path):
    images = [Image.fromarray(disc()), Image.fromarray(255 * disc())]
    lines = re.findall(r"^  (.*)", refusal_of(tmp_path, images), re.MULTILINE)
    task, targets = studied(tmp_path, images, "\n".join(lines))
    assert task.names == ["background", "object"]
    assert_equal(targets, np.array([disc()] * 2))
    assert_equal(studied(tmp_path, images, ignore=255)[1][1], -disc().astype(int))


@pytest.mark.parametrize(("void", "first"), [(0, 1), (3, 0)])
def test_the_advice_for_one_value_too_many_shifts_no_name(void, first, tmp_path):
    values = np.uint8(CLASSES + first)
    values[0] = void
    images = [Image.fromarray(values)]
    (advised,) = re.findall(r"ignore_index=(\d+)", refusal_of(tmp_path, images, NAMES))
    task, targets = studied(tmp_path, images, NAMES, int(advised))
    assert task.names == NAMES.splitlines()
    assert_equal(targets[0, 1:], CLASSES[1:])
    assert (targets[0, 0] == IGNORED).all()


def test_an_unnamed_background_is_the_first_advice_where_0_is_most_pixels(tmp_path):
    images = [Image.fromarray(disc() + 2 * disc(44, 44))]
    advice = re.findall(r"^If .*", refusal_of(tmp_path, images, "rust\nscab"), re.MULTILINE)
    assert "name 0 at the top" in advice[0]
    assert_equal(studied(tmp_path, images, "leaf\nrust\nscab")[1][0], np.asarray(images[0]))


def test_the_advice_for_an_unknown_value_leaves_255_without_a_label(tmp_path):
    images = [grey(0, 1, 255), grey(0, 1, 7)]
    (advised,) = re.findall(r"ignore_index=(\d+)", refusal_of(tmp_path, images, "sky\nroad"))
    _, targets = studied(tmp_path, images, "sky\nroad", int(advised))
    assert_equal(targets, np.array([np.array([0, 1, IGNORED])[CLASSES]] * 2))


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\nname;r;g;b\nsky;1.28E+02;64;0\nroad;4;5;6",
        "Street survey, March\nname,r,g,b\nsky,128,64,0\nroad,4,5,6",
        "Classes\n\nsky 128,64,0\nroad 4,5,6",
    ],
)
def test_a_list_with_a_title_or_a_sep_line_reads_as_a_clean_one(text, tmp_path):
    (tmp_path / "classes.csv").write_text(text)
    expected = [("sky", COLOUR | 0x804000), ("road", COLOUR | 0x040506)]
    assert read_legend(tmp_path / "classes.csv") == expected


@pytest.mark.parametrize("title", ["Classes of the survey\n", "Street:\n\n", "sep=,\n"])
def test_a_title_above_plain_names_shifts_none(title, tmp_path):
    assert studied(tmp_path, [grey(0, 1, 2)], title + NAMES)[0].names == NAMES.splitlines()


def colours_of(count, legend=()):
    task = Segmentation(legend, names=list(map(str, range(count))), indices={}, palette={})
    return class_colours(task).astype(int)


def test_twenty_classes_have_colours_far_from_each_other_and_from_black():
    colours = [*colours_of(20), np.zeros(3)]
    assert min(np.linalg.norm(a - b) for a, b in itertools.combinations(colours, 2)) > 60


def test_255_classes_have_255_colours():
    assert len(np.unique(colours_of(255), axis=0)) == 255


def test_a_lists_colours_are_kept_and_its_numbers_are_no_colours():
    assert colours_of(2, [("0", COLOUR | 0x804000), ("1", COLOUR)]).tolist()[0] == [128, 64, 0]
    assert_equal(colours_of(2, [("0", 7), ("1", 26)]), colours_of(2))


@pytest.mark.parametrize("fill", ["black_noise", "mirror_grey"])
def test_augmentation_moves_a_mask_with_its_image_and_blends_no_index(fill):
    keys = {"augment.crop_area": 0.3, "augment.randaugment_ops": 3, "augment.fill": fill}
    config = load_config("mini_vit", keys).augment
    augment = typed(MaskAugmentation, config, is_rgb=False)
    coarse = 2 * np.random.default_rng(0).integers(1, 4, size=(32, 3, 3))
    masks = np.kron(coarse, np.ones((1, 16, 16), int)).astype(np.int16)
    images = np.repeat(np.uint8(30 * masks)[..., None], 3, axis=-1)
    images, moved = jax.jit(augment)(
        jax.random.split(jax.random.key(0), 32), images, masks, np.arange(32)
    )
    assert set(np.unique(moved)) == {IGNORED, 2, 4, 6}
    assert (moved != masks).mean() > 0.3
    assert (abs(images[..., 0] - 30 * moved) < 30)[moved != IGNORED].mean() > 0.97


@pytest.mark.parametrize(
    "text",
    [
        '"name","r","g","b"\n"sky","1","2","3"\n"road 2","4","5","6"\n',
        "Blue;Green;Red;Name;Remarks\n3;2;1;sky;checked\n;;;;\n6.0;5.0;4.0;road 2;\n",
        '"sky","1","2","3"\n \n"road 2","4","5","6"\n',
    ],
)
def test_a_colour_table_as_a_spreadsheet_saves_it(tmp_path, text):
    (tmp_path / "class_dict.csv").write_text(text)
    assert read_legend(tmp_path / "class_dict.csv") == [
        ("sky", COLOUR | 0x010203),
        ("road 2", COLOUR | 0x040506),
    ]


@pytest.mark.parametrize(
    ("values", "legend"),
    [
        ((0, 1, 2), "name\nsky\nroad\ncar"),
        ((0, 1, 2), "id,name\n2,car\n0,sky\n1,road"),
        ((7, 8, 26), "26 car\n0 unused\n7 sky\n8 road"),
    ],
)
def test_a_header_or_numbered_lines_shift_no_name(values, legend, tmp_path):
    task, targets = studied(tmp_path, [grey(*values)], legend)
    assert [task.names[index] for index in targets[0, 0, :3]] == ["sky", "road", "car"]


@pytest.mark.parametrize("columns", [8, 6])
def test_dihedral_flips_move_the_mask_too(columns):
    pixels = np.random.default_rng(0).integers(256, size=(20, 8, columns, 3), dtype=np.uint8)
    augment = jax.jit(MaskAugmentation(0, "dihedral").__call__)
    keys = jax.random.split(jax.random.key(0), 20)
    images, masks = jax.device_get(augment(keys, pixels, np.int32(pixels[..., 0]), np.zeros(20)))
    assert (masks != pixels[..., 0]).any()
    assert (masks == images[..., 0]).all()
