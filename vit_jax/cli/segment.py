"""`predict` for a segmenter: it prints how much of each image each class covers."""

import argparse
import collections
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from vit_jax.data.bands import AnyImage
from vit_jax.data.decoding import read_image
from vit_jax.datasets.sources.folder import named_images
from vit_jax.inference.inputs import at_own_size
from vit_jax.messages import InputError, UnreadableImage, printable, say
from vit_jax.segmentation.mask_folder import MaskFolder
from vit_jax.segmentation.masks_of_images import MaskPrediction, segment, tile_size


def predict_masks(model: Any, arguments: argparse.Namespace) -> int:
    """A bad image is reported and the others are finished. The status is then 2."""
    if arguments.csv or (arguments.overlay and not arguments.out):
        raise InputError(
            "A segmenter writes masks, so it takes no --csv, and --overlay needs --out=DIR."
        )
    # Each path, with the argument that named it and the reason if it is known to be unreadable.
    found = {path: (x, why) for x in arguments.paths for path, why in named_images([x])}
    folder = None
    if arguments.out:
        folder = MaskFolder(model, arguments.out, arguments.overlay)
        found = {x: each for x, each in found.items() if x == each[0] or not folder.wrote(x)}
        folder.plan({path: given for path, (given, why) in found.items() if not why})

    status = 0
    # The images whose lines are still to print. One that an earlier command began has no pixels.
    waiting = collections.deque[tuple[str, AnyImage | None]]()

    def images_to_segment() -> Iterator[AnyImage]:
        nonlocal status
        for path, (_, why) in found.items():
            try:
                if why:
                    raise UnreadableImage(why)
                if folder and folder.has_mask(path):
                    waiting.append((path, None))
                    continue
                image = read_image(path, at_own_size(model.preprocessing))
                tile_size(model.task, image, model.large)
            except UnreadableImage as error:
                status = 2
                say(printable(f"Error: {path}: {error}."))
                if arguments.json:
                    print(json.dumps({"path": path, "error": str(error)}))
            else:
                waiting.append((path, image))
                yield image

    def finish(path: str, mask: np.ndarray, image: AnyImage | None) -> None:
        files = folder.write(path, mask, image) if folder else {}
        _print(path, MaskPrediction.of(mask, model.class_names), files, arguments)

    def finish_those_begun() -> None:
        while folder and waiting and waiting[0][1] is None:
            path, _ = waiting.popleft()
            finish(path, folder.read_mask(path), None)

    for mask in segment(model, images_to_segment()):
        finish_those_begun()
        path, image = waiting.popleft()
        finish(path, mask, image)
    finish_those_begun()
    if not arguments.out and not arguments.json:
        say("These are fractions of each image. To write the masks, add --out=DIR.")
    return status


def _print(
    path: str, found: MaskPrediction, files: dict[str, str], arguments: argparse.Namespace
) -> None:
    if arguments.json:
        line = {"path": path, "labels": found.labels, "fractions": found.fractions}
        print(json.dumps(line | files))
        return
    print(printable(path + (f" -> {files['mask']}" if files else "")))
    classes = list(zip(found.labels, found.fractions, strict=True))
    for label, fraction in classes[: arguments.top_k]:
        print(f"  {fraction:6.1%}  {printable(label)}")
