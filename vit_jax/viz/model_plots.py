"""Pictures of what an image model learned, and of where it fails."""

from typing import Any, cast

import numpy as np
from matplotlib.figure import Figure

from vit_jax.inference import Classifier
from vit_jax.models import ViT, specs
from vit_jax.viz import attention
from vit_jax.viz.drawing import caption, mosaic, show

MAX_NAMED_CLASSES = 30


def _figure(width: float = 4.5, height: float = 4.5) -> tuple[Figure, Any]:
    figure = Figure(figsize=(width, height), dpi=110, layout="constrained")
    return figure, figure.subplots()


def confusion_matrix(scores: dict[str, Any]) -> Figure:
    counts, all_names = np.array(scores["confusion"]), list(scores["per_class"])
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    shown = _most_confused(counts)
    counts, shares = counts[np.ix_(shown, shown)], shares[np.ix_(shown, shown)]
    names = [caption(all_names[number], 18) for number in shown]

    figure, axes = _figure(6, 5.5)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="predicted class", ylabel="true class")
    if len(names) < len(all_names):
        axes.set_title(f"The {len(names)} most confused of {len(all_names):,} classes")
    axes.set_xticks(range(len(names)), names, rotation=90)
    axes.set_yticks(range(len(names)), names)
    for (row, column), count in np.ndenumerate(counts if len(names) <= 12 else counts[:0]):
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, count or "", ha="center", va="center", color=colour, size=8)
    return figure


def _most_confused(counts: np.ndarray) -> np.ndarray:
    """The classes of the commonest mistakes, as many as a picture has room to name."""
    mistakes = counts - np.diag(counts.diagonal())
    pairs = np.unravel_index(np.argsort(-mistakes, axis=None, kind="stable"), counts.shape)
    classes, first_seen = np.unique(np.stack(pairs, axis=1), return_index=True)
    return np.sort(classes[np.argsort(first_seen)[:MAX_NAMED_CLASSES]])


def patch_filters(model: Classifier) -> Figure:
    """The first principal components of the projection, as patches (ViT paper, figure 7)."""
    kernel = model.weights["params/patches/kernel"]
    flat = kernel.reshape(-1, kernel.shape[-1])
    if (whitening := model.weights.get("constants/whiten/matrix")) is not None:
        flat = whitening @ flat
    components = np.linalg.svd(flat, full_matrices=False)[0].T[:28]
    tiles = 0.5 + 0.5 * components / np.abs(components).max(axis=1, keepdims=True)
    figure, axes = _figure(4.5, 2.8)
    show(axes, mosaic(tiles.reshape(-1, *kernel.shape[:3]), 7, gap=1))
    axes.axis("off")
    return figure


def position_similarity(model: Classifier) -> Figure:
    """A tile for each patch: the cosine between its position and every other patch's."""
    table, patches = model.weights["params/positions"][0], attention.patch_tokens(model)
    rows, columns = patches.shape
    # Tokens that joined after the positions were added have no row in the table.
    positions = table[patches.ravel()] if patches.max() < len(table) else table[-patches.size :]
    unit = positions / np.linalg.norm(positions, axis=1, keepdims=True)
    figure, axes = _figure(5, 4.3)
    show(axes, mosaic((unit @ unit.T).reshape(-1, rows, columns), columns, gap=np.nan), vmax=1)
    axes.axis("off")
    figure.colorbar(axes.images[0], label="cosine similarity")
    return figure


def attention_distance(model: Classifier, pixels: np.ndarray) -> Figure:
    stride = specs.token_stride(cast(ViT, model.module))
    each = [
        attention.mean_distance(seen, stride) for seen in attention.image_attention(model, pixels)
    ]
    distances = np.mean(each, axis=0)
    figure, axes = _figure(4.5, 3.4)
    axes.plot(distances, "o", color="C0", alpha=0.6)
    axes.set(xlabel="layer", ylabel="mean distance (pixels)", xticks=range(len(distances)))
    axes.set_ylim(0, 1.1 * distances.max() or None)
    axes.grid(alpha=0.3)
    return figure


def reliability(scores: dict[str, Any]) -> Figure:
    rows = scores["reliability"]
    said, right, counts = (np.array([row[key] for row in rows]) for key in rows[0])
    figure, axes = _figure(4.2, 4)
    axes.plot([0, 1], [0, 1], "--", color="grey", linewidth=1)
    axes.plot(said, right, color="C0")
    axes.scatter(said, right, s=10 + 200 * counts / counts.max(), color="C0", clip_on=False)
    axes.set(
        xlabel="the model's probability", ylabel="share that is right", xlim=(0, 1), ylim=(0, 1)
    )
    axes.grid(alpha=0.3)
    return figure
