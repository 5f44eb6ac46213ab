"""A task's helper: layers, such as a decoder, that only training needs."""

from typing import Any

import flax.linen as nn
import jax
import numpy as np

from vit_jax.models.conventions import STORED
from vit_jax.tasks.task import first_context
from vit_jax.training.experiment import Experiment
from vit_jax.training.state import HELPER, Variables


def with_helper(experiment: Experiment, key: jax.Array, variables: Variables) -> Variables:
    """Adds the helper's variables to the model's, by running the task's forward pass once."""
    assert experiment.augment
    sample = jax.tree.map(jax.numpy.asarray, experiment.loader.sample(np.zeros(2, int)))
    batch = experiment.augment(jax.random.key(0), sample) | first_context(experiment.objective)

    def run(helper: nn.Module) -> None:
        model = experiment.model.module.bind(variables, rngs={"params": key}, mutable=True)
        layers = {"average": model, "helper": helper, "average_helper": helper}
        experiment.objective.forward(model, batch | layers)

    helper: Any = experiment.helper
    drawn = helper.init(key, method=run, mutable=STORED)
    return variables | {name: variables.get(name, {}) | {HELPER: drawn[name]} for name in drawn}


def bound_helpers(helper: nn.Module, model: Any, average: Any) -> dict[str, nn.Module]:
    """Makes the helper a layer of each bound model, with its variables, randomness and sowing."""
    trained = helper.clone(parent=model.scope.push(HELPER))
    averaged = trained if average is model else helper.clone(parent=average.scope.push(HELPER))
    return {"helper": trained, "average_helper": averaged}
