"""From a config to an experiment: the task, the data, the model and the batches."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
from ml_collections import ConfigDict

from vit_jax import own_code, registry
from vit_jax.config.builders import resolved_for_run
from vit_jax.config.combinations import check_combinations
from vit_jax.config.keys import flatten
from vit_jax.config.tasks import build_task
from vit_jax.runtime import startup
from vit_jax.runtime.placement import explain_out_of_memory
from vit_jax.tasks.task import Task
from vit_jax.training.experiment import Experiment, Inputs, Permissions
from vit_jax.training.from_scratch import from_scratch
from vit_jax.training.logs import Logs
from vit_jax.training.prepared import PreparedExperiment


@explain_out_of_memory()
@own_code.blamed()
def prepare(
    config: ConfigDict | str | Path,
    module: nn.Module | None = None,
    permissions: Permissions | None = None,
    workdir: Path | None = None,
    *,
    given_data: Any = None,
    dry_run: bool = False,
) -> PreparedExperiment:
    """Builds and checks everything that a run needs. It writes nothing, and compiles no step."""
    config = resolved_for_run(config, module, given_data)
    check_combinations(config, own_module=module is not None)
    startup.start(config.runtime)

    task = build_task(config)
    inputs = Inputs(module, given_data, permissions or Permissions(), workdir, dry_run)
    experiment = _builder(config, task)(config, task, inputs)
    experiment = dataclasses.replace(experiment, callbacks=(*experiment.callbacks, Logs))
    values = flatten(config)
    for key, (off, extension) in registry.EXTENSIONS.items():
        if values.get(key, off) != off:
            experiment = registry.find(extension)(experiment)

    prepared = PreparedExperiment.of(experiment).checked()
    if config.train.tflop:
        from vit_jax.training.budget import within_budget

        return within_budget(prepared, workdir)
    return prepared


def _builder(config: ConfigDict, task: Task) -> Callable[[ConfigDict, Task, Inputs], Experiment]:
    if task.labels in registry.BUILDERS_BY_LABELS:
        return registry.find(registry.BUILDERS_BY_LABELS[task.labels])
    for key, builder in registry.BUILDERS_BY_KEY.items():
        if config[key]:
            return registry.find(builder)
    return from_scratch
