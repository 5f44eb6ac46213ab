"""Opens images with their masks: a folder in any layout, a table of paths, or parquet files."""

import collections
import dataclasses
import fnmatch
import os
import re
import shlex
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vit_jax import registry
from vit_jax.data.decoding import EXTENSIONS
from vit_jax.data.examples import UNSPLIT, Examples, Source
from vit_jax.datasets.sources.names import require_one_set_each
from vit_jax.datasets.sources.options import TableOptions
from vit_jax.messages import InputError, listed, say_once
from vit_jax.segmentation.alignment import aligned
from vit_jax.segmentation.labels import MaskLabel
from vit_jax.segmentation.legend import (
    CLASS_LIST,
    LIST_NAMES,
    class_list_among,
    has_colours,
    read_legend,
)
from vit_jax.segmentation.masks import read_mask
from vit_jax.segmentation.pairs import find_readings, preferred, sampled_pairs
from vit_jax.segmentation.patterns import Pattern, Reading
from vit_jax.segmentation.polygons import Coco, kind_of
from vit_jax.segmentation.splits import (
    SPLIT_WORD,
    File,
    files_below,
    split_and_rest,
    with_listed_splits,
)

Labels = dict[File, MaskLabel]  # By image.


def open_mask_folder(root: Path, kind: str, options: TableOptions) -> Source:
    """Opens a folder. Mask files are looked for first, then labelme's files, and then COCO's."""
    files = files_below(root)
    class_list = class_list_among(file.path for file in files)
    labels = _from_pairs(root, files, class_list, options) or _from_coco(root, files, options)
    if not labels:
        raise _no_masks(root, files, options)

    by_split = collections.defaultdict(list)
    for image in _with_one_kind_of_split(root, list(labels)):
        by_split[image.split].append(image)
    source = {split: Examples.of_files([x.path for x in each]) for split, each in by_split.items()}
    in_order = [labels[image] for images in by_split.values() for image in images]
    return _with_labels(source, in_order, class_list)


def open_mask_table(path: Path, kind: str, options: TableOptions) -> Source:
    """Opens parquet files that hold the masks, or a table with the columns `path` and `mask`."""
    if options.images or options.masks:
        raise InputError(
            f"data.images and data.masks are for a folder of files, and {path} has columns. Name "
            "those with data.path_column and data.label_column."
        )
    if path.is_dir() or path.suffix.lower() == ".parquet":
        from vit_jax.segmentation.parquet import open_parquet_masks

        source, labels = open_parquet_masks(path, options)
    else:
        source = registry.find(registry.FILE_SOURCES[path.suffix.lower()])(path, kind, options)
        rows = [(examples, row) for examples in source.values() for row in range(len(examples))]
        labels = [MaskLabel((x.label(row),), image=x.ids[row]) for x, row in rows]
    top = path if path.is_dir() else path.parent
    lists = [top / name for name in LIST_NAMES]
    class_list = class_list_among(str(file) for file in lists if file.is_file() and file != path)
    return _with_labels(source, labels, class_list)


def _with_labels(source: Source, labels: Sequence[MaskLabel], class_list: str) -> Source:
    """Gives the examples of all splits, in order, these labels."""
    texts = [label.text() for label in aligned(labels)]
    names, numbers = np.unique(np.array(texts, object), return_inverse=True)
    class_names = names.tolist()
    labelled = {}
    start = 0
    for split, examples in source.items():
        own = numbers[start : start + len(examples)].astype(np.int32)
        examples = dataclasses.replace(examples, labels=own, class_names=class_names, dense=True)
        labelled[split] = examples.with_columns({CLASS_LIST: np.full(len(own), class_list, object)})
        start += len(own)
    return labelled


def _with_one_kind_of_split(root: Path, images: list[File]) -> list[File]:
    """Checks that either all of the images have a split or none has, and that no two tests mix."""
    require_one_set_each(root, {x.split_folder: x.split for x in images if x.split_folder})
    named = [image for image in images if image.split != UNSPLIT]
    others = [image.path for image in images if image.split == UNSPLIT]
    if not (named and others):
        return images
    if {image.split for image in named} >= {"train"} and len({x.split for x in named}) > 1:
        say_once(f"Warning: leaving out these images, which are in no split:{listed(others, 3)}")
        return named
    raise InputError(
        f"{named[0].path} is in a folder that names the split {named[0].split}, and {others[0]} is "
        "in none. Put every image below train, val or test. If that folder is not a split, rename "
        "it."
    )


def _no_masks(root: Path, files: list[File], options: TableOptions) -> InputError:
    if options.images or options.masks:
        given = {"data.images": options.images, "data.masks": options.masks}
        keys = " and ".join(f"{key}={pattern}" for key, pattern in given.items() if pattern)
        examples = {(file.folders, file.extension): file.path for file in files}
        return InputError(
            f"With {keys}, no image in {root} has a mask. The * must stand for the part of the "
            f"name that an image shares with its mask. There are files such as:"
            f"{listed(examples.values(), 6)}"
        )
    return InputError(
        f"{root} has no images with masks. An image and its mask share a stem, as images/7.jpg and "
        "masks/7.png or 7_mask.png do. Polygons are read from labelme's and COCO's JSON, but "
        "bounding boxes cannot serve as masks. For other names, give patterns such as "
        "--config.data.images='scans/scan*.jpg' --config.data.masks='drawn/outline*.png', or a "
        "table with the columns path and mask."
    )


def _ambiguous(root: Path, choices: Sequence[dict[str, str]]) -> InputError:
    """Makes the error that offers the keys for each way to read a folder."""
    lines = [
        " ".join(f"--config.data.{key}={shlex.quote(pattern)}" for key, pattern in keys.items())
        for keys in choices
    ]
    return InputError(
        f"{root} can be read in {len(choices)} ways. Look at the files, and add the line that has "
        f"the images and the masks that you want:{listed(sorted(lines))}\nFor evaluate and report, "
        "the flags are --images and --masks."
    )


# A file for each image: a mask, or labelme's JSON.


def _from_pairs(root: Path, files: list[File], class_list: str, options: TableOptions) -> Labels:
    images = Pattern.parse(options.images) if options.images else None
    masks = Pattern.parse(options.masks) if options.masks else None
    candidates = [file for file in files if file.extension in EXTENSIONS]
    readings = find_readings(candidates, images, masks)
    if not readings:
        drawn = [x for x in files if x.extension == ".json" and kind_of(x.path) == "labelme"]
        readings = find_readings(candidates + drawn, images, masks) if drawn else []
    readings = preferred(readings, lambda reading: _has_listed_colours(reading, class_list))
    if len(readings) > 1:
        keys = ("images", "masks")
        raise _ambiguous(root, [dict(zip(keys, x.patterns(), strict=True)) for x in readings])
    if not readings:
        return {}

    (reading,) = readings
    for one, other in reading.twins:
        raise InputError(f"{one.path} and {other.path} have the same stem. Remove one of them.")
    say_once("Reading the images {}, with the masks {}.".format(*reading.patterns()))
    masks_of = {image.path: each for image, each in reading.pairs.items()}
    paired = [_in_masks_split(image, each[0]) for image, each in reading.pairs.items()]
    kept = with_listed_splits([*paired, *_lacking_masks(reading)], files)
    _check_unpaired(reading, kept, set(masks_of))
    return {
        image: MaskLabel(tuple(mask.path for mask in masks_of[image.path]), image=image.path)
        for image in kept
        if image.path in masks_of
    }


def _in_masks_split(image: File, mask: File) -> File:
    return dataclasses.replace(image, split=mask.split) if image.split == UNSPLIT else image


def _has_listed_colours(reading: Reading, class_list: str) -> bool:
    """Says whether a sample of the masks has only the colours of the list of classes."""
    legend = read_legend(class_list) if class_list else []
    if not has_colours(legend) or reading.masks.extension == ".json":
        return False
    known = [*range(len(legend)), 255, *(colour for _, colour in legend if colour)]
    labels = [MaskLabel((mask.path,)) for _, mask in sampled_pairs(reading)]
    return all(np.isin(read_mask(label, by_colour=True).values, known).all() for label in labels)


def _lacking_masks(reading: Reading) -> list[File]:
    """Returns the images without a mask, but for further files of an image, such as `7_depth`."""
    paired = {os.path.splitext(image.path)[0] for image in reading.pairs}
    shares_folder = not (reading.images.folders or reading.masks.folders)

    def belongs_to_a_pair(file: File) -> bool:
        stem = os.path.splitext(file.path)[0]
        return any(stem[: gap.start()] in paired for gap in re.finditer(r"[-_. ]\d*[^\W\d]", stem))

    return [x for x in reading.bare_images if not (shares_folder and belongs_to_a_pair(x))]


def _check_unpaired(reading: Reading, images: list[File], paired: set[str]) -> None:
    """Refuses an image that should have a mask, and says which other files are left out."""
    labelled = [image for image in images if image.path in paired]
    splits = {image.split for image in labelled}
    folders = {os.path.dirname(image.path) for image in labelled}

    def should_have_mask(image: File) -> bool:
        if reading.masks.extension == ".json":  # labelme saves nothing for an image not yet drawn.
            return False
        is_among_images = bool(reading.images.folders) or os.path.dirname(image.path) in folders
        return is_among_images and (image.split in splits or image.split == "train")

    bare = [image for image in images if image.path not in paired]
    if missing := [image.path for image in bare if should_have_mask(image)]:
        raise InputError(
            f"These images have no mask among {reading.patterns()[1]}:{listed(missing, 10)}\n"
            "Add their masks, or remove them. An image with nothing to find needs a blank mask."
        )
    if bare:
        paths = [image.path for image in bare]
        say_once(f"Leaving out {len(bare):,} image(s) that have no mask:{listed(paths, 3)}")
    if spare := [mask.path for mask in reading.spare_masks]:
        say_once(f"Warning: leaving out these masks, which have no image:{listed(spare, 5)}")


# COCO's JSON, which names its images.


def _from_coco(root: Path, files: list[File], options: TableOptions) -> Labels:
    sets = collections.defaultdict(list)  # By their path, with a * for the split.
    for file in files:
        path = Path(file.path).relative_to(root).as_posix()
        is_wanted = not options.masks or fnmatch.fnmatch(f"/{path}", f"*/{options.masks}")
        is_coco = file.extension == ".json" and is_wanted and kind_of(file.path) == "coco"
        if is_coco and Coco.of(file.path).has_shapes():
            folders = [x for x in path.split("/") if split_and_rest(x)[1]]
            sets[SPLIT_WORD.sub("*", "/".join(folders))].append(file)
    if len(sets) > 1 and not options.masks:
        raise _ambiguous(root, [{"masks": pattern} for pattern in sets])

    pattern = Pattern.parse(options.images or "*")
    by_name = collections.defaultdict(list)
    for file in filter(pattern.match, files):
        by_name[_slashed(file.path).rpartition("/")[2]].append(file)
    labels: Labels = {}
    for file in (file for each in sets.values() for file in each):
        say_once(f"Reading the shapes of {file.path}.")
        named = split_and_rest(Path(file.path).stem)[0]
        split = file.split if named == UNSPLIT else named
        for id, name in Coco.of(file.path).file_names().items():
            image = _coco_image(file, split, _slashed(name), by_name)
            if split != UNSPLIT:
                image = dataclasses.replace(image, split=split, split_folder=file.split_folder)
            label = MaskLabel((file.path,), id, image=image.path)
            if labels.setdefault(image, label) != label:
                raise InputError(f"{label} and {labels[image]} are both masks of {name}. Keep one.")
    if any(image.split != UNSPLIT for image in labels):
        return labels
    by_path = {image.path: label for image, label in labels.items()}
    return {image: by_path[image.path] for image in with_listed_splits(list(labels), files)}


def _coco_image(file: File, split: str, name: str, by_name: dict[str, list[File]]) -> File:
    """Finds the image that a COCO file names. The name may have folders that are not here."""
    folder = os.path.dirname(file.path) + os.sep
    found = by_name.get(name.rpartition("/")[2], [])
    found = preferred(found, lambda image: _slashed(image.path).endswith(f"/{name}"))
    found = preferred(found, lambda image: image.split == split)
    found = preferred(found, lambda image: image.path.startswith(folder))
    if not found:
        raise InputError(
            f"{file.path} names the image {name}, which is not in the source. Export the images "
            "too, or name a folder that holds both as the source."
        )
    if len(found) > 1:
        raise InputError(
            f"{file.path} names {name}, which may be {found[0].path} or {found[1].path}. Give the "
            "images' folder, as in --config.data.images='FOLDER/*'."
        )
    return found[0]


def _slashed(path: str) -> str:
    return unicodedata.normalize("NFC", path).replace("\\", "/")
