"""`predict` for a segmenter: it writes masks, and says how much of each image each class covers."""

import argparse
import collections
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from vit_jax.cli.outputs import write_file
from vit_jax.data.bands import AnyImage
from vit_jax.data.decoding import read_image
from vit_jax.datasets.sources.folder import named_images
from vit_jax.files import local_path
from vit_jax.inference.classifier import Classifier
from vit_jax.inference.inputs import at_own_size
from vit_jax.messages import InputError, UnreadableImage, listed, printable, say
from vit_jax.segmentation.drawing import class_colours, mask_image, overlay
from vit_jax.segmentation.masks_of_images import MaskPrediction, segment


def predict_masks(model: Classifier, arguments: argparse.Namespace) -> int:
    if arguments.csv or (arguments.overlay and not arguments.out):
        raise InputError("A segmenter takes --json, and --out=DIR with or without --overlay.")
    images: dict[str, str] = {}  # Each path, with the reason if it is known to be unreadable.
    stems: dict[str, Path] = {}  # Where each image's mask goes below --out, without the suffix.
    for given in map(os.path.expanduser, arguments.paths):
        top = given if os.path.isdir(given) else os.path.dirname(given) or "."
        for path, why in named_images([given]):
            images[path] = why
            if not why:
                stems[path] = Path(os.path.relpath(path, top)).with_suffix("")
    files = {path: _files_for(stem, arguments) for path, stem in stems.items()}
    _require_free([file for each in files.values() for file in each])

    task: Any = model.task
    status = 0
    colours = class_colours(task)
    waiting = collections.deque[str]()  # The images that were read, and have no mask yet.
    reading = at_own_size(model.preprocessing)

    def readable() -> Iterator[AnyImage]:
        nonlocal status
        for path, why in images.items():
            try:
                if why:
                    raise UnreadableImage(why)
                image = read_image(path, reading)
            except UnreadableImage as error:
                status = 2
                say(printable(f"Error: {path}: {error}."))
                if arguments.json:
                    print(json.dumps({"path": path, "error": str(error)}))
            else:
                waiting.append(path)
                yield image

    for mask in segment(model, readable()):
        path = waiting.popleft()
        found = MaskPrediction.of(mask, model.class_names)
        line: dict[str, Any] = {"path": path, "labels": found.labels, "fractions": found.fractions}
        if arguments.out:
            line["mask"] = _write(mask_image(mask, colours), files[path][0])
        if arguments.overlay:
            drawn = overlay(read_image(path, reading), mask, colours)
            line["overlay"] = _write(drawn, files[path][1])
        if arguments.json:
            print(json.dumps(line))
            continue
        print(printable(path + (f" -> {line['mask']}" if arguments.out else "")))
        classes = list(zip(found.labels, found.fractions, strict=True))
        for label, fraction in classes[: arguments.top_k]:
            print(f"  {fraction:6.1%}  {printable(label)}")
    if not arguments.out and not arguments.json:
        say("These are fractions of each image. To write the masks, add --out=DIR.")
    return status


def _files_for(stem: Path, arguments: argparse.Namespace) -> list[Path]:
    if not arguments.out:
        return []
    out = local_path(arguments.out, "--out")
    return [out / f"{stem}.png", *([out / "overlays" / f"{stem}.jpg"] if arguments.overlay else [])]


def _require_free(files: list[Path]) -> None:
    """Refuses to overwrite a file, which may be a mask that took someone days to draw."""
    if taken := [file for file in files if os.path.lexists(file)]:
        raise InputError(f"These files exist already. Choose another --out:{listed(taken, 5)}")
    counts = collections.Counter(str(file).casefold() for file in files)
    if twice := sorted({file for file in files if counts[str(file).casefold()] > 1}):
        raise InputError(
            f"Several images would be written to these. Rename them:{listed(twice, 5)}"
        )


def _write(image: Image.Image, file: Path) -> str:
    data = io.BytesIO()
    image.save(data, "PNG" if file.suffix == ".png" else "JPEG", quality=90)
    write_file(file, data.getvalue())
    return str(file)
