import os
import shutil
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from vit_jax import cache
from vit_jax.data import image_split
from vit_jax.data import image_split as splits
from vit_jax.data.examples import Examples
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.data.summaries import content_hashes
from vit_jax.datasets.sources.folder import open_folder


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ANNOTATED_VIT_CACHE", str(tmp_path / "cache"))


def pixels(folder, size=8):
    return splits.read_splits(open_folder(folder), Preprocessing((size, size)))["all"].array


def test_pixels_are_decoded_once_for_each_size(colours, monkeypatch):
    first = pixels(colours / "test")
    assert pixels(colours / "test", 4).shape == (12, 4, 4, 3)
    monkeypatch.delattr(image_split, "_scan")
    np.testing.assert_array_equal(pixels(colours / "test"), first)


def test_a_file_changed_behind_its_size_and_time_is_read_again(colours, tmp_path):
    folder = shutil.copytree(colours / "test", tmp_path / "data")
    Image.new("RGB", (8, 8), (1, 1, 1)).save(file := folder / "blue/0.bmp")
    assert pixels(folder)[0].max() == 1
    before = file.stat()
    Image.new("RGB", (8, 8), (2, 2, 2)).save(file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert pixels(folder)[0].max() == 2


def test_no_flipped_bit_or_cut_changes_a_result():
    arrays = {"a": np.arange(6000, dtype=np.int32).reshape(-1, 6), "b": np.array(["x", "yz"])}
    cache.cached_arrays("key", lambda: arrays)
    file = cache.cache_folder("arrays") / "key.npz"
    good = file.read_bytes()
    places = [*range(400), *range(400, len(good) - 500, 997), *range(len(good) - 500, len(good))]
    flipped = [good[:i] + bytes([good[i] ^ 1]) + good[i + 1 :] for i in places]
    for bad in [good[:100], b"", *flipped]:
        file.write_bytes(bad)
        np.testing.assert_equal(cache.cached_arrays("key", lambda: arrays), arrays)


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path):
    (tmp_path / "cache").write_text("a file, where the folder should be")
    assert cache.cached_arrays("key", lambda: {"a": np.ones(1)})["a"] == 1


def test_the_oldest_entries_go_first(tmp_path):
    files = [tmp_path / name for name in "abc"]
    for age, file in enumerate(files):
        file.write_bytes(b"1234")
        os.utime(file, (100 - age, 100 - age))
    cache.trim(files, 9)
    assert [file.exists() for file in files] == [True, True, False]


def test_twin_folders_with_equal_names_sizes_and_times_are_told_apart(tmp_path, monkeypatch):
    found = []
    frozen = mock.Mock(st_ino=0, st_size=1, st_mtime_ns=2, st_ctime_ns=3)
    monkeypatch.setattr(cache, "os", mock.Mock(wraps=os, environ=os.environ, stat=lambda _: frozen))
    for level in (1, 2):
        (tmp_path / str(level)).mkdir()
        monkeypatch.chdir(tmp_path / str(level))
        Image.new("L", (8, 8), level).save("0.bmp")
        found += content_hashes(Examples.of_files(["0.bmp"])).tolist()
    assert found[0] != found[1]


def test_writing_an_entry_removes_the_draft_that_a_kill_left():
    folder = cache.cache_folder("arrays")
    folder.mkdir(parents=True)
    (folder / "key.0123abcd.part").write_bytes(b"half")
    cache.remember("key", {"x": np.arange(3)})
    assert os.listdir(folder) == ["key.npz"]
