"""What a run on many devices needs: few collectives, checkpoints in the background, and steps."""

import math
import re
import threading

import pytest

import vit_jax
from tests.support import assert_equal, last_state, tiny_config
from vit_jax import InputError
from vit_jax.training.build import prepare
from vit_jax.training.compiled import CompiledStep
from vit_jax.training.waits import Waits
from vit_jax.workdir.checkpoints import Checkpoints

COLLECTIVE = r"= (.*?) (?:all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)\("


def numbers_in_collectives(experiment):
    state, batch = experiment.step.initial_state(), next(experiment.batches(range(1)))
    results = re.findall(COLLECTIVE, experiment.step.compiled(state, batch).as_text())
    shapes = [shape for result in results for shape in re.findall(r"\[([\d,]*)\]", result)]
    return sum(math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.slow
def test_sharded_parameters_exchange_no_activations(optimizer):
    keys = {"runtime.devices": 4, "runtime.shard_parameters": True, "optimizer.name": optimizer}
    keys |= {"data.image_size": 32, "model.depth": 2, "runtime.micro_batch": 1024}
    small, large = (
        prepare(tiny_config("digits", keys | {"train.batch_size": size})) for size in (8, 256)
    )
    assert small.parameters <= numbers_in_collectives(small) <= 4 * small.parameters
    assert numbers_in_collectives(large) <= 4 * large.parameters


@pytest.mark.slow
def test_the_steps_go_on_while_a_checkpoint_is_written(colours, trained, tmp_path, monkeypatch):
    went_on, real_save, real_step = threading.Event(), Checkpoints.save, CompiledStep.__call__

    def save(self, *arguments):
        assert went_on.wait(60)
        real_save(self, *arguments)

    def step(self, state, batch):
        if int(state.step) == 8:  # Three after the first checkpoint.
            went_on.set()
        return real_step(self, state, batch)

    monkeypatch.setattr(Checkpoints, "save", save)
    monkeypatch.setattr(CompiledStep, "__call__", step)
    vit_jax.train(tiny_config(colours), tmp_path)
    (tmp_path / "checkpoints/12").rename(tmp_path / "last")
    vit_jax.train(tiny_config(colours), tmp_path)
    assert_equal(last_state(tmp_path), last_state(trained))


@pytest.mark.slow
def test_a_budget_of_steps_ends_within_an_epoch_and_can_be_extended(colours, tmp_path):
    config = tiny_config(colours)
    config.train.steps = 4
    assert vit_jax.train(config, tmp_path)["step"] == 4
    config.train.steps = 7
    results = vit_jax.train(config, tmp_path, extend=True)
    assert (results["step"], results["extended_from_steps"]) == (7, 4)
    with pytest.raises(InputError, match="Give only one"):
        vit_jax.load_config("mini_vit", {"train.steps": 5, "train.epochs": 2})


def test_waiting_for_data_is_told_only_if_the_devices_are_idle():
    busy, idle = Waits(), Waits()
    assert not any(busy.add(0.5, False, 64) for _ in range(20))
    assert "wait for data in 100%" in "".join(idle.add(0.5, True, 64) for _ in range(10))
