"""Checkpoints on any file system, and after a kill at any moment."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest

import vit_jax
from tests.support import tiny_config
from vit_jax.messages import RunError
from vit_jax.workdir.checkpoints import Checkpoints
from vit_jax.workdir.restoring import StoredCheckpoints


class Killed(BaseException):
    """Passes every `except Exception`, so that nothing is cleaned up."""


def save(workdir, *steps):
    for step in steps:
        weights = {"w": np.full(3, step)}
        Checkpoints(workdir).save(step, weights, weights, {"step": step}, {})


def newest(workdir):
    """Returns the step that inference reads, and the one that training resumes from."""
    model, _ = StoredCheckpoints(workdir).newest_model()
    state, _ = StoredCheckpoints(workdir).resume()
    return model["w"][0], state["w"][0]


@pytest.mark.skipif(ocp.__version__.startswith("0.11."), reason="it renames folders in the draft")
def test_a_file_system_that_cannot_rename_folders_holds_checkpoints(tmp_path, monkeypatch):
    def only_for_files(rename):
        def checked(source, target, **options):
            if os.path.isdir(source):
                raise OSError(errno.EOPNOTSUPP, "a bucket has no folders")
            rename(source, target, **options)

        return checked

    monkeypatch.setattr(os, "rename", only_for_files(os.rename))
    monkeypatch.setattr(os, "replace", only_for_files(os.replace))
    save(tmp_path, 1, 2, 3)
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["2", "3"]
    assert newest(tmp_path) == (3, 3)


@pytest.fixture
def half_copied(tmp_path):
    """A workdir with step 1, whose process was killed while a bucket copied step 2 into place."""

    def copy_half(draft, step_folder):
        shutil.copytree(draft, step_folder, ignore=shutil.ignore_patterns("model"))
        raise Killed

    save(tmp_path, 1)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(shutil, "move", copy_half)
        save(tmp_path, 2)
    return tmp_path


def test_a_half_copied_step_is_not_taken_for_whole(half_copied):
    assert newest(half_copied) == (1, 1)


def test_a_half_copied_step_does_not_cost_a_good_one(half_copied):
    save(half_copied, 3)
    assert sorted(os.listdir(half_copied / "checkpoints")) == ["1", "3"]


def test_a_half_copied_step_can_be_written_again(half_copied):
    save(half_copied, 2)
    assert newest(half_copied) == (2, 2)


def test_a_half_deleted_step_is_not_listed(tmp_path, monkeypatch):
    def move_half(folder, target):
        if Path(folder).name == "1":
            shutil.rmtree(Path(folder, "model"))
            raise Killed
        rename(folder, target)

    rename = os.rename
    save(tmp_path, 1, 2)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(os, "rename", move_half)
        save(tmp_path, 3)
    assert Checkpoints(tmp_path).steps() == [2, 3]


def test_a_whole_step_is_never_written_over(tmp_path):
    save(tmp_path, 1)
    with pytest.raises(RunError, match="exists already"):
        save(tmp_path, 1)
    assert newest(tmp_path) == (1, 1)


def test_a_rerun_removes_the_drafts_that_a_kill_left(workdir, colours):
    (code,) = (entry["source"] for entry in vit_jax.load(workdir).metadata.code)
    drafts = [".results.json.77.part", f"code/{code}/.mine.py.77.part", "checkpoints/5.unfinished"]
    drafts += ["checkpoints/5/model", "checkpoints/draft-13/host_0.safetensors"]
    for name in drafts:
        (workdir / name).parent.mkdir(parents=True, exist_ok=True)
        (workdir / name).touch()
    vit_jax.train(tiny_config(colours), workdir)
    assert [name for name in drafts if (workdir / name).exists()] == []
