"""Scores a trained segmenter on a split, which may be of another source than it was trained on."""

import dataclasses
from typing import TYPE_CHECKING, Any

from vit_jax.data.image_split import ImageSplit
from vit_jax.data.threads import on_all_cores
from vit_jax.messages import InputError, listed, progress_bar
from vit_jax.segmentation.confusion import Confusion
from vit_jax.segmentation.labels import MaskLabel
from vit_jax.segmentation.legend import CLASS_LIST, has_colours, legend_of
from vit_jax.segmentation.masks import IGNORED
from vit_jax.segmentation.masks_of_images import is_far_larger, segment, whole_image
from vit_jax.segmentation.meaning import VOID, Meaning, Survey, require_one_mark
from vit_jax.segmentation.polygons import name_key
from vit_jax.segmentation.task import Segmentation

if TYPE_CHECKING:
    from vit_jax.segmentation.model import SegmentationModel


def assess(model: "SegmentationModel", split: ImageSplit) -> dict[str, Any]:
    """Scores the very masks that `predict` would write."""
    meaning = meaning_for(model.task, split)
    for row, size in enumerate(check_masks(model.task, meaning, split)):
        if is_far_larger(model.task, *size) and not model.large:
            model.require_known_scale(whole_image(split, row), split.examples.ids[row])
    rows = progress_bar(range(len(split)), desc="Evaluating", leave=False, delay=3)
    masks = segment(model, (whole_image(split, row) for row in rows))
    pairs = ((meaning.classes(split.label(row)), mask) for row, mask in enumerate(masks))
    confusion = Confusion.of(pairs, model.task.meaning)
    return confusion.scores() | confusion.details(split.examples.ids)


def meaning_for(task: Segmentation, split: ImageSplit) -> Meaning:
    """Returns how a split's masks give the model's classes. A source's own are matched by name."""
    trained = task.meaning
    if CLASS_LIST not in split.examples.columns:  # These are the run's own stored examples.
        return trained
    legend = legend_of([split.examples])
    if not legend or legend == task.legend:
        return trained

    labels = _labels(split)
    own_indices = {name_key(name): index for index, name in enumerate(task.names)}
    shares_names = any(name_key(name) in own_indices for name, _ in legend)
    is_drawn = MaskLabel.parse(labels[0]).is_polygons
    if not (task.legend or shares_names or is_drawn):  # The model's classes are only numbers.
        return trained
    # If the model ignores one of its named classes, that class is ignored by its name.
    ignored_names = set(range(len(task.names))) - set(task.indices.values())
    ignore = -1 if ignored_names or has_colours(legend) or is_drawn else task.ignore_index
    survey = Survey.of(labels, legend)
    if ignore in [value for _, value in legend] or 0 < ignore < len(legend):
        ignore = -1  # This source's list has a name for the value.
    theirs = Meaning.of(survey, legend, ignore)

    present = sorted({theirs.indices[value] for value in survey.values} - {IGNORED})
    names = [theirs.names[index] for index in present]
    if unknown := [name for name in names if name_key(name) not in own_indices]:
        raise InputError(
            f"The data has classes that the model is not trained on:{listed(unknown, 10)}\n"
            f"Rename them in its list of classes. The model's classes are:{listed(task.names, 10)}"
        )
    indices = {}
    for value, index in theirs.indices.items():
        own = IGNORED if index == IGNORED else own_indices.get(name_key(theirs.names[index]))
        if own is not None:
            indices[value] = IGNORED if own in ignored_names else own
    return dataclasses.replace(theirs, names=task.names, indices=indices)


def check_masks(task: Segmentation, meaning: Meaning, split: ImageSplit) -> list[tuple[int, int]]:
    """Refuses a mask that cannot be read, or that does not fit its image. Returns their sizes."""

    def check(row: int) -> tuple[int, int]:
        label = split.label(row)
        rows, columns = meaning.classes(label).shape
        # A large JPEG has only been decoded at a smaller scale.
        is_same = tuple(split.sizes()[row]) == (columns, rows)
        if not is_same and (size := whole_image(split, row).size) != (columns, rows):
            raise InputError(
                f"The mask {MaskLabel.parse(label)} is {columns} wide and {rows} high, and its "
                f"image {split.examples.ids[row]} is {size[0]} by {size[1]}, once upright. Make "
                "them the same size."
            )
        return rows, columns

    sizes = list(on_all_cores(check, range(len(split))))
    may_lose_objects = meaning.indices == {0: 0, 1: 1, VOID: IGNORED} and task.ignore_index < 0
    if may_lose_objects and not task.has_void and CLASS_LIST in split.examples.columns:
        require_one_mark(Survey.of(_labels(split), []), meaning.names, meaning.indices)
    return sizes


def _labels(split: ImageSplit) -> list[str]:
    return [split.label(row) for row in range(len(split))]
