"""What a label means, in any kind of source: blanks, secret labels, lists and numbered classes.

A source turns each label into its parts, such as ("cat",) or ("1", "0", "1"). `label_texts` then
gives the text that tasks read, in which semicolons join several tags or numbers.
"""

import collections
import re
from collections.abc import Mapping, Sequence
from typing import Any

from vit_jax.datasets.sources.names import tidy_label
from vit_jax.messages import InputError

Parts = tuple[str, ...] | None  # None stands for an example that has no label.
ClassNames = Mapping[int, str]  # By the number that stands for each class.

MASK_SIDE = 8  # Nested lists with this many rows and columns are a mask.
_MARKS = {"1": 1, "1.0": 1, "true": 1, "0": 0, "0.0": 0, "false": 0, "-1": -1, "-1.0": -1}
_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9][0-9]*))(?:\.0+)?")  # 007 is text.


def as_text(value: Any) -> str:
    """Returns a single value as a table's cell. None and NaN are blank, and 3.0 is 3."""
    if value is None or value != value:
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def parts_of(value: Any, where: object) -> Parts:
    """Returns the parts of a number, a text, or a list of those at any depth."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | set):
        rows = [len(row) for row in value if isinstance(row, list)]
        if len(rows) >= MASK_SIDE and min(rows) == max(rows) >= MASK_SIDE:
            raise labels_are_masks(where)
        return tuple(part for item in value for part in parts_of(item, where) or ())
    if hasattr(value, "getpixel"):  # A Pillow image.
        raise labels_are_masks(where)
    if isinstance(value, Mapping):
        fields = ", ".join(map(str, value))
        raise InputError(
            f"The labels of {where} are records with the fields {fields}. Name a column of classes "
            "or numbers, with --config.data.label_column=NAME."
        )
    text = tidy_label(as_text(value))
    return (text,) if text else None


def split_tags(text: str, separator: str) -> str | list[str]:
    """Splits a label at `data.tag_separator`, if that is set."""
    mark = {"space": " ", "comma": ","}.get(separator, separator)
    return text.split(mark) if mark else text


def labels_are_masks(where: object) -> InputError:
    return InputError(
        f"The labels of {where} are images, and look like masks. For a class for each pixel, use "
        "--config=segmentation. For a class for each image, name its column, with "
        "--config.data.label_column=NAME."
    )


def whole_number(part: str) -> int | None:
    found = _WHOLE_NUMBER.fullmatch(part)
    return int(found[1]) if found else None


def numbered(names: Sequence[str] | ClassNames) -> dict[int, str]:
    """Numbers class names. Those that repeat, as ImageNet's "crane" does, get their numbers."""
    by_number = names if isinstance(names, Mapping) else dict(enumerate(map(str, names)))
    counts = collections.Counter(by_number.values())
    return {n: name if counts[name] == 1 else f"{name} ({n})" for n, name in by_number.items()}


def label_texts(
    labels: Sequence[Parts],
    splits: Sequence[str],
    class_names: Sequence[ClassNames],
    kind: str,
    minus_one: str,
    where: object,
) -> list[str | None]:
    """Returns each example's label, or None. `kind` is `Task.labels`.

    `splits` and `class_names` have an entry for each example, since each file may name its classes.
    """
    labels = _without_secret_labels(labels, splits)
    width = _width_of_marks(labels, class_names, kind)
    if kind == "tags" and not width:
        labels = _checked_tags(labels, any(class_names), where)
    yes = _marks_that_mean_yes(labels, minus_one, where) if width else ()

    def text_of(parts: Parts, names: ClassNames) -> str | None:
        if parts is None:
            return None
        if not width:
            return _named(parts, names, where)
        if names and len(names) != width:
            raise InputError(
                f"The labels of {where} are lists of {width} zeros and ones, and {len(names)} "
                "classes are named. Name one class for each place in the list."
            )
        places = list(names.values()) or list(map(str, range(width)))
        return ";".join(x for x, part in zip(places, parts, strict=True) if _mark(part) in yes)

    known: dict[tuple[Parts, int], str | None] = {}  # Most labels come many times.
    texts = []
    for parts, names in zip(labels, class_names, strict=True):
        key = (parts, id(names))
        if key not in known:
            known[key] = text_of(parts, names)
        texts.append(known[key])
    return without_unlabelled_splits(texts, splits)


def _mark(part: str) -> int | None:
    return _MARKS.get(part.lower())


def _without_secret_labels(labels: Sequence[Parts], splits: Sequence[str]) -> Sequence[Parts]:
    """Blanks -1 where it fills whole splits, as in a test split whose labels are secret.

    Where -1 stands among other labels, it may be a class or a measured number.
    """
    secret = {parts for parts in set(labels) if parts and set(map(_mark, parts)) == {-1}}
    if not secret:
        return labels
    pairs = set(zip(labels, splits, strict=True))
    with_secret = {split for parts, split in pairs if parts in secret}
    with_others = {split for parts, split in pairs if parts and parts not in secret}
    if with_secret & with_others:
        return labels
    return [None if parts in secret else parts for parts in labels]


def without_unlabelled_splits(
    texts: Sequence[str | None], splits: Sequence[str]
) -> list[str | None]:
    """Takes a split in which no image has a tag to be unlabelled, if another split has tags."""
    labelled = {split for text, split in zip(texts, splits, strict=True) if text}
    if not labelled:
        return list(texts)
    return [text if split in labelled else None for text, split in zip(texts, splits, strict=True)]


def is_multi_hot(labels: Sequence[Parts]) -> bool:
    """Says whether the labels are lists of one length that hold only zeros and ones."""
    distinct = {parts for parts in labels if parts is not None}
    lengths = set(map(len, distinct))
    if len(lengths) != 1 or min(lengths) < 2:
        return False
    return all(_mark(part) is not None for parts in distinct for part in parts)


def _width_of_marks(labels: Sequence[Parts], class_names: Sequence[ClassNames], kind: str) -> int:
    """Returns the length of lists that have a place for each class, or 0 for other labels."""
    if not is_multi_hot(labels):
        return 0
    is_one_hot = all(list(map(_mark, parts)).count(1) <= 1 for parts in set(labels) if parts)
    may_be_regression = kind == "required" and not is_one_hot and not any(class_names)
    return 0 if may_be_regression else len(next(filter(None, labels)))


def _checked_tags(labels: Sequence[Parts], are_named: bool, where: object) -> list[Parts]:
    """Drops the -1 that pads lists of tags, and refuses lists of numbers that cannot be tags."""
    distinct = {parts for parts in labels if parts}
    values = {part for parts in distinct for part in parts}
    has_fractions = any(re.fullmatch(r"0\.\d*[1-9]\d*", value) for value in values)
    repeats_zero = any(list(map(_mark, parts)).count(0) > 1 for parts in distinct)
    is_one_length = len(set(map(len, distinct))) == 1
    are_uneven_marks = not are_named and None not in map(_mark, values)
    if has_fractions or (repeats_zero and (is_one_length or are_uneven_marks)):
        raise InputError(
            f"The labels of {where} are neither tags nor lists of one length that hold only 0 and "
            "1. Write them as one of those, or use --config=regression."
        )
    return [parts and tuple(part for part in parts if part != "-1") for parts in labels]


def _marks_that_mean_yes(labels: Sequence[Parts], minus_one: str, where: object) -> tuple[int, ...]:
    marks = {_mark(part) for parts in set(labels) for part in parts or ()}
    if {0, -1} <= marks and not minus_one:  # Beside only 1, -1 can mean nothing but no.
        raise InputError(
            f"The labels of {where} have -1 beside 0, which may mean yes or no. Say which, as in "
            "--config.data.minus_one=no (for evaluate, report and audit: --minus-one)."
        )
    return (1, -1) if minus_one == "yes" else (1,)


def _named(parts: tuple[str, ...], names: ClassNames, where: object) -> str | None:
    """Replaces numbers by their classes' names. Among named classes, -1 means no label."""
    texts = []
    for part in parts:
        number = whole_number(part) if names else None
        if number is None:
            texts.append(part)
        elif number in names:
            texts.append(names[number])
        elif number != -1:
            raise InputError(
                f"{where} has the label {number}, and its {len(names)} class names are numbered "
                f"from {min(names)} to {max(names)}. Name that class, or give each name its "
                "number in classes.txt, as in `1 cat`."
            )
    return ";".join(texts) if texts or not parts else None
