"""The checks of the exercises that build a ViT. To give hints they hold the answers, so look away.

Each function computes its piece, or with a `slip` what that mistake would give.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from course import same

Params = dict[str, Any]

ATTENTION = {
    "no scale": "The scores are not divided by the square root of d.",
    "width": "The scores are divided by the root of the width. d is one head's part of it.",
    "no root": "The scores are divided by d, and not by its square root.",
    "axis": "The softmax runs over the queries. Each query's weights must sum to 1, over the keys.",
    "swapped": "The queries and the keys have changed places.",
    "no out": "The joined heads still have to go through p['out'].",
    "one head": "All the channels attend together. Cut them into heads first.",
    "reshape": "The reshape mixes tokens with heads. Go to [tokens, heads, d], and then swap axes.",
    "slices": "A plain reshape mixes the tokens. Each head takes some columns: see jnp.hsplit.",
}
BLOCK = {
    "no residual": "A step's output replaces x. It must be added to x.",
    "normed residual": "The sum starts from the normalised tokens. Only the step gets those.",
    "post-norm": "That is the post-norm block. Normalise each step's input, and not its sum.",
    "no norm": "Neither step gets normalised tokens.",
    "axis": "The norm runs over the tokens. Each token is normalised alone, over its channels.",
    "whole": "The norm takes one mean of all tokens. Take each one's own, with axis=-1.",
    "one sum": "The MLP's output must be added to the sum that attention left.",
    "mlp alone": "The MLP's output must be added to the sum that attention left, too.",
    "one norm": "The MLP needs normalised tokens too.",
    "variance": "The norm divides by the variance, and not by its square root.",
    "parallel": "The MLP reads the block's input. It must read the sum that attention left.",
    "no gelu": "There is no bend between the MLP's two matrices.",
}
EMBEDDING = {
    "strips": "A plain reshape cuts strips, not squares. Bring each patch's rows together first.",
    "columns": "The patches go down the columns. They must go along the rows.",
    "class last": "The class token must come first.",
    "no positions": "The positions have not been added.",
    "no class": "The class token is missing.",
}
VIT = {
    "no norm": "The last LayerNorm is missing.",
    "mean": "The head reads the mean of the tokens. Here it reads the class token, which is first.",
    "one block": "Only one of the blocks has been used.",
}
STEP = {
    "sum": "The loss is the sum over the batch, and not the mean.",
    "uphill": "It steps up the gradient. Optax's updates have their minus sign, so add them.",
    "unchanged": "Nothing changed. Return the new p, and let your loss use its own argument.",
}


def _attention(p: Params, x: Any, heads: int, slip: str = "") -> Any:
    heads = 1 if slip == "one head" else heads
    q, k, v = (x @ p[name] for name in ("query", "key", "value"))
    q, k, v = (
        y.reshape(heads, len(x), -1)
        if slip in ("reshape", "slices")
        else y.reshape(len(x), heads, -1).swapaxes(0, 1)
        for y in ((k, q, v) if slip == "swapped" else (q, k, v))
    )
    scale = {"no scale": 1, "width": x.shape[1], "no root": q.shape[2] ** 2}.get(slip, q.shape[2])
    y = jax.nn.softmax(q @ k.mT / scale**0.5, axis=1 if slip == "axis" else 2) @ v
    y = (y if slip == "reshape" else y.swapaxes(0, 1)).reshape(x.shape)
    return y if slip == "no out" else y @ p["out"]


def _block(p: Params, x: Any, attend: Callable[[Any], Any], slip: str = "") -> Any:
    def norm(x: Any) -> Any:
        y = jax.nn.standardize(x, axis={"axis": 0, "whole": (0, 1)}.get(slip, 1), epsilon=1e-6)
        return {"no norm": x, "variance": y / x.std(axis=1, keepdims=True)}.get(slip, y)

    def mlp(x: Any) -> Any:
        wide = x @ p["expand"]
        return (wide if slip == "no gelu" else jax.nn.gelu(wide, approximate=False)) @ p["project"]

    if slip == "post-norm":
        return norm((y := norm(x + attend(x))) + mlp(y))
    y = {"no residual": 0, "normed residual": norm(x)}.get(slip, x) + attend(norm(x))
    start = {"no residual": 0, "mlp alone": 0, "normed residual": norm(y), "one sum": x}.get(
        slip, y
    )
    return start + mlp({"parallel": norm(x), "one norm": y}.get(slip, norm(y)))


def _embedding(p: Params, image: Any, size: int, slip: str = "") -> Any:
    cells = image.reshape(len(image) // size, size, -1, size, image.shape[2])
    order = {"strips": (0, 1, 2), "columns": (2, 0, 1)}.get(slip, (0, 2, 1))
    tokens = cells.transpose(*order, 3, 4).reshape(-1, len(p["patches"])) @ p["patches"]
    if slip == "no class":
        return tokens
    x = jnp.vstack([tokens, p["class"]] if slip == "class last" else [p["class"], tokens])
    return x if slip == "no positions" else x + p["positions"]


def vit(p: Params, image: Any, slip: str = "") -> Any:
    x = _embedding(p, image, 4)
    for block in p["blocks"][: 1 if slip == "one block" else None]:
        x = _block(block, x, functools.partial(_attention, block, heads=4))
    x = x if slip == "no norm" else jax.nn.standardize(x, epsilon=1e-6)
    return (x.mean(axis=0) if slip == "mean" else x[0]) @ p["head"]


def _step(p: Params, images: Any, labels: Any, slip: str = "") -> Any:
    errors = jax.nn.softmax(images @ p["kernel"]) - np.eye(3)[labels]
    factor = {"sum": len(images), "uphill": -1, "unchanged": 0}.get(slip, 1)
    return p["kernel"] - factor * 0.1 * images.T @ errors / len(images)


def drawn(seed: int, **shapes: tuple[int, ...]) -> Params:
    """Draws matrices whose outputs are about as large as their inputs."""
    random = np.random.default_rng(seed)
    return {n: jnp.float32(random.normal(size=x) / x[0] ** 0.5) for n, x in shapes.items()}


def first_params(width: int = 48) -> Params:
    """Draws the parameters of a ViT for the digits, with 4x4 patches and two blocks."""
    shapes = dict.fromkeys(("query", "key", "value", "out"), (width, width))
    shapes |= {"expand": (width, 4 * width), "project": (4 * width, width)}
    p = drawn(0, patches=(16, width), positions=(5, width), head=(width, 10))
    return p | {"class": jnp.zeros((1, width)), "blocks": [drawn(n, **shapes) for n in (1, 2)]}


def _compare(answer: Any, right: Any, hints: dict[str, str], p: Params, x: Any, *more: Any) -> None:
    found = answer(p, x, *more)
    expected = right(p, x, *more)
    if (
        found is None
        or np.shape(found) != expected.shape
        or not np.allclose(found, expected, 5e-3, 5e-3)
    ):
        slips = {hint: right(p, x, *more, slip=slip) for slip, hint in hints.items()}
        same(found, expected, 5e-3, slips)  # It allows for the other form of GELU.
    jax.eval_shape(lambda p, x: answer(p, x, *more), p, x)  # Training will need to trace it.


def check_attention(answer: Any) -> None:
    for tokens, width, heads in ((5, 8, 2), (3, 12, 4)):
        p = drawn(0, **dict.fromkeys(("query", "key", "value", "out"), (width, width)))
        _compare(answer, _attention, ATTENTION, p, 3 * drawn(1, x=(tokens, width))["x"], heads)


def check_block(answer: Any) -> None:
    p = drawn(0, expand=(8, 32), project=(32, 8), mix=(5, 5), x=(5, 8))
    mix = p.pop("mix")
    x = 4 * p.pop("x") + 1
    _compare(answer, _block, BLOCK, p, x, lambda y: jnp.tanh(mix @ y))


def check_embedding(answer: Any) -> None:
    for rows, columns, size in ((4, 6, 2), (8, 8, 4)):
        tokens = 1 + rows * columns // size**2
        p = drawn(0, patches=(3 * size**2, 8), positions=(tokens, 8), **{"class": (1, 8)})
        _compare(answer, _embedding, EMBEDDING, p, drawn(1, x=(rows, columns, 3))["x"], size)


def check_vit(answer: Any) -> None:
    _compare(answer, vit, VIT, first_params(), drawn(1, x=(8, 8, 1))["x"])


def check_step(answer: Any) -> None:
    p = drawn(0, kernel=(4, 3))
    images = drawn(1, x=(5, 4))["x"]
    labels = np.array([0, 2, 1, 1, 0])
    optimizer = optax.chain(optax.add_decayed_weights(0.0), optax.sgd(0.1, momentum=0.9))

    def model(p: Params, image: Any) -> Any:
        assert image.ndim == 1, "The model takes one image. Use jax.vmap to give it each."
        return image @ p["kernel"]

    found = answer(p, optimizer.init(p), images, labels, model, optimizer)
    assert isinstance(found, tuple) and len(found) == 2, "Return the parameters and the state."
    slips = {hint: _step(p, images, labels, slip) for slip, hint in STEP.items()}
    same(found[0]["kernel"], _step(p, images, labels), slips=slips)
    assert optax.tree.norm(found[1]), "That is the old state. Return the one that update gives."
