"""The same rows mean the same in a CSV, in JSON lines, in parquet and in a tar."""

import csv
import io
import json
import tarfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from vit_jax.datasets.sources import open_source, usable_options
from vit_jax.datasets.sources.options import TableOptions
from vit_jax.messages import InputError

FORMS = ["csv", "jsonl", "parquet", "tar"]


def png(level):
    """Makes an image whose grey level says which row it is."""
    Image.new("L", (8, 8), level).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def write(file, columns, first=0, features=None):
    """Writes columns in the form that the file's extension names."""
    file.parent.mkdir(parents=True, exist_ok=True)
    cells = zip(*columns.values(), strict=True)
    rows = dict(enumerate((dict(zip(columns, x, strict=True)) for x in cells), first))
    if file.suffix == ".tar":
        with tarfile.open(file, "w") as archive:
            for n, row in rows.items():
                for field, content in (("png", png(n)), ("json", json.dumps(row).encode())):
                    member = tarfile.TarInfo(f"{n}.{field}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    elif file.suffix == ".parquet":
        images = [{"bytes": png(n), "path": None} for n in rows]
        about = {"huggingface": json.dumps({"info": {"features": features or {}}})}
        table = pyarrow.table({"image": images} | columns, metadata=about)
        pyarrow.parquet.write_table(table, file)
    else:
        for n in rows:
            (file.parent / f"{n}.png").write_bytes(png(n))
        records = [{"file_name": f"{n}.png"} | row for n, row in rows.items()]
        with open(file, "w", newline="", encoding="utf-8") as text:
            if file.suffix == ".jsonl":
                text.writelines(json.dumps(record) + "\n" for record in records)
            else:
                csv.writer(text).writerows([records[0], *(x.values() for x in records)])
    return file


def read(source, kind="required", **keys):
    """Returns each split's labels, by the images' grey levels."""
    found = open_source(source, "", kind, TableOptions(**keys))
    return {
        split: {x[row]["image"].getpixel((0, 0))[0]: x.label(row) for row in range(len(x))}
        for split, x in found.items()
    }


CASES = {
    "a split column": (
        {"label": ["a", "b", "a"], "split": ["train", "Validation", "test"]},
        "required",
        {"train": {0: "a"}, "val": {1: "b"}, "test": {2: "a"}},
    ),
    "a true-or-false split": (
        {"Class": [3, 4], "is_valid": [False, True]},
        "required",
        {"train": {0: "3"}, "val": {1: "4"}},
    ),
    "blanks": (
        {"label": ["a", None, "b", " ", "a"]},
        "required",
        {"all": {0: "a", 2: "b", 4: "a"}},
    ),
    "optional blanks": ({"label": ["a", None]}, "optional", {"all": {0: "a", 1: ""}}),
    "secret test labels": (
        {"label": [0, 1, -1], "split": ["train", "train", "test"]},
        "required",
        {"train": {0: "0", 1: "1"}},
    ),
    "minus one as a class": ({"label": [1, -1]}, "required", {"all": {0: "1", 1: "-1"}}),
    "the only other column": ({"breed": ["pug"], "patient": [7]}, "required", {"all": {0: "pug"}}),
    "numbers beside their names": (
        {"label": [0, 1, 0], "label_name": ["a", "b", "a"]},
        "required",
        {"all": {0: "0", 1: "1", 2: "0"}},
    ),
    "one-hot lists": ({"label": [[0, 1], [1, 0]]}, "required", {"all": {0: "1", 1: "0"}}),
    "multi-hot lists": (
        {"labels": [[1, 0, 1], [0, 0, 0], None, [0, 1, 0]]},
        "tags",
        {"all": {0: "0;2", 1: "", 3: "1"}},
    ),
    "multi-hot booleans": ({"labels": [[True, False, True]]}, "tags", {"all": {0: "0;2"}}),
    "multi-hot floats": ({"labels": [[0.0, 1.0, 1.0]]}, "tags", {"all": {0: "1;2"}}),
    "lists of numbers": ({"labels": [[0, 1], [1], []]}, "tags", {"all": {0: "0;1", 1: "1", 2: ""}}),
    "padded lists": ({"labels": [[2, 5], [3, -1]]}, "tags", {"all": {0: "2;5", 1: "3"}}),
    "nested lists": ({"labels": [[[2], [3, 4]], [[5]]]}, "tags", {"all": {0: "2;3;4", 1: "5"}}),
    "tags in a cell": ({"tags": ["a|b", None]}, "tags", {"all": {0: "a;b", 1: ""}}),
    "a column for each tag": ({"a": [1, 0], "b": [1, 1]}, "tags", {"all": {0: "a;b", 1: "b"}}),
    "a test split with no tags": (
        {"tags": ["a", None], "split": ["train", "test"]},
        "tags",
        {"train": {0: "a"}},
    ),
    "several measured numbers": ({"label": [[1.5, 2.0]]}, "required", {"all": {0: "1.5;2"}}),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("case", CASES)
def test_every_form_gives_the_same_examples(case, form, tmp_path):
    columns, kind, expected = CASES[case]
    assert read(write(tmp_path / f"data.{form}", columns), kind) == expected


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("labels", "kind", "expected"),
    [
        ([2, -1, 0], "required", {0: "owl", 2: "cat"}),
        ([[0, 2], [1]], "tags", {0: "cat;owl", 1: "dog"}),
        ([[1, 0, 1], [0, 1, 0]], "tags", {0: "cat;owl", 1: "dog"}),
    ],
)
def test_every_form_names_its_numbers_by_the_class_list(labels, kind, expected, form, tmp_path):
    (tmp_path / "classes.txt").write_text("id,name\n2,owl\n0,cat\n1,dog\n")
    assert read(write(tmp_path / f"data.{form}", {"label": labels}), kind) == {"all": expected}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("columns", "kind", "key", "value", "label"),
    [
        ({"species": ["owl"], "site": ["north"]}, "required", "label_column", "species", "owl"),
        ({"label": ["owl"], "partition": [0]}, "required", "split_column", "none", "owl"),
        ({"tags": ["a b"]}, "tags", "tag_separator", "space", "a;b"),
        ({"labels": [[1, 0, -1]]}, "tags", "minus_one", "yes", "0;2"),
    ],
)
def test_every_form_is_refused_with_the_key_that_settles_it(
    columns, kind, key, value, label, form, tmp_path
):
    file = write(tmp_path / f"data.{form}", columns)
    with pytest.raises(InputError, match=rf"data\.{key}="):
        read(file, kind)
    assert read(file, kind, **{key: value}) == {"all": {0: label}}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("key", ["path_column", "label_column", "split_column", "group"])
def test_every_form_refuses_a_column_that_it_lacks(key, form, tmp_path):
    with pytest.raises(InputError, match=rf"data\.{key}"):
        read(write(tmp_path / f"data.{form}", {"label": ["a", "b"]}), **{key: "absent"})


@pytest.mark.parametrize("form", FORMS)
def test_every_form_keeps_subjects_and_folds(form, tmp_path):
    columns = {"label": ["a", "b"], "Patient ID": [17, None], "fold": [0, 1]}
    found = open_source(write(tmp_path / f"data.{form}", columns))["all"].columns
    assert found["subject:Patient ID"].tolist() == ["17", ""]
    assert found["given fold"].tolist() == ["0", "1"]


@pytest.mark.parametrize("form", FORMS)
def test_captions_are_no_classes(form, tmp_path):
    file = write(tmp_path / f"data.{form}", {"text": [f"a photo of {n}" for n in range(12)]})
    with pytest.raises(InputError, match="has no labels"):
        read(file)


@pytest.mark.parametrize("labels", [[[1, 0, 0], [1, 0]], [[0.9, 0.1]], [[0, 2, 0], [1, 0, 0]]])
def test_lists_that_are_neither_tags_nor_multi_hot_are_refused(labels, tmp_path):
    with pytest.raises(InputError, match="neither tags nor lists"):
        read(write(tmp_path / "data.parquet", {"labels": labels}), "tags")


@pytest.mark.parametrize(("cell", "tags"), [("[1 0 1]", "0;2"), ("['a b' 'c']", "a b;c")])
def test_lists_as_numpy_prints_them(cell, tags, tmp_path):
    assert read(write(tmp_path / "data.csv", {"labels": [cell]}), "tags") == {"all": {0: tags}}


def test_arrays_and_objects_read_splits_and_lists_too(tmp_path):
    images = np.arange(3, dtype="uint8")[:, None, None] * np.ones((8, 8), "uint8")
    arrays = {"images": images, "labels": np.array([[1, 0, 1], [0, 1, 0], [-1, -1, -1]])}
    arrays |= {"split": np.array(["train", "val", "test"]), "class_names": np.array([*"abc"])}
    np.savez(tmp_path / "data.npz", **arrays)
    for source in (arrays, tmp_path / "data.npz"):
        assert read(source, "tags") == {"train": {0: "a;c"}, "val": {1: "b"}}


# Parquet's own description of its columns.

CLASS_LABEL = {"names": ["cat", "dog"], "_type": "ClassLabel"}


@pytest.mark.parametrize(
    "feature",
    [[[CLASS_LABEL]], {"feature": {"feature": CLASS_LABEL}}, {"feature": [CLASS_LABEL]}],
)
def test_nested_lists_get_the_names_in_the_file(feature, tmp_path):
    columns = {"labels": [[[0], [1]], [[1]]]}
    file = write(tmp_path / "data.parquet", columns, features={"labels": feature})
    assert read(file, "tags") == {"all": {0: "cat;dog", 1: "dog"}}


def test_each_shard_numbers_its_classes_in_its_own_way(tmp_path):
    write(tmp_path / "train.parquet", {"label": [0]}, 0, {"label": CLASS_LABEL})
    write(tmp_path / "test.parquet", {"label": [0]}, 1, {"label": {"names": ["dog", "cat"]}})
    assert read(tmp_path) == {"train": {0: "cat"}, "test": {1: "dog"}}


@pytest.mark.parametrize(
    ("form", "columns"),
    [
        ("parquet", {"label": [{"bytes": png(1), "path": None}]}),
        ("parquet", {"annotation": [{"bytes": png(1), "path": None}]}),
        ("parquet", {"label": [np.eye(8, dtype=int).tolist()]}),
        ("parquet", {"label": [png(1)]}),
        ("csv", {"mask": ["masks/0.png"]}),
    ],
)
def test_a_column_of_masks_points_to_segmentation(form, columns, tmp_path):
    with pytest.raises(InputError, match="--config=segmentation"):
        read(write(tmp_path / f"data.{form}", columns))


# Splits by the names of files.


@pytest.mark.parametrize(
    "names",
    [
        ("id_test-00000-of-00001", "ood_test-00000-of-00001"),
        ("test1-000", "test2-000"),
        ("val", "dev"),
        ("id_test/0", "ood_test/0"),
    ],
)
def test_two_held_out_sets_are_not_scored_as_one(names, tmp_path):
    for name in ("train", *names):
        write(tmp_path / f"{name}.parquet", {"label": ["a"]})
    with pytest.raises(InputError, match=r"several (test|val) sets"):
        read(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        ("test-00000-of-00002-5f3a9c1e", "test-00001-of-00002-abcdef01"),
        ("test0", "test1"),
        ("pets-test-0-001", "pets-test-1-001"),
        ("test/easy", "test/hard"),
    ],
)
def test_the_shards_of_one_set_are_scored_together(names, tmp_path):
    for row, name in enumerate(names):
        write(tmp_path / f"{name}.parquet", {"label": ["a"]}, row)
    assert read(tmp_path) == {"test": {0: "a", 1: "a"}}


def test_shards_beside_train_that_name_no_split_are_not_dropped(tmp_path):
    for name in ("train", "holdout"):
        write(tmp_path / f"{name}.tar", {"label": ["a"]})
    with pytest.raises(InputError, match=r"name no split(?s:.*)holdout\.tar"):
        read(tmp_path)


def test_a_split_column_that_contradicts_the_files_names_is_refused(tmp_path):
    for row, name in enumerate(("train", "test")):
        write(tmp_path / f"{name}.parquet", {"label": ["a"], "split": ["train"]}, row)
    with pytest.raises(InputError, match=r"data\.split_column=none"):
        read(tmp_path)
    assert read(tmp_path, split_column="none") == {"train": {0: "a"}, "test": {1: "a"}}


# Tables within a folder.


@pytest.mark.parametrize("name", ["metadata.jsonl", "metadata.csv"])
@pytest.mark.parametrize("top", [".", "data"])
def test_each_split_has_its_own_metadata(name, top, tmp_path):
    write(tmp_path / top / "train" / name, {"label": ["a", "b"]})
    write(tmp_path / top / "validation" / name, {"label": ["b"]}, 2)
    assert read(tmp_path) == {"train": {0: "a", 1: "b"}, "val": {2: "b"}}


def describe(root, columns):
    """Puts images in `SPLIT/TIME/`, with one table at the top."""
    files = ["train/morning/0.png", "train/evening/1.png", "test/evening/2.png"]
    for row, file in enumerate(files):
        (root / file).parent.mkdir(parents=True)
        (root / file).write_bytes(png(row))
    table = pyarrow.table({"file_name": files} | columns)
    pyarrow.parquet.write_table(table, root / "metadata.parquet")


BY_FOLDER = {"train": {0: "morning", 1: "evening"}, "test": {2: "evening"}}


def test_the_labels_of_metadata_go_before_the_folders(tmp_path):
    describe(tmp_path, {"label": ["a", "a", "b"]})
    assert read(tmp_path) == {"train": {0: "a", 1: "a"}, "test": {2: "b"}}


def test_metadata_without_labels_leaves_the_classes_to_the_folders(tmp_path):
    describe(tmp_path, {"patient": [5, 6, 7]})
    assert read(tmp_path) == BY_FOLDER


def test_metadata_that_may_hold_labels_is_asked_about(tmp_path):
    describe(tmp_path, {"camera": ["x", "x", "y"]})
    with pytest.raises(InputError, match=r"(?s)camera, folder.*data\.label_column="):
        read(tmp_path)
    assert read(tmp_path, label_column="folder") == BY_FOLDER


def test_a_split_of_class_folders_that_no_metadata_lists_is_not_dropped(tmp_path):
    describe(tmp_path, {"label": ["a", "a", "b"]})
    (tmp_path / "val/morning").mkdir(parents=True)
    (tmp_path / "val/morning/3.png").write_bytes(png(3))
    with pytest.raises(InputError, match="label_column=folder"):
        read(tmp_path)
    assert read(tmp_path, label_column="folder") == BY_FOLDER | {"val": {3: "morning"}}


# Keys that a source cannot use.


@pytest.mark.parametrize("key", ["images", "masks"])
def test_a_classifier_refuses_the_patterns_for_masks(key, colours):
    with pytest.raises(InputError, match="for a segmenter"):
        open_source(colours, table=TableOptions(**{key: "*.png"}))


@pytest.mark.parametrize("key", [x for x in vars(TableOptions()) if x not in ("images", "masks")])
def test_a_source_without_columns_refuses_their_keys(key, colours):
    options = TableOptions(**{key: "yes"})
    for source in (colours, "digits"):
        with pytest.raises(InputError, match=rf"data\.{key}=yes is for a source with columns"):
            open_source(source, table=options)
        assert usable_options(source, options) == TableOptions()


def test_an_archive_is_only_for_tfds(colours):
    with pytest.raises(InputError, match=r"data\.archive"):
        open_source(colours, "cifar.tar.gz")
