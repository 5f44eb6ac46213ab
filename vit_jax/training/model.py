"""A run's model: its architecture and first weights, from the config or from another model."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from vit_jax.cache import checksum
from vit_jax.config import typed
from vit_jax.config.builders import build_image_model, inference_runtime
from vit_jax.config.combinations import architecture_changes
from vit_jax.data.examples import Examples
from vit_jax.data.image_split import ImageSplit
from vit_jax.data.loader import Batch
from vit_jax.data.memory import Memory
from vit_jax.data.splitting import DataOptions, Needs
from vit_jax.data.summaries import UNREADABLE, content_hashes
from vit_jax.inference.classifier import Classifier
from vit_jax.inference.image_runner import ImageRunner, pick_head_inputs
from vit_jax.inference.loader import LoadOptions, load_classifier
from vit_jax.inference.segmenting import usual_aspect
from vit_jax.messages import InputError, listed, say, say_once
from vit_jax.models import Segmenter, Transformer, initialization
from vit_jax.models.backbone import STORED, Backbone
from vit_jax.runtime.placement import cpu_micro_batch
from vit_jax.tasks import Task
from vit_jax.tasks.distillation import Distillation
from vit_jax.tasks.translation import CPU_MICRO_BATCH
from vit_jax.training import probe, transfer
from vit_jax.training.dataset import Dataset, has_masks, normalised, preprocessing_for
from vit_jax.training.probe import Probe
from vit_jax.training.step import Variables, in_precision
from vit_jax.training.views import Views
from vit_jax.workdir.metadata import Weights
from vit_jax.workdir.module_checks import check_outputs, warn_of_extra_positions
from vit_jax.workdir.seen import Seen


@dataclasses.dataclass(frozen=True)
class Model:
    module: nn.Module  # What is stored as the MODEL.
    in_step: nn.Module  # What the step runs: the same, or for a probe its head alone.
    splits: dict[str, Any]  # What `in_step` reads: the data, or for a probe its features.
    cpu_micro_batch: int  # How many examples' activations fit in a core's cache.
    init: Callable[[jax.Array, Any], Variables]  # From a key and `init_inputs` to first weights.
    init_inputs: Any = None  # They are an argument, since constants would be compiled in.
    views: Callable[[jax.Array, Batch], Batch] | None = None
    helper: nn.Module | None = None
    # Each parameter's multiple of the learning rate, if it is not 1. 0 freezes it.
    learning_rate_scales: dict[str, float] = dataclasses.field(default_factory=dict)
    init_from: str = ""  # A fingerprint of the pretrained weights, if there are any.
    is_usable: bool = False  # Whether it can do the task before any step.
    probe: Probe | None = None  # For a probe, or for a fine-tuning run that fits its head first.
    seen: Seen = dataclasses.field(default_factory=Seen)  # What its first weights were trained on.


def load_init_from(config: ConfigDict, options: LoadOptions, given: Any) -> Classifier | None:
    if config.task == "translation" or not config.init_from:
        return None
    if has_masks(config) and len(set(config.data.image_size)) == 1:
        source = typed(DataOptions, config.data, given=given).open("masks")
        options = dataclasses.replace(options, aspect=usual_aspect(source))
    return load_classifier(config.init_from, options, "init_from", config.data.image_size).merged()


def load_teacher(config: ConfigDict, options: LoadOptions) -> Classifier | None:
    if config.task == "translation" or not config.teacher:
        return None
    return load_classifier(config.teacher, options, "teacher")


def starts_from_probe(config: ConfigDict, task: Task) -> bool:
    """Says whether a run fine-tunes from a fitted head, and keeps that unless it does better."""
    if config.task == "translation" or not (config.init_from and config.transfer.from_probe):
        return False
    if architecture_changes(config):  # Its features are no longer those that were pretrained.
        return False
    # A val split would need labels beyond those that data.labelled allows.
    is_plain = probe.suits(task) and not config.teacher and not config.data.labelled
    return is_plain and config.transfer.method == "finetune"


def needs_of(
    config: ConfigDict,
    task: Task,
    pretrained: Classifier | None,
    teacher: Classifier | None,
    *,
    dry_run: bool,
) -> Needs:
    """Tells the splitting what the models have seen, and lends it their features."""
    if config.task == "translation":
        return Needs()
    seen = Memory()
    if not config.data.score_seen:  # What only a head has seen is no bar: it is fitted anew.
        seen |= pretrained.seen.body if pretrained else Memory()
        seen |= teacher.seen.whole if teacher else Memory()
    wants_val = starts_from_probe(config, task)
    needs = Needs(task.categorical, task.labels, val=wants_val, seen=seen)
    if not pretrained:
        return needs

    def features(examples: Examples) -> np.ndarray:
        fit = preprocessing_for(config, pretrained, examples.reading)
        examples = examples.read_with(**fit.reading)
        split = ImageSplit(examples, fit, content_hashes(examples), None, 0.0)
        rows = np.flatnonzero(split.hashes != UNREADABLE)  # The others are reported later.
        if not len(rows):
            return np.zeros((len(split), 1), np.float32)
        fit = normalised(config, pretrained, readable := split.take(rows))
        module, weights = transfer.fitted(config, pretrained, fit, as_pretrained=True)
        if examples.dense or isinstance(module, Segmenter):
            module, weights = transfer.with_new_head(module, weights, 2, fit, dense=examples.dense)
        runner = ImageRunner(
            module, weights, fit, inference_runtime(config), config.transfer.precision
        )
        if examples.dense:  # A frozen run goes on to use the same cached maps.
            maps, head = (
                runner.cached_maps(readable, "Features", pick_head_inputs),
                probe.head_of(runner),
            )
            found = np.stack([x[..., head.pixel_values :].mean((0, 1), dtype="f") for x in maps])
        else:
            found = runner.cached(readable, "Features", pick_head_inputs)
        every = np.zeros((len(split), found.shape[1]), np.float32)
        every[rows] = found
        return every

    chooses = config.train.keep_best or config.train.patience
    is_probe = config.transfer.method == "linear_probe" and probe.suits(task)
    return dataclasses.replace(
        needs,
        cross_validation=is_probe and not chooses,
        features=None if dry_run else features,
        start=pretrained.preprocessing,
    )


def build_model(
    config: ConfigDict,
    task: Task,
    data: Dataset,
    module: nn.Module | None,
    pretrained: Classifier | None,
) -> Model:
    if config.task == "translation":
        return _transformer(config, data)
    model = (
        _pretrained(config, task, data, pretrained)
        if pretrained
        else _from_scratch(config, task, data, module)
    )
    if config.transfer.method == "linear_probe":
        return _probe(config, model, data)
    views = Views.of(config, task, data.preprocessing, model.module)
    return dataclasses.replace(
        model, views=views, helper=task.helper(model.module, data.preprocessing.size)
    )


def _transformer(config: ConfigDict, data: Dataset) -> Model:
    module = Transformer(data.preprocessing.vocab_size, **config.model.to_dict())

    def init(key: jax.Array, _: None) -> Variables:
        tokens = jnp.ones((1, 2), jnp.int32)
        return dict(module.init(key, tokens, tokens, train=False, mutable=STORED))

    return Model(module, module, data.splits, CPU_MICRO_BATCH, init)


def _from_scratch(config: ConfigDict, task: Task, data: Dataset, given: nn.Module | None) -> Model:
    dense = task.labels == "masks"
    body: Any = (
        build_image_model(config, 0 if dense else len(task.names)) if given is None else given
    )
    module = Segmenter(body, len(task.names)) if dense else body
    size, choices = data.preprocessing.size, config.init.to_dict() if "init" in config else {}
    check_outputs(module, data.preprocessing.shape, len(task.names))

    def sincos_positions(params: Any) -> Any:
        if not (hasattr(body, "patch_grid") and "positions" in params):
            return {}
        warn_of_extra_positions(body, params["positions"].shape[1], body.patch_grid(size))
        return initialization.sincos_positions(params, body.patch_grid(size))

    def init(key: jax.Array, pixels: jax.Array) -> Variables:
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
        images = data.preprocessing.normalize(pixels)  # Whitening is measured on real images.
        variables = dict(module.init(key, images, train=False, mutable=STORED))
        params = flatten_dict(
            variables["params"]["backbone"] if dense else variables["params"], sep="/"
        )
        for name, initializer in initializers.items():
            if choices and choices[name] != "random":
                if not (changed := initializer(params)):
                    say_once(
                        f"Note: init.{name}={choices[name]} knows none of this model's layers."
                    )
                params |= changed
        nested = unflatten_dict(params, sep="/")
        return variables | {
            "params": variables["params"] | {"backbone": nested} if dense else nested
        }

    sample = data.splits["train"].even_sample()
    return Model(module, module, data.splits, cpu_micro_batch(module, size), init, sample)


def _pretrained(config: ConfigDict, task: Task, data: Dataset, source: Classifier) -> Model:
    keys, fit = config.transfer, data.preprocessing
    module, weights = transfer.fitted(config, source, fit)
    keeps_head = source.class_names == task.names and keys.method == "finetune"
    keeps_head &= getattr(source.module, "pool", None) == getattr(module, "pool", None)
    keeps_head &= bool(task.names) and not keys.new_head
    keeps_head &= isinstance(module, Segmenter) == (dense := task.labels == "masks")
    keeps_head &= fit.channels == source.preprocessing.channels
    is_a_probes = starts_from_probe(config, task) and (
        bool(source.seen.head) or data.is_too_small_to_tune
    )
    if keeps_head and (is_a_probes or data.holds_out_any(source.seen.head, task)):
        say("The head of init_from is fitted anew, on this run's training images.")
        keeps_head = False
        module, weights = transfer.with_new_head(module, weights, len(task.names), fit, dense=dense)
    elif keeps_head:
        say("Keeping the head of init_from, which has the same classes as the data.")
    else:
        if task.names:
            say(f"Giving init_from a new head, with {len(task.names)} output(s).")
        module, weights = transfer.with_new_head(module, weights, len(task.names), fit, dense=dense)

    transfer.warn_of_changes(config.data, source)

    plain, module = module, transfer.with_lora(module, keys.lora_rank)
    is_changed = bool(architecture_changes(config))
    pools = {getattr(x, "pool", "").removesuffix("+mean") for x in (module, source.module)}
    if is_changed or keys.lora_rank or keys.drop or len(pools) > 1:
        weights = transfer.matching(config, shapes := transfer.shapes_of(module, fit), weights)
    else:
        shapes = weights
    names = [name for name in shapes if name.startswith("params/")]
    new = {name for name in shapes if name not in weights}
    if dense and not keeps_head:  # This head has several layers, which cannot all start at zero.
        new |= {name for name in names if name.startswith("params/head/")}

    first_probe = None
    if starts_from_probe(config, task) and not keeps_head and data.large_split:
        say("Note: the head starts from zero, since a probe would read every image first.")
    elif starts_from_probe(config, task) and not keeps_head:
        try:
            first_probe = _probe_of(config, plain, weights, data)
        except InputError as error:  # Its head is not its last step.
            if data.is_cross_validated:
                raise InputError(
                    "This model's head cannot be fitted alone. "
                    "Add --config.transfer.from_probe=false."
                ) from error

    def init(key: jax.Array, inputs: Weights) -> Variables:
        images = fit.normalize(inputs["pixels"]) if whitens else jnp.zeros((1, *fit.shape))
        drawn = module.init(key, images, train=False, mutable=STORED) if new else {}
        drawn = flatten_dict(drawn, sep="/")
        return unflatten_dict({n: drawn[n] if n in new else inputs[n] for n in shapes}, sep="/")

    def backbone() -> Backbone:
        return Backbone.of(module, fit.size, fit.shape[2])

    whitens = any(name.startswith("constants/") for name in new)  # That needs real images.
    return Model(
        module,
        module,
        data.splits,
        cpu_micro_batch(module, fit.size),
        init,
        weights | ({"pixels": data.splits["train"].even_sample()} if whitens else {}),
        learning_rate_scales=transfer.learning_rate_scales(keys, names, new, backbone),
        init_from=checksum(source.weights)[:16],
        # Features need no head. A changed model is not yet worth comparing with.
        is_usable=(keeps_head or bool(first_probe) or not task.names) and not is_changed,
        probe=first_probe,
        seen=source.seen if keeps_head else Seen(source.seen.body),
    )


def _probe_of(config: ConfigDict, module: nn.Module, weights: Weights, data: Dataset) -> Probe:
    runtime, precision = inference_runtime(config), config.transfer.precision
    backbone = ImageRunner(module, weights, data.preprocessing, runtime, precision)
    splits = {name: probe.FeatureSplit(x, backbone, name) for name, x in data.splits.items()}
    return Probe(probe.head_of(backbone), splits)


def _probe(config: ConfigDict, model: Model, data: Dataset) -> Model:
    """The state still holds the whole model, with all but its head frozen."""
    found = _probe_of(config, model.module, model.init_inputs, data)
    return dataclasses.replace(
        model,
        in_step=found.head,
        splits=found.splits,
        probe=found,
        cpu_micro_batch=1 if isinstance(model.module, Segmenter) else config.train.batch_size,
        views=probe.features_as_inputs,
        learning_rate_scales={n: float(n.startswith("params/head/")) for n in model.init_inputs},
    )


def with_teacher(
    config: ConfigDict, task: Task, data: Dataset, teacher: Classifier | None
) -> tuple[Task, Any]:
    """The task that the step minimises, and the teacher's variables if there is a teacher."""
    if not teacher:
        return task, None
    teacher.require_head()
    if not teacher.task.categorical:
        raise InputError(f"teacher={config.teacher} must give each image one class, and does not.")
    if teacher.preprocessing.channels != data.preprocessing.channels:
        raise InputError(f"teacher={config.teacher} was trained on other channels than the data's.")
    if only := [
        f"{name} ({'data' if name in task.names else 'teacher'})"
        for name in sorted(set(teacher.class_names) ^ set(task.names))
    ]:
        raise InputError(
            f"teacher={config.teacher} must have the same classes as the data. Only one of the "
            f"two has:{listed(only, 10)}\nTrain the teacher on this data first."
        )
    order, own = np.array([teacher.class_names.index(n) for n in task.names]), teacher.preprocessing
    precision = config.train.precision

    def logits(variables: Any, pixels: jax.Array) -> jax.Array:
        """At the teacher's own resolution and normalisation, in the student's order of classes."""
        method = "bicubic" if own.interpolation == "bicubic" else "bilinear"
        images = own.normalize(jax.image.resize(pixels, (len(pixels), *own.shape), method))
        params, images = in_precision((variables["params"], images), precision)
        found: Any = teacher.module.apply(variables | {"params": params}, images, train=False)
        return found[:, order]

    return Distillation(**vars(task), **config.distill.to_dict(), teacher=logits), teacher.variables
