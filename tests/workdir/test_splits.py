"""A run stores which examples are on which side, so that no change to the code can move one."""

import gzip
import json
import shutil

import pytest

import vit_jax
from tests.support import (
    assert_equal,
    ctrl_c_at,
    last_state,
    name_a_source,
    tiny_config,
    write_colours,
)
from vit_jax.data import splitting
from vit_jax.datasets.sources import open_source
from vit_jax.messages import InputError
from vit_jax.workdir.splits import SPLITS_FILE


@pytest.mark.slow
def test_a_run_keeps_its_examples_when_splitting_changes_and_the_data_moves(tmp_path, monkeypatch):
    data = write_colours(tmp_path / "data", 12)
    straight = vit_jax.train(tiny_config(data), tmp_path / "straight")
    with ctrl_c_at(2):
        vit_jax.train(tiny_config(data), tmp_path / "run")
    monkeypatch.setattr(splitting, "DEFAULT_VAL_FRACTION", 0.5)
    vit_jax.train(tiny_config(shutil.move(data, tmp_path / "moved")), tmp_path / "run")
    assert_equal(last_state(tmp_path / "run"), last_state(tmp_path / "straight"))
    assert vit_jax.load(tmp_path / "run").evaluate()["examples"] == straight["val_examples"] < 10


def test_the_file_lists_each_side_with_no_path_of_the_machine(trained):
    stored = json.loads(gzip.decompress((trained / SPLITS_FILE).read_bytes()))
    assert {name: len(ids) for name, ids in stored["ids"].items()} == {"train": 30, "test": 12}
    assert min(stored["ids"]["test"]) == "./test/blue/0.png"


def test_a_damaged_file_is_named_and_may_be_deleted(workdir):
    (workdir / SPLITS_FILE).write_bytes(b"cut")
    with pytest.raises(InputError, match="is damaged"):
        vit_jax.load(workdir).evaluate()
    (workdir / SPLITS_FILE).unlink()
    assert vit_jax.load(workdir).evaluate()["examples"] == 12


@pytest.mark.slow
def test_a_change_to_any_named_source_is_seen(tmp_path, monkeypatch):
    found = open_source(str(write_colours(tmp_path / "data", 4)))["all"]
    name_a_source(monkeypatch, {"all": found})
    vit_jax.train(tiny_config("mine", {"train.epochs": 1}), tmp_path / "run")
    found.labels[:] = (found.labels + 1) % 3
    with pytest.raises(InputError, match="has changed since training"):
        vit_jax.load(tmp_path / "run").evaluate()
