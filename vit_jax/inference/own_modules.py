"""Checks on a Flax module that the caller brings. They compile nothing."""

import inspect
from typing import Any

import flax.linen as nn
import jax
from flax.traverse_util import flatten_dict

from vit_jax.messages import InputError, listed
from vit_jax.workdir.metadata import Weights


def check_logits(module: nn.Module, size: tuple[int, int], num_classes: int) -> None:
    logits, _ = _shapes(module, size)
    if getattr(logits, "shape", None) != (2, num_classes):
        raise InputError(
            f"The data has {num_classes} classes, so for 2 images the module must give logits "
            f"of shape (2, {num_classes}). It gave {getattr(logits, 'shape', logits)}."
        )


def check_weights(module: nn.Module, size: tuple[int, int], weights: Weights) -> None:
    _, variables = _shapes(module, size)
    variables = {name: tree for name, tree in variables.items() if name != "outputs"}
    wanted = {name: x.shape for name, x in flatten_dict(variables, sep="/").items()}
    stored = {name: x.shape for name, x in weights.items()}
    if wrong := [
        f"{name}: {stored.get(name, 'none')} stored, {wanted.get(name, 'none')} in the module"
        for name in sorted(stored | wanted)
        if stored.get(name) != wanted.get(name)
    ]:
        raise InputError(f"Give the module that was trained. This one differs:{listed(wrong)}")


def _shapes(module: nn.Module, size: tuple[int, int]) -> Any:
    if not isinstance(module, nn.Module):
        raise InputError(f"module must be an instance of a flax.linen.Module, not {module}.")
    try:
        inspect.signature(module.__call__).bind("images", train=False)
    except TypeError as error:
        raise InputError(f"The module needs __call__(self, images, *, train): {error}.") from None
    images = jax.ShapeDtypeStruct((2, *size, 3), "float32")
    return jax.eval_shape(
        lambda x: module.init_with_output(jax.random.key(0), x, train=False), images
    )
