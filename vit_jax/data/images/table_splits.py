"""Which column of a table says whether a picture is for training."""

import re
from pathlib import Path

from vit_jax.data.images.split_names import split_and_rest
from vit_jax.messages import say

_FLAGS = dict.fromkeys(("true", "yes", "y", "1", "1.0"), True)
_FLAGS |= dict.fromkeys(("false", "no", "n", "0", "0.0"), False)
_SUSPECT = re.compile(
    r".*(split|partition|fold(?!er)|holdout|(?<![a-z])(train|test|valid)).*|phase|stage|usage"
)


def other_split_column(file: Path, columns: dict[str, list[str]]) -> list[str] | None:
    """Each row's split, from columns that are otherwise unused. A doubtful one gets a warning."""
    doubtful, flags = [], {}
    for header, cells in columns.items():
        named = {cell: split_and_rest(cell) for cell in set(cells)}
        splits = {cell: split for cell, (split, rest) in named.items() if split and not rest}
        flagged, rest = split_and_rest(re.sub(r"(?i)^(is|in|for)[\W_]*", "", header))
        if len(splits) == len(named) and "train" in splits.values():
            say(f"Taking the splits of {file} from its column {header}.")
            return [splits[cell] for cell in cells]
        if flagged and not rest and {_FLAGS.get(cell.lower()) for cell in named} == {True, False}:
            flags[flagged] = header, [_FLAGS[cell.lower()] for cell in cells]
        elif splits or (flagged and not rest) or _SUSPECT.fullmatch(header.lower()):
            doubtful.append(header)
    if flags:
        say(f"Taking the splits of {file} from {' and '.join(h for h, _ in flags.values())}.")
        rows = zip(*(marks for _, marks in flags.values()), strict=True)
        unmarked = next(
            (split for split in ("train", "test", "val") if split not in flags), "train"
        )
        order = sorted(
            enumerate(flags), key=lambda pair: pair[1] == "train"
        )  # Held out goes first.
        return [next((split for n, split in order if row[n]), unmarked) for row in rows]
    for header in doubtful:
        say(
            f"Warning: the column {header} of {file} is ignored, so any of its rows may be trained "
            "on. To use it, name it split, and write train, val or test in it."
        )
    return None
