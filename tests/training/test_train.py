"""Whole runs: what they write, resuming, refusing, and surviving what happens to the process."""

import asyncio
import contextlib
import json
import logging
import re
import shutil
import subprocess
import sys
from unittest import mock

import filelock
import flax.linen as nn
import numpy as np
import orbax.checkpoint as ocp
import pytest
from PIL import Image

import vit_jax
from tests import support
from tests.support import assert_equal, ctrl_c_at, last_state, logged, tiny_config, tiny_flags
from vit_jax.messages import InputError, RunError
from vit_jax.training.compiled import CompiledStep
from vit_jax.workdir.checkpoints import Checkpoints
from vit_jax.workdir.restoring import StoredCheckpoints


def test_the_results_describe_the_finished_run(trained):
    results = json.loads((trained / "results.json").read_text())
    assert results["step"] == 12
    assert results["test_accuracy"] == 1
    assert results["test_examples"] == 12
    assert results["parameters"] == sum(
        x.size for name, x in vit_jax.load(trained).weights.items() if name.startswith("params/")
    )
    assert results["seconds"] > 120 / results["images_per_second"] > 0


def test_a_run_logs_and_evaluates_when_each_is_due(trained):
    lines = logged(trained)
    assert [line["step"] for line in lines] == [2, 4, 6, 8, 10, 12]
    assert [line["step"] for line in lines if "test_accuracy" in line] == [6, 12]


def test_the_loss_falls(trained):
    lines = logged(trained)
    assert lines[-1]["train_loss"] < lines[0]["train_loss"] / 2


def test_a_run_draws_its_curves(trained):
    assert Image.open(trained / "curves.png").width > 500


def test_a_run_keeps_its_last_two_checkpoints(trained):
    assert Checkpoints(trained).steps() == [10, 12]


@pytest.mark.parametrize("stop", [3, 7], ids=["between epochs", "within the third"])
def test_resuming_is_exact(trained, colours, tmp_path, stop):
    with ctrl_c_at(stop):
        vit_jax.train(tiny_config(colours), tmp_path)
    with open(tmp_path / "metrics.jsonl", "a") as file:
        file.write('{"step": 8, "seconds": 500.0}\n{"step": 10, "secon')  # As a kill leaves it.
    results = vit_jax.train(tiny_config(colours), tmp_path)
    assert_equal(last_state(tmp_path), last_state(trained))
    assert logged(tmp_path) == logged(trained)
    unbroken = json.loads((trained / "results.json").read_text())
    assert results["train_loss"] == unbroken["train_loss"]
    assert results["seconds"] > 500


def test_a_finished_run_is_reported_and_left_alone(workdir, colours, cli):
    before = support.snapshot(workdir)
    status, out, err = cli(*tiny_flags(colours, workdir))
    assert (status, json.loads(out)) == (0, json.loads(before[workdir / "results.json"]))
    assert "is finished" in err
    assert support.snapshot(workdir) == before


def test_a_run_killed_before_its_results_gets_them(workdir, colours):
    expected = json.loads((workdir / "results.json").read_text())
    (workdir / "results.json").unlink()
    assert vit_jax.train(tiny_config(colours), workdir)["train_loss"] == expected["train_loss"]


def test_a_changed_config_is_refused_with_the_difference(workdir, colours, cli):
    before = support.snapshot(workdir)
    status, _, err = cli(*tiny_flags(colours, workdir, {"train.epochs": 5}))
    assert status == 2
    assert "train.epochs: 4 -> 5" in err
    assert support.snapshot(workdir) == before


def test_data_may_move_but_not_change(workdir, colours, tmp_path):
    moved = shutil.copytree(colours, tmp_path / "moved")
    assert vit_jax.train(tiny_config(moved), workdir)["step"] == 12
    Image.new("RGB", (8, 8)).save(moved / "train/red/0.png")
    with pytest.raises(InputError, match=r"train data: 30 images, fingerprint \w+ -> 30 images"):
        vit_jax.train(tiny_config(moved), workdir)


def test_results_without_checkpoints_are_not_overwritten(workdir, colours):
    shutil.rmtree(workdir / "checkpoints")
    before = support.snapshot(workdir)
    with pytest.raises(InputError, match="checkpoints are gone"):
        vit_jax.train(tiny_config(colours), workdir)
    assert support.snapshot(workdir) == before


def test_a_folder_with_files_of_the_same_names_is_refused(colours, tmp_path):
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(InputError, match=r"has results\.json but no metadata\.json"):
        vit_jax.train(tiny_config(colours), tmp_path)
    assert (tmp_path / "results.json").read_text() == "mine"


def test_a_second_process_is_refused_but_may_predict(workdir, colours):
    with filelock.FileLock(workdir / ".lock"):
        with pytest.raises(InputError, match="Another process is training"):
            vit_jax.train(tiny_config(colours), workdir)
        assert vit_jax.load(workdir).predict(colours / "test/red/0.png").labels[0] == "red"


def test_training_falls_back_from_a_damaged_checkpoint(workdir, trained, colours, capsys):
    for file in (workdir / "checkpoints/12/state").rglob("d/*"):
        file.write_bytes(file.read_bytes()[:-20])
    vit_jax.train(tiny_config(colours), workdir)
    assert "Falling back to step 10" in capsys.readouterr().err
    assert_equal(last_state(workdir), last_state(trained))
    assert logged(workdir) == logged(trained)


@pytest.mark.parametrize("failing", [10, 12])
@pytest.mark.slow
def test_a_full_disk_stops_the_run_and_keeps_the_checkpoint_before(colours, tmp_path, cli, failing):
    real = ocp.CheckpointManager.save

    def save(manager, step, **options):
        if step == failing:
            raise OSError(28, "No space left on device")
        return real(manager, step, **options)

    with mock.patch.object(ocp.CheckpointManager, "save", save):
        status, out, err = cli(*tiny_flags(colours, tmp_path))
    assert (status, out) == (1, "")
    assert f"Could not save step {failing}" in err
    assert "the disk is full" in err
    assert last_state(tmp_path)["step"] == {10: 5, 12: 10}[failing]


def test_the_other_writes_of_a_failed_save_end_in_silence(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("asyncio"), "filters", [])

    def abandon_a_failed_write():
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            loop.create_future().set_exception(ValueError("another array"))

    weights = {"w": np.zeros(1)}
    Checkpoints(tmp_path).save(1, weights, weights, {}, {})
    abandon_a_failed_write()
    assert "another array" in caplog.text  # After a good save, it can only be the caller's own.

    caplog.clear()
    failing = mock.patch.object(ocp.CheckpointManager, "save", side_effect=ValueError("one array"))
    with failing, pytest.raises(RunError, match="one array"):
        Checkpoints(tmp_path).save(2, weights, weights, {}, {})
    abandon_a_failed_write()
    assert "another array" not in caplog.text


@pytest.mark.parametrize("name", ["runs [old]", "a*b?", "a|b", "50% #1 {x} 猫:"])
def test_a_checkpoint_below_any_name_reads_back(tmp_path, name):
    (folder := tmp_path / name).mkdir()
    Checkpoints(folder).save(1, weights := {"w": np.arange(3.0)}, weights, {}, {})
    assert_equal(StoredCheckpoints(folder).newest_model()[0], weights)


def test_a_first_checkpoint_that_does_not_read_back_stops_the_run(tmp_path):
    failing = mock.patch.object(ocp.CheckpointManager, "restore", side_effect=ValueError("no key"))
    with failing, pytest.raises(RunError, match=r"does not read back \(no key\)"):
        Checkpoints(tmp_path).save(1, weights := {"w": np.zeros(1)}, weights, {}, {})
    assert not Checkpoints(tmp_path).steps()


def test_a_nan_stops_the_run_and_spares_the_checkpoints(colours, tmp_path):
    real = CompiledStep.__call__

    def poisoned(self, state, batch):
        if int(state.step) == 7:
            state = state.replace(params={name: x * np.nan for name, x in state.params.items()})
        return real(self, state, batch)

    stops = pytest.raises(RunError, match=r"loss is nan at step 8.*learning_rate")
    with mock.patch.object(CompiledStep, "__call__", poisoned), stops:
        vit_jax.train(tiny_config(colours), tmp_path)
    assert last_state(tmp_path)["step"] == 5


def test_out_of_memory_names_the_keys_to_change(colours, tmp_path, cli):
    def allocate(*_, **__):  # A real request, for more than any machine can address.
        import jax

        jax.jit(lambda x: jax.numpy.full(2**50, x))(np.float32(1)).block_until_ready()

    with mock.patch.object(CompiledStep, "initial_state", allocate):
        status, _, err = cli(*tiny_flags(colours, tmp_path))
    assert status == 1
    assert re.search(r"Out of device memory.*train\.accumulate.*runtime\.remat", err, re.S)
    assert cli(*tiny_flags(colours, tmp_path, {"train.accumulate": 2}), "--dry-run")[0] == 0


class Mine(nn.Module):
    @nn.compact
    def __call__(self, images, *, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(images.mean((1, 2)))
        return nn.Dense(3)(nn.Dropout(0.1, deterministic=not train)(x))


@pytest.mark.slow
def test_the_callers_own_module_resumes_exactly_with_ema_and_batch_statistics(colours, tmp_path):
    config = tiny_config(colours, {"optimizer.learning_rate": 0.5, "train.ema_decay": 0.9})
    results = vit_jax.train(config, tmp_path / "a", module=Mine())
    assert results["test_accuracy"] == results["test_accuracy_raw"] == 1
    assert results["test_loss"] != results["test_loss_raw"]
    with ctrl_c_at(4):
        vit_jax.train(config, tmp_path / "b", module=Mine())
    vit_jax.train(config, tmp_path / "b", module=Mine())
    assert_equal(last_state(tmp_path / "b"), last_state(tmp_path / "a"))

    model = vit_jax.load(tmp_path / "a", module=Mine())
    assert model.evaluate()["loss"] == pytest.approx(results["test_loss"], rel=1e-4)
    with pytest.raises(InputError, match="module=that_module"):
        vit_jax.load(tmp_path / "a")


class Modeless(nn.Module):
    def __call__(self, images):
        return images


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Mine, "must be an instance"),
        (Modeless(), r"needs __call__\(self, images, \*, train\)"),
        (vit_jax.models.ViT(2, 4, 8, 1, 2), r"shape \(2, 3\)|head/bias: \(3,\) stored, \(2,\) in"),
    ],
    ids=["a class", "no train", "another model"],
)
def test_a_module_that_does_not_fit_is_explained(trained, colours, tmp_path, module, message):
    with pytest.raises(InputError, match=message):
        vit_jax.train(tiny_config(colours), tmp_path, module=module)
    with pytest.raises(InputError, match=message):
        vit_jax.load(trained, module=module)


@pytest.mark.slow
def test_streaming_gives_the_same_run_and_resumes_exactly(trained, colours, tmp_path, cut_network):
    cut_network()
    config = tiny_config(colours, {"runtime.stream": "always"})
    with ctrl_c_at(7):
        vit_jax.train(config, tmp_path)
    vit_jax.train(config, tmp_path)
    assert_equal(last_state(tmp_path), last_state(trained))


@pytest.mark.slow
def test_tensorboard_shows_one_curve_after_a_resume(colours, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    config = tiny_config(colours, {"runtime.tensorboard": True})
    with ctrl_c_at(8):
        vit_jax.train(config, tmp_path)
    shutil.rmtree(tmp_path / "checkpoints/8")  # So steps 6 and 8 are logged a second time.
    vit_jax.train(config, tmp_path)
    (file,) = tmp_path.rglob("events.out.tfevents*")
    events = EventAccumulator(str(file)).Reload().Tensors("train_loss")
    assert [event.step for event in events] == [2, 4, 6, 8, 10, 12]
    losses = [make_ndarray(event.tensor_proto) for event in events]
    np.testing.assert_allclose(losses, [line["train_loss"] for line in logged(tmp_path)], 1e-6)


@pytest.mark.slow
def test_what_is_imported_and_when(trained, colours, tmp_path):
    script = f"""
import sys, vit_jax
assert "jax" not in sys.modules
import jax
before = dict(jax.config.values)
vit_jax.load, vit_jax.models.ViT
assert before.items() <= jax.config.values.items()  # A library may define further options.
vit_jax.load({str(trained)!r}).predict({str(colours / "test/red/0.png")!r})
assert not [name for name in sys.modules if name.startswith("vit_jax.training")]
from vit_jax.cli import main
assert main({tiny_flags(colours, tmp_path)!r}) == 0
assert "tensorflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=support.ROOT, check=True)
