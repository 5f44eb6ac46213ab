"""labelme's and COCO's shapes become the masks that they describe."""

import base64
import io
import itertools
import json
import re

import numpy as np
import pytest
from PIL import Image

from tests.segmentation.test_layouts import opened, options_for
from tests.support import assert_equal, save, scene
from vit_jax import InputError
from vit_jax.datasets import stored_splits
from vit_jax.segmentation.legend import legend_of
from vit_jax.tasks import Segmentation

ROWS = 20
COLUMNS = 30


def box(top, left, bottom, right):
    region = np.zeros((ROWS, COLUMNS), int)
    region[top:bottom, left:right] = 1
    return region


def masks_of(source, split):
    task = Segmentation(legend_of(list(source.values())))
    labels = [source[split].label(row) for row in range(len(source[split]))]
    task.study(labels)
    return task.names, task.targets(labels)


def write_labelme(root, name, *shapes):
    save(scene(0).resize((COLUMNS, ROWS)), root / f"{name}.jpg")
    about = {"shapes": shapes, "imagePath": f"{name}.jpg", "imageHeight": ROWS}
    (root / f"{name}.json").write_text(json.dumps(about | {"imageWidth": COLUMNS}))


def shape(label, kind, *points, **more):
    return {"label": label, "shape_type": kind, "points": points, **more}


def png_of_ones(rows, columns):
    Image.new("L", (columns, rows), 1).save(content := io.BytesIO(), "PNG")
    return base64.b64encode(content.getvalue()).decode()


@pytest.mark.parametrize(
    "drawn",
    [
        shape("rust", "polygon", [4, 2], [11, 2], [11, 7], [4, 7]),
        shape("rust", None, [4, 2], [11, 2], [11, 7], [4, 7]),
        shape("rust", "rectangle", [11, 7], [4, 2]),
        shape("rust", "mask", [4, 2], [11, 7], mask=png_of_ones(6, 8)),
    ],
)
def test_each_kind_of_labelme_shape_covers_its_pixels(drawn, tmp_path):
    write_labelme(tmp_path, "a", drawn)
    names, masks = masks_of(opened(tmp_path), "all")
    assert names == ["background", "rust"]
    assert_equal(masks[0], box(2, 4, 8, 12))


def test_a_labelme_circle_has_its_centre_and_its_radius(tmp_path):
    write_labelme(tmp_path, "a", shape("rust", "circle", [15, 10], [18, 14]))
    mask = masks_of(opened(tmp_path), "all")[1][0]
    rows, columns = np.indices(mask.shape)
    distances = np.hypot(rows - 10, columns - 15)
    assert mask[distances <= 5].all()
    assert not mask[distances >= 6].any()


def test_later_labelme_shapes_lie_on_top_and_may_have_no_label(tmp_path):
    shapes = [
        shape("scab", "rectangle", [0, 0], [9, 9]),
        shape("rust", "rectangle", [0, 0], [4, 4]),
        shape("__ignore__", "rectangle", [20, 0], [29, 4]),
    ]
    write_labelme(tmp_path, "a", *shapes)
    expected = 2 * box(0, 0, 10, 10) - box(0, 0, 5, 5) - box(0, 20, 5, 30)
    assert_equal(masks_of(opened(tmp_path), "all")[1][0], expected)


def test_a_photograph_that_labelme_has_no_file_for_is_left_out(tmp_path):
    write_labelme(tmp_path, "a", shape("rust", "rectangle", [0, 0], [4, 4]))
    save(scene(1), tmp_path / "b.jpg")
    assert opened(tmp_path)["all"].ids == [str(tmp_path / "a.jpg")]


def test_a_shape_that_the_class_list_lacks_is_named(tmp_path):
    write_labelme(tmp_path, "a", shape("rsut", "rectangle", [0, 0], [4, 4]))
    (tmp_path / "classes.txt").write_text("rust\nscab")
    with pytest.raises(InputError, match=r"a\.json has a shape called 'rsut'"):
        masks_of(opened(tmp_path), "all")


@pytest.mark.parametrize("text", ['{"shapes": [{"label": "a"', '{"shapes": [{"label": "a"}]}'])
def test_a_damaged_file_is_named(text, tmp_path):
    write_labelme(tmp_path, "a")
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match=r"a\.json"):
        masks_of(opened(tmp_path), "all")


def test_stored_splits_survive_a_move_but_not_an_edited_shape(tmp_path):
    here = tmp_path / "here"
    write_coco(here / "train.json", here / "train", [{"segmentation": SQUARE}])
    stored = stored_splits.listing(options_for(here), opened(here), {})
    there = here.rename(tmp_path / "there")
    restored = stored_splits.restore(stored, options_for(there), "masks")
    assert_equal(masks_of(restored, "train")[1][0], box(2, 4, 8, 12))
    write_coco(there / "train.json", there / "train", [{"segmentation": SQUARE, "category_id": 7}])
    assert stored_splits.restore(stored, options_for(there), "masks") is None


# COCO.

SQUARE = [[4, 2, 12, 2, 12, 8, 4, 8]]
CATEGORIES = [
    {"id": 7, "name": "scab", "supercategory": "spots"},
    {"id": 0, "name": "spots", "supercategory": "none"},
    {"id": 3, "name": "rust", "supercategory": "spots"},
]


def write_coco(file, folder, annotations, name="a.jpg"):
    save(scene(0).resize((COLUMNS, ROWS)), folder / "a.jpg")
    images = [{"id": 5, "file_name": name, "height": ROWS, "width": COLUMNS}]
    annotations = [{"image_id": 5, "category_id": 3} | each for each in annotations]
    file.parent.mkdir(parents=True, exist_ok=True)
    about = {"images": images, "annotations": annotations, "categories": CATEGORIES}
    file.write_text(json.dumps(about))


def run_lengths(region):
    """COCO counts zeros and ones in turn, down each column."""
    counts = [len(list(run)) for _, run in itertools.groupby(region.T.ravel())]
    return {"size": [ROWS, COLUMNS], "counts": counts}


@pytest.mark.parametrize(
    "annotation",
    [
        {"segmentation": SQUARE},
        {"segmentation": [[4, 2, 8, 2, 8, 8, 4, 8], [8, 2, 12, 2, 12, 8, 8, 8], [1, 1]]},
        {"segmentation": run_lengths(box(2, 4, 8, 12)), "iscrowd": 1},
        {"segmentation": {"size": [ROWS, COLUMNS], "counts": "b26>0000000000000V;"}},
    ],
)
def test_coco_polygons_run_lengths_and_crowds_cover_their_pixels(annotation, tmp_path):
    write_coco(tmp_path / "instances.json", tmp_path / "images", [annotation])
    names, masks = masks_of(opened(tmp_path), "all")
    assert names == ["background", "rust", "scab"]
    assert_equal(masks[0], box(2, 4, 8, 12))


def test_a_small_coco_shape_lies_on_a_large_one_and_a_bare_box_has_no_label(tmp_path):
    annotations = [
        {"segmentation": SQUARE},
        {"segmentation": [[0, 0, 15, 0, 15, 10, 0, 10]], "category_id": 7},
        {"segmentation": [], "bbox": [20, 0, 10, 5]},
    ]
    write_coco(tmp_path / "instances.json", tmp_path / "images", annotations)
    expected = 2 * box(0, 0, 10, 15) - box(2, 4, 8, 12) - box(0, 20, 5, 30)
    assert_equal(masks_of(opened(tmp_path), "all")[1][0], expected)


@pytest.mark.parametrize(
    ("file", "folder", "name"),
    [
        ("annotations/instances_{}2017.json", "{}2017", "a.jpg"),
        ("{}/_annotations.coco.json", "{}", "a.jpg"),
        ("annotations/{}.json", "images/{}", "..\\photos\\a.jpg"),
    ],
)
def test_each_coco_file_finds_the_images_of_its_split(file, folder, name, tmp_path):
    for split in ("train", "valid"):
        shapes = [{"segmentation": SQUARE}]
        write_coco(tmp_path / file.format(split), tmp_path / folder.format(split), shapes, name)
    source = opened(tmp_path)
    assert source["train"].ids == [str(tmp_path / folder.format("train") / "a.jpg")]
    assert source["val"].ids == [str(tmp_path / folder.format("valid") / "a.jpg")]


def test_two_sets_of_coco_files_are_refused_with_the_pattern_of_each(tmp_path):
    for kind, split in itertools.product(("instances", "stuff"), ("train", "val")):
        write_coco(tmp_path / f"{kind}_{split}.json", tmp_path / split, [{"segmentation": SQUARE}])
    with pytest.raises(InputError, match="2 ways") as refusal:
        opened(tmp_path)
    patterns = re.findall(r"data\.masks='(.*)'", str(refusal.value))
    for kind, pattern in zip(("instances", "stuff"), patterns, strict=True):
        assert f"{kind}_val.json" in opened(tmp_path, masks=pattern)["val"].label(0)
