"""Refuses combinations of config keys that are each valid, but that cannot work together."""

import re
from collections.abc import Iterator

from ml_collections import ConfigDict

from vit_jax.config.keys import flatten, keys_of
from vit_jax.messages import InputError
from vit_jax.models import PRESETS


def check_combinations(config: ConfigDict, *, own_module: bool) -> None:
    of_task = _translation_problems if config.task == "translation" else _image_problems
    problems = list(of_task(config, own_module))
    if config.train.accumulate > config.train.batch_size:
        problems += [
            f"train.accumulate={config.train.accumulate} must be at most train.batch_size."
        ]
    selecting = changed(config, "train.patience")
    if selecting and not config.train.eval_every_epochs:
        problems += [f"{', '.join(selecting)} needs train.eval_every_epochs=1 or more."]
    if not config.runtime.coordinator and (
        unused := changed(
            config, "runtime.num_processes", "runtime.process_id", "runtime.listen_on"
        )
    ):
        problems += [f"{', '.join(unused)} needs runtime.coordinator=HOST:PORT, of the first host."]
    if problems:
        raise InputError("\n".join(problems))


def scratch_image_size(config: ConfigDict) -> tuple[int, int]:
    return config.data.image_size or (32, 32)


def model_dimensions(config: ConfigDict) -> dict[str, int]:
    return {name: config.model[name] or size for name, size in PRESETS[config.model.size].items()}


def attention_keys(model: ConfigDict) -> list[str]:
    """The keys that are set to an option inside attention."""
    keys = (
        [f"model.positions={model.positions}"]
        if model.positions.endswith(("relative", "rope"))
        else []
    )
    keys += [f"model.window={model.window}"] if model.window else []
    return [*keys, "model.qk_norm=True"] if model.qk_norm else keys


def changed(config: ConfigDict, *prefixes: str) -> list[str]:
    """The keys with these prefixes that are not at their defaults."""
    keys = keys_of(config.task)
    values = {name: value for name, value in flatten(config).items() if name.startswith(prefixes)}
    return [
        f"{name}={value}"
        for name, value in values.items()
        if name not in keys or value != keys[name].default
    ]


def architecture_changes(config: ConfigDict) -> list[str]:
    """The keys by which a model differs from its init_from, but for those that fit any weights."""
    free = r"model\.((dropout|drop_path|skip_unread|window|global_every)=|pool=(?!attention))"
    return [key for key in changed(config, "model.", "stem.") if not re.match(free, key)]


def _image_problems(config: ConfigDict, own_module: bool) -> Iterator[str]:
    augment, batch_size = config.augment, config.train.batch_size
    if augment.repeats > batch_size:
        yield f"augment.repeats={augment.repeats} must be at most train.batch_size={batch_size}."
    if (augment.mixup_alpha or augment.cutmix_alpha) and batch_size < 2 * augment.repeats:
        yield (
            "augment.mixup_alpha and augment.cutmix_alpha need two different images in a batch. "
            f"Raise train.batch_size to {2 * augment.repeats} or more."
        )
    if config.data.val_fraction and not config.data.hold_out:
        yield "data.hold_out=false holds nothing out. Leave out it or data.val_fraction."
    if augment.crop_padding >= min(config.data.image_size or (32,)):
        yield f"augment.crop_padding={augment.crop_padding} must be less than data.image_size."
    if config.data.resize == "pad" and 0 < config.data.crop_fraction < 1:
        yield "data.resize=pad keeps the whole image. Leave out it or data.crop_fraction."
    if not config.teacher and (unused := changed(config, "distill.", "model.distill_token")):
        yield f"{', '.join(unused)} needs a teacher. Give one with --config.teacher=MODEL."
    if config.teacher and config.task != "classification":
        yield "A teacher is for task=classification. Leave it out."
    unfit = changed(config, "teacher", "augment.mixup", "augment.cutmix", "transfer.method")
    if config.train.candidates > 1 and (unfit or config.task != "classification"):
        yield (
            "train.candidates goes by each image's own loss in plain classification. Set it to 1"
            + (f", or leave out {', '.join(unfit)}." if unfit else ".")
        )
    if config.init_from:
        yield from _transfer_problems(config, own_module)
    elif unused := changed(config, "transfer."):
        yield f"{', '.join(unused)} needs a model to start from. Give --config.init_from=MODEL."
    elif not own_module and "size" in config.model:  # A model of one's own checks itself.
        yield from _architecture_problems(config)


def _transfer_problems(config: ConfigDict, own_module: bool) -> Iterator[str]:
    if own_module:
        yield "To load init_from into a module of your own, name it with model.name=FILE.py:Name."
    if fixed := changed(config, "init."):
        yield (
            f"init_from sets the first weights. Leave out {', '.join(fixed)}. If the config file "
            "sets them, use --config=finetune."
        )
    if config.transfer.method != "linear_probe" and changed(config, "transfer.precision"):
        yield "transfer.precision is for a linear probe. To fine-tune, set train.precision."
    if config.transfer.method == "linear_probe":
        noise = (
            "augment.crop_area",
            "augment.colour",
            "augment.grey",
            "augment.rand",
            "augment.erase",
            "augment.mix",
            "augment.cut",
            "augment.function",
            "model.drop",
            "train.image_sizes",
        )
        tuning = ("transfer.layer_decay", "transfer.freeze", "transfer.lora_rank", "train.tflop")
        unused = changed(config, "teacher", *tuning, *noise)
        if unused or config.augment.crop_padding or config.augment.flip != "none":
            yield (
                "A linear probe computes each image's features once, with a frozen model. Set "
                "augment.crop_padding=0 and augment.flip=none"
                + "".join(f", and leave out {key}" for key in unused)
                + "."
            )


def _architecture_problems(config: ConfigDict) -> Iterator[str]:
    stem, (rows, columns) = config.stem, scratch_image_size(config)
    if not stem.channels and (unused := changed(config, "stem.", "init.convolutions")):
        yield f"{', '.join(unused)} needs a stem. Give its stages, as in stem.channels=64,128."
    elif stem.residual_layers and len(stem.residual_layers) != len(stem.channels):
        yield f"stem.residual_layers needs a number for each of the stem.channels={stem.channels}."
    stride = max(stem.whiten_stride, 1) * 2 ** len(stem.channels) if stem.channels else 1

    if config.model.name == "resnet":
        if not stem.channels:
            yield "model.name=resnet needs stages. Give them, as in stem.channels=64,128,256."
        unused = changed(config, "model.", "init.positions", "init.attention", "init.b")
        if unused := [key for key in unused if not key.startswith("model.name")]:
            yield f"{', '.join(unused)} is for a ViT. Leave it out with model.name=resnet."
        if stride > min(rows, columns):
            yield f"The stem shrinks images {stride} times. Remove a stage of stem.channels."
        return

    size = model_dimensions(config)
    if rows % (size["patch_size"] * stride) or columns % (size["patch_size"] * stride):
        fits = [n for n in range(1, 33) if not (rows % (n * stride) or columns % (n * stride))]
        yield (
            f"model.patch_size={size['patch_size']}"
            + (f", times the stem's stride of {stride}," if stride > 1 else "")
            + f" does not divide data.image_size={rows}x{columns}. Change the image size"
            + (f", or use a patch size of {', '.join(map(str, fits))}" if fits else "")
            + "."
        )
    if size["patch_size"] % config.model.patch_pool:
        yield f"model.patch_pool must divide model.patch_size={size['patch_size']}."
    yield from _head_problems(size["width"], size["num_heads"])
    if config.model.positions == "rope" and size["width"] % (4 * size["num_heads"]):
        yield "model.positions=rope needs a model.width that is a multiple of 4 x model.num_heads."
    if config.model.window and config.model.patch_dropout:
        yield "model.window needs every patch. Leave out it or model.patch_dropout."
    if config.model.sincos_base and "sincos" not in config.model.positions:
        yield "model.sincos_base is for model.positions=sincos. Set it to 0."
    if config.model.mlp == "swiglu" and config.model.activation != "gelu":
        yield "model.mlp=swiglu has an activation of its own. Leave out model.activation."
    if round(size["width"] * config.model.mlp_ratio) < 1:
        yield f"model.mlp_ratio={config.model.mlp_ratio} leaves the MLP no units. Raise it."
    if config.model.whiten and stem.channels:
        yield "model.whiten is for patches of pixels. With a stem, use stem.whiten_stride."


def _translation_problems(config: ConfigDict, own_module: bool) -> Iterator[str]:
    yield from _head_problems(config.model.width, config.model.num_heads)
    if own_module:
        yield "A module of your own is for classification. Leave it out for translation."
    if config.data.source_language == config.data.target_language:
        yield "data.source_language and data.target_language must differ: they name the files."


def _head_problems(width: int, num_heads: int) -> Iterator[str]:
    if width % num_heads:
        yield f"model.width={width} must be a multiple of model.num_heads={num_heads}."
