"""Another run of a prepared experiment, for which nothing is read or compiled again."""

import copy
import dataclasses

import numpy as np
from ml_collections import ConfigDict

from vit_jax.config.keys import flatten
from vit_jax.training.experiment import Solved
from vit_jax.training.optimizer import build_optimizer
from vit_jax.training.prepared import PreparedExperiment


def with_config(
    experiment: PreparedExperiment, config: ConfigDict, steps: int = 0
) -> PreparedExperiment:
    """Returns the experiment of a config that differs only in its seed and `TRACED` settings.

    The two share their data and everything that has been compiled.
    """
    if isinstance(experiment, Solved):
        return experiment.with_seed(config.seed)
    sampler = dataclasses.replace(experiment.loader.sampler, seed=config.seed)
    scales = experiment.model.learning_rate_scales
    total = steps or experiment.total_steps
    optimizer = build_optimizer(config, sampler.steps_per_epoch, scales, total)
    step = copy.copy(experiment.step)
    step.seed = np.uint32(config.seed)
    step.optimizer = optimizer
    return dataclasses.replace(
        experiment,
        config=config,
        loader=dataclasses.replace(experiment.loader, sampler=sampler),
        step=step,
        metadata=dataclasses.replace(experiment.metadata, config=flatten(config)),
    )
