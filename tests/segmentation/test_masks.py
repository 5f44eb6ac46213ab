"""Masks as people have them all give the same classes, and move with their images."""

import jax
import numpy as np
import pytest
from PIL import Image

from tests.support import assert_equal, save
from vit_jax import InputError, load_config
from vit_jax.config import typed
from vit_jax.datasets.sources import open_source
from vit_jax.segmentation.augment import MaskAugmentation
from vit_jax.segmentation.masks import COLOUR, IGNORED, read_legend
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


def studied(tmp_path, images, legend="", ignore=-1, name="classes.txt"):
    paths = [str(tmp_path / f"{number}.png") for number in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        image.save(path)
    if legend:
        (tmp_path / name).write_text(legend, encoding="utf-8")
    task = Segmentation(read_legend(tmp_path), ignore)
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


def test_a_missing_mask_is_named(tmp_path):
    for name in ("images/a.jpg", "images/b.jpg", "masks/a.jpg"):
        save(grey(0, 128, 255), tmp_path / "train" / name)
    with pytest.raises(InputError, match=r"no mask(?s:.*)b\.jpg"):
        open_source(tmp_path, labels="masks")


def test_a_lossy_mask_is_named(tmp_path):
    save(grey(0, 128, 255), tmp_path / "train/masks/a.jpg")
    with pytest.raises(InputError, match=r"a\.jpg cannot be used: it is saved with loss"):
        Segmentation().study([str(tmp_path / "train/masks/a.jpg")])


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
    assert read_legend(tmp_path) == [("sky", COLOUR | 0x010203), ("road 2", COLOUR | 0x040506)]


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
