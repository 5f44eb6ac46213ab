"""Extending a run, keeping its best weights, and stopping it early."""

import json
from unittest import mock

import pytest

import vit_jax
from tests.support import assert_equal, ctrl_c_at, logged, tiny_config, tiny_flags
from vit_jax.messages import InputError
from vit_jax.training.experiment import Model


def test_a_run_is_extended_only_on_request_and_says_so(cli, workdir, colours):
    before, longer = logged(workdir), tiny_flags(colours, workdir, {"train.epochs": 6})
    assert "add --extend" in cli(*longer)[2]
    assert cli(*tiny_flags(colours, workdir, {"train.epochs": 3}), "--extend")[0] == 2
    results = json.loads(cli(*longer, "--extend")[1])
    assert (results["step"], results["extended_from_epochs"]) == (18, 4)
    assert logged(workdir)[: len(before)] == before
    assert json.loads(cli(*longer)[1]) == results
    # Products for 5 tokens of width 16: the patches, a block's layers and scores, and the head.
    products = 4 * 48 * 16 + 5 * 12 * 16 * 16 + 2 * 5 * 5 * 16 + 16 * 3
    pixels_gradient = 4 * 48 * 16  # Nothing needs it.
    assert results["tflop"] == pytest.approx(2 * (3 * products - pixels_gradient) * 180 / 1e12)


@pytest.mark.slow
def test_the_best_weights_are_the_model_and_patience_ends_the_run(colours, tmp_path):
    keys = {"train.keep_best": True, "train.patience": 2, "train.eval_every_epochs": 1}
    with pytest.raises(InputError, match="never by test"):
        vit_jax.train(tiny_config(colours, keys), tmp_path)
    config = tiny_config(colours, keys | {"data.val_fraction": 0.1, "train.epochs": 9})
    real, script, seen = Model.scores, iter([0.5, 0.9, 0.8, 0.7, 0.9]), []

    def evaluate(model, experiment, variables, *, last):
        seen.append(variables["params"]["head"]["kernel"].tolist())
        return real(model, experiment, variables, last=last) | {"val_accuracy": next(script)}

    with mock.patch.object(Model, "scores", evaluate):
        with ctrl_c_at(10):
            vit_jax.train(config, tmp_path)
        results = vit_jax.train(config, tmp_path)
    assert (results["step"], results["best_step"], results["stopped_early"]) == (12, 6, True)
    assert results["test_loss"] == next(x["test_loss"] for x in logged(tmp_path) if x["step"] == 6)
    assert_equal(vit_jax.load(tmp_path).weights["params/head/kernel"].tolist(), seen[1])
    assert vit_jax.train(config, tmp_path) == results


@pytest.mark.slow
def test_a_start_that_is_never_beaten_stays_the_model(trained, colours, tmp_path, capsys):
    keys = {"init_from": trained, "data.source": colours, "data.image_size": "", "train.epochs": 1}
    keys |= {"transfer.freeze_blocks": 0, "augment.crop_padding": 0, "data.val_fraction": 0.2}
    keys |= {"optimizer.learning_rate": 300, "train.keep_best": True, "runtime.tensorboard": False}
    keys |= {"data.score_seen": True, "transfer.from_probe": False, "transfer.lora_rank": 0}
    results = vit_jax.train(
        vit_jax.load_config("finetune", keys | {"runtime.devices": 1}), tmp_path
    )
    assert (results["best_step"], results["start_val_accuracy"], results["val_accuracy"]) == (
        0,
        1,
        1,
    )
    assert "ended worse than it began: val accuracy went from 100.00%" in capsys.readouterr().err
    assert_equal(vit_jax.load(tmp_path).weights, vit_jax.load(trained).weights)
