"""What the tools ask of an image model: its blocks, its layers and its grid of patches.

The answers come from one abstract forward pass, so a model of your own can be frozen, probed and
explained like ours. It need only name its blocks `block_N` (or use `EncoderBlock`), and its last
layer `head`.
"""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import flax.core
import flax.linen as nn
import jax
from flax.traverse_util import flatten_dict

from vit_jax.models.blocks import EncoderBlock
from vit_jax.models.transformer import DecoderBlock

Size = tuple[int, int]  # Rows and columns.
# These collections hold what one forward pass sowed. All others are the model's variables.
SOWN = ("intermediates", "outputs", "losses", "logs")
STORED = flax.core.DenyList(SOWN)
HEADS = ("params/head/", "params/distill_head/", "params/pre_logits/")


@dataclasses.dataclass(frozen=True)
class Backbone:
    blocks: list[tuple[str, ...]]  # The path of each block, in the order in which they run.
    layers: dict[str, int]  # For each parameter: 0 before the blocks, N in the Nth, then N + 1.
    grid: Size | None  # The rows and columns of the first block's patches, if there are any.

    @classmethod
    def of(cls, module: nn.Module, image_size: Size, channels: int = 3) -> "Backbone":
        inputs: dict[tuple[str, ...], tuple[int, ...]] = {}
        names: list[str] = []

        def note_blocks(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
            path = context.module.path
            nested = any(path[: len(block)] == block for block in inputs)
            if context.method_name == "__call__" and is_block(context.module) and not nested:
                inputs[path] = getattr(args[0], "shape", ()) if args else ()
            return method(*args, **kwargs)

        def init(images: jax.Array) -> None:
            with nn.intercept_methods(note_blocks):
                params = module.init(jax.random.key(0), images, train=False)["params"]
            names.extend(flatten_dict({"params": params}, sep="/"))  # In the order of creation.

        jax.eval_shape(init, jax.ShapeDtypeStruct((1, *image_size, channels), "float32"))
        blocks, first = list(inputs), next(iter(inputs.values()), ())
        if hasattr(module, "patch_grid"):
            grid = module.patch_grid(image_size)
        elif len(first) == 4:
            grid = first[1:3]
        else:
            grid = _largest_grid(image_size, first[1]) if len(first) == 3 else None
        return cls(blocks, _layer_numbers(names, blocks), grid)


def is_block(layer: nn.Module) -> bool:
    named = re.fullmatch(r"blocks?_\d+", str(layer.name))
    return bool(named) or isinstance(layer, EncoderBlock | DecoderBlock)


def _layer_numbers(names: list[str], blocks: list[tuple[str, ...]]) -> dict[str, int]:
    prefixes = ["/".join(("params", *path, "")) for path in blocks]
    numbers, latest = {}, 0
    for name in names:
        inside = [n for n, prefix in enumerate(prefixes, start=1) if name.startswith(prefix)]
        latest = inside[0] if inside else latest
        is_last = name.startswith(HEADS) or (not inside and 0 < latest == len(blocks))
        numbers[name] = len(blocks) + 1 if is_last else latest
    return numbers


def _largest_grid(image_size: Size, tokens: int) -> Size | None:
    """The finest grid of square patches that has no more patches than there are tokens."""
    rows, columns = image_size
    strides = (n for n in range(1, min(image_size) + 1) if not (rows % n or columns % n))
    grids = ((rows // stride, columns // stride) for stride in strides)
    return next((grid for grid in grids if grid[0] * grid[1] <= tokens), None)


def feature_maps(module: Any, images: jax.Array, *, train: bool) -> list[jax.Array]:
    """Runs a model inside another, and gives each block's output as [batch, rows, columns, width].

    A model without blocks gives the last such output of any of its layers. Its head is not run.
    """
    blocks: dict[tuple[str, ...], jax.Array] = {}
    others: list[jax.Array] = []

    def record(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        layer, is_call = context.module, context.method_name == "__call__"
        if is_call and layer.path == (*module.path, "head"):
            return args[0]
        output = method(*args, **kwargs)
        if is_call and is_block(layer):
            for inner in [path for path in blocks if path[: len(layer.path)] == layer.path]:
                del blocks[inner]
            blocks[layer.path] = output
        elif is_call and getattr(output, "ndim", 0) > 2:
            others.append(output)
        return output

    with nn.intercept_methods(record):
        module(images, train=train)
    return [_on_grid(x, module, images.shape[1:3]) for x in [*blocks.values()] or others[-1:]]


def _on_grid(x: jax.Array, module: Any, image_size: Any) -> jax.Array:
    if x.ndim == 4:
        return x
    end = x.shape[1] - getattr(module, "registers", 0)
    is_known = hasattr(module, "patch_grid")
    rows, columns = (
        module.patch_grid(image_size) if is_known else _largest_grid(image_size, end) or (1, 1)
    )
    if end < rows * columns:
        raise ValueError("A segmenter needs a token for every patch, and this model drops some.")
    return x[:, end - rows * columns : end].reshape(x.shape[0], rows, columns, x.shape[-1])


@contextlib.contextmanager
def recording_head() -> Iterator[list[tuple[jax.Array, jax.Array]]]:
    """Yields a list that gets the input and the output of the layer called `head`."""
    calls: list[tuple[jax.Array, jax.Array]] = []

    def record(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        output = method(*args, **kwargs)
        if context.method_name == "__call__" and context.module.path == ("head",) and args:
            calls.append((args[0], output))
        return output

    with nn.intercept_methods(record):
        yield calls


def fields_of(module: Any) -> dict[str, dataclasses.Field[Any]]:
    """The fields of a module or of its class, without the two that Flax adds."""
    return {f.name: f for f in dataclasses.fields(module) if f.name not in ("parent", "name")}
