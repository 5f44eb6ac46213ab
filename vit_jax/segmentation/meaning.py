"""What the values in a source's masks mean: the class of each, or that it has no label."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np

from vit_jax.data.threads import on_all_cores
from vit_jax.messages import InputError, listed, printable, progress_bar
from vit_jax.segmentation.labels import MaskLabel
from vit_jax.segmentation.legend import COLOUR, Legend, has_colours, names_of
from vit_jax.segmentation.masks import IGNORED, Mask, lossy_mask, read_mask
from vit_jax.segmentation.soft_edges import (
    MIDDLE,
    WHITE,
    are_soft,
    cut_at_the_middle,
    has_grey_region,
    may_be_soft,
)

VOID = 255  # Among indices, this value means "no label".
MAX_UNNAMED_INDEX = 199  # Higher values are more likely a blurred edge than classes.
LEVEL_GAP = 10  # Values that are all this far apart are grey levels, and not indices.
MAX_ROWS_SHOWN = 40


@dataclasses.dataclass
class Survey:
    """What some masks hold."""

    pixels: collections.Counter[int]  # How many pixels have each value, or are IGNORED.
    files: dict[int, str]  # The first mask that has each value.
    sizes: np.ndarray  # [masks, 2]: their rows and columns.
    palette: dict[int, int]  # Each index's colour, if the masks have a palette.
    nodata: int | None = None  # The value that the masks declare as missing.
    has_1_beside_255: bool = False  # Whether any one mask has both values.
    are_polygons: bool = False
    are_soft: bool = False  # If so, the values are those after the cut at the middle.

    @classmethod
    def of(cls, labels: Sequence[str], legend: Legend) -> Self:
        parsed = list(map(MaskLabel.parse, labels))

        def read(label: MaskLabel) -> Mask:
            return read_mask(label, has_colours(legend), names_of(legend))

        def count(label: MaskLabel) -> tuple[Mask, dict[int, int]]:
            mask = read(label)
            values, counts = np.unique(mask.values, return_counts=True)
            return mask, dict(zip(values.tolist(), counts.tolist(), strict=True))

        survey = cls(collections.Counter(), {}, np.zeros((len(labels), 2), int), {})
        survey.are_polygons = all(label.is_polygons for label in parsed)
        lossy = []
        options = {"total": len(labels), "desc": "Reading masks", "leave": False, "delay": 1}
        counted = progress_bar(on_all_cores(count, parsed, ahead=4), **options)
        for row, (mask, pixels) in enumerate(counted):
            survey._add(str(parsed[row]), mask, pixels)
            survey.sizes[row] = mask.values.shape
            if mask.is_lossy:
                lossy.append(parsed[row])

        if len(names_of(legend)) <= 2 and may_be_soft(survey.values, bool(lossy)):
            survey.are_soft = are_soft(on_all_cores(read, parsed, ahead=4))
        if survey.are_soft:
            survey._cut_at_the_middle()
        if lossy and not (survey.are_soft and WHITE in survey.pixels):
            raise lossy_mask(lossy[0])
        return survey

    @property
    def values(self) -> list[int]:
        return sorted(self.pixels.keys() - {IGNORED})

    def _add(self, name: str, mask: Mask, pixels: dict[int, int]) -> None:
        self.pixels.update(pixels)
        self.has_1_beside_255 |= 1 in pixels and 255 in pixels
        if mask.nodata is not None:
            self.nodata = mask.nodata
        for value in pixels:
            self.files.setdefault(value, name)
            if mask.palette is not None and 0 <= value < len(mask.palette):
                self.palette.setdefault(value, int(mask.palette[value]))

    def _cut_at_the_middle(self) -> None:
        for value in self.values:
            side = WHITE if value >= MIDDLE else 0
            count = self.pixels.pop(value)
            self.pixels[side] += count
            self.files.setdefault(side, self.files[value])


@dataclasses.dataclass(frozen=True)
class Meaning:
    """How to turn a source's masks into classes."""

    names: list[str]
    indices: dict[int, int]  # For each value, an index into `names` or IGNORED.
    palette: dict[int, int]  # The colour that each index of a palette must have.
    shape_names: list[str]  # The class that each value of a drawn shape stands for.
    are_soft: bool

    @classmethod
    def of(cls, survey: Survey, legend: Legend, ignore: int) -> Self:
        """`ignore` is `data.ignore_index`. Raises where the values could mean several things."""
        if ignore < 0 and _nodata_is_no_class(survey, legend):
            ignore = survey.nodata or 0
        names, indices = _classes(survey, legend, ignore)
        if ignore >= 0:
            indices[ignore] = IGNORED
        if unknown := [value for value in survey.values if value not in indices]:
            raise _unknown_in_survey(survey, unknown, names, legend)
        if ignore < 0:
            require_one_mark(survey, names, indices)
        return cls(names, indices, survey.palette, names_of(legend), survey.are_soft)

    def classes(self, text: str) -> np.ndarray:
        """Returns each pixel's class, or IGNORED, for an image's label."""
        label = MaskLabel.parse(text)
        mask = read_mask(label, max(self.indices) >= COLOUR, self.shape_names)
        self._require_same_palette(label, mask)
        indices = self.indices | {IGNORED: IGNORED}
        values = mask.values
        if self._is_soft(mask):
            values = cut_at_the_middle(values)
        elif mask.is_lossy:
            raise lossy_mask(label)
        known = np.array(sorted(indices))
        positions = np.searchsorted(known, values).clip(max=len(known) - 1)
        if len(unknown := np.unique(values[known[positions] != values])):
            raise _unknown(str(label), unknown.tolist(), self.names, self.indices)
        return np.array([indices[value] for value in known], np.int16)[positions]

    def table(self, survey: Survey) -> str:
        """Lists each value with its fraction of the pixels, and its class."""
        rows = []
        for value in (*survey.values, *survey.pixels.keys() & {IGNORED}):
            index = self.indices.get(value, IGNORED)
            name = "(no label: not trained on, and not scored)"
            if index != IGNORED:
                name = self.names[index]
            shown = _shown(value)
            if self.are_soft and value in (0, WHITE):
                shown = f"{MIDDLE}-{WHITE}" if value else f"0-{MIDDLE - 1}"
            rows.append(f"{shown:>7} {survey.pixels[value] / survey.pixels.total():8.2%}  {name}")
        header = f"{'value':>7} {'pixels':>8}  class"
        return f"The training masks hold:{listed([header, *rows], MAX_ROWS_SHOWN + 1)}"

    def _is_soft(self, mask: Mask) -> bool:
        if self.are_soft:
            return not has_grey_region(mask)
        # Held-out masks may have soft edges where the training masks have none.
        labelled = {value for value, index in self.indices.items() if index != IGNORED}
        if labelled != {0, WHITE} or len(self.indices) > 2:
            return False
        return may_be_soft(np.unique(mask.values).tolist(), mask.is_lossy) and are_soft([mask])

    def _require_same_palette(self, label: MaskLabel, mask: Mask) -> None:
        if mask.palette is None:
            return
        used = [x for x in np.unique(mask.values).tolist() if 0 <= x < len(mask.palette)]
        if any(self.palette.get(value) not in (None, mask.palette[value]) for value in used):
            raise InputError(
                f"The mask {label} has another palette than the other masks, so its indices may "
                "mean other classes. Give each class's colour in classes.txt."
            )


def _classes(survey: Survey, legend: Legend, ignore: int) -> tuple[list[str], dict[int, int]]:
    """Returns the classes' names, and the index for each value."""
    names = names_of(legend)
    values = [value for value in survey.values if value != ignore]
    given = {value: names.index(name) for name, value in legend if value is not None}
    from_zero = {index: index for index in range(len(names))}
    if survey.are_polygons:
        return names, from_zero
    if has_colours(legend):
        colours = {value: IGNORED if index == ignore else index for value, index in given.items()}
        if survey.are_soft:
            sides = {0: COLOUR, WHITE: COLOUR | 0xFFFFFF}
            return names, colours | {x: colours[c] for x, c in sides.items() if c in colours}
        return names, {VOID: IGNORED} | from_zero | colours
    if values and values[-1] >= COLOUR:
        raise InputError(
            f"The mask {survey.files[values[-1]]} is in colour. Put a classes.txt at the top of "
            "the source, with a line such as `road 128,64,128` or `road #804080` for each class. "
            f"The masks have:{_fractions(survey)}"
        )
    if given:
        return names, {VOID: IGNORED} | given

    indices = [value for value in values if value != VOID]
    if names and indices and indices[0] >= 1 and indices[-1] == len(names):
        return names, {VOID: IGNORED} | {index + 1: index for index in from_zero}
    if levels := _levels(survey, values, len(names)):
        if names and len(names) != len(levels):
            rarest = min(levels, key=survey.pixels.__getitem__)
            raise InputError(
                f"The masks have the grey levels {levels}, and {len(names)} classes are named. The "
                f"rarest level is in {survey.files[rarest]}. Name each level in the list of "
                f'classes, as in `{levels[-1]},NAME`, or give the one that means "no label" '
                "as data.ignore_index."
            )
        void = {VOID: IGNORED} if survey.palette else {}
        return names or list(map(str, levels)), void | {x: n for n, x in enumerate(levels)}
    count = max((value + 1 for value in indices if value <= MAX_UNNAMED_INDEX), default=0)
    names = names or list(map(str, range(count)))
    return names, {VOID: IGNORED} | {index: index for index in range(len(names))}


def _levels(survey: Survey, values: list[int], named: int) -> list[int]:
    """Returns the values if, like 0, 128 and 255, they stand for the classes in rising order."""
    if survey.palette and len(values) > 2:
        values = [value for value in values if value != VOID]
    # A palette's indices are indices, unless there is just one name for each of them.
    if survey.palette and VOID not in values and named != len(values):
        return []
    fit_as_indices = named > len(values) and all(x < named or x == VOID for x in values)
    are_far_apart = len(values) > 1 and np.diff(values).min() >= LEVEL_GAP
    return values if are_far_apart and not fit_as_indices else []


def _nodata_is_no_class(survey: Survey, legend: Legend) -> bool:
    """Says whether to trust a GeoTIFF's missing value. Tools also declare the background so."""
    if survey.nodata is None or len(set(survey.values) - {survey.nodata}) < 2:
        return False
    if any(value is not None for _, value in legend):
        return survey.nodata not in [value for _, value in legend]
    counts_from_one = survey.nodata == 0 and len(legend) in survey.pixels
    return survey.nodata >= len(legend) or counts_from_one


# Refusals. Each says what would follow from its advice, since the wrong one shifts every name.


def require_one_mark(survey: Survey, names: list[str], indices: dict[int, int]) -> None:
    """Refuses masks of which some may mark an object by 1, and others by 255."""
    is_in_doubt = VOID in survey.values and set(survey.values) <= {0, 1, VOID}
    is_void = indices.get(VOID) == IGNORED and survey.nodata != VOID and not survey.palette
    if is_in_doubt and is_void and len(names) == 2 and not survey.has_1_beside_255:
        background, thing = ("background", "object") if names == ["0", "1"] else names
        lines = [f"0,{background}", f"1,{thing}", f"255,{thing}"]
        raise InputError(
            f"Some masks have 255 and no 1, such as {survey.files[VOID]}, and none has both. If "
            "both values mark the object, make these the lines of a classes.txt at the top of the "
            f'source:{listed(lines)}\nIf 255 means "no label", train with it as data.ignore_index.'
        )


def _unknown_in_survey(
    survey: Survey, unknown: list[int], names: list[str], legend: Legend
) -> InputError:
    last = len(names)
    is_numbered = any(value is not None for _, value in legend)
    if unknown != [last] or is_numbered or not legend:
        return _unknown(survey.files[unknown[0]], unknown, names, {})
    first = printable(names[0])
    conditions = {
        0: f'If 0 means "no label" and 1 is {first}',
        last: f'If {last} means "no label" and 0 is {first}',
    }
    rarer, commoner = sorted(conditions, key=survey.pixels.__getitem__)
    advice = [
        f"{conditions[rarer]}, add --config.data.ignore_index={rarer}.",
        f"{conditions[commoner]}, give that key the value {commoner}.",
    ]
    is_background = 2 * survey.pixels[0] > survey.pixels.total()
    advice.insert(
        0 if is_background else 2,
        f"If 0 is a class such as the background, and 1 is {first}, name 0 at the top of the list.",
    )
    return InputError(
        f"The masks have values from 0 to {last}, as in {survey.files[last]}, and only {last} "
        f"classes are named. They have:{_fractions(survey)}\n" + "\n".join(advice)
    )


def _unknown(name: str, values: list[int], names: list[str], indices: dict[int, int]) -> InputError:
    """Makes the error for the values in a mask that stand for no class."""
    value = values[0]
    kind = "colour" if value >= COLOUR else "value"
    advice = f"If it is a class, add a line such as `{value},NAME` to a numbered classes.txt."
    if kind == "colour":
        advice = (
            f'Add a line such as `NAME {_shown(value)}` to the list of classes. If it means "no '
            "label\", also give that line's index, counted from 0, as data.ignore_index."
        )
    if len(values) > 1:
        advice = (
            f"There are {len(values):,} such {kind}s. If the masks were resized with blending, "
            "make them again with the nearest pixel. Otherwise give each a line in classes.txt."
        )
    elif value == len(names) and indices.get(0) == 0:
        advice += f" If the names count from 1, number them so, as in `1,{printable(names[0])}`."
    elif kind == "value" and not (value == 1 and indices.get(WHITE, IGNORED) != IGNORED):
        advice += f' If it means "no label", add --config.data.ignore_index={value}.'
    return InputError(
        f"The mask {name} has the {kind} {_shown(value)}, which is none of the {len(names)} "
        f"classes. {advice}"
    )


def _fractions(survey: Survey) -> str:
    total = survey.pixels.total()
    return listed(f"{_shown(x):>7} {survey.pixels[x] / total:8.2%}" for x in survey.values)


def _shown(value: int) -> str:
    if value == IGNORED:
        return "none"
    return f"#{value ^ COLOUR:06x}" if value >= COLOUR else str(value)
