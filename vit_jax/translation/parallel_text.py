"""Sentence pairs: `SPLIT.LANGUAGE` files whose lines are translations of each other."""

import dataclasses
import functools
import os
import re
import unicodedata
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from vit_jax.cache import digest
from vit_jax.data.decoding import hash_of
from vit_jax.data.examples import SPLIT_NAMES
from vit_jax.files import local_path
from vit_jax.messages import InputError, listed, say
from vit_jax.text_files import read_lines
from vit_jax.translation.tokenizer import Tokenizer, tidy

# Each length that a batch is padded to costs one compilation, and saves padding.
LENGTH_QUANTILES = (0.3, 0.6, 0.85, 0.97, 1.0)


@dataclasses.dataclass(frozen=True)
class Pairs:
    """One split's sentences, with the line on which each pair stands in the two files."""

    files: tuple[str, str]
    lines: list[int]
    sources: list[str]
    targets: list[str]

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def ids(self) -> list[str]:
        return [f"{os.path.basename(self.files[0])}:{line}" for line in self.lines]

    def take(self, rows: np.ndarray | list[int]) -> Self:
        return dataclasses.replace(
            self,
            lines=[self.lines[row] for row in rows],
            sources=[self.sources[row] for row in rows],
            targets=[self.targets[row] for row in rows],
        )


@dataclasses.dataclass(frozen=True)
class EncodedPairs:
    """One split's sentences as tokens."""

    text: Pairs
    sources: list[list[int]]
    targets: list[list[int]]

    streamed: ClassVar = False
    seconds: ClassVar = 0.0

    def __len__(self) -> int:
        return len(self.text)

    def __getitem__(self, row: int) -> dict[str, Any]:
        """Returns a pair's tokens, and the `length` to which a batch with it must be padded."""
        length = self.padded_lengths[row]
        return {"source": self.sources[row], "label": self.targets[row], "length": length}

    def take(self, rows: np.ndarray) -> Self:
        sources = [self.sources[row] for row in rows]
        targets = [self.targets[row] for row in rows]
        return dataclasses.replace(
            self, text=self.text.take(rows), sources=sources, targets=targets
        )

    @functools.cached_property
    def padded_lengths(self) -> np.ndarray:
        lengths = np.maximum(list(map(len, self.sources)), list(map(len, self.targets)))
        quantiles = np.quantile(lengths, LENGTH_QUANTILES, method="higher")
        shapes = np.unique((quantiles + 3) // 4 * 4)  # Rounded up to multiples of 4.
        return shapes[np.searchsorted(shapes, lengths)]

    @property
    def hashes(self) -> np.ndarray:
        return np.array([hash_of(sentence.encode()) for sentence in self.text.sources], np.uint64)

    def fingerprint(self) -> str:
        content = digest(self.text.sources, self.text.targets, self.sources, self.targets)
        return f"{len(self.text)} pairs, fingerprint {content[:16]}"


def open_parallel(source: str, languages: tuple[str, str]) -> dict[str, Pairs]:
    """Reads a folder of `SPLIT.LANGUAGE` files, or makes the toy corpus."""
    if source == "toy":
        return {
            split: Pairs(
                (f"toy {split}", f"toy {split}, translated"),
                [*range(1, len(sources) + 1)],
                sources,
                targets,
            )
            for split, (sources, targets) in toy_corpus().items()
        }
    folder = local_path(source, "A data source")
    splits: dict[str, Pairs] = {}
    for stem, split in SPLIT_NAMES.items():
        files = [folder / f"{stem}.{language}" for language in languages]
        if source and split not in splits and any(file.exists() for file in files):
            splits[split] = _read_pair(files[0], files[1])
    if not splits:
        raise InputError(
            f"There is no parallel text at {source!r}. Give --config.data.source a folder with "
            f"train.{languages[0]} and train.{languages[1]} (and val.*, test.*). For other "
            "languages, set data.source_language and data.target_language. Unzip any .gz files."
        )
    used = {file for pairs in splits.values() for file in pairs.files}
    tagged = re.compile(rf"(?i)(?!\.)(.*[._-])?({'|'.join(map(re.escape, languages))})([._-].*)?")
    unused = [file for file in sorted(folder.iterdir()) if str(file) not in used]
    if left := [file for file in unused if tagged.fullmatch(file.name)]:
        say(
            f"Warning: only unzipped files named like train.{languages[0]}, val.{languages[0]} and "
            f"test.{languages[0]} are read, so these are left out:{listed(left)}"
        )
    return splits


def _read_pair(source: Path, target: Path) -> Pairs:
    sources = _sentences(source)
    targets = _sentences(target)
    count = min(len(sources), len(targets))
    if any(sources[count:] + targets[count:]):  # Blank lines at the end shift nothing.
        raise InputError(
            f"{source} has {len(sources):,} lines and {target} has {len(targets):,}. "
            "Line N of one must translate line N of the other."
        )
    no_source = [row + 1 for row in range(count) if targets[row] and not sources[row]]
    no_target = [row + 1 for row in range(count) if sources[row] and not targets[row]]
    # A stray blank line in one file alone would make that file longer, which is refused above.
    # With one in each, the lengths agree, and every pair between the two is wrong.
    if no_source and no_target:
        lines = [f"{source}, line {line}" for line in no_source[:5]]
        lines += [f"{target}, line {line}" for line in no_target[:5]]
        raise InputError(
            f"Both files have lines that are empty where the other has a sentence:{listed(lines)}\n"
            "The pairs between them may be out of step. Remove a stray empty line from its own "
            "file. Where a translation is missing, remove that line from both files."
        )
    if halves := no_source + no_target:
        lines = [f"line {line}" for line in halves]
        say(
            f"Leaving out lines that are empty in only one of {source} and {target}:"
            f"{listed(lines, 5)}"
        )
    pairs = Pairs((str(source), str(target)), [*range(1, count + 1)], sources, targets)
    return pairs.take([row for row in range(count) if sources[row] and targets[row]])


def _sentences(file: Path) -> list[str]:
    return [unicodedata.normalize("NFC", tidy(line)) for line in read_lines(file)]


def encode_pairs(pairs: Pairs, tokenizer: Tokenizer, *, skip_too_long: bool) -> EncodedPairs:
    """Turns sentences into tokens. A pair that is too long is refused, or else left out."""
    sides = [[tokenizer.encode(line) for line in side] for side in (pairs.sources, pairs.targets)]
    kept = [row for row in range(len(pairs)) if sides[0][row] and sides[1][row]]
    too_long = [
        f"{file}, line {line}"
        for file, side in zip(pairs.files, sides, strict=True)
        for line, tokens in zip(pairs.lines, side, strict=True)
        if tokens is None
    ]
    if too_long:
        report = f"Longer than data.max_length={tokenizer.max_length} tokens:{listed(too_long)}"
        if not skip_too_long or not kept:
            raise InputError(
                f"{report}\nShorten them, or train with a higher limit or data.skip_too_long=true."
            )
        say(f"Warning: skipping some sentences. {report}")
    sources = [sides[0][row] or [] for row in kept]
    targets = [sides[1][row] or [] for row in kept]
    return EncodedPairs(pairs.take(kept), sources, targets)


# `toy`: English, and an invented language that needs its words in another order.
#
#     the red cat sees a dog   ->   miso ruba li  wafo un  vidas
#                                   cat  red  the dog  a   sees
#
# Adjectives and articles follow their noun, and the verb comes last.


ARTICLES = {"the": "li", "a": "un"}
ADJECTIVES = {"red": "ruba", "small": "pika", "old": "vela", "happy": "joya", "green": "zela"}
NOUNS = {
    "cat": "miso",
    "dog": "wafo",
    "bird": "tipo",
    "child": "nino",
    "horse": "kabo",
    "fish": "blubo",
}
VERBS = {"sees": "vidas", "likes": "amas", "follows": "sekas", "hears": "audas", "feeds": "nutas"}
SIZES = {"train": 4000, "val": 200, "test": 200}


def toy_corpus() -> dict[str, tuple[list[str], list[str]]]:
    """Returns each split's sources and targets. No sentence is there twice."""
    random = np.random.RandomState(0)
    words = ARTICLES | ADJECTIVES | NOUNS | VERBS

    def phrase() -> list[str]:
        adjectives = random.choice(list(ADJECTIVES), random.randint(3), replace=False)
        return [random.choice(list(ARTICLES)), *adjectives, random.choice(list(NOUNS))]

    corpus: dict[str, str] = {}
    while len(corpus) < sum(SIZES.values()):
        subject = phrase()
        verb = random.choice(list(VERBS))
        thing = phrase()
        reordered = [*reversed(subject), *reversed(thing), verb]
        corpus[" ".join([*subject, verb, *thing])] = " ".join(words[word] for word in reordered)
    # Shuffled, since the short sentences run out early.
    parts = np.split(random.permutation(list(corpus)), np.cumsum(list(SIZES.values()))[:-1])
    return {
        split: (part.tolist(), [corpus[sentence] for sentence in part])
        for split, part in zip(SIZES, parts, strict=True)
    }
