import itertools
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests import support
from tests.support import tiny_config, write_colours
from vit_jax.data.examples import Examples
from vit_jax.data.loader import Sampler
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.data.sampling import hold_out
from vit_jax.datasets.sources import open_source
from vit_jax.datasets.sources.label_checks import check_classes
from vit_jax.inference.inputs import fitted
from vit_jax.messages import InputError
from vit_jax.training.build import prepare


def splits_of(source, overrides=None):
    return support.splits_of(tiny_config(source, overrides))


def counts(source):
    return {name: np.bincount(split.labels).tolist() for name, split in source.items()}


def test_a_folder_of_classes_gives_about_a_tenth_to_val(tmp_path):
    write_colours(tmp_path, 300, classes=["blue"])
    write_colours(tmp_path, 3, classes=["red"])
    source = splits_of(tmp_path)
    blue, red = counts(source)["val"]
    assert (20 <= blue <= 40, red in (1, 2)) == (True, True)
    assert counts(source)["train"] == [300 - blue, 3 - red]
    assert not set(source["train"].ids) & set(source["val"].ids)


def test_a_class_may_be_called_train(tmp_path):
    write_colours(tmp_path, 3, classes=["blue", "red"])
    (tmp_path / "red").rename(tmp_path / "train")
    assert splits_of(tmp_path)["train"].class_names == ["blue", "train"]
    (tmp_path / "train").rename(tmp_path / "steam")
    (tmp_path / "train").mkdir()
    (tmp_path / "steam").rename(tmp_path / "train/steam")
    with pytest.raises(InputError, match="may be a split, or a class beside blue"):
        splits_of(tmp_path)


def test_split_names_as_people_write_them_and_a_class_missing_from_one(tmp_path, capsys):
    write_colours(tmp_path / "Train", 2)
    write_colours(tmp_path / "validation", 1, classes=["red"])
    (tmp_path / "validation/blue").mkdir()
    assert counts(splits_of(tmp_path)) == {"train": [2, 2, 2], "val": [0, 0, 1]}
    assert "validation/blue: it has no images" in capsys.readouterr().err


@pytest.mark.parametrize(
    "names",
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test"),
        ("xrayTrain", "xrayTest"),
        ("train_clean", "test_noisy"),
    ],
)
def test_splits_with_longer_names(tmp_path, names):
    write_colours(tmp_path / names[0], 2)
    write_colours(tmp_path / names[1], 1)
    write_colours(tmp_path / names[1] / "red/@eaDir", 1)
    write_colours(tmp_path / "#recycle", 1)
    assert counts(splits_of(tmp_path)) == {"train": [2, 2, 2], "test": [1, 1, 1]}


def test_classes_may_sound_like_splits(tmp_path):
    write_colours(tmp_path, 2, classes=["blue", "red"])
    for old, new in (("blue", "bullet train"), ("red", "test tube")):
        (tmp_path / old).rename(tmp_path / new)
    assert splits_of(tmp_path)["train"].class_names == ["bullet train", "test tube"]


def test_flat_splits_point_to_their_table(tmp_path):
    write_colours(tmp_path, 2, classes=["blue", "red"])
    (tmp_path / "train.csv").touch()
    for old, new in (("blue", "train"), ("red", "test")):
        (tmp_path / old).rename(tmp_path / new)
    with pytest.raises(InputError, match=r"its table as the source:\n.*train\.csv"):
        splits_of(tmp_path)


def test_a_cameras_depth_comes_from_the_training_set_and_the_model_remembers_it(tmp_path):
    for name, value in (("dark", 100), ("light", 1023)):
        (tmp_path / name).mkdir()
        for n in range(2):
            pixels = np.full((8, 8), value - 40 * n, np.uint16)
            Image.fromarray(pixels).save(tmp_path / name / f"{n}.png")
    run = prepare(tiny_config(tmp_path))
    remembered = Preprocessing.from_json(run.metadata.to_json()["preprocessing"])
    assert remembered.bit_depth == 10
    assert max(x.array.max() for x in run.data.splits.values()) == 255
    assert fitted(tmp_path / "light/0.png", remembered).min() == 255


def test_a_tiffs_further_pages_are_not_dropped_unasked(tmp_path):
    for file in list(write_colours(tmp_path, 2).glob("*/0.png")):
        page = Image.open(file)
        page.save(file.with_suffix(".tif"), save_all=True, append_images=[page.rotate(90)])
    with pytest.raises(InputError, match=r"it has 2 pages.*data\.first_page=true"):
        prepare(tiny_config(tmp_path))
    assert (
        sum(
            map(len, prepare(tiny_config(tmp_path, {"data.first_page": True})).data.splits.values())
        )
        == 9
    )


@pytest.mark.parametrize(
    ("labels", "task", "message"),
    [
        (["cat", "Cat", "dog"], "classification", "'Cat' and 'cat'"),
        (["cat;Dog", "dog"], "multi_label", "'Dog' and 'dog'"),
        (["cat", "dog", "#N/A"], "classification", "missing label"),
        (["cat|dog", "dog"], "classification", "multi_label"),
        ([str(age) for age in range(20, 45)], "classification", "regression"),
        (["images", "annotations"], "classification", "folder of masks"),
    ],
)
def test_labels_that_look_like_something_else_are_refused(colours, tmp_path, labels, task, message):
    rows = zip(sorted(colours.rglob("*.png")), itertools.cycle(labels))
    (table := tmp_path / "t.csv").write_text(
        "path,label\n" + "".join(f"{x},{y}\n" for x, y in rows)
    )
    with pytest.raises(InputError, match=rf"(?s){message}.*data\.check_labels=false"):
        prepare(tiny_config(table, {"task": task}))
    assert prepare(tiny_config(table, {"task": task, "data.check_labels": False})).task.names


def test_a_folder_with_no_classes_is_explained(tmp_path):
    with pytest.raises(InputError, match="no images in class folders"):
        splits_of(tmp_path)


def test_a_single_class_is_explained(tmp_path):
    write_colours(tmp_path / "train", 2, classes=["red"])
    with pytest.raises(InputError, match="all of one class, 'red'"):
        splits_of(tmp_path)


def test_a_class_that_train_lacks_is_explained(tmp_path):
    write_colours(tmp_path / "train", 2, classes=["blue", "red"])
    write_colours(tmp_path / "test", 2, classes=["green"])
    with pytest.raises(InputError, match=r"test split has classes .*\n  green"):
        splits_of(tmp_path)


def test_limits_take_a_seeded_sample_of_every_class(colours):
    limits = {"data.train_limit": 6, "data.eval_limit": 3}
    source = splits_of(colours, limits)
    assert counts(source) == {"train": [2, 2, 2], "test": [1, 1, 1]}
    assert splits_of(colours, limits)["train"].ids == source["train"].ids
    other = splits_of(colours, limits | {"data.split_seed": 1})
    assert other["train"].ids != source["train"].ids


def test_tuning_can_leave_the_test_split_unseen(colours):
    assert list(splits_of(colours, {"data.score_test": False})) == ["train", "val"]


@given(st.lists(st.integers(0, 4), min_size=1, max_size=60), st.floats(0.01, 0.99))
def test_holding_out_loses_no_example_and_no_class(labels, fraction):
    labels = np.array(labels)
    kept, held = hold_out(labels, fraction, seed=0)
    assert sorted([*kept, *held]) == list(range(len(labels)))
    assert set(labels[kept]) == set(labels)


@given(st.integers(1, 200), st.integers(1, 64), st.integers(0, 3))
def test_an_epoch_has_each_example_once(count, batch_size, epoch):
    sampler = Sampler(np.zeros(count, int), batch_size, seed=0)
    steps = range(epoch * sampler.steps_per_epoch, (epoch + 1) * sampler.steps_per_epoch)
    batches = [sampler.rows(step) for step in steps]
    assert sorted(np.concatenate(batches)) == list(range(count))
    assert max(map(len, batches)) == sampler.largest_batch <= batch_size


def test_no_two_seeds_or_epochs_share_an_order():
    samplers = [Sampler(np.zeros(50, int), 50, seed) for seed in range(3)]
    assert len({tuple(sampler.rows(epoch)) for sampler in samplers for epoch in range(3)}) == 9


def test_repeats_of_an_example_are_no_neighbours():
    rows = Sampler(np.zeros(120, int), 12, seed=0, repeats=3).rows(0)
    assert np.unique(rows, return_counts=True)[1].tolist() == [3] * 4
    assert (rows[::2] != rows[1::2]).all()  # Neighbours are what Mixup blends.


def test_balancing_draws_a_rare_class_as_often_as_a_common_one():
    labels = np.repeat([0, 1], [1900, 100])
    assert labels[Sampler(labels, 2000, 0, balance=True).rows(0)].mean() == pytest.approx(
        0.5, abs=0.04
    )


def numbered(counts, header):
    """Makes examples whose classes are 0, 1, 2 and so on, with so many of each."""
    labels = np.repeat(np.arange(len(counts)), counts)
    names = list(map(str, range(len(counts))))
    return Examples(["x"] * len(labels), labels, names, decode=None, label_column=header)


RANDOM = np.random.default_rng(0)
AGES = np.bincount(RANDOM.binomial(80, RANDOM.beta(2, 3, 5000)))


@pytest.mark.parametrize(
    ("counts", "header"),
    [
        (AGES, "label"),
        (AGES, ""),
        (RANDOM.poisson(10, 60), "target"),
        ([10] * 60, "age"),
        ([10] * 8, "Age (years)"),
    ],
)
def test_ages_that_count_from_zero_are_no_classes(counts, header):
    with pytest.raises(InputError, match="regression"):
        check_classes(numbered(counts, header))


@pytest.mark.parametrize(
    ("counts", "header"),
    [
        (RANDOM.poisson(100, 10), "label"),
        ([500] * 100, "fine_label"),
        (np.minimum(RANDOM.integers(732, 6000, 1000), 1300), "cls"),
        (RANDOM.integers(40, 258, 102), ""),
        (AGES, "class_id"),
    ],
    ids=["digits", "CIFAR-100", "ImageNet", "uneven folders", "named as classes"],
)
def test_numbered_classes_are_classes(counts, header):
    check_classes(numbered(counts, header))


def test_minus_one_among_numbered_classes_may_be_a_missing_label():
    with pytest.raises(InputError, match="missing label"):
        check_classes(Examples([*"abc"], np.arange(3), ["-1", "0", "1"], decode=None))


def test_two_test_folders_are_not_scored_as_one(tmp_path):
    for name in ("train", "id_test", "ood_test"):
        write_colours(tmp_path / name, 1)
    with pytest.raises(InputError, match=r"several test sets(?s:.*)id_test\n  ood_test"):
        open_source(tmp_path)


def write_pairs(root, image, other, pixels):
    """Writes photographs in two classes, and another file for each. Returns the photographs."""
    photographs = []
    for n in range(6):
        photographs.append(str(root / "ab"[n % 2] / image.format(n)))
        noise = np.random.default_rng(n).integers(256, size=(32, 32, 3), dtype="uint8")
        support.save(Image.fromarray(noise), root / "ab"[n % 2] / image.format(n))
        second = noise[::-1] if pixels is None else pixels
        support.save(Image.fromarray(second), root / "ab"[n % 2] / other.format(n))
    return photographs


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("scan ({}).png", "scan ({})_mask_1.png"),
        ("{}.jpg", "{}_lesion.png"),
        ("{}.jpg", "{}.png"),
        ("img_{}.png", "mask_{}.jpg"),
        ("images/{}.png", "masks/{}.png"),
    ],
)
def test_masks_beside_their_images_are_not_classified(image, mask, tmp_path):
    square = np.pad(np.full((16, 16), 255, "uint8"), 8)
    photographs = write_pairs(tmp_path, image, mask, square)
    assert sorted(open_source(tmp_path)["all"].ids) == sorted(photographs)


def test_photographs_that_are_named_like_masks_are_kept(tmp_path):
    write_pairs(tmp_path, "{}.png", "{}_mask.png", None)
    assert len(open_source(tmp_path)["all"]) == 12


@pytest.mark.slow
def test_a_named_source_imports_no_reader_of_files():
    code = "import sys, vit_jax.data.sources.tfds; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    found = {x.rpartition(".")[2] for x in modules if x.startswith("vit_jax.data.sources.")}
    assert found == {"tfds"}


def test_a_class_is_not_lost_because_its_format_is_not_read(tmp_path):
    write_colours(tmp_path, 1)
    (tmp_path / "violet").mkdir()
    (tmp_path / "violet/1.dcm").touch()
    with pytest.raises(InputError, match="violet has only images of a kind that is not read"):
        open_source(tmp_path)
