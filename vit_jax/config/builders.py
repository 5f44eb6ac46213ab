"""From config keys to the objects that they describe: the task, the model and the options."""

import functools
import inspect
from pathlib import Path
from typing import Any

import flax.linen as nn
from ml_collections import ConfigDict

from vit_jax import own_code
from vit_jax.config import default_config, load_config, resolve, typed
from vit_jax.config.combinations import (
    architecture_changes,
    attention_keys,
    changed,
    model_dimensions,
)
from vit_jax.config.keys import flatten, nest
from vit_jax.config.own_keys import ARCHITECTURE, FUNCTIONS, PARTS, own_fields
from vit_jax.data.masks import read_legend
from vit_jax.data.sources import FROM_PYTHON, absolute_source, is_loose, name_of_source
from vit_jax.messages import InputError, say
from vit_jax.models import PRESETS, Attention, ConvStem, EncoderBlock, Mlp, ResNet, ViT
from vit_jax.models.backbone import fields_of
from vit_jax.models.swiglu import SwiGlu
from vit_jax.runtime.placement import Runtime
from vit_jax.tasks import IMAGE_TASKS, Task


def resolved_for_run(
    config: ConfigDict | str | Path, module: nn.Module | None, data: Any = None
) -> ConfigDict:
    """Gives the config as a run records it: complete, with absolute paths and no unused key."""
    config = load_config(config) if isinstance(config, str | Path) else resolve(config)
    source = config.data.source if data is None else name_of_source(data)
    if source == FROM_PYTHON and config.task == "translation":
        raise InputError("For translation, data= is the path of a folder of parallel text.")
    values = flatten(config) | {"data.source": absolute_source(source)}
    if values.get("data.unlabelled"):
        values["data.unlabelled"] = absolute_source(config.data.unlabelled, "data.unlabelled")
    for key, reference in own_references(config).items():
        file, _, name = reference.rpartition(":")
        values[key] = f"{Path(file).expanduser().absolute()}:{name}"
    if module is not None and config.task != "translation" and not config.init_from:
        # The `init` keys know our layers, and the others describe a model that is not built.
        unused = ("model.", "stem.") if isinstance(module, ViT | ResNet) else ARCHITECTURE
        if ignored := changed(config, *unused):
            say(f"Note: with module=, the config's {', '.join(ignored)} are not used or recorded.")
        values = {key: value for key, value in values.items() if not key.startswith(unused)}
    return nest(values)


def own_references(config: ConfigDict) -> dict[str, str]:
    values, keys = flatten(config), ("task", "model.name", "runtime.writer", *FUNCTIONS, *PARTS)
    return {key: values[key] for key in keys if own_code.is_reference(values.get(key))}


def total_steps(config: ConfigDict, steps_per_epoch: int) -> int:
    return config.train.steps or config.train.epochs * steps_per_epoch


def task_class(config: ConfigDict) -> Any:
    """The class of an image task."""
    return IMAGE_TASKS.get(config.task) or own_code.find(config.task)


def build_task(config: ConfigDict) -> Task:
    if config.task == "translation":
        from vit_jax.tasks.translation import Translation

        return Translation(label_smoothing=config.train.label_smoothing)
    cls = task_class(config)
    if inspect.isabstract(cls):
        raise InputError(
            f"task={config.task} must define {', '.join(sorted(cls.__abstractmethods__))}."
        )
    for name in (n for n, x in vars(Task).items() if inspect.isfunction(x) and n[0] != "_"):
        wanted = inspect.signature(getattr(Task, name)).parameters
        try:
            inspect.signature(getattr(cls(), name)).bind(*list(wanted)[1:])
        except TypeError as error:
            raise InputError(f"{config.task} needs {name}({', '.join(wanted)}): {error}.") from None
    settings = config.loss.to_dict() if "loss" in config else {}
    if hasattr(cls, "label_smoothing"):
        settings["label_smoothing"] = config.train.label_smoothing
    elif config.train.label_smoothing:
        say("Note: this task has no use for the config's train.label_smoothing.")
    if config.data.balance_classes and not cls.categorical:
        raise InputError("data.balance_classes needs a task whose labels are classes.")
    if cls.labels != "optional" and config.data.unlabelled:
        raise InputError("data.unlabelled is for --config=semi_supervised, simclr or mae.")
    mixing = ("augment.mixup", "augment.cutmix", "data.balance", "transfer.method")
    if cls.labels == "optional" and (unfit := changed(config, *mixing)):
        raise InputError(f"{', '.join(unfit)} needs a label for every image. Leave it out.")
    if cls.labels == "masks":
        unfit = changed(
            config, "augment.mixup", "augment.cutmix", "train.image_sizes", "data.crop_"
        )
        if unfit := unfit + [x for x in changed(config, "data.resize") if "squash" not in x]:
            raise InputError(f"{', '.join(unfit)} does not work with masks. Leave it out.")
        legend = read_legend(Path(config.data.source)) if is_loose(config.data.source) else []
        settings |= {"legend": legend, "ignore_index": config.data.ignore_index}
    elif unused := changed(config, "data.ignore_index"):
        raise InputError(f"{unused[0]} is for --config=segmentation.")
    return cls(**settings)


def build_runtime(config: ConfigDict) -> Runtime:
    """Reads the `runtime` keys. A user's own model has no `model.skip_unread`, and gets True."""
    skip_unread = flatten(config).get("model.skip_unread", config.task != "translation")
    return typed(Runtime, config.runtime, skip_unread=skip_unread)


def inference_runtime(config: ConfigDict, batch_size: int = 0) -> Runtime:
    """Gives a stored run's choice of kernels, but not its devices, which may be gone."""
    trained = build_runtime(config)
    return Runtime(
        fast_layers=trained.fast_layers, skip_unread=trained.skip_unread, batch_size=batch_size
    )


def build_image_model(config: ConfigDict, num_classes: int) -> nn.Module:
    model = config.model
    if model.name == "resnet":
        return ResNet(num_classes, _stem(config))
    cls = ViT if model.name == "vit" else own_code.find(model.name)
    if "num_classes" not in fields_of(cls):
        raise InputError(f"{model.name} needs a field num_classes: int, for its number of outputs.")
    fields = {name: model[name] for name in fields_of(cls) if name in model}
    if issubclass(cls, ViT):
        fields |= model_dimensions(config) | {"pool": model.pool.replace("auto", "cls")}
        fields |= {"stem": _stem(config)} if config.stem.channels else {}
        fields |= _block(model, fields_of(cls)["block_cls"].default)
    _warn_of_edited_defaults(fields if issubclass(cls, ViT) else {})
    with own_code.blamed():
        return cls(num_classes=num_classes, **fields)


def changed_model(config: ConfigDict, start: Any) -> nn.Module:
    """Gives a pretrained model's architecture, with each `model` key that the config sets."""
    model, fields = config.model, {name: getattr(start, name) for name in fields_of(start)}
    asked = [key.partition("=")[0] for key in architecture_changes(config)]
    if not asked:
        return start
    cls = own_code.find(model.name) if own_code.is_reference(model.name) else type(start)
    if model.name == "resnet" or not (isinstance(start, ViT) and issubclass(cls, ViT)):
        if "model.name" in asked:  # Another kind of model. It gets the weights whose names fit.
            return build_image_model(config, start.num_classes)
        if lacking := [key for key in asked if key.removeprefix("model.") not in fields]:
            raise InputError(f"init_from is no ViT, and has no {', '.join(lacking)}. Leave it out.")
    if "model.size" in asked:
        fields |= model_dimensions(config)
    for name in (key.removeprefix("model.") for key in asked):
        fields |= {name: model[name]} if name in fields_of(cls) else {}
    if issubclass(cls, ViT):
        if cls is not type(start) and not issubclass(cls, type(start)):
            raise InputError(f"For init_from, {model.name} must subclass {type(start).__name__}.")
        fields |= {"stem": _stem(config)} if config.stem.channels else {}
        own = fields_of(cls)["block_cls"].default
        fields |= _block(model, start.block_cls) or (
            {} if own is EncoderBlock else {"block_cls": own}
        )
    with own_code.blamed():
        return cls(**fields)


def _warn_of_edited_defaults(fields: dict[str, Any]) -> None:
    """Warns where the config overrides a default that the user has edited in `ViT`."""
    usual = default_config().model.to_dict() | {"pool": "cls"} | PRESETS["B"]
    for name, field in fields_of(ViT).items():
        if name in usual and name in fields and field.default not in (usual[name], fields[name]):
            say(
                f"Warning: the config's model.{name} gives {fields[name]!r}, and goes before the "
                f"ViT's default of {field.default!r}. Add --config.model.{name}={field.default}."
            )


def _stem(config: ConfigDict) -> ConvStem:
    stem = config.stem
    residual_layers = stem.residual_layers or (0,) * len(stem.channels)
    return ConvStem(stem.channels, residual_layers, stem.norm, stem.whiten_stride)


def _block(model: ConfigDict, default: Any) -> dict[str, Any]:
    inner: dict[str, Any] = {}
    if model.attention != "standard":
        inner["attention_cls"] = _part(model, "attention", Attention, "width, num_heads, dropout")
        if (keys := attention_keys(model)) and not issubclass(
            own_code.find(model.attention), Attention
        ):
            raise InputError(f"For {', '.join(keys)}, {model.attention} must subclass Attention.")
    if model.mlp == "swiglu":
        inner["mlp_cls"] = SwiGlu
    elif model.mlp != "standard":
        inner["mlp_cls"] = _part(model, "mlp", Mlp, "hidden, activation, dropout")
    if model.block != "standard":
        given = "num_heads, mlp_ratio, activation, norm_eps, dropout=, drop_path=, layer_scale="
        given += ", attention_cls=" if attention_keys(model) else ""
        inner = getattr(default, "keywords", {}) | inner  # A pretrained block's own MLP stays.
        return {"block_cls": _part(model, "block", EncoderBlock, given, **inner)}
    return {"block_cls": functools.partial(default, **inner)} if inner else {}


def _part(model: ConfigDict, key: str, base: type, given: str, **more: Any) -> Any:
    """Builds a user's block, attention or MLP class, and checks that it takes the usual arguments.

    `given` lists the arguments that the model will pass. Those that end in "=" are keywords.
    """
    cls, names = own_code.find(model[key]), given.split(", ")
    fields = own_fields(cls, model, base) | more
    keywords = {name[:-1]: None for name in names if name.endswith("=")}
    whole = inspect.signature(cls)
    signature = whole.replace(parameters=[whole.parameters[n] for n in fields_of(cls)])
    try:
        signature.bind(*names[: len(names) - len(keywords)], **keywords, **fields)
    except TypeError as error:
        raise InputError(
            f"model.{key}={model[key]} is built as {base.__name__} is, with {given} ({error}). "
            f"Give it those fields, or make it a subclass of vit_jax.models.{base.__name__}."
        ) from None
    return functools.partial(cls, **fields) if fields else cls
