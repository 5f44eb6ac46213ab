"""Names of splits and of classes, as people type them."""

import collections
import os
import re
import unicodedata
from typing import NoReturn

import numpy as np

from vit_jax.data.examples import Examples
from vit_jax.messages import InputError, listed

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_FILLERS = re.compile(r"(data)?(sets?)?|split|seg|im(age|g)s?|pic(ture)?s|photos|files|labels|csv")


def split_and_rest(name: str) -> tuple[str | None, tuple[str, ...]]:
    """Parses a folder's name: `chest_TrainSet2` gives "train" and ("chest",)."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    words = [re.sub(r"(?<=\w{3})(data)?(set)?$", "", word) for word in words]
    splits = [SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES]
    rest = tuple(w for w in words if w not in SPLIT_NAMES and not _FILLERS.fullmatch(w))
    return splits[0] if len(splits) == 1 else None, rest


def splits_among(names: list[str]) -> dict[str, str]:
    """Finds the names that mean a split. `bullet train` does so only beside `bullet test`."""
    parsed = {name: split_and_rest(name) for name in names}
    return {
        name: split
        for name, (split, rest) in parsed.items()
        if split
        and (not rest or any(s not in (None, split) and r == rest for s, r in parsed.values()))
    }


# Labels as people type them.


_JOINERS = "\u200c\u200d"  # Within a word, these are part of Persian and Indic spelling.
_BLANKS = "\u034f\u115f\u1160\u2800\u3164\ufe00-\ufe0f\uffa0"  # Letters and marks with no shape.
MISSING_LABEL = re.compile(r"(?i)#[A-Z/0]+[!?]?|#NV|n/a|<na>|nan|null|\?+|-+|(?-i:NA)")


def tidy_label(label: str) -> str:
    """Removes invisible characters, which copying from a web page or a word processor brings."""
    seen = "".join(
        c
        for c in label
        if unicodedata.category(c) not in ("Cf", "Cc") or c in _JOINERS or c.isspace()
    )
    return unicodedata.normalize("NFC", " ".join(seen.split()).strip(f"{_JOINERS} "))


_MASKS = re.compile(r"(?i)(annotation|label|trimap|segmentation\w*|ground.?truth|gt)s?|\w*masks?")
_IMAGES = re.compile(r"(?i)(jpeg|raw)?.?(image|img|photo|frame)s?")
MAX_NUMBERED_CLASSES = 10


def check_classes(examples: Examples) -> None:
    """Refuses classes that look like something else: numbers, tags, masks or splits."""
    names = [name for name in examples.class_names if name]
    check_spelling(names)
    if several := [name for name in names if re.search(r"[;|]", name)]:
        _refuse(f"these look like several tags. Use --config=multi_label:{listed(several, 5)}")
    if len(names) > MAX_NUMBERED_CLASSES and all(
        re.fullmatch(r"-?(0|[1-9]\d*)([.,]\d+)?", x) for x in names
    ):
        values = sorted(float(name.replace(",", ".")) for name in names)
        is_counted = values[0] in (0, 1) and all(x.is_integer() for x in values)
        is_counted &= values[-1] < 1.2 * len(values)
        if not is_counted or np.median(np.bincount(examples.labels[examples.labels >= 0])) < 5:
            _refuse(
                f"the {len(names)} classes look like measured numbers. Use --config=regression."
            )
    beside_images = any(map(_IMAGES.fullmatch, names))
    for name in filter(_MASKS.fullmatch, names):
        if beside_images or not re.fullmatch(
            r"(?i)labels?|\w*masks?", name
        ):  # These may be classes.
            _refuse(
                f"{name} looks like a folder of masks or annotations, and not like a class. "
                "For masks, use --config=segmentation."
            )
    inner: dict[int, set[str]] = collections.defaultdict(set)
    for row, folders in enumerate(folders_below_class(examples) if examples.are_files else ()):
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
        bare = re.sub(rf"[\s_{_JOINERS}{_BLANKS}]|(?<=\w)-(?=\w)", "", tidy_label(name))
        bare = unicodedata.normalize("NFKC", bare).casefold().removesuffix(".")
        alike[re.sub(r"^(\d+)\.0+$", r"\1", bare)].append(name)
    if groups := [" and ".join(map(repr, each)) for each in alike.values() if len(each) > 1]:
        _refuse(f"these look like one name. Spell them alike:{listed(groups, 10)}")
    if blanks := [name for name in names if MISSING_LABEL.fullmatch(name)]:
        _refuse(f"these look like a missing label. Fill them in, or remove them:{listed(blanks)}")


def _refuse(problem: str) -> NoReturn:
    raise InputError(
        f"In the data, {problem}\nIf the labels are right as they are, add "
        "--config.data.check_labels=false."
    )


def folders_below_class(examples: Examples) -> list[list[str]]:
    """Gives, for each image, the folders of its path that lie below one named as its class."""
    depth = os.path.commonpath(examples.ids).count(os.sep) if len(examples) > 1 else 0
    found = []
    for row, path in enumerate(examples.ids):
        folders = unicodedata.normalize("NFC", path).split(os.sep)[depth + 1 : -1]
        label = examples.label(row)
        found.append(folders[folders.index(label) + 1 :] if label in folders else [])
    return found
