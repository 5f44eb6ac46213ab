"""Checks on a model that has code of the user's own in it. `modules.py` calls them."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from vit_jax import own_code
from vit_jax.messages import InputError
from vit_jax.models import Attention, EncoderBlock, ViT
from vit_jax.models.conventions import SOWN, STORED, is_block
from vit_jax.runtime import jaxprs

# How our classes call the layer of each name. Any other layer that is checked is a block.
_ARGUMENTS = {"attn": "x, context, mask=None, *, train", "mlp": "x, *, train"}
_NORMS = ("attn_norm", "mlp_norm", "norm", "first_norm", "pooled_norm")


@contextlib.contextmanager
def checking_layers() -> Iterator[None]:
    """Checks each of the user's layers as the model calls it."""
    with nn.intercept_methods(_check_layer), _requiring_attention_options():
        yield


def _check_layer(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """Checks a layer's arguments and its output's shape, which a residual sum would broadcast."""
    layer = context.module
    name = own_code.name_of(type(layer))
    is_in_our_model = isinstance(layer.parent, ViT | EncoderBlock)
    is_in_our_model = is_in_our_model and own_code.is_packaged(type(layer.parent))
    if not (name and is_in_our_model and context.method_name == "__call__"):
        return method(*args, **kwargs)
    try:
        inspect.signature(layer.__call__).bind(*args, **kwargs)
    except TypeError as error:
        wanted = (
            "x" if layer.name in _NORMS else _ARGUMENTS.get(layer.name, "x, mask=None, *, train")
        )
        raise InputError(f"{name} needs __call__(self, {wanted}): {error}.") from None
    output = method(*args, **kwargs)
    if not args:
        return output
    given = args[0].shape
    found = getattr(output, "shape", ())
    # A block may drop or merge tokens, so only its batch size and its width must stay.
    fits = found[::2] == given[::2] if is_block(layer) else found == given
    if not fits:
        raise InputError(
            f"{name} must return the shape of its input, {given}. It gave "
            f"{getattr(output, 'shape', type(output).__name__)}."
        )
    return output


@contextlib.contextmanager
def _requiring_attention_options() -> Iterator[None]:
    """Refuses a user's attention that bypasses the method in which an option is applied."""
    needed: dict[
        tuple[Any, str], str
    ] = {}  # From a layer's path and a method to the layer's class.
    called: set[tuple[Any, str]] = set()

    def note(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        if isinstance(layer, Attention) and context.method_name == "__call__":
            if layer.wraps_attend:
                needed[layer.path, "attend_with_options"] = type(layer).__name__
            if layer.relative_coords is not None:
                needed[layer.path, "score_bias"] = type(layer).__name__
        function = getattr(context.orig_method, "func", None)
        if getattr(function, "__module__", None) == Attention.__module__:
            called.add((layer.path, context.method_name))
        return method(*args, **kwargs)

    with nn.intercept_methods(note):
        yield
    for (path, method), name in needed.items():
        if (path, method) not in called:
            calls = "score_bias" if method == "score_bias" else "setup and then self.attend"
            raise InputError(
                f"{name} never calls Attention.{calls}, which applies this model's positions, "
                "windows or qk_norm. Add the call, or leave those options out."
            )


def require_unchanged(
    module: nn.Module, variables: Any, collections: list[str], images: jax.ShapeDtypeStruct
) -> None:
    """Refuses a model that writes to one of these collections, which training does not update."""

    def train(variables: Any, images: jax.Array) -> None:
        before = {name: jax.tree.leaves(variables[name]) for name in collections}
        mutable = [*collections, *SOWN, "batch_stats"]
        rngs = jax.random.key(0)
        _, after = module.apply(variables, images, train=True, rngs=rngs, mutable=mutable)
        for name in collections:
            if list(map(id, jax.tree.leaves(after[name]))) != list(map(id, before[name])):
                raise InputError(
                    f'The model changes its collection "{name}" in training, and those changes '
                    'would be lost. Keep such variables in "batch_stats", which training updates.'
                )

    with own_code.blamed():
        jax.eval_shape(train, variables, images)


def require_patches_last(module: Any, shape: tuple[int, int, int], otherwise: str) -> None:
    """Refuses a model with tokens of its own whose positions do not come before the patches'."""
    rows, columns = module.patch_grid(shape[:2])
    patches = rows * columns
    images = jnp.ones((1, *shape))

    def init() -> Any:
        return module.init(jax.random.key(0), images, train=False, mutable=STORED)

    table = jax.eval_shape(init)["params"].get("positions")
    if table is None or table.shape[1] <= len(getattr(module, "learned", ())) + patches:
        return

    # NaN shows where a value goes: it spoils each token that the value reaches.
    def spoilt(variables: Any, pixels: Any = np.s_[:0], positions: Any = np.s_[:0]) -> jax.Array:
        params = variables["params"]
        params = params | {"positions": params["positions"].at[0, positions].set(jnp.nan)}
        given = images.at[0].set(images[0].at[pixels].set(jnp.nan))
        tokens = _first_blocks_input(module, variables | {"params": params}, given)
        return jnp.isnan(tokens[0]).any(axis=-1)

    @jax.jit
    def are_last() -> jax.Array:
        variables = dict(init())
        first = table.shape[1] - patches  # The first patch's row, if the patches' rows are last.
        down = shape[0] // rows
        across = shape[1] // columns
        sees_image = spoilt(variables, pixels=np.s_[:])
        sees_first_patch = spoilt(variables, pixels=np.s_[:down, :across])
        sees_last_patch = spoilt(variables, pixels=np.s_[-down:, -across:])
        all_see_image = (spoilt(variables, positions=np.s_[first:]) <= sees_image).all()
        starts_at_first = (spoilt(variables, positions=first) <= sees_first_patch).all()
        row_before = spoilt(variables, positions=first - 1)
        starts_earlier = (row_before & sees_first_patch & ~sees_last_patch).any()
        return all_see_image & starts_at_first & ~starts_earlier

    with own_code.blamed():
        if not are_last():
            raise InputError(
                f"{type(module).__name__} has positions for tokens of its own that do not come "
                f"before the patches, so the patches' positions cannot be found. {otherwise}, or "
                "put those tokens before the patches."
            )


def _first_blocks_input(module: nn.Module, variables: Any, images: jax.Array) -> jax.Array:
    inputs = []

    def record(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if context.method_name == "__call__" and is_block(context.module) and args:
            inputs.append(args[0])
        return method(*args, **kwargs)

    with nn.intercept_methods(record):
        module.apply(variables, images, train=False)
    if not inputs:
        raise InputError(
            f"To find the patches among the tokens of {type(module).__name__}, its blocks must be "
            "EncoderBlocks, or be named block_N."
        )
    return inputs[0]


def fingerprint_of_first_step(module: nn.Module, pixels: np.ndarray) -> str:
    """Hashes the operations that draw a module's weights, evaluate it and train it."""

    def first_step(key: jax.Array, images: jax.Array) -> Any:
        variables = module.init(key, images, train=False, mutable=STORED)

        def sum_of_outputs(params: Any) -> Any:
            with_params = {**variables, "params": params}
            outputs = module.apply(with_params, images, train=True, rngs=key, mutable=True)
            return sum(x.sum().astype("float32") for x in jax.tree.leaves(outputs))

        evaluated = module.apply(variables, images, train=False)
        return evaluated, jax.grad(sum_of_outputs)(variables["params"])

    traced = jax.make_jaxpr(first_step)(jax.random.key(0), np.float32(pixels))
    return jaxprs.fingerprint(traced)[:16]
