"""Names of splits, columns and classes, as people type them."""

import os
import re
import unicodedata
from collections.abc import Mapping

from vit_jax.data.examples import SPLIT_NAMES, Examples
from vit_jax.messages import InputError, listed

# The headers of columns that say whose image it is, as `plain` gives them.
_RELATED = ("patient", "subject", "participant", "person", "lesion", "study", "case", "slide")
SUBJECTS = (*_RELATED[:2], *(f"{name}id" for name in (*_RELATED, "specimen", "video", "group")))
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


def split_named(text: str) -> str | None:
    """Returns the split that a cell such as "Validation" names, if it says nothing else."""
    split, rest = split_and_rest(text)
    return None if rest else split


def require_one_set_each(where: object, splits: Mapping[str, str]) -> None:
    """Refuses two held-out sets, such as `id_test` and `ood_test`, that would get one score.

    `splits` gives the split that each set's name stands for.
    """
    for split in ("val", "test"):
        names = sorted(name for name in splits if splits[name] == split)
        if len(names) > 1:
            raise InputError(
                f"{where} has several {split} sets, which must be scored apart:{listed(names)}\n"
                "Keep one there, and move the others out. Each can then be scored with `evaluate "
                f"--data=PATH`. If they are parts of one set, put them in one folder, {split}/."
            )


def plain(header: str) -> str:
    """Returns a header in lower case, and without spaces or punctuation."""
    return re.sub(r"[\W_]", "", header.lower())


# Labels as people type them.


JOINERS = "\u200c\u200d"  # Within a word, these are part of Persian and Indic spelling.
MISSING_LABEL = re.compile(r"(?i)#[A-Z/0]+[!?]?|#NV|n/a|<na>|nan|null|\?+|-+|(?-i:NA)")


def tidy_label(label: str) -> str:
    """Removes invisible characters, which copying from a web page or a word processor brings."""
    seen = "".join(
        c
        for c in label
        if unicodedata.category(c) not in ("Cf", "Cc") or c in JOINERS or c.isspace()
    )
    return unicodedata.normalize("NFC", " ".join(seen.split()).strip(f"{JOINERS} "))


def folders_below_class(examples: Examples) -> list[list[str]]:
    """Returns, for each image, the folders of its path that lie below one named as its class."""
    depth = os.path.commonpath(examples.ids).count(os.sep) if len(examples) > 1 else 0
    found = []
    for row, path in enumerate(examples.ids):
        folders = unicodedata.normalize("NFC", path).split(os.sep)[depth + 1 : -1]
        label = examples.label(row)
        found.append(folders[folders.index(label) + 1 :] if label in folders else [])
    return found
