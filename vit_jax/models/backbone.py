"""What the tools ask of an image model: its blocks, its layers and its grid of patches.

The answers come from one abstract forward pass, so a model of your own can be frozen, probed and
explained like ours. The model need only name its blocks `block_N` (or use `EncoderBlock`), and
its last layer `head`.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax
from flax.traverse_util import flatten_dict

from vit_jax.models.conventions import HEADS, SOWN, STORED, fields_of, is_block

__all__ = ["HEADS", "SOWN", "STORED", "Backbone", "fields_of", "largest_grid", "recording_head"]

Grid = tuple[int, int]  # Rows and columns of patches.


@dataclasses.dataclass(frozen=True)
class Backbone:
    blocks: list[tuple[str, ...]]  # The path of each block, in the order in which they run.
    layers: dict[str, int]  # For each parameter: 0 before the blocks, N in the Nth, then N + 1.
    grid: Grid | None  # The rows and columns of the first block's patches, if there are any.

    @classmethod
    def of(cls, module: nn.Module, image_size: tuple[int, int], channels: int = 3) -> "Backbone":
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
        blocks = list(inputs)
        first = inputs[blocks[0]] if blocks else ()  # The shape of the first block's input.
        if hasattr(module, "patch_grid"):
            grid = module.patch_grid(image_size)
        elif len(first) == 4:
            grid = first[1:3]
        else:
            grid = largest_grid(image_size, first[1]) if len(first) == 3 else None
        return cls(blocks, _layer_numbers(names, blocks), grid)


def _layer_numbers(names: list[str], blocks: list[tuple[str, ...]]) -> dict[str, int]:
    prefixes = ["/".join(("params", *path, "")) for path in blocks]
    numbers = {}
    latest = 0
    for name in names:
        inside = [n for n, prefix in enumerate(prefixes, start=1) if name.startswith(prefix)]
        latest = inside[0] if inside else latest
        follows_blocks = not inside and 0 < latest == len(blocks)
        is_last = follows_blocks or name.startswith(HEADS)
        numbers[name] = len(blocks) + 1 if is_last else latest
    return numbers


def largest_grid(image_size: tuple[int, int], tokens: int) -> Grid | None:
    """Returns the finest grid of square patches that has no more patches than there are tokens."""
    rows, columns = image_size
    strides = (n for n in range(1, min(image_size) + 1) if not (rows % n or columns % n))
    grids = ((rows // stride, columns // stride) for stride in strides)
    return next((grid for grid in grids if grid[0] * grid[1] <= tokens), None)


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
