"""Parquet, WebDataset, `.npz` and Python objects, which must all behave as a folder does."""

import io
import json
import shutil
import tarfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

import vit_jax
from tests.support import assert_equal, ctrl_c_at, last_state, tiny_config, tiny_flags
from vit_jax import InputError
from vit_jax.data.loader import Sampler
from vit_jax.datasets import blocks
from vit_jax.datasets.sources import open_source, webdataset
from vit_jax.messages import say_once
from vit_jax.training.build import prepare

NAMES = ["blue", "green", "red"]


def items_of(folder):
    """Each file's bytes and class number, sorted by class."""
    return [(x.read_bytes(), NAMES.index(x.parent.name)) for x in sorted(folder.glob("*/*"))]


def write_parquet(file, items, names=NAMES, rows=4, label="label"):
    about = {"info": {"features": {label: {"names": names, "_type": "ClassLabel"}}}}
    images = [{"bytes": data, "path": None} for data, _ in items]
    table = pyarrow.table({"image": images, label: [number for _, number in items]})
    table = table.replace_schema_metadata({"huggingface": json.dumps(about)})
    file.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(table, file, row_group_size=rows)


def write_tar(file, items, label="cls"):
    file.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(file, "w") as archive:
        for key, (data, number) in enumerate(items):
            for field, content in (("png", data), (label, str(number).encode())):
                member = tarfile.TarInfo(f"{key:04}.{field}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def arrays_of(items):
    images = np.stack([Image.open(io.BytesIO(data)) for data, _ in items])
    return {"images": images, "labels": np.array([number for _, number in items])}


class Dataset:
    classes = NAMES

    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, row):
        return Image.open(io.BytesIO(self.items[row][0])), self.items[row][1]


def write_source(kind, colours, root):
    splits = {name: items_of(colours / name) for name in ("train", "test")}
    root.mkdir()
    if kind == "objects":
        return {name: Dataset(items) for name, items in splits.items()}
    if kind == "arrays":
        return {name: arrays_of(items) | {"class_names": NAMES} for name, items in splits.items()}
    if kind == "code":
        folders = {name: str(colours / name) for name in splits}
        (root / "mine.py").write_text(f"def data():\n    return {folders!r}\n")
        return f"{root}/mine.py:data"
    if kind != "parquet":
        (root / "classes.txt").write_text("\n".join(NAMES))
    for name, items in splits.items():
        for part in (0, 1):
            half = items[part * len(items) // 2 :][: len(items) // 2]
            if kind == "parquet":
                write_parquet(root / f"data/{name}-0000{part}-of-00002.parquet", half)
            elif kind == "tar":
                write_tar(root / name / f"{part}.tar", half)
            else:
                np.savez(root / f"{name}-{part}.npz", **arrays_of(half))
    return str(root)


@pytest.mark.parametrize("kind", ["parquet", "tar", "npz", "arrays", "objects", "code"])
@pytest.mark.slow
def test_the_same_images_give_the_same_run_in_any_source(kind, colours, trained, tmp_path):
    source, run = write_source(kind, colours, tmp_path / "data"), tmp_path / "run"
    with ctrl_c_at(4):
        vit_jax.train(tiny_config(""), run, data=source)
    results = vit_jax.train(tiny_config(""), run, data=source)
    assert_equal(last_state(run), last_state(trained))
    model = vit_jax.load(run)
    assert model.class_names == NAMES
    assert model.evaluate(source)["loss"] == pytest.approx(results["test_loss"], rel=1e-4)


@pytest.mark.slow
def test_a_stored_file_of_code_runs_only_when_it_is_named(colours, tmp_path, cli):
    source = write_source("code", colours, tmp_path / "data")
    assert cli(*tiny_flags(source, tmp_path / "run"))[0] == 0
    status, _, messages = cli("evaluate", tmp_path / "run")
    assert (status, "--code=" in messages) == (2, True)
    assert cli("evaluate", tmp_path / "run", f"--code={tmp_path}/data/mine.py")[0] == 0


@pytest.mark.parametrize("kind", ["parquet", "tar", "npz"])
@pytest.mark.parametrize("kept", [0.0, 0.3, 0.6])
def test_a_cut_shard_is_named(kind, kept, colours, tmp_path):
    root = write_source(kind, colours, tmp_path / "data")
    shard = sorted((tmp_path / "data").rglob(f"*.{kind}"))[-1]
    shard.write_bytes(shard.read_bytes()[: int(kept * shard.stat().st_size) // 512 * 512])
    with pytest.raises(InputError, match=f"{shard.name} is cut short"):
        open_source(root)


def test_what_a_shard_lacks_is_named(colours, tmp_path):
    items = items_of(colours / "train")
    pyarrow.parquet.write_table(pyarrow.table({"image": [b"x"]}), tmp_path / "a.parquet")
    write_tar(tmp_path / "a.tar", items, label="other")
    np.savez(tmp_path / "a.npz", images=arrays_of(items)["images"])
    for name, lacking in (("a.parquet", "labels"), ("a.tar", "KEY.cls"), ("a.npz", "labels")):
        with pytest.raises(InputError, match=f"{name} has no.*{lacking}"):
            open_source(tmp_path / name)


def test_a_missing_shard_is_named(colours, tmp_path):
    root = write_source("parquet", colours, tmp_path / "data")
    (tmp_path / "data/data/train-00001-of-00002.parquet").unlink()
    with pytest.raises(InputError, match="number 1 is not"):
        open_source(root)


def test_a_shard_on_another_disk_is_not_indexed_again(colours, tmp_path, monkeypatch):
    before = open_source(write_source("tar", colours, tmp_path / "here"))["train"]
    monkeypatch.setattr(webdataset, "_index", None)
    after = open_source(shutil.copytree(tmp_path / "here", tmp_path / "there"))["train"]
    assert after.identities == before.identities
    assert after[7]["image"].tobytes() == before[7]["image"].tobytes()


def test_an_object_that_augments_is_refused():
    class Noisy(Dataset):
        def __getitem__(self, row):
            return np.random.default_rng().integers(256, size=(8, 8, 3), dtype="B"), 0

    with pytest.raises(InputError, match="another image each time"):
        open_source(Noisy([0]))


def test_blocks_that_are_sorted_by_class_give_mixed_batches_and_are_read_about_once(monkeypatch):
    """ImageNet's layout: 100 rows of 11 MB in a row group, and each class in 13 of them."""
    monkeypatch.setattr(blocks.CACHE, "limit", blocks.CACHE.limit)
    labels, numbers = np.arange(130_000) // 1300, np.arange(130_000) // 100 + 1
    columns = {blocks.BLOCK: numbers, blocks.BLOCK_BYTES: np.full(len(labels), 11e6)}
    window = blocks.Window.of(columns, labels, 256, 0)
    sampler = Sampler(labels, 256, seed=0, window=window)
    batches = [sampler.rows(step) for step in range(sampler.steps_per_epoch)]
    assert_equal(np.sort(np.concatenate(batches)), np.arange(len(labels)))
    fully_shuffled = 100 * (1 - 0.99**256)
    assert np.mean([len(set(labels[rows])) for rows in batches]) > 0.75 * fully_shuffled
    assert not np.array_equal(batches[0], sampler.rows(sampler.steps_per_epoch))

    cache, reads = type(blocks.CACHE)(), []
    cache.limit = blocks.CACHE.limit
    for number in numbers[np.concatenate(batches)].tolist():
        cache.get(number, 11e6, lambda: reads.append(1))
    assert len(reads) < 1.15 * 1300


def test_a_part_of_train_is_held_out_beside_a_given_val(colours):
    data = {"train": colours / "train", "val": colours / "test"}
    splits = prepare(tiny_config("", {"data.val_fraction": 0.3}), given_data=data).data.splits
    assert len(splits["train"]) + len(splits["val"]) == 30
    assert len(splits["test"]) == 12


# A source that is too large to read before the first step.

LARGE = {"data.scan": "never"}


def test_a_large_source_reads_few_images_before_its_first_step(tmp_path, monkeypatch):
    from vit_jax.datasets.sources import objects

    random, read, real = np.random.default_rng(0), [], objects.decoded
    images = random.integers(256, size=(100_001, 8, 8, 3), dtype="B")
    data = {"train": (images, np.arange(len(images)) % 3), "val": (255 - images[:9], [0, 1, 2] * 3)}
    monkeypatch.setattr(objects, "decoded", lambda *x: read.append(1) or real(*x))
    experiment = prepare(tiny_config("", {"data.image_size": 64}), given_data=data)
    assert experiment.data.large_split
    assert len(read) < 2000


@pytest.mark.slow
def test_a_large_source_never_trains_on_a_copy_and_resumes_exactly(colours, tmp_path, capsys):
    train, test = (items_of(colours / name) for name in ("train", "test"))
    write_parquet(tmp_path / "data/train-0.parquet", train + test[:2])
    write_parquet(tmp_path / "data/test-0.parquet", test)
    say_once.cache_clear()
    results = vit_jax.train(tiny_config(tmp_path / "data", LARGE), tmp_path / "straight")
    assert "near-copies were not checked" in capsys.readouterr().err
    assert results["copies_left_out"] == 2
    model = vit_jax.load(tmp_path / "straight")
    assert model.evaluate()["examples"] == 12
    with pytest.raises(InputError, match="trained on all 30"):
        model.evaluate(colours / "train")

    with ctrl_c_at(6):
        vit_jax.train(tiny_config(tmp_path / "data", LARGE), tmp_path / "stopped")
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    assert vit_jax.train(tiny_config(moved, LARGE), tmp_path / "stopped")["copies_left_out"] == 2
    assert_equal(last_state(tmp_path / "stopped"), last_state(tmp_path / "straight"))


@pytest.mark.slow
def test_an_unreadable_image_stops_a_large_run_or_is_counted(colours, tmp_path, cli):
    items = items_of(colours / "train")
    write_tar(tmp_path / "data/train-0.tar", [*items, (items[0][0][:60], 0)])
    write_tar(tmp_path / "data/test-0.tar", items_of(colours / "test"))
    status, _, messages = cli(*tiny_flags(tmp_path / "data", tmp_path / "run", LARGE))
    assert status == 2
    assert "train-0.tar#30" in messages
    skipping = LARGE | {"data.skip_unreadable": True}
    status, output, _ = cli(*tiny_flags(tmp_path / "data", tmp_path / "run", skipping))
    assert (status, json.loads(output)["unreadable_left_out"]) == (0, 1)
