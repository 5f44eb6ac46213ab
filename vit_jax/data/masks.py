"""Reads segmentation masks as people have them: indices, a palette, grey levels or colours."""

import collections
import csv
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from vit_jax.data.decoding import MAX_PIXELS, as_unreadable, formats, upright
from vit_jax.data.sources.names import tidy_label
from vit_jax.data.threads import on_all_cores
from vit_jax.files import read_lines
from vit_jax.messages import InputError, UnreadableImage, progress_bar

IGNORED = -1  # The index of a pixel that has no label.
COLOUR = 1 << 24  # Marks a value as a colour, 0xRRGGBB, and not an index or a grey level.
MAX_CLASSES = 255
MAX_UNNAMED_INDEX = 199  # Above it, values are more likely a blurred edge than classes.
LEVEL_GAP = 10  # Values that are all this far apart are grey levels, and not indices.
LEGEND_FILES = ("classes.txt", "classes.csv", "class_dict.csv", "labelmap.txt", "label_colors.txt")

Legend = list[tuple[str, int | None]]  # Each class's name, and its colour if it has one.


def read_legend(source: Path) -> Legend:
    """Reads the classes at a source's top. A line has a name, and perhaps 128,64,0 or #804000."""
    top = source if source.is_dir() else source.parent
    if not (file := next((top / x for x in LEGEND_FILES if (top / x).is_file()), None)):
        return []
    legend: Legend = []
    lines = list(map(tidy_label, _in_order(list(read_lines(file)))))
    has_colours = any(_name_and_colour(line)[1] for line in lines)
    for number, line in enumerate(lines, start=1):
        if has_colours and not line.strip(",; "):  # Without colours, a line's place is its meaning.
            continue
        if line.startswith("# ") or re.search(r"(?i)\br(ed)?\W+g(reen)?\W+b(lue)?\W*$", line):
            continue  # A comment, or a table's header.
        if not any(lines[number - 1 :]):
            break
        name, colour = _name_and_colour(line)
        if (
            not name
            or name in dict(legend)
            or (legend and (colour is None) != (legend[0][1] is None))
        ):
            raise InputError(
                f"{file}, line {number}: each line must name another class, and either all or none "
                "must give a colour, as in road 128,64,128."
            )
        if colour is not None and colour in dict(legend).values():
            raise InputError(f"{file}, line {number} repeats a colour. Give each class its own.")
        legend.append((name, colour))
    return legend


def _in_order(lines: list[str]) -> list[str]:
    """Rewrites a table whose headers include name, r, g and b as plain lines."""
    for delimiter in ",;\t":
        header, *rows = [*csv.reader(lines, delimiter=delimiter)] or [[]]
        names = [re.sub("^(r)ed$|^(g)reen$|^(b)lue$", r"\1\2\3", x.strip().lower()) for x in header]
        if {"name", *"rgb"} <= set(names):
            cells = (dict(zip(names, row, strict=False)) for row in rows)
            return ["# header", *(" ".join(x.get(n, "") for n in ("name", *"rgb")) for x in cells)]
    return lines


def _name_and_colour(line: str) -> tuple[str, int | None]:
    level, gap = r"(25[0-5]|2[0-4]\d|1?\d?\d)(?:\.0+)?", r'[\s,;"]+'
    triple = rf"(?:#([0-9a-fA-F]{{6}})|(?<![\w.]){level}{gap}{level}{gap}{level})(?![\w.])"
    found = re.search(rf"{triple}(?=\W*$)", line) or re.match(rf"\W*?{triple}", line)
    if not found:
        return line, None
    colour = int(found[1], 16) if found[1] else int.from_bytes(bytes(map(int, found.groups()[1:])))
    name = re.sub(r"\(\s*\)|\[\s*\]", "", line[: found.start()] + line[found.end() :])
    return name.strip(' ,;:="'), COLOUR | colour


def read_values(path: str, by_colour: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """Gives each pixel's value as it is stored and, if those index a palette, its colours."""
    try:
        with as_unreadable(path), open(path, "rb") as file:
            start = file.read(64)
            image: Image.Image = Image.open(file, formats=formats())
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            is_lossy = image.format in ("JPEG", "MPO", "AVIF", "HEIF") or b"VP8 " in start
            if is_lossy or "jpeg" in str(image.info.get("compression")):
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
    colours = colours[..., :3] * (colours[..., 3:] > 0)
    is_grey = not by_colour and (colours[..., :2] == colours[..., 1:]).all()
    return (colours[..., 0].astype(np.int32) if is_grey else _packed(colours)), None


def _packed(colours: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(colours.astype(np.int32), -1, 0)
    return COLOUR | red << 16 | green << 8 | blue


@dataclasses.dataclass(frozen=True)
class Survey:
    """What the training masks hold."""

    pixels: collections.Counter[int]  # By value.
    files: dict[int, str]  # The first that has each value.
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
    """Gives the classes' names, and the index for each value. `ignore` is `data.ignore_index`."""
    names, values = [name for name, _ in legend], sorted(survey.pixels.keys() - {ignore})
    if colours := [colour for _, colour in legend if colour is not None]:
        indices = dict(enumerate(range(len(names)))) | {x: n for n, x in enumerate(colours)}
        indices |= dict.fromkeys(colours[ignore : ignore + 1] if ignore >= 0 else (), IGNORED)
    elif values and values[-1] >= COLOUR:
        raise InputError(
            f"The mask {survey.files[values[-1]]} is in colour. Put a classes.txt at the top of "
            "the source, with a line such as `road 128,64,128` for each class."
        )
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
        indices = dict(enumerate(range(len(names))))
    indices |= {ignore: IGNORED} if ignore >= 0 else {}
    for value in survey.pixels.keys() - indices.keys():
        raise _unknown(survey.files[value], value, len(names))
    if not 2 <= len({indices[x] for x in survey.pixels} - {IGNORED}) <= len(names) <= MAX_CLASSES:
        raise InputError(f"The training masks must have from 2 to {MAX_CLASSES} classes.")
    return names, indices


def _are_levels(values: list[int], named: int) -> bool:
    """Says whether values such as 0, 128 and 255 stand for the classes in rising order."""
    if named and values == [*range(1, named + 1)]:
        return True
    fit_as_indices = named > len(values) and all(x < named or x == 255 for x in values)
    return len(values) > 1 and np.diff(values).min() >= LEVEL_GAP and not fit_as_indices


def read_mask(path: str, indices: dict[int, int], palette: dict[int, int]) -> np.ndarray:
    """Gives each pixel's class, or IGNORED."""
    values, colours = read_values(path, by_colour=max(indices) >= COLOUR)
    known = np.array(sorted(indices))
    places = np.searchsorted(known, values).clip(max=len(known) - 1)
    if len(unknown := values[known[places] != values]):
        raise _unknown(path, int(unknown[0]), max(indices.values()) + 1)
    if colours is not None:
        used = [value for value in np.unique(values).tolist() if value < len(colours)]
        if any(palette.get(value) not in (None, colours[value]) for value in used):
            raise InputError(
                f"The mask {path} has another palette than the other masks, so its indices may "
                "mean other classes. Give each class's colour in classes.txt."
            )
    return np.array([indices[x] for x in known], np.int16)[places]


def _unknown(path: str, value: int, count: int) -> InputError:
    shown = f"colour #{value ^ COLOUR:06x}" if value >= COLOUR else f"value {value}"
    hint = (
        ""
        if value >= COLOUR
        else f' If it means "no label", add --config.data.ignore_index={value}.'
    )
    return InputError(
        f"The mask {path} has the {shown}, which is none of the {count} classes.{hint} If it is a "
        "class, name it in classes.txt. If the mask was resized with blending, make it again."
    )


def has_colours(legend: Legend) -> bool:
    return any(value is not None and value >= COLOUR for _, value in legend)
