"""Refuses combinations of config keys that are each valid, but that cannot work together."""

from collections.abc import Iterator

from ml_collections import ConfigDict

from vit_jax import registry
from vit_jax.config.keys import changed, features_of, uses_keys_of
from vit_jax.messages import InputError
from vit_jax.models import PRESETS


def check_combinations(config: ConfigDict, *, own_module: bool) -> None:
    problems = list(_common_problems(config))
    is_for_images = config.task not in registry.OTHER_FEATURES
    if is_for_images:
        problems += _image_problems(config, own_module)
    for feature in features_of(config.task):
        if not is_for_images or uses_keys_of(config, feature):
            problems += registry.module(f"{feature}.config").problems(config, own_module)
    if problems:
        raise InputError("\n".join(problems))


def scratch_image_size(config: ConfigDict) -> tuple[int, int]:
    return config.data.image_size or (32, 32)


def model_dimensions(config: ConfigDict) -> dict[str, int]:
    return {name: config.model[name] or size for name, size in PRESETS[config.model.size].items()}


def attention_keys(model: ConfigDict) -> list[str]:
    """Lists the keys that are set to an option inside attention."""
    keys = []
    if model.positions in ("relative", "rope", "sincos+relative"):
        keys.append(f"model.positions={model.positions}")
    if model.window:
        keys.append(f"model.window={model.window}")
    if model.qk_norm:
        keys.append("model.qk_norm=True")
    return keys


def head_problems(width: int, num_heads: int) -> Iterator[str]:
    if width % num_heads:
        yield f"model.width={width} must be a multiple of model.num_heads={num_heads}."


def _common_problems(config: ConfigDict) -> Iterator[str]:
    if config.train.accumulate > config.train.batch_size:
        yield f"train.accumulate={config.train.accumulate} must be at most train.batch_size."
    if config.train.patience and not config.train.eval_every_epochs:
        yield f"train.patience={config.train.patience} needs train.eval_every_epochs=1 or more."
    of_hosts = changed(config, "runtime.num_processes", "runtime.process_id", "runtime.listen_on")
    if of_hosts and not config.runtime.coordinator:
        yield f"{', '.join(of_hosts)} needs runtime.coordinator=HOST:PORT, of the first host."


def _image_problems(config: ConfigDict, own_module: bool) -> Iterator[str]:
    augment = config.augment
    batch_size = config.train.batch_size
    if augment.repeats > batch_size:
        yield f"augment.repeats={augment.repeats} must be at most train.batch_size={batch_size}."
    if (augment.mixup_alpha or augment.cutmix_alpha) and batch_size < 2 * augment.repeats:
        yield (
            "augment.mixup_alpha and augment.cutmix_alpha need two different images in a batch. "
            f"Raise train.batch_size to {2 * augment.repeats} or more."
        )
    if config.data.resize == "pad" and 0 < config.data.crop_fraction < 1:
        yield "data.resize=pad keeps the whole image. Leave out it or data.crop_fraction."
    # A model of the user's own checks itself, and a pretrained one is checked once it is loaded.
    if not (own_module or config.init_from) and "size" in config.model:
        yield from _architecture_problems(config)


def _architecture_problems(config: ConfigDict) -> Iterator[str]:
    stem = config.stem
    rows, columns = scratch_image_size(config)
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
    yield from head_problems(size["width"], size["num_heads"])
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
