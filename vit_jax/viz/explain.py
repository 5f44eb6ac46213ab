"""One picture of how a model read one image, or one sentence."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from vit_jax.inference.classifier import Classifier, predict_pixels, require_head
from vit_jax.inference.text_runner import DEFAULT_BEAM
from vit_jax.inference.translator import Translator, too_long
from vit_jax.messages import InputError, listed
from vit_jax.viz import attention
from vit_jax.viz.drawing import caption, show


def explain_image(
    model: Classifier, picture: Image.Image, layer: int | None, head: int | None, label: str | None
) -> Figure:
    vit = attention.require_vit(model)
    layers, heads = _chosen("layer", layer, vit.depth), _chosen("head", head, vit.num_heads)
    wanted = None if label is None else _class_number(model, label)
    pixels = model.preprocessing.fit(picture)
    (seen,) = attention.image_attention(model, pixels[None])

    # A row for each head and a column for each layer, or a single row if one layer is chosen.
    cells = np.array([[(layer, head) for layer in layers] for head in heads])
    cells = cells.swapaxes(0, 1) if len(layers) == 1 else cells
    side = min(11 / cells.shape[1], 1.7)
    figure = Figure(figsize=(11.5, 3.5 + side * len(cells)), dpi=100, layout="constrained")
    rows = figure.add_gridspec(2, 1, height_ratios=[3, 0.5 + side * len(cells)])
    top, bottom = figure.add_subfigure(rows[0]), figure.add_subfigure(rows[1])

    panels = iter(top.subplots(1, 2 + bool(model.class_names) + (wanted is not None)))
    show(next(panels), pixels, "What the model sees")
    if model.class_names:
        _top_classes(next(panels), model, pixels)
    _overlay(
        next(panels), pixels, seen.on_grid(attention.rollout(seen.weights)), "Attention rollout"
    )
    if wanted is not None:
        evidence = attention.class_map(model, pixels[None], [wanted])[0]
        title = f"For (red) and against (blue)\n{caption(model.class_names[wanted])}"
        _overlay(next(panels), pixels, evidence, title, signed=True)

    bottom.suptitle("Where each head looks, from the tokens that the classifier reads")
    grid = bottom.subplots(*cells.shape[:2], squeeze=False, gridspec_kw={"wspace": 0, "hspace": 0})
    for (row, column), axes in np.ndenumerate(grid):
        layer, head = cells[row, column]
        across, down = f"layer {layer}", f"head {head}"
        across, down = (down, across) if len(layers) == 1 else (across, down)
        show(
            axes, seen.on_grid(seen.weights[layer, head]), across * (not row), cmap="magma", vmin=0
        )
        axes.set_ylabel(down * (not column))
    return figure


def _top_classes(axes: Axes, model: Classifier, pixels: np.ndarray) -> None:
    (best,) = predict_pixels(model, pixels[None], top_k=5)
    axes.barh(range(len(best.labels)), best.probabilities, color="#9ecae1")
    for row, (name, chance) in enumerate(zip(best.labels, best.probabilities, strict=True)):
        axes.text(0.02, row, f"{chance:.1%}  {caption(name)}", verticalalignment="center")
    axes.set(title="Top classes", xlim=(0, 1), xticks=[], yticks=[], box_aspect=1)
    axes.invert_yaxis()


def _overlay(
    axes: Axes, pixels: np.ndarray, heat: np.ndarray, title: str, signed: bool = False
) -> None:
    show(axes, pixels.mean(axis=-1), title, cmap="gray", vmin=0, vmax=255)
    most, extent = np.abs(heat).max(), axes.images[0].get_extent()
    colours = {"cmap": "bwr", "vmin": -most, "vmax": most} if signed else {"cmap": "magma"}
    show(axes, heat, title, alpha=0.65, extent=extent, **colours)


def explain_sentence(
    model: Translator, sentence: str, layer: int | None, head: int | None
) -> Figure:
    """The cross-attention of the model's own translation, averaged over what is not chosen."""
    layers = _chosen("layer", layer, model.module.depth)
    heads = _chosen("head", head, model.module.num_heads)
    source = model.tokenizer.encode(sentence)
    (target,) = model.search([source], DEFAULT_BEAM)
    if not source or not target:
        raise InputError("Give a sentence to translate." if source else f"{too_long(model)}.")
    weights = attention.cross_attention(model, source, target)[np.ix_(layers, heads)]

    size = (2.5 + 0.35 * len(source), 2 + 0.35 * len(target))
    axes = (figure := Figure(figsize=size, dpi=100, layout="constrained")).subplots()
    show(axes, weights.mean(axis=(0, 1)), cmap="magma", vmin=0)
    for axis, tokens in ((axes.xaxis, source), (axes.yaxis, target)):
        pieces = [caption(piece.replace("▁", " ")) for piece in model.tokenizer.pieces(tokens)]
        axis.set_ticks(range(len(pieces)), pieces)
    axes.tick_params(axis="x", rotation=90)
    which = [
        f"all {n}s" if x is None else f"{n} {x}" for n, x in (("layer", layer), ("head", head))
    ]
    axes.set(title=f"Cross-attention: {', '.join(which)}", xlabel="source", ylabel="translation")
    return figure


def _chosen(name: str, number: int | None, count: int) -> list[int]:
    if number is not None and not 0 <= number < count:
        raise InputError(f"--{name}={number} is not in this model. Choose from 0 to {count - 1}.")
    return list(range(count)) if number is None else [number]


def _class_number(model: Classifier, label: str) -> int:
    """By its whole name, or by one of the synonyms in a name such as "tabby, tabby cat"."""
    require_head(model)
    names, wanted = model.class_names, label.casefold()
    if label in names:
        return names.index(label)
    matches = [n for n, name in enumerate(names) if wanted in name.casefold().split(", ")]
    if len(matches) == 1:
        return matches[0]
    near = [name for name in names if wanted in name.casefold()] or names
    raise InputError(f"--label={label} does not name one class. Choose from:{listed(near)}")
