"""Draws where the decoder looks in a sentence as it writes each token of the translation."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

from vit_jax.data.special_tokens import SOS
from vit_jax.messages import InputError
from vit_jax.translation.task import DEFAULT_BEAM
from vit_jax.translation.translator import Translator, too_long
from vit_jax.viz.explain import chosen
from vit_jax.viz.figures import caption, show


def explain_sentence(
    model: Translator, sentence: str, layer: int | None, head: int | None
) -> Figure:
    """Draws the cross-attention of a sentence's translation, averaged over what is not chosen."""
    layers = chosen("layer", layer, model.module.depth)
    heads = chosen("head", head, model.module.num_heads)
    source, target = translated(model, sentence)
    weights = cross_attention(model, source, target)[np.ix_(layers, heads)]

    size = (2.5 + 0.35 * len(source), 2 + 0.35 * len(target))
    figure = Figure(figsize=size, dpi=100, layout="constrained")
    axes = figure.subplots()
    show(axes, weights.mean(axis=(0, 1)), cmap="magma", vmin=0)
    for axis, tokens in ((axes.xaxis, source), (axes.yaxis, target)):
        pieces = [caption(piece.replace("▁", " ")) for piece in model.tokenizer.pieces(tokens)]
        axis.set_ticks(range(len(pieces)), pieces)
    axes.tick_params(axis="x", rotation=90)
    which_layer = "all layers" if layer is None else f"layer {layer}"
    which_head = "all heads" if head is None else f"head {head}"
    title = f"Cross-attention: {which_layer}, {which_head}"
    axes.set(title=title, xlabel="source", ylabel="translation")
    return figure


def translated(model: Translator, sentence: str) -> tuple[list[int], list[int]]:
    """Returns the tokens of a sentence, and those of its translation."""
    source = model.tokenizer.encode(sentence)
    if source is None:
        raise InputError(f"{sentence[:40]!r}: {too_long(model)}.")
    (target,) = model.search([source], DEFAULT_BEAM)
    if not target:
        raise InputError("Give a sentence to translate.")
    return source, target


def cross_attention(model: Translator, source: list[int], target: list[int]) -> np.ndarray:
    """Returns the decoder's weights on the source, as [layers, heads, target, source]."""

    @jax.jit
    def weights(variables: Any, source: jax.Array, inputs: jax.Array) -> jax.Array:
        _, sown = model.module.apply(
            variables, source, inputs, train=False, mutable="intermediates"
        )
        blocks = [sown["intermediates"][f"decoder_{index}"] for index in range(model.module.depth)]
        return jnp.concatenate([block["cross"]["attention"][0] for block in blocks])

    return np.asarray(weights(model.variables, np.array([source]), np.array([[SOS, *target[:-1]]])))
