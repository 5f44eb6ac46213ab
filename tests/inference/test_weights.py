"""An edit to a loaded model's `variables` or `weights` changes the model."""

import jax
import numpy as np
import pytest

import vit_jax

IMAGE = np.zeros((8, 8, 3), np.uint8)


def zeros(tree):
    return jax.tree.map(np.zeros_like, tree)


def replace_all(model):
    model.variables = zeros(model.variables)


def replace_params(model):
    model.variables["params"] = zeros(model.variables["params"])


def replace_leaves(model):
    head = model.variables["params"]["head"]
    head["kernel"] = zeros(head["kernel"])
    model.weights["params/head/bias"] = zeros(head["bias"])


@pytest.mark.parametrize("edit", [replace_all, replace_params, replace_leaves])
def test_an_edit_to_variables_at_any_depth_changes_the_predictions(edit, trained):
    model = vit_jax.load(trained)
    assert model.predict(IMAGE).probabilities != pytest.approx([1 / 3] * 3)
    edit(model)
    assert model.predict(IMAGE).probabilities == pytest.approx([1 / 3] * 3)
    assert not model.weights["params/head/kernel"].any()
    assert not model.variables["params"]["head"]["bias"].any()
