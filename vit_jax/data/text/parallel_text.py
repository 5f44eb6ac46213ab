"""Sentence pairs: `SPLIT.LANGUAGE` files whose lines are translations of each other."""

import dataclasses
import re
import unicodedata
from pathlib import Path
from typing import Self

import numpy as np
from ml_collections import ConfigDict

from vit_jax.cache import digest
from vit_jax.data.images.examples import DEFAULT_VAL_FRACTION, SPLIT_NAMES, hold_out, sample
from vit_jax.data.text.tokenizer import Tokenizer, tidy
from vit_jax.data.text.toy_corpus import toy_corpus
from vit_jax.data.text_files import read_lines
from vit_jax.files import local_path
from vit_jax.messages import InputError, listed, say


@dataclasses.dataclass(frozen=True)
class Pairs:
    files: tuple[str, str]
    lines: list[int]
    sources: list[str]
    targets: list[str]

    def __len__(self) -> int:
        return len(self.lines)

    def take(self, rows: np.ndarray | list[int]) -> Self:
        return dataclasses.replace(
            self,
            lines=[self.lines[row] for row in rows],
            sources=[self.sources[row] for row in rows],
            targets=[self.targets[row] for row in rows],
        )


@dataclasses.dataclass(frozen=True)
class EncodedPairs:
    text: Pairs
    sources: list[list[int]]
    targets: list[list[int]]

    def fingerprint(self) -> str:
        content = digest(self.text.sources, self.text.targets, self.sources, self.targets)
        return f"{len(self.text)} pairs, fingerprint {content[:16]}"


def open_parallel(source: str, languages: tuple[str, str], rules: int = 2) -> dict[str, Pairs]:
    if source == "toy":
        return {
            split: Pairs(
                ("toy source", "toy target"), [*range(1, len(sources) + 1)], sources, targets
            )
            for split, (sources, targets) in toy_corpus().items()
        }
    folder = local_path(source, "A data source")
    splits: dict[str, Pairs] = {}
    for stem, split in SPLIT_NAMES.items():
        files = [folder / f"{stem}.{language}" for language in languages]
        if source and split not in splits and any(file.exists() for file in files):
            splits[split] = _read_pair(files[0], files[1], rules)
    if not splits:
        raise InputError(
            f"There is no parallel text at {source!r}. Give --config.data.source a folder with "
            f"train.{languages[0]} and train.{languages[1]} (and val.*, test.*). For other "
            "languages, set data.source_language and data.target_language. Unzip any .gz files."
        )
    used = {file for pairs in splits.values() for file in pairs.files}
    tagged = re.compile(rf"(?i)(?!\.)(.*[._-])?({'|'.join(map(re.escape, languages))})([._-].*)?")
    if left := [
        f for f in sorted(folder.iterdir()) if tagged.fullmatch(f.name) and str(f) not in used
    ]:
        say(
            f"Warning: leaving out these. Only unzipped files named like train.{languages[0]}, "
            f"val.{languages[0]} and test.{languages[0]} are read:{listed(left)}"
        )
    return splits


def _read_pair(source: Path, target: Path, rules: int) -> Pairs:
    def clean(line: str) -> str:
        return unicodedata.normalize("NFC", tidy(line)) if rules > 1 else tidy(line)

    sources, targets = (list(map(clean, read_lines(file, rules))) for file in (source, target))
    count = min(len(sources), len(targets))
    if any(sources[count:] + targets[count:]):  # Blank lines at the end shift nothing.
        raise InputError(
            f"{source} has {len(sources):,} lines and {target} has {len(targets):,}. "
            "Line N of one must translate line N of the other."
        )
    pairs = Pairs((str(source), str(target)), [*range(1, count + 1)], sources, targets)
    if halves := [
        f"line {row + 1}" for row in range(count) if bool(sources[row]) != bool(targets[row])
    ]:
        say(
            f"Warning: leaving out lines that are empty in only one of {source} and {target}:"
            f"{listed(halves, 5)}"
        )
    return pairs.take([row for row in range(count) if sources[row] and targets[row]])


def experiment_pairs(data: ConfigDict, rules: int = 2) -> dict[str, Pairs]:
    """`train`, and whichever of `val` and `test` exist, as the config's `data` section asks."""
    found = open_parallel(data.source, (data.source_language, data.target_language), rules)
    splits = {name: pairs for name, pairs in found.items() if data.score_test or name != "test"}
    if not splits.get("train"):
        raise InputError(f"{data.source} has no sentence pairs in train.{data.source_language}.")
    if data.val_fraction and "val" in splits:
        raise InputError(f"{data.source} has a val split of its own. Set data.val_fraction=0.")
    if fraction := data.val_fraction or (DEFAULT_VAL_FRACTION if len(splits) == 1 else 0):
        kept, held = hold_out(np.zeros(len(splits["train"]), int), fraction, data.split_seed)
        splits |= {"val": splits["train"].take(held), "train": splits["train"].take(kept)}
    limits = {name: data.train_limit if name == "train" else data.eval_limit for name in splits}
    return {
        name: pairs.take(sample(np.zeros(len(pairs), int), limits[name], data.split_seed))
        for name, pairs in splits.items()
        if pairs
    }


def warn_of_leaks(splits: dict[str, Pairs]) -> None:
    """A sentence that was trained on makes a held-out score too good."""
    trained = set(splits["train"].sources)
    for name in splits.keys() - {"train"}:
        held = zip(splits[name].lines, splits[name].sources, strict=True)
        if seen := [f"line {line}: {text[:80]}" for line, text in held if text in trained]:
            say(
                f"Warning: {len(seen):,} sentence(s) are in both train and {name}, which flatters "
                f"the score. In {splits[name].files[0]}:{listed(seen, 5)}"
            )


def encode_pairs(pairs: Pairs, tokenizer: Tokenizer, *, skip_too_long: bool) -> EncodedPairs:
    sides = [[tokenizer.encode(line) for line in side] for side in (pairs.sources, pairs.targets)]
    kept = [row for row in range(len(pairs)) if sides[0][row] and sides[1][row]]
    if too_long := [
        f"{file}, line {line}"
        for file, side in zip(pairs.files, sides, strict=True)
        for line, tokens in zip(pairs.lines, side, strict=True)
        if tokens is None
    ]:
        report = f"Longer than data.max_length={tokenizer.max_length} tokens:{listed(too_long)}"
        if not skip_too_long or not kept:
            raise InputError(
                f"{report}\nShorten them, or train with a higher limit or data.skip_too_long=true."
            )
        say(f"Warning: skipping some sentences. {report}")
    sources, targets = ([side[row] or [] for row in kept] for side in sides)
    return EncodedPairs(pairs.take(kept), sources, targets)
