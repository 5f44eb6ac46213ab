"""A segmenter's part of the report: its worst images, each with its true and its predicted mask."""

from typing import Any

from vit_jax.data.image_split import ImageSplit
from vit_jax.segmentation.assessing import meaning_for
from vit_jax.segmentation.drawing import class_colours, overlay
from vit_jax.segmentation.masks_of_images import segment, whole_image
from vit_jax.segmentation.model import SegmentationModel
from vit_jax.viz.pages import small


def worst_masks(
    model: SegmentationModel, split: ImageSplit, scores: dict[str, Any]
) -> dict[str, Any]:
    """Adds drawings to the scores' `worst_images`, and returns each class's colour."""
    task = model.task
    meaning = meaning_for(task, split)
    colours = class_colours(task)
    worst = scores["worst_images"]
    rows = [split.examples.ids.index(each["path"]) for each in worst]
    predictions = segment(model, (whole_image(split, row) for row in rows))
    for each, row, predicted in zip(worst, rows, predictions, strict=True):
        image = whole_image(split, row)
        drawings = {
            "image": image.convert("RGB"),
            "mask": overlay(image, meaning.classes(split.label(row)), colours),
            "prediction": overlay(image, predicted, colours),
        }
        each["images"] = {title: small(drawing, 320) for title, drawing in drawings.items()}
    codes = [colour.tobytes().hex() for colour in colours]
    return {"colours": dict(zip(task.names, codes, strict=True))}
