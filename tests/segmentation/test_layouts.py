"""Each image gets its own mask and its own split, however a data set is laid out."""

import io
import json
import re
import shlex

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from tests.segmentation.test_segmentation import SCRATCH, painting
from tests.support import assert_equal, save, tiny_config
from vit_jax import InputError
from vit_jax.config import typed
from vit_jax.datasets import stored_splits
from vit_jax.datasets.sources import open_source
from vit_jax.datasets.sources.options import TableOptions
from vit_jax.datasets.splitting import DataOptions
from vit_jax.segmentation.legend import legend_of
from vit_jax.tasks import Segmentation
from vit_jax.training.build import prepare

SPLITS = ["train"] * 4 + ["val"] * 2 + ["test"] * 2
NAMES = ["blue", "green", "red"]


def write(root, *templates):
    """Writes eight images by the first template, and their masks by each of the others."""
    for n, split in enumerate(SPLITS):
        image, mask = painting(n)
        words = {"n": n, "split": split, "Split": split.title(), "city": "ab"[n % 2]}
        words |= {"half": n // 2, "word": ["red_apple", "red_car", "red", "car"][n % 4] + "s" * n}
        save(image, root / templates[0].format(**words))
        for template in templates[1:]:
            save(Image.fromarray(mask), root / template.format(**words))


def read(source):
    """Returns the task, and each image's split and mask by the seed of its painting."""
    task = Segmentation(legend_of(list(source.values())))
    task.study([x.label(row) for x in source.values() for row in range(len(x))])
    paintings = np.array([painting(n)[0] for n in range(len(SPLITS))], int)
    found = {}
    for split, examples in source.items():
        for row in range(len(examples)):
            distances = np.abs(paintings - np.asarray(examples[row]["image"])).sum(axis=(1, 2, 3))
            found[int(distances.argmin())] = split, task.mask(examples.label(row))
    return task, found


def opened(root, **keys):
    return open_source(root, labels="masks", table=TableOptions(**keys))


def assert_read_rightly(source, splits=SPLITS):
    _, found = read(source)
    assert [found[n][0] for n in sorted(found)] == splits
    for n, (_, mask) in found.items():
        assert_equal(mask, painting(n)[1])


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{split}/images/{n}.jpg", "{split}/masks/{n}.png"),
        ("images/{split}/{n}.jpg", "annotations/{split}/{n}.png"),
        ("{split}/p{n}_jpg.rf.a{n}f.jpg", "{split}/p{n}_jpg.rf.a{n}f_mask.png"),
        ("{split}/{n}.png", "{split}annot/{n}.png"),
        ("{split}_images/{n}.png", "{split}_masks/{n}.png"),
        ("{split}2017/{n}.jpg", "stuff/{split}2017/{n}.png"),
        ("{split}/images/0{n}_{split}.tif", "{split}/1st_manual/0{n}_manual1.gif"),
        (
            "left8bit/{split}/{city}/{city}_{n}_left8bit.png",
            "fine/{split}/{city}/{city}_{n}_fine_ids.png",
        ),
        ("ISIC_{Split}_Input/ISIC_{n}.jpg", "ISIC_{Split}_GroundTruth/ISIC_{n}_segmentation.png"),
        ("{split}/{n}_sat.jpg", "{split}/{n}_mask.png"),
        ("{split}_{n}.bmp", "{split}_{n}_anno.bmp"),
        ("images/{split}/{n}.jpg", "masks/{n}.png"),
        ("{split}/{city}/{half}.png", "{split}/{city}/{half}_mask.png"),
        ("images/{city}/{half}.jpg", "masks/{city}/{half}_m.png"),
        ("{city}/images/{half}.png", "{city}/masks/{half}.png"),
        ("images/{city}/{n}.jpg", "masks/{n}.png"),
        ("{city}/Imgs/exp_{n}.jpg", "{city}/Imgs/exp_{n}.png"),
        ("case{n}/image.png", "case{n}/mask.png"),
        ("img/image_{n}.png", "gt/mask_{n}.png"),
        ("Image_0{n}L.jpg", "Image_0{n}L_1stHO.png"),
        ("{word}.jpg", "{word}-outline.png"),
        ("a/{n}.png", "b/{n}.png"),
        ("raw/{n}.png", "{n}.png"),
        ("labelled_images/{n}.png", "labels/{n}.png"),
    ],
)
def test_one_rule_finds_the_pairs_and_the_splits(image, mask, tmp_path):
    write(tmp_path, image, mask)
    assert_read_rightly(opened(tmp_path), SPLITS if "plit}" in image else ["all"] * 8)


@pytest.mark.parametrize(
    "templates",
    [
        ("{split}/images/{n}_{split}.tif", "{split}/manual/{n}_1.gif", "{split}/mask/{n}_mask.gif"),
        ("{split}/{n}.jpg", "{split}/{n}_anna.png", "{split}/{n}_ben.png"),
        ("{split}/{n}.jpg", "{split}/{n}_mask.png", "{split}/{n}_mask_2.png"),
        ("{split}/images/{n}.jpg", "{split}/masks/a/{n}.png", "{split}/masks/b/{n}.png"),
    ],
)
def test_two_sets_of_masks_are_refused_with_the_patterns_of_each(templates, tmp_path):
    write(tmp_path, *templates)
    with pytest.raises(InputError, match="2 ways") as refusal:
        opened(tmp_path)
    used = set()
    for line in re.findall(r"--config.*", str(refusal.value)):
        keys = dict(word.removeprefix("--config.data.").split("=") for word in shlex.split(line))
        source = opened(tmp_path, **keys)
        assert_read_rightly(source)
        used.add(source["train"].label(0))
        assert opened(tmp_path, masks=keys["masks"])["train"].label(0) == source["train"].label(0)
    assert len(used) == 2


def test_patterns_pair_files_whose_names_the_rule_does_not(tmp_path):
    write(tmp_path, "{split}/scans/scan{n}.jpg", "{split}/drawn/outline{n}.png")
    with pytest.raises(InputError, match="no images with masks") as refusal:
        prepare(tiny_config(tmp_path, SCRATCH))
    keys = dict(re.findall(r"--config\.(\S+)='(.*?)'", str(refusal.value)))
    splits = prepare(tiny_config(tmp_path, SCRATCH | keys)).data.splits
    assert_read_rightly({name: split.examples for name, split in splits.items()})


def test_overlays_and_instance_masks_are_not_the_masks(tmp_path):
    write(tmp_path, "JPEGImages/{n}.jpg", "SegmentationClass/{n}.png", "SegmentationObject/{n}.png")
    write(tmp_path, "SegmentationClassVisualization/{n}.jpg")
    assert "SegmentationClass/" in opened(tmp_path)["all"].label(0)


def test_an_images_further_masks_are_joined(tmp_path):
    write(tmp_path, "{city}/x ({n}).png", "{city}/x ({n})_mask.png")
    mask = painting(0)[1]
    save(Image.fromarray(mask * (mask == 1)), tmp_path / "a/x (0)_mask.png")
    save(Image.fromarray(mask * (mask == 2)), tmp_path / "a/x (0)_mask_1.png")
    assert_read_rightly(opened(tmp_path), ["all"] * 8)


@pytest.mark.parametrize("templates", [("images/{n}.jpg", "masks/{n}.png"), ("{n}.jpg", "{n}.png")])
def test_a_missing_mask_is_named(templates, tmp_path):
    write(tmp_path, *templates)
    (tmp_path / templates[1].format(n=3)).unlink()
    with pytest.raises(InputError, match=r"no mask(?s:.*)3\.jpg"):
        opened(tmp_path)


def test_a_test_split_without_any_masks_is_left_out(tmp_path):
    write(tmp_path, "{split}/images/{n}.jpg", "{split}/masks/{n}.png")
    for file in tmp_path.glob("test/masks/*"):
        file.unlink()
    assert_read_rightly(opened(tmp_path), SPLITS[:6])


def test_two_files_with_one_stem_are_named(tmp_path):
    write(tmp_path, "images/{n}.jpg", "masks/{n}.png")
    save(painting(9)[0], tmp_path / "images/3.png")
    with pytest.raises(InputError, match=r"3\.jpg and .*3\.png have the same stem"):
        opened(tmp_path)


def test_two_test_sets_are_not_mixed(tmp_path):
    write(tmp_path, "{split}_{city}/{n}.jpg", "{split}_{city}/{n}.png")
    with pytest.raises(InputError, match="several val sets"):
        opened(tmp_path)


def test_a_class_called_train_is_not_taken_for_the_split(tmp_path):
    write(tmp_path, "{city}/{n}.jpg", "{city}/{n}.png")
    (tmp_path / "a").rename(tmp_path / "train")
    with pytest.raises(InputError, match="rename it"):
        opened(tmp_path)


# Lists of stems.


def write_lists(folder, line="p{n}", start="", splits=("train", "val", "test")):
    folder.mkdir(parents=True, exist_ok=True)
    for split in splits:
        lines = [line.format(n=n) for n, own in enumerate(SPLITS) if own == split]
        (folder / f"{split}.txt").write_text(start + "\n".join(lines) + "\n", encoding="utf-8")


@pytest.mark.parametrize(
    ("line", "start"),
    [
        ("p{n}", ""),
        (" p{n}.jpg \r", "\ufeff"),
        ("p{n} 1 1 2", "#Image CLASS-ID SPECIES\n"),
        ("/data/voc/images/p{n}.jpg /data/voc/masks/p{n}.png", ""),
        ('"images\\p{n}.jpg";"x"', "My images\n\nfile;note\n"),
    ],
)
def test_lists_of_stems_give_the_splits(line, start, tmp_path):
    write(tmp_path, "images/p{n}.jpg", "masks/p{n}.png")
    write_lists(tmp_path, line, start)
    assert_read_rightly(opened(tmp_path))


def test_only_the_images_in_vocs_segmentation_lists_need_masks(tmp_path):
    write(tmp_path, "JPEGImages/p{n}.jpg", "SegmentationClass/p{n}.png")
    save(painting(20)[0], tmp_path / "JPEGImages/p20.jpg")
    write_lists(tmp_path / "ImageSets/Segmentation")
    write_lists(tmp_path / "ImageSets/Main", "p20", splits=["train"])
    assert_read_rightly(opened(tmp_path))


def test_without_a_list_for_train_the_unlisted_images_are_trained_on(tmp_path):
    write(tmp_path, "images/p{n}.jpg", "masks/p{n}.png")
    write_lists(tmp_path, splits=["val", "test"])
    assert_read_rightly(opened(tmp_path))


@pytest.mark.parametrize(("line", "cause"), [("p44", "line 3 names no image"), ("p0", "too")])
def test_a_wrong_line_in_a_list_is_named(line, cause, tmp_path):
    write(tmp_path, "images/p{n}.jpg", "masks/p{n}.png")
    write_lists(tmp_path)
    (tmp_path / "val.txt").write_text(f"p4\np5\n{line}\n")
    with pytest.raises(InputError, match=rf"val\.txt.*{cause}"):
        opened(tmp_path)


# The list of classes.


def test_each_split_may_have_its_own_copy_of_the_class_list(tmp_path):
    write(tmp_path, "{split}/{n}.jpg", "{split}/{n}_mask.png")
    for split in set(SPLITS):
        (tmp_path / split / "_classes.csv").write_text("Pixel Value, Class\n0, a\n1, b\n2, c\n")
    assert read(opened(tmp_path))[0].names == ["a", "b", "c"]
    (tmp_path / "val/_classes.csv").write_text("Pixel Value, Class\n0, a\n1, c\n2, b\n")
    with pytest.raises(InputError, match="list different classes"):
        opened(tmp_path)


# Parquet.


def write_parquet(root, images="image", masks=("label",)):
    def cell(image):
        image.save(content := io.BytesIO(), "PNG")
        return {"bytes": content.getvalue(), "path": None}

    for split in set(SPLITS):
        pairs = [painting(n) for n, own in enumerate(SPLITS) if own == split]
        rows = [
            {images: cell(x)} | dict.fromkeys(masks, cell(Image.fromarray(y))) for x, y in pairs
        ]
        (root / "data").mkdir(parents=True, exist_ok=True)
        file = root / f"data/{split}-00000-of-00001.parquet"
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file, row_group_size=3)


@pytest.mark.parametrize("columns", [("image", ["label"]), ("pixel_values", ["annotation"])])
def test_masks_in_parquet_are_named_by_id2label(columns, tmp_path):
    write_parquet(tmp_path, *columns)
    (tmp_path / "id2label.json").write_text(json.dumps(dict(enumerate(NAMES))))
    assert_read_rightly(opened(tmp_path))
    assert read(opened(tmp_path))[0].names == NAMES


def test_two_columns_of_masks_are_refused_until_one_is_named(tmp_path):
    write_parquet(tmp_path, masks=["mask", "edge_mask"])
    with pytest.raises(InputError, match=r"data\.label_column"):
        opened(tmp_path)
    assert_read_rightly(opened(tmp_path, label_column="mask"))


def test_the_stored_splits_of_parquet_open_after_a_move(tmp_path):
    write_parquet(tmp_path / "here")
    stored = stored_splits.listing(options_for(tmp_path / "here"), opened(tmp_path / "here"), {})
    moved = (tmp_path / "here").rename(tmp_path / "there")
    assert_read_rightly(stored_splits.restore(stored, options_for(moved), "masks"))


def options_for(root):
    return typed(DataOptions, tiny_config(root).data)


# Photographs with an EXIF orientation.


def write_turned(root, orientation, fits_stored, size=(24, 36)):
    """Writes photographs that a viewer turns. Returns each one's mask as the viewer shows it."""
    undo = {3: lambda x: x[::-1, ::-1], 6: np.rot90, 2: np.fliplr}[orientation]
    exif = Image.Exif()
    exif[0x0112] = orientation
    masks = []
    for n in range(6):
        image, mask = painting(n, size, cell=7)
        save(Image.fromarray(undo(np.asarray(image))), root / f"images/{n}.jpg", exif=exif)
        save(Image.fromarray(undo(mask) if fits_stored else mask), root / f"masks/{n}.png")
        masks.append(mask)
    return masks


@pytest.mark.parametrize("fits_stored", [True, False])
@pytest.mark.parametrize(
    ("orientation", "size"), [(3, (24, 36)), (2, (24, 38)), (6, (24, 36)), (6, (32, 32))]
)
def test_a_mask_fits_its_turned_photograph_whichever_way_it_was_drawn(
    orientation, size, fits_stored, tmp_path
):
    masks = write_turned(tmp_path, orientation, fits_stored, size)
    examples = opened(tmp_path)["all"]
    labels = [examples.label(row) for row in range(len(examples))]
    task = Segmentation()
    task.study(labels)
    assert_equal(task.targets(labels), np.array(masks))


def test_a_turned_photograph_whose_edges_do_not_tell_is_refused(tmp_path):
    write_turned(tmp_path, 3, fits_stored=True)
    for n in range(6):
        exif = Image.open(tmp_path / f"images/{n}.jpg").getexif()
        save(Image.new("RGB", (36, 24), "grey"), tmp_path / f"images/{n}.jpg", exif=exif)
    with pytest.raises(InputError, match="EXIF orientation 3"):
        opened(tmp_path)
    for n in range(6):
        save(Image.new("RGB", (36, 24), "grey"), tmp_path / f"images/{n}.jpg")
    assert len(opened(tmp_path)["all"]) == 6
