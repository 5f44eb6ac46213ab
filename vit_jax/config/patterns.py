"""Patterns of parameter names, for the keys that freeze, drop or slow some of a model's weights.

A pattern matches whole parts of a name such as params/block_1/attn/query/kernel, with the shell's
wildcards. So `block_1`, `attn/query` and `block_[0-5]/*/kernel` match that one, and `block` does
not. Commas or spaces separate patterns, and the last one that matches a name decides.
"""

import difflib
import fnmatch
import re
from collections.abc import Collection

from vit_jax.messages import InputError


def chosen(key: str, text: str, names: Collection[str]) -> dict[str, bool]:
    """Gives True for the names that match, and False where a pattern with `!` takes them back."""
    rules = [(word.removeprefix("!"), not word.startswith("!")) for word in _words(text)]
    return {name: is_in for pattern, is_in in rules for name in _matching(key, pattern, names)}


def factor(text: str, name: str) -> float:
    """Gives the number that a list of PATTERN=NUMBER has for this name, or else 1."""
    rules = [word.rpartition("=") for word in reversed(_words(text))]
    return next((float(x) for pattern, _, x in rules if _matches(pattern, name)), 1.0)


def require_used(key: str, text: str, names: Collection[str]) -> None:
    """Refuses a list of PATTERN=NUMBER in which a pattern matches nothing."""
    for word in _words(text):
        _matching(key, word.rpartition("=")[0], names)


def summary(names: Collection[str]) -> list[str]:
    """Shortens a list of names, with one line for the same layer of several blocks."""
    blocks: dict[str, set[int]] = {}
    for name in names:
        layer = re.sub(r"^params/|/(kernel|bias|scale)$|(?<=/lora)_.*", "", name)
        line = re.sub(r"(?<=block_)\d+", "{}", layer, count=1)
        blocks.setdefault(line, set()).update(map(int, re.findall(r"block_(\d+)", layer)[:1]))
    return [line.replace("{}", _braced(sorted(numbers))) for line, numbers in blocks.items()]


def _braced(numbers: list[int]) -> str:
    if len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"{{{numbers[0]}..{numbers[-1]}}}"
    return f"{{{','.join(map(str, numbers))}}}" if len(numbers) > 1 else "".join(map(str, numbers))


def _words(text: str) -> list[str]:
    return re.sub(r"\s*=\s*", "=", text).replace(",", " ").split()


def _matches(pattern: str, name: str) -> bool:
    return fnmatch.fnmatchcase(f"/{name}/", f"*/{pattern.strip('/')}/*")


def _matching(key: str, pattern: str, names: Collection[str]) -> list[str]:
    if found := [name for name in names if _matches(pattern, name)]:
        return found
    parts = {part for name in names for part in name.split("/")}
    close = difflib.get_close_matches(pattern, sorted(parts))
    raise InputError(
        f"In {key}, {pattern} matches no parameter."
        + (f" Did you mean {' or '.join(close)}?" if close else "")
        + f" A pattern matches whole parts of a name such as {min(names)}, and * is any text."
    )
