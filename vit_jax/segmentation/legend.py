"""The names of a source's classes, from its list of classes or from its polygons."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from vit_jax.data.examples import Examples
from vit_jax.datasets.sources.class_list import CLASS_LISTS, ListedClass, read_class_list
from vit_jax.datasets.sources.names import tidy_label
from vit_jax.messages import InputError
from vit_jax.segmentation.labels import MaskLabel
from vit_jax.segmentation.polygons import BACKGROUND, name_key, names_in, read_json

COLOUR = 1 << 24  # Marks a value as a colour, 0xRRGGBB, and not an index or a grey level.
CLASS_LIST = "class list"  # The column of `Examples` that has the path of the source's list.
# The names that Roboflow, labelme's converter and the Hugging Face Hub use come last.
LIST_NAMES = (*CLASS_LISTS, "_classes.csv", "class_names.txt", "id2label.json")

# Each line's name, and its value in the masks, which is None where the classes count from 0.
Legend = list[tuple[str, int | None]]


def class_list_among(paths: Iterable[str]) -> str:
    """Returns the list nearest the top, or "". Lists at one depth, as of each split, must agree."""

    def rank(path: str) -> tuple[int, int]:
        return path.count(os.sep), LIST_NAMES.index(os.path.basename(path))

    lists = sorted((path for path in paths if os.path.basename(path) in LIST_NAMES), key=rank)
    for other in lists[1:]:
        if rank(other) == rank(lists[0]) and read_legend(other) != read_legend(lists[0]):
            raise InputError(
                f"{lists[0]} and {other} list different classes. Make the masks agree, and put "
                "their one list at the top of the source."
            )
    return lists[0] if lists else ""


def legend_of(splits: Sequence[Examples]) -> Legend:
    """Returns the classes of the source that these examples are from. Polygons get a background."""
    file = next(iter(splits[0].columns.get(CLASS_LIST, ())), "")
    legend = read_legend(file) if file else []
    labels = [MaskLabel.parse(split.label(row)) for split in splits for row in range(len(split))]
    drawn = [label for label in labels if label.is_polygons]
    if not drawn:
        return legend
    legend = legend or [(name, None) for name in names_in(drawn)]
    if BACKGROUND not in [name_key(name) for name, _ in legend]:
        return [(BACKGROUND, None), *legend]
    return sorted(legend, key=lambda line: name_key(line[0]) != BACKGROUND)


def read_legend(file: str | Path) -> Legend:
    """Reads a list of classes. Lines with numbers or colours of their own may share a name."""
    file = Path(file)
    classes = _read_id2label(file) if file.suffix == ".json" else read_class_list(file)
    names = [entry.name for entry in classes.values()]
    count_from_zero = list(classes) == list(range(len(classes))) and len(set(names)) == len(names)
    legend: Legend = []
    for number, entry in classes.items():
        value = None if count_from_zero else number
        if entry.colour is not None:
            value = COLOUR | entry.colour
        if entry.number is None and entry.colour is None and entry.name in dict(legend):
            raise InputError(f"{file}, line {entry.line} repeats a name. Give each class its own.")
        if value is not None and value in [earlier for _, earlier in legend]:
            raise InputError(
                f"{file}, line {entry.line} repeats a colour. Give each class its own."
            )
        legend.append((entry.name, value))
    return legend


def _read_id2label(file: Path) -> dict[int, ListedClass]:
    names = read_json(str(file))
    if not (isinstance(names, dict) and all(number.isdecimal() for number in names)):
        raise InputError(f'{file} must give each number a name, as in {{"0": "background"}}.')
    numbers = sorted(names, key=int)
    return {int(n): ListedClass(1, tidy_label(str(names[n])), int(n)) for n in numbers}


def names_of(legend: Legend) -> list[str]:
    return list(dict.fromkeys(name for name, _ in legend))


def has_colours(legend: Legend) -> bool:
    return any(value is not None and value >= COLOUR for _, value in legend)
