"""Refuses labels that look like something else: slips, numbers, tags, masks or splits."""

import collections
import re
import unicodedata
from typing import NoReturn

import numpy as np

from vit_jax.data.examples import Examples
from vit_jax.datasets.sources.names import (
    JOINERS,
    MISSING_LABEL,
    folders_below_class,
    plain,
    tidy_label,
)
from vit_jax.messages import InputError, listed

MAX_NUMBERED_CLASSES = 10  # So few numbers are taken for classes, as the digits are.
_BLANKS = "\u034f\u115f\u1160\u2800\u3164\ufe00-\ufe0f\uffa0"  # Letters and marks with no shape.
_MASKS = re.compile(r"(?i)(annotation|label|trimap|segmentation\w*|ground.?truth|gt)s?|\w*masks?")
_IMAGES = re.compile(r"(?i)(jpeg|raw)?.?(image|img|photo|frame)s?")
# Headers of columns, as `plain` gives them.
_MEASURE = re.compile(
    r"(patient|bone|real)?(age|weight|height|length|price|count)(in)?(years?|months?|days?|kg|cm)?"
    r"|years?|months|days"
)
_CLASS = re.compile(r".*(class|categor|species|breed).*|.*(id|idx|index)")
_ANY_LABEL = re.compile(r".*label.*|targets?|cls|y|")


def check_classes(examples: Examples) -> None:
    """Checks that a classifier's labels look like classes."""
    names = [name for name in examples.class_names if name]
    check_spelling(names)
    if several := [name for name in names if re.search(r"[;|]", name)]:
        _refuse(
            f"these labels look like several tags. Use --config=multi_label:{listed(several, 5)}"
        )
    if all(re.fullmatch(r"-?(0|[1-9]\d*)([.,]\d+)?", name) for name in names):
        _check_numbers(examples)
    _check_masks(names)
    if examples.are_files:
        _check_inner_folders(examples, names)


def _check_numbers(examples: Examples) -> None:
    """Refuses numbers that may be measured, such as ages, or that may mean "no label"."""
    counts = np.bincount(examples.labels[examples.labels >= 0], minlength=len(examples.class_names))
    count_of = {
        float(name.replace(",", ".")): count
        for name, count in zip(examples.class_names, counts, strict=True)
        if name
    }
    values = sorted(count_of)
    header = plain(examples.label_column)
    if len(values) > MAX_NUMBERED_CLASSES:
        are_measured = not _are_class_numbers(
            values, np.array([*map(count_of.get, values)]), header
        )
    else:
        are_measured = len(values) > 2 and bool(_MEASURE.fullmatch(header))
    if are_measured:
        _refuse(f"the {len(values)} classes look like measured numbers. Use --config=regression.")
    if values[:2] == [-1, 0]:
        _refuse(
            "-1 may mean a missing label. Leave those blank, or name the classes in classes.txt."
        )


def _are_class_numbers(values: list[float], counts: np.ndarray, header: str) -> bool:
    """Says whether many numbers are classes. Ages also count from 0 or 1, so that is not enough."""
    are_counted = values[0] in (0, 1) and values[-1] < 1.2 * len(values)
    if not are_counted or not all(map(float.is_integer, values)) or np.median(counts) < 5:
        return False
    if _CLASS.fullmatch(header):
        return True
    if not _ANY_LABEL.fullmatch(header):
        return False
    # A packaged dataset has equally many of most classes. In another, the sizes differ by more
    # than chance, and in no order. Of a measured number, neighbouring values are equally common.
    are_balanced = np.bincount(counts).max() >= len(counts) / 2
    sizes = np.log1p(counts)
    are_uneven = counts.var() > 3 * counts.mean()
    have_no_order = np.mean(np.diff(sizes) ** 2) > sizes.var()
    return bool(are_balanced or (are_uneven and have_no_order))


def _check_masks(names: list[str]) -> None:
    beside_images = any(map(_IMAGES.fullmatch, names))
    for name in filter(_MASKS.fullmatch, names):
        may_be_class = re.fullmatch(r"(?i)labels?|\w*masks?", name)
        if beside_images or not may_be_class:
            _refuse(
                f"{name} looks like a folder of masks or annotations, and not like a class. "
                "For masks, use --config=segmentation."
            )


def _check_inner_folders(examples: Examples, names: list[str]) -> None:
    inner: dict[int, set[str]] = collections.defaultdict(set)
    for row, folders in enumerate(folders_below_class(examples)):
        inner[examples.labels[row]] |= {name for name in folders[:1] if not re.search(r"\d", name)}
    if len(inner) > 1 and len(shared := set.intersection(*inner.values())) > 1:
        _refuse(
            f"{' and '.join(names[:2])} hold the same folders ({', '.join(sorted(shared)[:3])}), "
            "which look like the real classes. If the outer ones are splits, name them train, val "
            "and test."
        )


def check_spelling(names: list[str]) -> None:
    """Refuses names of classes or tags that look like typing slips, or like missing labels."""
    alike = collections.defaultdict(list)
    for name in names:
        bare = re.sub(rf"[\s_{JOINERS}{_BLANKS}]|(?<=\w)-(?=\w)", "", tidy_label(name))
        bare = unicodedata.normalize("NFKC", bare).casefold().removesuffix(".")
        alike[re.sub(r"^(\d+)\.0+$", r"\1", bare)].append(name)
    if groups := [" and ".join(map(repr, each)) for each in alike.values() if len(each) > 1]:
        _refuse(f"these labels look like one name. Spell them alike:{listed(groups, 10)}")
    if blanks := [name for name in names if MISSING_LABEL.fullmatch(name)]:
        _refuse(
            f"these values look like a missing label. Fill them in, or remove them:{listed(blanks)}"
        )


def _refuse(problem: str) -> NoReturn:
    raise InputError(
        f"In the data, {problem}\nIf the labels are right as they are, add "
        "--config.data.check_labels=false."
    )
