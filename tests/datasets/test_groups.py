"""Related images stay on one side, and images that are merely alike do not."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from tests.support import name_a_source, save, scene, splits_of, tiny_config
from vit_jax.data.decoding import decoded
from vit_jax.data.examples import Examples
from vit_jax.datasets.copies import copies_among, copy_links, is_crop, sketches_of
from vit_jax.datasets.groups import near_copy_links
from vit_jax.datasets.subjects import tidy_id
from vit_jax.messages import InputError
from vit_jax.training.build import prepare


def write_shots(root, place, subjects=24):
    """Three unlike images of each subject, named SUBJECT_SHOT.png, with a table of them."""
    rows = ["Patient ID,path,label,fold,ward"]
    for n in range(3 * subjects):
        label, subject = "ab"[n // 3 % 2], n // 3
        name = f"{place.format(label=label, subject=subject)}/{subject}_{n}.png"
        save(scene(n, 16), root / name)
        rows.append(f"P{subject},{name},{label},{subject % 4},w{subject // 2}")
    (root / "labels.csv").write_text("\n".join(rows))


def subjects_in(splits):
    return [{int(id.rpartition("/")[2].split("_")[0]) for id in x.ids} for x in splits.values()]


@pytest.mark.parametrize("place", ["{label}/s{subject}", "{label}/all/s{subject}/day1"])
def test_a_folder_below_a_class_is_a_subject(tmp_path, place, capsys):
    write_shots(tmp_path, place)
    train, val = subjects_in(splits_of(tiny_config(tmp_path)))
    assert val and not train & val
    assert "72 images into 24 groups, by folder" in capsys.readouterr().err
    train, val = subjects_in(splits_of(tiny_config(tmp_path, {"data.group": "none"})))
    assert train & val


@pytest.fixture(scope="module")
def shots_table(tmp_path_factory):
    root = tmp_path_factory.mktemp("shots")
    write_shots(root, "images")
    return root / "labels.csv"


def test_a_tables_first_fold_is_held_out(shots_table):
    assert subjects_in(splits_of(tiny_config(shots_table)))[1] == set(range(0, 24, 4))


def test_cross_validation_takes_a_tables_folds(shots_table):
    folded = splits_of(tiny_config(shots_table), cross_validation=True)["val"]
    expected = [int(id.rpartition("/")[2].split("_")[0]) % 4 for id in folded.ids]
    assert (len(folded), folded.columns["fold"].tolist()) == (72, expected)


def test_any_named_column_relates_images(shots_table):
    train, val = subjects_in(splits_of(tiny_config(shots_table, {"data.group": "ward"})))
    assert val and not {n // 2 for n in train} & {n // 2 for n in val}


def test_the_folders_in_a_tables_paths_are_subjects(tmp_path):
    write_shots(tmp_path, "images/s{subject}")
    rows = [line.split(",")[1:3] for line in (tmp_path / "labels.csv").read_text().splitlines()]
    table = tmp_path / "paths_and_labels.csv"
    table.write_text("\n".join(",".join(row) for row in rows))
    train, val = subjects_in(splits_of(tiny_config(table)))
    assert val and not train & val


def test_a_subject_in_two_of_a_tables_splits_is_refused(shots_table):
    rows = [line.split(",")[:3] for line in shots_table.read_text().splitlines()]
    splits = ["split", *["train", "train", "test"] * 24]
    table = shots_table.with_name("with_splits.csv")
    table.write_text("\n".join(",".join([*x, y]) for x, y in zip(rows, splits, strict=True)))
    with pytest.raises(InputError, match="Patient ID are in both train and test"):
        splits_of(tiny_config(table))


@pytest.mark.parametrize(("count", "sizes"), [(400, (400, 400)), (700, (625, 75))])
def test_fine_tuning_holds_out_enough_to_choose_by_or_else_nothing(count, sizes, monkeypatch):
    found = Examples(
        [str(n) for n in range(count)],
        np.arange(count) % 2,
        "ab",
        lambda n, reading: decoded(scene(int(n), 5), reading),
        lambda n: f"scene {n}",
    )
    name_a_source(monkeypatch, {"all": found})
    assert tuple(map(len, splits_of(tiny_config("mine"), val=True).values())) == sizes


def test_too_few_subjects_are_refused_by_the_keys_name(tmp_path):
    write_shots(tmp_path, "{label}/s{subject}", subjects=4)
    with pytest.raises(InputError, match=r"too little to score on.*data\.group=none"):
        splits_of(tiny_config(tmp_path))


def copies_in(folder):
    files = sorted(map(str, folder.iterdir()))
    return sorted(map(sorted, copy_links(Examples.of_files(files))))


def test_resized_mirrored_and_rotated_copies_are_found(tmp_path):
    for n in range(30):
        save(scene(n), tmp_path / f"{n:02}.png")
    for n, way in enumerate(Image.Transpose):
        save(scene(n).resize((48, 48)).transpose(way), tmp_path / f"copy{n}.jpg", quality=85)
    assert copies_in(tmp_path) == [[n, 30 + n] for n in range(7)]


def test_parts_under_a_fixed_camera_are_not_copies(tmp_path):
    random = np.random.default_rng(0)
    for n in range(30):
        part = Image.new("L", (128, 128), 30)
        ImageDraw.Draw(part).ellipse((20 + n % 3, 20, 108 + n % 3, 108), 180)
        grainy = np.asarray(part) + random.normal(0, 6, (128, 128))
        save(Image.fromarray(np.uint8(grainy.clip(0, 255))), tmp_path / f"{n:02}.png")
    assert copies_in(tmp_path) == []


def test_a_crop_is_found_only_in_its_own_image():
    whole = scene(0, 128).convert("L")
    other = scene(1, 128).convert("L")
    assert [is_crop(x.crop((9, 4, 120, 118)), whole) for x in (whole, other)] == [True, False]


def test_a_sketch_tells_a_copy_from_another_part_under_the_same_camera(tmp_path):
    random = np.random.default_rng(0)
    for n in range(120):
        part = Image.new("L", (128, 128), 30)
        ImageDraw.Draw(part).ellipse((n % 30, 20, 88 + n % 30, 108), 180)
        grainy = np.asarray(part) + random.normal(0, 6, (128, 128))
        save(Image.fromarray(np.uint8(grainy.clip(0, 255))), tmp_path / f"{n}.png")
    save(Image.open(tmp_path / "7.png").rotate(90), tmp_path / "copy.jpg", quality=95)
    files = [str(tmp_path / f"{n}.png") for n in range(120)] + [str(tmp_path / "copy.jpg")]
    sketches = sketches_of(Examples.of_files(files[:60]))
    assert copies_among(Examples.of_files(files[60:]), sketches).tolist() == [False] * 60 + [True]


def test_an_id_is_the_same_however_a_spreadsheet_wrote_it():
    assert {tidy_id(cell) for cell in ("5", "5.0", "5,00", " 005")} == {"5"}
    assert len({tidy_id(cell) for cell in ("5", "50", "5.1", "5.10", "0")}) == 5


def test_a_subjects_folder_in_two_given_splits_is_refused(tmp_path):
    write_shots(tmp_path, "train/{label}/s{subject}")
    save(scene(100, 16), tmp_path / "test/a/s0/new.png")
    save(scene(101, 16), tmp_path / "test/b/s99/new.png")
    (tmp_path / "labels.csv").unlink()
    with pytest.raises(InputError, match=r"(?s)both train and test.*s0.*same_subjects=no"):
        splits_of(tiny_config(tmp_path))
    assert len(splits_of(tiny_config(tmp_path, {"data.same_subjects": "no"}))["test"]) == 2


def test_a_shifted_frame_in_a_given_split_leaves_train_and_a_look_alike_stays(tmp_path):
    def grainy(number, grain):
        noise = np.random.default_rng(grain).normal(0, 30, (32, 32, 1)).repeat(2, 0).repeat(2, 1)
        return Image.fromarray(
            np.uint8((np.asarray(scene(number)) * 0.7 + 38 + noise).clip(0, 255))
        )

    for n in range(40):
        save(grainy(n, n).crop((0, 0, 60, 60)), tmp_path / "train" / "ab"[n % 2] / f"{n}.png")
    save(grainy(0, 0).crop((3, 2, 63, 62)), tmp_path / "test/a/shifted.png")
    save(grainy(1, 99).crop((0, 0, 60, 60)), tmp_path / "test/b/alike.png")
    train = prepare(tiny_config(tmp_path)).data.splits["train"].examples
    assert {Path(id).stem for id in train.ids} == {str(n) for n in range(1, 40)}


def test_near_copies_are_linked_and_a_small_tight_class_is_not():
    random = np.random.default_rng(0)
    shots = random.normal(size=(40, 64)).repeat(5, axis=0) + 0.3 * random.normal(size=(200, 64))
    rare = random.normal(size=(1, 64)) + 0.3 * random.normal(size=(8, 64))
    links = near_copy_links(np.r_[shots, rare], np.r_[np.arange(200) // 5 % 2, [2] * 8])
    assert len(links) == 40 * 4
    assert all(one // 5 == other // 5 < 40 for one, other in links)
