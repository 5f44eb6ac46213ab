"""Labels as people type them."""

import collections
import re
import unicodedata

from vit_jax.messages import listed, say

_JOINERS = "\u200c\u200d"  # Within a word, these are part of Persian and Indic spelling.
_BLANKS = "\u034f\u115f\u1160\u2800\u3164\ufe00-\ufe0f\uffa0"  # Letters and marks with no shape.
_NO_LABEL = re.compile(r"(?i)#[A-Z/0]+[!?]?|#NV|n/a|<na>|nan|null|\?+|-+|(?-i:NA|None)")


def tidy_label(label: str) -> str:
    """Without what cannot be seen, which copying from a web page or a word processor brings."""
    seen = "".join(
        c
        for c in label
        if unicodedata.category(c) not in ("Cf", "Cc") or c in _JOINERS or c.isspace()
    )
    return unicodedata.normalize("NFC", " ".join(seen.split()).strip(f"{_JOINERS} "))


def warn_of_slips(class_names: list[str]) -> None:
    """They stay classes of their own, since `A` and `a` may well be meant."""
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
