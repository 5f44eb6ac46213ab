"""Masks that a labelling tool has saved as shapes in JSON: labelme's files, and COCO's."""

import base64
import collections
import dataclasses
import functools
import io
import json
import math
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from vit_jax.cache import file_stamp
from vit_jax.data.examples import NO_LABEL
from vit_jax.data.rgb import MAX_PIXELS, TOO_LARGE
from vit_jax.datasets.sources.names import tidy_label
from vit_jax.messages import InputError, cause_of, listed
from vit_jax.segmentation.labels import MaskLabel
from vit_jax.text_files import MAX_CORPUS_BYTES, read_text

BACKGROUND = "background"  # The class of the pixels that no shape covers.
NOT_LABELLED = "__ignore__"  # labelme's name for a region that has no label.
LINE_WIDTH = 10  # labelme's own converter draws lines so wide, and points with this diameter.

# pycocotools calls NumPy 2 in a way that works, but is deprecated.
warnings.filterwarnings("ignore", category=DeprecationWarning, module="pycocotools")


def name_key(name: str) -> str:
    """Returns what two spellings of one class share, such as `Background` and `_background_`."""
    return tidy_label(name).strip("_").casefold()


def read_json(path: str) -> Any:
    try:
        return json.loads(read_text(Path(path), MAX_CORPUS_BYTES))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Export it again.") from error


def kind_of(path: str) -> str:
    """Returns "labelme" or "coco" if a JSON file has the keys of that format, and otherwise ""."""
    try:
        text = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if b'"shapes"' in text:
        return "labelme"
    return "coco" if b'"segmentation"' in text and b'"file_name"' in text else ""


def names_in(labels: Sequence[MaskLabel]) -> list[str]:
    """Returns the classes of these labels' shapes: in COCO's order, or else sorted."""
    names: list[str] = []
    labelme_names = set()
    for label in {label.files[0]: label for label in labels}.values():
        with _malformed_as_input_error(label):
            if label.key:
                names += Coco.of(label.files[0]).class_names()
            else:
                labelme_names |= {str(x["label"]) for x in read_json(label.files[0])["shapes"]}
    spellings: dict[str, str] = {}
    for name in (*names, *sorted(labelme_names - {NOT_LABELLED})):
        spellings.setdefault(name_key(name), tidy_label(name))
    return list(spellings.values())


def drawn_mask(label: MaskLabel, names: Sequence[str]) -> np.ndarray:
    """Returns each pixel's index into `names`. Without names, every class is drawn as 1."""
    indices = {name_key(name): index for index, name in enumerate(names)}
    with _malformed_as_input_error(label):
        size, regions = _coco_regions(label) if label.key else _labelme_regions(label)
        if math.prod(size) > MAX_PIXELS:
            raise InputError(f"The mask {label} has {TOO_LARGE}.")
        mask = np.full(size, indices.get(BACKGROUND, 0), np.int32)
        for name, region in regions:
            if name == NOT_LABELLED:
                mask[region] = NO_LABEL
            elif name_key(name) in indices or not names:
                mask[region] = indices.get(name_key(name), 1)
            else:
                raise InputError(
                    f"{label} has a shape called {name!r}. Rename it, or add it to the list of "
                    f"classes, which has:{listed(names, 10)}"
                )
    return mask


@contextmanager
def _malformed_as_input_error(where: object) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # pycocotools raises plain Exceptions.
        cause = f"it lacks {error}" if isinstance(error, KeyError) else cause_of(error)
        raise InputError(
            f"The shapes of {where} cannot be read: {cause}. Export them again."
        ) from (error)


Size = tuple[int, int]  # Rows, columns.
Regions = Iterator[tuple[str, np.ndarray]]  # Each shape's class and pixels. Later ones lie on top.


# labelme has one file for each image.


def _labelme_regions(label: MaskLabel) -> tuple[Size, Regions]:
    about = read_json(label.files[0])
    size = int(about["imageHeight"]), int(about["imageWidth"])
    return size, ((str(shape["label"]), _labelme_region(shape, size)) for shape in about["shapes"])


def _labelme_region(shape: dict[str, Any], size: Size) -> np.ndarray:
    region = Image.new("L", size[::-1])
    pen = ImageDraw.Draw(region)
    points = [(float(x), float(y)) for x, y in shape["points"]]
    match shape.get("shape_type") or "polygon":
        case "polygon" | "oriented_rectangle":
            pen.polygon(points, 1)
        case "rectangle":
            pen.rectangle([*np.min(points, axis=0), *np.max(points, axis=0)], 1)
        case "circle":
            pen.circle(points[0], math.dist(*points), 1)
        case "line" | "linestrip":
            pen.line(points, 1, LINE_WIDTH)
        case "point":
            pen.circle(points[0], LINE_WIDTH / 2, 1)
        case "mask":  # A small PNG, whose top left corner is the first point.
            patch = Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=["PNG"])
            region.paste(patch.convert("L"), (int(points[0][0]), int(points[0][1])))
        case other:
            raise ValueError(f"a shape of the type {other!r} covers no region")
    return np.asarray(region) > 0


# COCO has one file for many images.


@dataclasses.dataclass(frozen=True)
class Coco:
    images: dict[str, dict[str, Any]]  # By id.
    annotations: dict[str, list[dict[str, Any]]]  # By their image's id.
    categories: dict[Any, dict[str, Any]]  # By id, in rising order.

    @staticmethod
    def of(path: str) -> "Coco":
        with _COCO_LOCK:  # Otherwise each reading thread would parse the file.
            return _read_coco(path, file_stamp(path))

    def file_names(self) -> dict[str, str]:
        """Returns each image's file name, by its id."""
        return {id: image["file_name"] for id, image in self.images.items()}

    def class_names(self) -> list[str]:
        """Leaves out a category that only groups others, as the first of Roboflow's does."""
        used = {each["category_id"] for group in self.annotations.values() for each in group}
        parents = {category.get("supercategory") for category in self.categories.values()}
        kept = [x for id, x in self.categories.items() if id in used or x["name"] not in parents]
        return [str(category["name"]) for category in kept]

    def has_shapes(self) -> bool:
        return any(each.get("segmentation") for x in self.annotations.values() for each in x)


_COCO_LOCK = threading.Lock()


@functools.lru_cache(maxsize=4)
def _read_coco(path: str, stamp: object) -> Coco:
    about = read_json(path)
    with _malformed_as_input_error(path):
        annotations = collections.defaultdict(list)
        for annotation in about["annotations"]:
            annotations[str(annotation["image_id"])].append(annotation)
        images = {str(x["id"]): x | {"file_name": str(x["file_name"])} for x in about["images"]}
        if len(images) < len(about["images"]):
            raise ValueError("two images have the same id")
        categories = sorted(about["categories"], key=lambda category: category["id"])
        return Coco(images, dict(annotations), {each["id"]: each for each in categories})


def _coco_regions(label: MaskLabel) -> tuple[Size, Regions]:
    """Small shapes lie on top of large ones. A crowd is a region of its class, like any other."""
    coco = Coco.of(label.files[0])
    image = coco.images[label.key]
    size = int(image["height"]), int(image["width"])

    def regions() -> Regions:
        from pycocotools import mask as run_lengths

        shapes = []
        for annotation in coco.annotations.get(label.key, ()):
            if encoded := _run_lengths(annotation.get("segmentation"), size):
                shapes.append((str(coco.categories[annotation["category_id"]]["name"]), encoded))
            elif annotation.get("bbox"):  # A box alone does not say which pixels are its class.
                box = run_lengths.frPyObjects(np.array([annotation["bbox"]], float), *size)
                yield NOT_LABELLED, run_lengths.decode(box[0]) > 0
        for name, encoded in sorted(shapes, key=lambda shape: -int(run_lengths.area(shape[1]))):
            yield name, run_lengths.decode(encoded) > 0

    return size, regions()


def _run_lengths(segmentation: Any, size: Size) -> dict[str, Any] | None:
    """Returns polygons, or run lengths of either kind, as COCO's compressed run lengths."""
    from pycocotools import mask as run_lengths

    if not segmentation:
        return None
    if isinstance(segmentation, list):
        polygons = [polygon for polygon in segmentation if len(polygon) >= 6]
        return run_lengths.merge(run_lengths.frPyObjects(polygons, *size)) if polygons else None
    if tuple(segmentation["size"]) != size:
        raise ValueError(f"a mask has the size {segmentation['size']}, and its image {list(size)}")
    if isinstance(segmentation["counts"], str):
        return segmentation
    if sum(segmentation["counts"]) != math.prod(size):
        raise ValueError("a mask's run lengths do not add up to its size")
    return run_lengths.frPyObjects(segmentation, *size)
