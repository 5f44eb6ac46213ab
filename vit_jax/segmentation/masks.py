"""Reads segmentation masks as people have them: indices, a palette, grey levels or colours."""

import collections
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from vit_jax.data.decoding import as_unreadable, formats
from vit_jax.data.examples import NO_LABEL
from vit_jax.data.rgb import MAX_PIXELS, upright
from vit_jax.data.threads import on_all_cores
from vit_jax.messages import InputError, UnreadableImage, progress_bar

IGNORED = NO_LABEL  # The index of a pixel that has no label.
COLOUR = 1 << 24  # Marks a value as a colour, 0xRRGGBB, and not an index or a grey level.
MAX_CLASSES = 255
MAX_UNNAMED_INDEX = 199  # Higher values are more likely a blurred edge than classes.
LEVEL_GAP = 10  # Values that are all this far apart are grey levels, and not indices.

# Each class's name, and its value in the masks, which is None where the classes count from 0.
Legend = list[tuple[str, int | None]]


def read_legend(source: Path) -> Legend:
    """Reads the list of classes at a source's top, if there is one."""
    from vit_jax.datasets.sources.class_list import class_list_of, read_class_list

    file = class_list_of(source)
    classes = read_class_list(file) if file else {}
    count_from_zero = list(classes) == list(range(len(classes)))
    legend: Legend = []
    for number, entry in classes.items():
        value = None if count_from_zero else number
        if entry.colour is not None:
            value = COLOUR | entry.colour
        if entry.name in dict(legend):
            raise InputError(f"{file}, line {entry.line} repeats a name. Give each class its own.")
        if value is not None and value in dict(legend).values():
            raise InputError(
                f"{file}, line {entry.line} repeats a colour. Give each class its own."
            )
        legend.append((entry.name, value))
    return legend


def has_colours(legend: Legend) -> bool:
    return any(value is not None and value >= COLOUR for _, value in legend)


def read_values(path: str, by_colour: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns each pixel's value as it is stored and, if those index a palette, its colours."""
    try:
        with as_unreadable(path), open(path, "rb") as file:
            start = file.read(64)
            image: Image.Image = Image.open(file, formats=formats())
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            is_lossy_webp = b"VP8 " in start
            is_lossy_tiff = "jpeg" in str(image.info.get("compression"))
            if image.format in ("JPEG", "MPO", "AVIF", "HEIF") or is_lossy_webp or is_lossy_tiff:
                raise UnreadableImage("it is saved with loss, which blurs its classes; use PNG")
            image = upright(image)
    except UnreadableImage as error:
        raise InputError(f"The mask {path} cannot be used: {error}.") from error
    if image.mode == "P" and not by_colour:
        palette = np.reshape(image.getpalette() or (), (-1, 3))
        if np.ptp(palette, axis=1).any():  # A palette of greys is an optimised grey image.
            return np.asarray(image, np.int32), _packed(palette)
    if image.mode in ("L", "I", "F") or image.mode.startswith("I;"):
        values = np.asarray(image)
        if not (values == np.round(values)).all() or not 0 <= values.min() <= values.max() < 2**16:
            raise InputError(f"The mask {path} must hold whole numbers from 0 to 65,535.")
        return values.astype(np.int32), None
    colours = np.array(image.convert("RGBA"))
    colours = colours[..., :3] * (colours[..., 3:] > 0)  # A transparent pixel is black.
    is_grey = not by_colour and (colours[..., :2] == colours[..., 1:]).all()
    return (colours[..., 0].astype(np.int32) if is_grey else _packed(colours)), None


def _packed(colours: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(colours.astype(np.int32), -1, 0)
    return COLOUR | red << 16 | green << 8 | blue


@dataclasses.dataclass(frozen=True)
class Survey:
    """What the training masks hold."""

    pixels: collections.Counter[int]  # How many pixels have each value.
    files: dict[int, str]  # The first mask that has each value.
    sizes: np.ndarray  # [masks, 2]: their rows and columns.
    palette: dict[int, int]  # Each index's colour, if the masks have a palette.

    @classmethod
    def of(cls, paths: Sequence[str], by_colour: bool) -> Self:
        def look(path: str) -> tuple[np.ndarray, np.ndarray, tuple[int, ...], np.ndarray | None]:
            values, palette = read_values(path, by_colour)
            return *np.unique(values, return_counts=True), values.shape, palette

        survey = cls(collections.Counter(), {}, np.zeros((len(paths), 2), int), {})
        options = {"total": len(paths), "desc": "Reading masks", "leave": False, "delay": 1}
        for row, found in enumerate(progress_bar(on_all_cores(look, paths), **options)):
            values, counts, survey.sizes[row], palette = found
            for value, count in zip(values.tolist(), counts.tolist(), strict=True):
                survey.pixels[value] += count
                survey.files.setdefault(value, paths[row])
                if palette is not None and value < len(palette):
                    survey.palette.setdefault(value, int(palette[value]))
        return survey


def classes_of(survey: Survey, legend: Legend, ignore: int) -> tuple[list[str], dict[int, int]]:
    """Returns the classes' names, and the index for each value. `ignore` is `data.ignore_index`."""
    names = [name for name, _ in legend]
    values = sorted(survey.pixels.keys() - {ignore})
    given = [value for _, value in legend if value is not None]
    if has_colours(legend):
        indices = {index: index for index in range(len(names))}
        indices |= {colour: index for index, colour in enumerate(given)}
        if 0 <= ignore < len(given):
            indices[given[ignore]] = IGNORED
    elif values and values[-1] >= COLOUR:
        raise InputError(
            f"The mask {survey.files[values[-1]]} is in colour. Put a classes.txt at the top of "
            "the source, with a line such as `road 128,64,128` for each class."
        )
    elif given:
        indices = {255: IGNORED} | {value: index for index, value in enumerate(given)}
    elif _are_levels(values, len(names)):
        indices = {value: number for number, value in enumerate(values)}
        if names and len(names) != len(values):
            rarest = min(values, key=survey.pixels.__getitem__)
            raise InputError(
                f"The masks have the grey levels {values}, and {len(names)} classes are named. The "
                f"rarest level is in {survey.files[rarest]}. Name each, or set data.ignore_index."
            )
        names = names or list(map(str, values))
    else:
        ignore = 255 if ignore < 0 else ignore
        count = max((x + 1 for x in values if x != ignore and x <= MAX_UNNAMED_INDEX), default=0)
        names = names or list(map(str, range(count)))
        indices = {index: index for index in range(len(names))}
    if ignore >= 0:
        indices[ignore] = IGNORED
    for value in survey.pixels.keys() - indices.keys():
        raise _unknown(survey.files[value], value, len(names))
    present = {indices[value] for value in survey.pixels} - {IGNORED}
    if len(present) < 2 or len(names) > MAX_CLASSES:
        raise InputError(f"The training masks must have from 2 to {MAX_CLASSES} classes.")
    return names, indices


def _are_levels(values: list[int], named: int) -> bool:
    """Says whether values such as 0, 128 and 255 stand for the classes in rising order."""
    if named and values == [*range(1, named + 1)]:
        return True
    fit_as_indices = named > len(values) and all(x < named or x == 255 for x in values)
    return len(values) > 1 and np.diff(values).min() >= LEVEL_GAP and not fit_as_indices


def read_mask(path: str, indices: dict[int, int], palette: dict[int, int]) -> np.ndarray:
    """Returns each pixel's class, or IGNORED."""
    values, colours = read_values(path, by_colour=max(indices) >= COLOUR)
    known = np.array(sorted(indices))
    positions = np.searchsorted(known, values).clip(max=len(known) - 1)
    if len(unknown := values[known[positions] != values]):
        raise _unknown(path, int(unknown[0]), max(indices.values()) + 1)
    if colours is not None:
        used = [value for value in np.unique(values).tolist() if value < len(colours)]
        if any(palette.get(value) not in (None, colours[value]) for value in used):
            raise InputError(
                f"The mask {path} has another palette than the other masks, so its indices may "
                "mean other classes. Give each class's colour in classes.txt."
            )
    return np.array([indices[x] for x in known], np.int16)[positions]


def _unknown(path: str, value: int, count: int) -> InputError:
    """Makes the error for a value in a mask that stands for no class."""
    if value >= COLOUR:
        shown = f"colour #{value ^ COLOUR:06x}"
        hint = ""
    else:
        shown = f"value {value}"
        hint = f' If it means "no label", add --config.data.ignore_index={value}.'
    return InputError(
        f"The mask {path} has the {shown}, which is none of the {count} classes.{hint} If it is a "
        "class, name it in classes.txt. If the mask was resized with blending, make it again."
    )
