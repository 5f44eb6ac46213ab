"""Each recipe and each standard size can learn at all."""

import numpy as np
import pytest

import vit_jax
from vit_jax.config import default_config
from vit_jax.training.build import prepare

RECIPES = ["mini_vit", "mini_vit_tuned", "sprint", "hybrid", "resnet", "distill", "deit"]
RECIPES += ["modern_vit", "modern_hybrid", "speedrun"]
SIZES = ["Ti", "S", "B", "L"]
STEPS = 30


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES + SIZES)
@pytest.mark.long
def test_it_overfits_one_batch(name, colours, trained):
    config = vit_jax.load_config(name if name in RECIPES else "mini_vit")
    if name in SIZES:
        config.model.size, config.optimizer.learning_rate = name, 1e-4
    if config.model.distill_token:
        config.teacher = str(trained)
    config.augment, config.train.image_sizes = default_config().augment, ()
    config.train.tflop = 0
    config.data.source, config.data.train_limit, config.data.image_size = str(colours), 6, 16
    config.train.epochs, config.train.accumulate, config.runtime.devices = STEPS, 1, 1

    experiment = prepare(config)
    state, losses = experiment.step.initial_state(), []
    for batch in experiment.batches(range(STEPS)):
        state, metrics = experiment.step(state, batch)
        losses.append(metrics["loss"].compute())
    assert np.isfinite(losses).all()
    assert losses[-1] < losses[0] / 2
    assert metrics["accuracy"].compute() == 1
