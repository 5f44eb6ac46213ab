"""Refuses `model`, `stem` and `init` keys that do not fit each other, or the size of the images."""

from collections.abc import Iterator

from ml_collections import ConfigDict

from vit_jax.config.combinations import model_dimensions, scratch_image_size
from vit_jax.config.keys import changed


def architecture_problems(config: ConfigDict) -> Iterator[str]:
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
            yield (
                f"The stem shrinks each side {stride} times, which leaves no pixels. Remove a "
                "stage of stem.channels."
            )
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
        yield (
            "model.window needs every patch, and model.patch_dropout drops some. Set one of them "
            "to 0."
        )
    if config.model.sincos_base and "sincos" not in config.model.positions:
        yield "model.sincos_base only works with model.positions=sincos. Set model.sincos_base=0."
    if config.model.mlp == "swiglu" and config.model.activation != "gelu":
        yield "model.mlp=swiglu has an activation of its own. Leave out model.activation."
    if round(size["width"] * config.model.mlp_ratio) < 1:
        yield f"model.mlp_ratio={config.model.mlp_ratio} leaves the MLP no units. Raise it."
    if config.model.whiten and stem.channels:
        yield "model.whiten only works without a stem. With a stem, use stem.whiten_stride."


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
