"""Checks on a module that compile nothing: its outputs, its weights, and the user's parts in it."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
from flax.traverse_util import flatten_dict

from vit_jax import own_code
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.messages import InputError, say, say_once
from vit_jax.models import Attention
from vit_jax.models.backbone import STORED, fields_of, is_block
from vit_jax.models.segmenter import Segmenter
from vit_jax.workdir.metadata import Metadata, Weights


def check_outputs(module: nn.Module, shape: tuple[int, int, int], count: int) -> None:
    outputs, variables = traced(module, jax.ShapeDtypeStruct((2, *shape), "float32"))
    for name in variables.keys() - {"params", "batch_stats", "constants"}:
        say(f'Warning: training never changes the collection "{name}". It updates "batch_stats".')
    if (
        count
        and not isinstance(module, Segmenter)
        and getattr(outputs, "shape", None) != (2, count)
    ):
        raise InputError(
            f"The task needs {count} outputs, one for each class or target, so for 2 images the "
            f"module must give shape (2, {count}). It gave {getattr(outputs, 'shape', outputs)}."
        )


def variable_shapes(module: nn.Module, image_shape: tuple[int, int, int]) -> dict[str, Any]:
    images = jax.ShapeDtypeStruct((2, *image_shape), "float32")
    return flatten_dict(traced(module, images)[1], sep="/")


def weight_differences(module: nn.Module, metadata: Metadata, weights: Weights) -> list[str]:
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
    """The shapes of the outputs and of the variables."""
    if not isinstance(module, nn.Module):
        raise InputError(f"module must be an instance of a flax.linen.Module, not {module}.")
    try:
        inspect.signature(module.__call__).bind(*inputs, train=False)
    except TypeError as error:
        raise InputError(f"The module needs __call__(self, images, *, train): {error}.") from None

    def init(*inputs: Any) -> Any:
        return module.init_with_output(jax.random.key(0), *inputs, train=False, mutable=STORED)

    with own_code.blamed(), nn.intercept_methods(_check_part), _requiring_attention_options():
        return jax.eval_shape(init, *inputs)


@contextlib.contextmanager
def _requiring_attention_options() -> Iterator[None]:
    """Refuses a user's attention that overrides the method in which an option is applied."""
    missed: dict[tuple[Any, str], str] = {}

    def note(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer, function = context.module, getattr(context.orig_method, "func", None)
        if isinstance(layer, Attention) and context.method_name == "__call__":
            if layer.use_qk_norm or layer.rope_coords is not None or layer.windows:
                missed.setdefault((layer.path, "read"), type(layer).__name__)
            if layer.relative_coords is not None:
                missed.setdefault((layer.path, "score_bias"), type(layer).__name__)
        if getattr(function, "__module__", None) == Attention.__module__:
            missed[layer.path, context.method_name] = ""
        return method(*args, **kwargs)

    with nn.intercept_methods(note):
        yield
    for (_, method), name in missed.items():
        if name:
            raise InputError(
                f"{name} never calls Attention.{method}, which applies this model's positions, "
                "windows or qk_norm. Call it, or leave those options out."
            )


def _check_part(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """Checks the output shape of a user's layer. A residual sum would broadcast a wrong one."""
    layer, name = context.module, own_code.name_of(type(context.module))
    in_our_model = type(layer.parent).__module__.startswith("vit_jax.")
    in_our_model &= not isinstance(layer.parent, Segmenter)  # That holds a whole model.
    if not (name and in_our_model and context.method_name == "__call__"):
        return method(*args, **kwargs)
    try:
        inspect.signature(layer.__call__).bind(*args, **kwargs)
    except TypeError as error:
        calls = {"attn": "x, context, mask=None", "mlp": "x"}.get(layer.name, "x, mask=None")
        raise InputError(f"{name} needs __call__(self, {calls}, *, train): {error}.") from None
    _warn_of_lost_defaults(layer, name)
    output = method(*args, **kwargs)
    given, found = args[0].shape if args else (), getattr(output, "shape", ())
    # A block may drop or merge tokens, and keeps only the batch and the width.
    if args and (found[::2] != given[::2] if is_block(layer) else found != given):
        raise InputError(
            f"{name} must give the shape of its input, {args[0].shape}. It gave "
            f"{getattr(output, 'shape', type(output).__name__)}."
        )
    return output


def _warn_of_lost_defaults(layer: nn.Module, name: str) -> None:
    base = next((cls for cls in type(layer).__mro__ if cls.__module__.startswith("vit_jax.")), None)
    for key, usual in (fields_of(base) if base else {}).items():
        own, given = fields_of(layer)[key].default, getattr(layer, key)
        if own not in (usual.default, given):
            say_once(
                f"Warning: the model builds {name} with {key}={given!r}, so its default of {own!r} "
                "is not used. Set the config key, or use a field of another name."
            )


def warn_of_extra_positions(vit: Any, rows: int, grid: tuple[int, int]) -> None:
    if extra := rows - len(getattr(vit, "learned", ())) - grid[0] * grid[1]:
        say_once(
            f"Warning: the table of positions has {extra} more rows than ViT's. Its last rows are "
            "taken for the patches', so put your own tokens before those."
        )
