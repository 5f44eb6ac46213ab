import jax
import numpy as np
import optax
import pytest

import vit_jax
from tests.support import assert_close, assert_equal, ctrl_c_at, last_state, tiny_config
from tests.test_own_methods import LAYOUT
from tests.test_own_parts import SGD
from vit_jax.messages import InputError
from vit_jax.training.build import prepare
from vit_jax.training.hard_examples import UNSEEN

HARD = {"train.candidates": 2, "train.epochs": 3}


def test_each_place_goes_to_the_candidate_whose_last_loss_was_highest(colours):
    keys = HARD | LAYOUT | {"augment.crop_padding": 0, "augment.flip": "alternate"}
    run = prepare(tiny_config(colours, keys))
    state, split = run.step.initial_state(), run.loader.split
    last, visits = np.full(30, UNSEEN), np.zeros(30, int)
    forward = jax.jit(lambda variables, x: run.model.module.apply(variables, x, train=False))
    for step, batch in enumerate(run.batches(range(9))):
        first, second = (run.loader.sampler.rows(2 * step + n) for n in (0, 1))
        rows = np.where(last[second] > last[first], second, first)
        pixels, flipped = split.pixels(rows), (rows + visits[rows]) % 2 == 1
        pixels = np.where(flipped[:, None, None, None], pixels[:, :, ::-1], pixels)
        logits = forward(state.variables(), run.data.preprocessing.normalize(pixels))
        last[rows] = optax.softmax_cross_entropy_with_integer_labels(logits, split.labels[rows])
        visits[rows] += 1

        state, metrics = run.step(state, batch)
        assert_close(metrics["loss"].compute(), last[rows].mean())
        assert_close(state.task_state["last_loss"], last)
        assert_equal(state.task_state["visits"], visits)
    assert visits.min() < 3 < visits.max()


@pytest.mark.slow
@pytest.mark.parametrize("stream", ["never", "always"])
def test_it_resumes_exactly_and_choosing_costs_no_compute(colours, tmp_path, stream):
    keys = SGD | HARD | {"runtime.stream": stream, "augment.crop_padding": 1}
    whole = vit_jax.train(tiny_config(colours, keys), tmp_path / "whole")
    with ctrl_c_at(4):
        vit_jax.train(tiny_config(colours, keys), tmp_path / "cut")
    vit_jax.train(tiny_config(colours, keys), tmp_path / "cut")
    assert_equal(last_state(tmp_path / "cut"), last_state(tmp_path / "whole"))
    plain = vit_jax.train(tiny_config(colours, keys | {"train.candidates": 1}), tmp_path / "plain")
    assert whole.keys() == plain.keys()
    assert whole["tflop"] == plain["tflop"]
    assert vit_jax.load(tmp_path / "whole").class_names == sorted(
        x.name for x in (colours / "train").iterdir()
    )


def test_mixup_is_refused_as_it_leaves_no_image_its_own_loss(colours):
    with pytest.raises(InputError, match=r"train\.candidates"):
        prepare(tiny_config(colours, HARD | {"augment.mixup_alpha": 1.0}))
