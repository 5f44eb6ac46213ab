"""Names of splits and of classes, as people type them."""

import collections
import re
import unicodedata

from vit_jax.messages import listed, say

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
_NO_LABEL = re.compile(r"(?i)#[A-Z/0]+[!?]?|#NV|n/a|<na>|nan|null|\?+|-+|(?-i:NA|None)")


def tidy_label(label: str) -> str:
    """Removes invisible characters, which copying from a web page or a word processor brings."""
    seen = "".join(
        c
        for c in label
        if unicodedata.category(c) not in ("Cf", "Cc") or c in _JOINERS or c.isspace()
    )
    return unicodedata.normalize("NFC", " ".join(seen.split()).strip(f"{_JOINERS} "))


def warn_of_slips(class_names: list[str]) -> None:
    """Warns of class names that look like typing slips. It keeps them apart all the same."""
    alike = collections.defaultdict(list)
    for name in class_names:
        bare = re.sub(rf"[\s_{_JOINERS}{_BLANKS}]|(?<=\w)-", "", tidy_label(name))
        alike[re.sub(r"^(\d+)\.0+$", r"\1", unicodedata.normalize("NFKC", bare).casefold())].append(
            name
        )
    if groups := [" and ".join(map(repr, names)) for names in alike.values() if len(names) > 1]:
        say(f"Warning: these look alike, and are taken as different classes:{listed(groups, 10)}")
    if several := [name for name in class_names if ";" in name]:
        say(f"Warning: these are taken as classes. For tags, use multi_label:{listed(several, 5)}")
    if blanks := [name for name in class_names if _NO_LABEL.fullmatch(name)]:
        say(f"Warning: these look like a missing label, and are taken as classes:{listed(blanks)}")
