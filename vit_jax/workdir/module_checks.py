"""Checks on a module that compile nothing: the shapes of its outputs and of its weights."""

import contextlib
import inspect
from typing import Any

import flax.linen as nn
import jax
from flax.traverse_util import flatten_dict

from vit_jax import own_code
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.messages import InputError
from vit_jax.models.conventions import STORED
from vit_jax.workdir.metadata import Metadata, Weights
from vit_jax.workdir.modules import has_own_code

ImageShape = tuple[int, int, int]  # Rows, columns and channels.


def check_outputs(module: nn.Module, shape: ImageShape, count: int) -> None:
    """Checks that a module can be trained to give `count` outputs for each image, or each pixel."""
    images = jax.ShapeDtypeStruct((2, *shape), "float32")
    outputs, variables = traced(module, images)
    if others := sorted(variables.keys() - {"params", "batch_stats", "constants"}):
        from vit_jax.workdir.own_checks import require_unchanged

        require_unchanged(module, variables, others, images)
    found = getattr(outputs, "shape", None)
    is_per_pixel = getattr(type(module), "labels_each_pixel", False)
    if count and not is_per_pixel and found != (2, count):
        raise InputError(
            f"The task needs {count} outputs, one for each class or target, so for 2 images the "
            f"module must give shape (2, {count}). It gave {outputs if found is None else found}."
        )


def require_patches_last(module: nn.Module, shape: ImageShape, otherwise: str) -> None:
    """Checks that the last rows of a model's `positions` are those of its patches.

    Resizing the table and filling it with sinusoids both rely on that. `otherwise` is the advice
    on how to do without them.
    """
    if has_own_code(module) and hasattr(module, "patch_grid"):
        from vit_jax.workdir import own_checks

        own_checks.require_patches_last(module, shape, otherwise)


def variable_shapes(module: nn.Module, image_shape: ImageShape) -> dict[str, Any]:
    images = jax.ShapeDtypeStruct((2, *image_shape), "float32")
    return flatten_dict(traced(module, images)[1], sep="/")


def weight_differences(module: nn.Module, metadata: Metadata, weights: Weights) -> list[str]:
    """Returns a line for each weight whose stored shape is not the one that the module needs."""
    if metadata.reads_text:
        tokens = jax.ShapeDtypeStruct((2, 2), "int32")
        variables = flatten_dict(traced(module, tokens, tokens)[1], sep="/")
    else:
        variables = variable_shapes(module, Preprocessing.from_json(metadata.preprocessing).shape)
    wanted = {name: x.shape for name, x in variables.items()}
    stored = {name: x.shape for name, x in weights.items()}
    return [
        f"{name}: {stored.get(name, 'none')} stored, {wanted.get(name, 'none')} in the module"
        for name in sorted(stored | wanted)
        if stored.get(name) != wanted.get(name)
    ]


def traced(module: nn.Module, *inputs: Any) -> Any:
    """Returns the shapes of the outputs and of the variables, and checks the user's own layers."""
    if not isinstance(module, nn.Module):
        raise InputError(f"module must be an instance of a flax.linen.Module, not {module}.")
    try:
        inspect.signature(module.__call__).bind(*inputs, train=False)
    except TypeError as error:
        raise InputError(f"The module needs __call__(self, images, *, train): {error}.") from None

    def init(*inputs: Any) -> Any:
        return module.init_with_output(jax.random.key(0), *inputs, train=False, mutable=STORED)

    checks: Any = contextlib.nullcontext()
    if has_own_code(module):
        from vit_jax.workdir.own_checks import checking_layers

        checks = checking_layers()
    with own_code.blamed(), checks:
        return jax.eval_shape(init, *inputs)
