"""Draws one figure of how a model read an image."""

import dataclasses
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase

from vit_jax.inference.classifier import Classifier, names_classes
from vit_jax.inference.evidence import evidence_in
from vit_jax.messages import InputError, listed, say
from vit_jax.viz import attention
from vit_jax.viz.figures import caption, show


def explain_image(
    model: Classifier, pixels: np.ndarray, layer: int | None, head: int | None, label: str | None
) -> Figure:
    wanted = None if label is None else class_number(model, label)
    try:
        (seen,) = attention.image_attention(model, pixels[None])
    except attention.NoAttention as error:
        if not model.class_names or (layer, head) != (None, None):
            raise
        say(f"Note: {error} Drawing the evidence for its answer instead.")
        figure = Figure(figsize=(9, 3.2), dpi=100, layout="constrained")
        best = int(model.outputs(pixels[None]).argmax())
        _overview(figure, model, pixels, None, best if wanted is None else wanted)
        return figure
    layers = chosen("layer", layer, len(seen.weights))
    heads = chosen("head", head, seen.weights.shape[1])

    # A row for each head and a column for each layer, or a single row if one layer is chosen.
    cells = np.array([[(layer, head) for layer in layers] for head in heads])
    cells = cells.swapaxes(0, 1) if len(layers) == 1 else cells
    side = min(11 / cells.shape[1], 1.7)
    figure = Figure(figsize=(11.5, 3.5 + side * len(cells)), dpi=100, layout="constrained")
    rows = figure.add_gridspec(2, 1, height_ratios=[3, 0.5 + side * len(cells)])
    top = figure.add_subfigure(rows[0])
    bottom = figure.add_subfigure(rows[1])

    _overview(top, model, pixels, seen.on_grid(attention.rollout(seen.weights)), wanted)
    bottom.suptitle("Where each head looks, from the tokens that the classifier reads")
    grid = bottom.subplots(*cells.shape[:2], squeeze=False, gridspec_kw={"wspace": 0, "hspace": 0})
    for (row, column), axes in np.ndenumerate(grid):
        layer, head = cells[row, column]
        column_title = f"layer {layer}"
        row_title = f"head {head}"
        if len(layers) == 1:
            column_title, row_title = row_title, column_title
        heat = seen.on_grid(seen.weights[layer, head])
        show(axes, heat, column_title if row == 0 else "", cmap="magma", vmin=0)
        axes.set_ylabel(row_title if column == 0 else "")
    return figure


def _overview(
    figure: FigureBase, model: Classifier, pixels: np.ndarray, rollout: Any, wanted: int | None
) -> None:
    count = 1 + bool(model.class_names) + (rollout is not None) + (wanted is not None)
    panels = iter(figure.subplots(1, count))
    shown = model.preprocessing.shown(pixels)
    title = "Its channels, in false colour" if model.preprocessing.values else "What the model sees"
    show(next(panels), shown, title)
    if model.class_names:
        exact = dataclasses.replace(model, precision="float32")  # As `predict` would answer.
        _prediction(next(panels), exact.predict_pixels(pixels[None], top_k=5)[0])
    if rollout is not None:
        _overlay(next(panels), shown, rollout, "Attention rollout")
    if wanted is not None:
        evidence = evidence_in(model, pixels).maps[wanted]
        title = f"For (orange) and against (purple)\n{caption(model.class_names[wanted])}"
        _overlay(next(panels), shown, evidence, title, signed=True)


def _prediction(axes: Axes, found: dict[str, Any]) -> None:
    if names_classes(found):
        axes.barh(range(len(found["labels"])), found["probabilities"], color="#9ecae1")
        pairs = zip(found["labels"], found["probabilities"], strict=True)
        title = "Top classes"
        lines = [f"{p:.1%}  {caption(name)}" for name, p in pairs]
    else:
        values = {name: f"{x:.4g}" if isinstance(x, float) else x for name, x in found.items()}
        title = "Prediction"
        lines = [caption(f"{name}: {x}") for name, x in values.items()][:8]
        axes.set_ylim(-0.5, max(len(lines), 5) - 0.5)
    for row, line in enumerate(lines):
        axes.text(0.02, row, line, verticalalignment="center")
    axes.set(title=title, xlim=(0, 1), xticks=[], yticks=[], box_aspect=1)
    axes.invert_yaxis()


def _overlay(
    axes: Axes, pixels: np.ndarray, heat: np.ndarray, title: str, signed: bool = False
) -> None:
    show(axes, pixels.mean(axis=-1), title, cmap="gray", vmin=0, vmax=255)
    most = np.abs(heat).max()
    extent = axes.images[0].get_extent()
    colours = {"cmap": "PuOr_r", "vmin": -most, "vmax": most} if signed else {"cmap": "magma"}
    show(axes, heat, title, alpha=0.65, extent=extent, **colours)


def chosen(name: str, number: int | None, count: int) -> list[int]:
    """Returns the layer or head that the flag `--name` chose, or all of them if it chose none."""
    if number is not None and not 0 <= number < count:
        raise InputError(f"--{name}={number} is not in this model. Choose from 0 to {count - 1}.")
    return list(range(count)) if number is None else [number]


def class_number(model: Classifier, label: str) -> int:
    """Finds a class by its whole name, or by one synonym in a name such as "tabby, tabby cat"."""
    model.require_head()
    names = model.class_names
    wanted = label.casefold()
    if label in names:
        return names.index(label)
    matches = [n for n, name in enumerate(names) if wanted in name.casefold().split(", ")]
    if len(matches) == 1:
        return matches[0]
    near = [name for name in names if wanted in name.casefold()] or names
    raise InputError(f"--label={label} does not name one class. Choose from:{listed(near)}")
