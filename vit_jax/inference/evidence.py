"""Which parts of an image speak for a class, and which against it.

Attention is the same whichever class is asked about, so it cannot say. Here the image is masked,
and uncovered again a few patches at a time. Those patches share whatever the class's score
then gains. That is done in many orders, and averaged. So the values always add up to the score's
whole rise, and each is measured by the model itself.

Over all possible orders they would be Shapley values. These orders keep the uncovered part in one
piece, since a model has never seen an image of scattered patches, and answers at random.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from vit_jax.tasks import Task

if TYPE_CHECKING:
    from vit_jax.inference.classifier import Classifier

STEPS = 16  # In how many steps each order uncovers the image.
STEPS_IF_LARGE = 6
LARGE = 10**7  # A model with more parameters takes fewer steps.
CELLS = 16  # Along the longer side, for a model without patches.


@dataclasses.dataclass(frozen=True)
class Evidence:
    maps: np.ndarray  # [outputs, rows, columns]. Each sums to `whole` - `blank`.
    whole: np.ndarray  # [outputs]: the image's score.
    blank: np.ndarray  # [outputs]: the fully masked image's score.


@dataclasses.dataclass(frozen=True)
class _PartlyMasked:
    """Images that are made as they are asked for."""

    pixels: np.ndarray
    fill: np.ndarray
    cells: np.ndarray  # [rows, columns]: the cell that each pixel is in.
    shown: np.ndarray  # [images, cells]

    def __len__(self) -> int:
        return len(self.shown)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return np.where(self.shown[rows][:, self.cells, None], self.pixels, self.fill)


def evidence_in(
    model: "Classifier", pixels: np.ndarray, outputs: Callable[[Any], np.ndarray] | None = None
) -> Evidence:
    """Measures the evidence in fitted pixels. Masked patches take the mean colour.

    `outputs` takes the place of `model.outputs`.
    """
    grid = cell_grid(model)
    rows, columns, _ = pixels.shape
    cell_rows = np.arange(rows) * grid[0] // rows
    cell_columns = np.arange(columns) * grid[1] // columns
    cells = cell_rows[:, None] * grid[1] + cell_columns
    large = sum(x.size for x in model.weights.values()) > LARGE
    steps = min(STEPS_IF_LARGE if large else STEPS, math.prod(grid))
    turns = _ranks(*grid) * steps // math.prod(grid)  # [orders, cells]: when each is uncovered.
    shown = turns[:, None] < np.arange(steps + 1)[:, None]
    different, copies = np.unique(shown.reshape(-1, turns.shape[1]), axis=0, return_inverse=True)

    fill = 255 * np.array(model.preprocessing.mean)
    if not model.preprocessing.values:
        fill = fill.round()
    images: Any = _PartlyMasked(pixels, fill.astype(pixels.dtype), cells, different)
    scores = outputs(images) if outputs else model.outputs(images, "Evidence")
    scores = scores.astype(float)
    task = model.task
    if task.categorical:
        scores = log_odds(scores)
    elif task.finished != "probabilities":  # A tag's logit is its log-odds already.
        scores = in_users_units(task, scores)
    scores = scores[copies].reshape(*shown.shape[:2], -1)  # [orders, steps + 1, outputs]
    shares = []  # In each order, the cells that one step uncovers share that step's gain.
    for gains, turn in zip(np.diff(scores, axis=1), turns, strict=True):
        shares.append(gains[turn] / np.bincount(turn)[turn, None])
    maps = np.mean(shares, axis=0).T.reshape(-1, *grid)
    return Evidence(maps, whole=scores[0, -1], blank=scores[0, 0])


def cell_grid(model: "Classifier") -> tuple[int, int]:
    """Returns the grid of the model's patches or, if it has none, a grid of square cells."""
    rows, columns = model.preprocessing.size
    if grid := model.backbone.grid:
        return grid
    side = math.ceil(max(rows, columns) / CELLS)
    return math.ceil(rows / side), math.ceil(columns / side)


def in_users_units(task: Task, outputs: np.ndarray) -> np.ndarray:
    finished = np.asarray(task.finish(outputs))
    return finished if finished.shape == outputs.shape else outputs


def log_odds(logits: np.ndarray) -> np.ndarray:
    """Returns log(p / (1 - p)), which unlike p still moves when the model is nearly sure."""
    logs = special.log_softmax(logits, axis=-1)
    return logs - np.log(np.maximum(-np.expm1(logs), 1e-15))


def _ranks(rows: int, columns: int) -> np.ndarray:
    """Returns [orders, cells]: straight fronts from 16 sides, and circles from 16 centres."""
    down, across = (np.indices((rows, columns)).reshape(2, -1) + 0.5) / [[rows], [columns]]
    angles = (np.arange(16)[:, None] + 0.25) * np.pi / 8
    y, x = np.indices((4, 4)).reshape(2, -1, 1) / 4
    # The centres lie off the grid, so that no two cells tie.
    circles = np.hypot(down - (y + 0.127), across - (x + 0.131))
    fronts = down * np.sin(angles) + across * np.cos(angles)
    return np.concatenate([fronts, circles]).argsort(axis=1).argsort(axis=1)
