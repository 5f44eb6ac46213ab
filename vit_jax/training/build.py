"""From a config to an experiment: the task, the data, the model and the batches."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from vit_jax import own_code, registry
from vit_jax.config.architecture import build_image_model
from vit_jax.config.builders import build_task, resolved_for_run
from vit_jax.config.combinations import check_combinations
from vit_jax.config.keys import flatten
from vit_jax.data.examples import NO_LABEL
from vit_jax.data.loader import Loader, Sampler
from vit_jax.messages import InputError, say_once
from vit_jax.models import initialization
from vit_jax.models.conventions import STORED
from vit_jax.runtime import startup
from vit_jax.runtime.placement import cpu_micro_batch, explain_out_of_memory
from vit_jax.tasks.task import Task
from vit_jax.training.dataset import Dataset, load_dataset
from vit_jax.training.experiment import Experiment, Inputs, Model, Permissions, Solved
from vit_jax.training.logs import Logs
from vit_jax.training.prepared import PreparedExperiment
from vit_jax.training.state import Variables
from vit_jax.training.views import Views
from vit_jax.workdir.modules import check_outputs, require_patches_last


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
) -> Any:
    """Builds and checks everything that a run needs. It writes nothing, and compiles no step."""
    config = resolved_for_run(config, module, given_data)
    check_combinations(config, own_module=module is not None)
    startup.start(config.runtime)

    task = build_task(config)
    inputs = Inputs(module, given_data, permissions or Permissions(), workdir, dry_run)
    experiment = _builder(config, task)(config, task, inputs)
    experiment = experiment.with_callback(Logs)
    values = flatten(experiment.config)
    for key, (off, extension) in registry.EXTENSIONS.items():
        if values.get(key, off) != off:
            experiment = registry.find(extension)(experiment)
    if isinstance(experiment, Solved):
        return experiment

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


# The core's own builder: a model with random first weights, trained on images.


def from_scratch(config: ConfigDict, task: Task, inputs: Inputs) -> Experiment:
    data = load_dataset(config, task, inputs.workdir, inputs.data)
    model = new_model(config, task, data, inputs.module)
    return image_experiment(config, task, inputs, data, model)


def new_model(config: ConfigDict, task: Task, data: Dataset, given: nn.Module | None) -> Model:
    """Returns the config's model, or the `given` one, with the initialisers of the `init` keys."""
    outputs = 0 if task.wrap_backbone else len(task.names)
    body: Any = build_image_model(config, outputs) if given is None else given
    module = task.wrap_backbone(body) if task.wrap_backbone else body
    fit = data.preprocessing
    check_outputs(module, fit.shape, len(task.names))
    choices = config.init.to_dict() if "init" in config else {}
    if choices.get("positions") == "sincos":
        require_patches_last(body, fit.shape, "Set init.positions=random")

    def init(key: jax.Array, pixels: jax.Array) -> Variables:
        images = fit.normalize(pixels)  # Some layers measure their first weights on real images.
        variables = dict(module.init(key, images, train=False, mutable=STORED))
        params = variables["params"]
        if task.wrap_backbone:
            params = params | {"backbone": _initialized(params["backbone"], key)}
        else:
            params = _initialized(params, key)
        return variables | {"params": params}

    def _initialized(nested: Any, key: jax.Array) -> Any:
        def sincos_positions(params: Any) -> Any:
            if not (hasattr(body, "patch_grid") and "positions" in params):
                return {}
            return initialization.sincos_positions(params, body.patch_grid(fit.size))

        initializers = {
            "blocks": lambda params: initialization.xavier_blocks(
                params, jax.random.fold_in(key, 2)
            ),
            "head": initialization.zero_head,
            "positions": sincos_positions,
            "attention": initialization.mimetic_attention,
            "branches": initialization.zero_branches,
            "convolutions": initialization.identity_convolutions,
        }
        params = flatten_dict(nested, sep="/")
        for name, initializer in initializers.items():
            if choices.get(name, "random") != "random":
                changed = initializer(params)
                if not changed:
                    say_once(
                        f"Note: init.{name}={choices[name]} has no effect on this model's layers."
                    )
                params |= changed
        return unflatten_dict(params, sep="/")

    return Model(
        module=module,
        init=init,
        init_inputs=data.splits["train"].even_sample(),
        cpu_micro_batch=cpu_micro_batch(module, fit.size),
    )


def image_experiment(
    config: ConfigDict, task: Task, inputs: Inputs, data: Dataset, model: Model
) -> Experiment:
    """Joins images and a model that trains on them, with the config's batches and augmentation."""
    fit = data.preprocessing
    if config.augment.crop_padding >= min(fit.size):
        raise InputError(
            f"augment.crop_padding={config.augment.crop_padding} must be less than "
            f"data.image_size, which is {fit.size[0]}x{fit.size[1]}."
        )
    train = data.splits["train"]
    sampler = image_sampler(config, train.labels, data.window)
    return Experiment(
        config=config,
        permissions=inputs.permissions,
        task=task,
        objective=task,
        data=data,
        model=model,
        loader=image_loader(config, task, train, sampler),
        augment=Views.of(config, task, fit, model.module),
        helper=task.helper(model.module, fit.size),
        callbacks=data.callbacks,
    )


def image_sampler(config: ConfigDict, labels: np.ndarray, window: Any = None) -> Sampler:
    return Sampler(
        labels,
        config.train.batch_size,
        config.seed,
        repeats=config.augment.repeats,
        balance=config.data.balance_classes,
        window=window,
    )


def image_loader(config: ConfigDict, task: Task, train: Any, sampler: Sampler) -> Loader:
    # With labels for only some images, an epoch shows each image beside a labelled one.
    has_few_labels = task.labels == "optional" and task.names
    labelled_rows = np.flatnonzero(train.labels != NO_LABEL) if has_few_labels else None
    loader = Loader(train, task.collate, sampler, labelled_rows)
    fit = train.preprocessing
    is_at_models_size = (train.sizes() == fit.size[::-1]).all() and fit.crop_fraction == 1
    if is_at_models_size and config.augment.crop_uniform == "area":
        return loader  # The device has each whole image, and crops it itself.
    from vit_jax.training.cropping import with_crops

    return with_crops(loader, task, config)
