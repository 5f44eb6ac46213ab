import dataclasses

import jax
import numpy as np
import optax
import pytest

from tests.support import assert_close
from vit_jax import load_config
from vit_jax.messages import InputError
from vit_jax.training.muon import is_hidden, muon
from vit_jax.training.optimizer import (
    build_optimizer,
    schedule,
)


def test_the_schedule_warms_up_and_follows_a_cosine():
    fraction = schedule(load_config("mini_vit"), 100)
    assert 0 < fraction(0) < fraction(50) < fraction(99) < fraction(100) == 1
    reference = optax.cosine_decay_schedule(1.0, 1900)
    for step in (500, 1050, 1999):
        assert fraction(step) == pytest.approx(float(reference(step - 100)), abs=1e-6)
        assert float(fraction(np.int32(step))) == pytest.approx(float(fraction(step)), abs=1e-6)


@pytest.mark.parametrize("steps", [1, 2, 10, 100])
def test_the_warm_up_shrinks_to_fit_one_epoch(steps):
    fraction = schedule(load_config("mini_vit", {"train.epochs": 1}), steps)
    fractions = [fraction(step) for step in range(steps)]
    assert min(fractions) > 0
    assert fractions.index(1) == steps // 5


def test_fine_tuning_on_a_small_folder_never_takes_a_large_step():
    fraction = schedule(load_config("finetune"), 2)
    assert [fraction(step) for step in range(3)] == pytest.approx([1 / 31, 2 / 31, 3 / 31])
    assert max(fraction(np.int32(step)) for step in range(6)) < 0.2
    assert max(map(schedule(load_config("finetune"), 200), range(600))) == 1


def first_update(overrides, grads, params):
    built = build_optimizer(load_config("mini_vit", overrides), 1)
    optimizer = dataclasses.replace(built, schedule=lambda step: 1.0).transformation()
    return jax.jit(optimizer.update)(grads, optimizer.init(params), params)[0]


def test_weight_decay_is_on_matrices_only():
    names = ("params/head/kernel", "params/head/bias", "params/positions", "params/norm/scale")
    names += ("params/block_0/mixing",)
    params = dict.fromkeys(names, np.ones((2, 2), "f"))
    updates = first_update({}, jax.tree.map(np.zeros_like, params), params)
    assert [float(updates[name][0, 0]) for name in names] == pytest.approx(
        [-1.5e-5, 0, 0, 0, -1.5e-5]
    )


def test_clipping_limits_the_global_norm():
    grads = {"a": np.float32([30]), "b": np.float32([40])}
    sgd = {"optimizer.name": "sgd", "optimizer.learning_rate": 1, "optimizer.clip_norm": 5}
    assert_close(first_update(sgd, grads, grads), {"a": np.float32([-3]), "b": np.float32([-4])})


def test_muon_matches_optax():
    random = np.random.default_rng(0)
    shapes = {"wide": (6, 20), "tall": (20, 6), "conv": (3, 3, 4, 8)}
    params, *grads = (
        {n: random.normal(size=s).astype("f") for n, s in shapes.items()} for _ in "123"
    )
    axes = optax.contrib.MuonDimensionNumbers
    layout = {"wide": axes(0, 1), "tall": axes(0, 1), "conv": axes((0, 1, 2), 3)}
    reference = optax.contrib.muon(
        0.1, beta=0.0, weight_decay=0.3, muon_weight_dimension_numbers=layout
    )

    def update(optimizer):
        return jax.jit(optimizer.update)(grads[0], optimizer.init(params), params)[0]

    assert_close(update(muon(lambda step: 0.1, 0.9, 0.3)), update(reference), 1e-4)


def test_muon_takes_every_inner_matrix_and_leaves_heads_and_tables():
    taken = {"stem/conv/kernel": (3, 3, 3, 4), "patches/kernel": (1, 1, 4, 4), "mlp/w": (4, 8)}
    left = {"head/kernel": (4, 3), "distill_head/kernel": (4, 3), "tokens/embedding": (9, 4)}
    left |= {"positions": (1, 5, 4), "cls_token": (1, 1, 4), "attn/gain": (4,), "a/table": (9, 2)}
    params = {name: np.zeros(shape) for name, shape in (taken | left).items()}
    hidden = is_hidden(params)
    assert [name for name in hidden if hidden[name]] == list(taken)


def test_an_optimiser_of_optax_keeps_its_betas_and_decays_only_matrices():
    params = {"a/kernel": np.ones((2, 2), "f"), "a/bias": np.ones(2, "f")}
    grads = jax.tree.map(lambda x: -2 * x, params)
    update = first_update({"optimizer.name": "optax:lion"}, grads, params)
    assert_close(update, {"a/kernel": 3e-4 * 0.95, "a/bias": 3e-4}, 1e-7)


@pytest.mark.parametrize(
    ("name", "message"), [("lion", "Did you mean optax:lion"), ("optax:clip", "is unknown")]
)
def test_an_unknown_optimiser_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        first_update({"optimizer.name": name}, {}, {})


@pytest.mark.parametrize("name", ["adamw", "muon", "optax:lion"])
def test_the_logged_learning_rate_is_the_schedules(name):
    optimizer = build_optimizer(load_config("mini_vit", {"optimizer.name": name}), 100)
    assert optimizer.learning_rate(100) == pytest.approx(3e-4)
    assert optimizer.learning_rate(1050) == pytest.approx(1.5e-4)


def test_no_learning_rate_is_logged_for_a_function_that_may_ignore_it(tmp_path):
    (tmp_path / "own.py").write_text("import optax\ndef own(learning_rate): return optax.sgd(0.7)")
    config = load_config("mini_vit", {"optimizer.name": f"{tmp_path / 'own.py'}:own"})
    assert build_optimizer(config, 100).learning_rate(100) is None
