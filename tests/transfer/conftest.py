import pytest

import vit_jax
from tests.support import tiny_config


@pytest.fixture(scope="session")
def deep(colours, tmp_path_factory):
    """A start with four blocks, which has hardly been trained."""
    folder = tmp_path_factory.mktemp("deep")
    keys = {"model.depth": 4, "train.epochs": 1, "optimizer.learning_rate": 1e-6}
    vit_jax.train(tiny_config(colours, keys | {"model.pool": "cls+mean"}), folder)
    return folder
