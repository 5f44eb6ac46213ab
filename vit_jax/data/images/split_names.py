"""The names that people give to train, val and test."""

import re

from vit_jax.data.images.examples import SPLIT_NAMES

_FILLERS = re.compile(r"(data)?(sets?)?|split|seg|im(age|g)s?|pic(ture)?s|photos|files|labels|csv")


def split_and_rest(name: str) -> tuple[str | None, tuple[str, ...]]:
    """`chest_TrainSet2` gives "train" and ("chest",). "Set" and numbers say nothing."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    words = [re.sub(r"(?<=\w{3})(data)?(set)?$", "", word) for word in words]
    splits = [SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES]
    rest = tuple(w for w in words if w not in SPLIT_NAMES and not _FILLERS.fullmatch(w))
    return splits[0] if len(splits) == 1 else None, rest


def splits_among(names: list[str]) -> dict[str, str]:
    """Those that are named like a split. `bullet train` is not, unless beside `bullet test`."""
    parsed = {name: split_and_rest(name) for name in names}
    return {
        name: split
        for name, (split, rest) in parsed.items()
        if split
        and (not rest or any(s not in (None, split) and r == rest for s, r in parsed.values()))
    }
