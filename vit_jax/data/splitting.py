"""Which of a source's examples a run trains on, which it holds out, and which labels it sees."""

import dataclasses
from collections.abc import Collection
from typing import TypeVar

import numpy as np

from vit_jax.data.decoding import hash_of
from vit_jax.data.examples import NO_LABEL, UNSPLIT, Examples, Source, class_names_of, joined
from vit_jax.data.image_split import UNREADABLE, content_hashes
from vit_jax.data.sampling import hold_out, sample
from vit_jax.data.sources import is_files, open_source
from vit_jax.data.sources.names import warn_of_slips
from vit_jax.data.sources.parallel_text import Pairs, open_parallel
from vit_jax.messages import InputError, say

T = TypeVar("T")

DEFAULT_VAL_FRACTION = 0.1  # Held out of a source that has nothing else to be scored on.


@dataclasses.dataclass(frozen=True)
class DataOptions:
    """The config's `data` keys of the same names. The later ones are for images or for text."""

    source: str
    val_fraction: float
    train_limit: int
    eval_limit: int
    split_seed: int
    score_test: bool
    hold_out: bool = True
    labelled: int = 0
    unlabelled: str = ""
    archive: str = ""
    bit_depth: int = 0
    source_language: str = ""
    target_language: str = ""

    @property
    def languages(self) -> tuple[str, str]:
        return self.source_language, self.target_language

    def wanted(self, splits: dict[str, T]) -> dict[str, T]:
        names = ("train", "val", "test") if self.score_test else ("train", "val")
        return {name: splits[name] for name in names if name in splits}

    def fraction_to_hold_out(self, splits: Collection[str]) -> float:
        if self.val_fraction and "val" in splits:
            raise InputError(f"{self.source} has a val split of its own. Set data.val_fraction=0.")
        is_needed = len(splits) == 1 and self.hold_out
        return self.val_fraction or (DEFAULT_VAL_FRACTION if is_needed else 0.0)

    def sample_of(self, split: str, strata: np.ndarray) -> np.ndarray:
        limit = self.train_limit if split == "train" else self.eval_limit
        return sample(strata, limit, self.split_seed)


def split_images(data: DataOptions, categorical: bool = True, labels: str = "required") -> Source:
    """Gives `train`, and whichever of `val` and `test` exist or are held out.

    Labels that are not `categorical`, such as numbers, are not kept in proportion or compared.
    Where `labels` are "optional", some training images may have `NO_LABEL`.
    """
    found = _with_train(open_source(data.source, data.archive, labels), data.source, data.bit_depth)
    if categorical:
        warn_of_slips(class_names_of(found))
    if labels == "optional":
        return _partly_labelled(found, data, categorical)
    splits = _limited(_divided(found, data, categorical), data, categorical)
    if data.labelled:
        splits["train"] = splits["train"].take(_labels_kept(splits["train"], data, categorical))
    return splits


def split_sentences(data: DataOptions) -> dict[str, Pairs]:
    """The same for parallel text."""
    splits = data.wanted(open_parallel(data.source, data.languages))
    if not splits.get("train"):
        raise InputError(f"{data.source} has no sentence pairs in train.{data.source_language}.")
    if fraction := data.fraction_to_hold_out(splits):
        kept, held = hold_out(np.zeros(len(splits["train"]), int), fraction, data.split_seed)
        splits |= {"val": splits["train"].take(held), "train": splits["train"].take(kept)}
    return {
        name: pairs.take(data.sample_of(name, np.zeros(len(pairs), int)))
        for name, pairs in splits.items()
        if pairs
    }


def _with_train(source: Source, name: str, bit_depth: int) -> Source:
    found = {
        "train" if split == UNSPLIT else split: examples.read_with(bit_depth=bit_depth)
        for split, examples in source.items()
    }
    if "train" not in found:
        raise InputError(f"{name} has no train split, only {', '.join(found)}. Add one.")
    return found


def _divided(found: Source, data: DataOptions, categorical: bool) -> Source:
    splits, train = data.wanted(found), found["train"]
    fraction, names = data.fraction_to_hold_out(splits), train.class_names
    trained = [names[n] for n in np.unique(train.labels)] if categorical else names
    if categorical and len(trained) < 2:
        have = f"are all of one class, {trained[0]!r}" if trained else "have no labels"
        raise InputError(
            f"The training images of {data.source} {have}. A classifier needs two or more: add a "
            "class or, if the class folders are further down, name the folder that holds them."
        )
    if fraction:
        choice = train.labels * categorical, fraction, data.split_seed
        if is_files(data.source):  # A folder may grow, and a packaged dataset does not.
            kept, held = hold_out_by_content(content_hashes(train), *choice)
        else:
            kept, held = hold_out(*choice)
        splits |= {"val": train.take(held), "train": train.take(kept)}
    return {
        name: split.relabelled(trained, f"The {name} split")
        for name, split in splits.items()
        if len(split)
    }


def _limited(splits: Source, data: DataOptions, categorical: bool) -> Source:
    return {
        name: x.take(data.sample_of(name, x.labels * categorical)) for name, x in splits.items()
    }


def _labels_kept(train: Examples, data: DataOptions, categorical: bool) -> np.ndarray:
    groups = train.labels * categorical
    if data.labelled < (classes := len(np.unique(groups))):
        raise InputError(f"data.labelled={data.labelled} must be at least the {classes} classes.")
    if data.labelled > len(train):
        say(f"Note: data.labelled={data.labelled}, and there are only {len(train):,} labels.")
    return balanced_sample(content_hashes(train), groups, data.labelled, data.split_seed)


def _partly_labelled(found: Source, data: DataOptions, needs_classes: bool) -> Source:
    """Splits data in which labels are optional. No copy of a held-out image is trained on."""
    classes = [name for name in class_names_of(found) if name]
    found = {split: examples.relabelled(classes) for split, examples in found.items()}
    labelled = {split: x.labelled() for split, x in found.items() if len(x.labelled())}
    held, pool = [x for split, x in found.items() if split != "train"], [found["train"]]
    splits: Source = {}
    if needs_classes or len(np.unique(pool[0].labelled().labels)) > 1:
        labelled.setdefault("train", pool[0].labelled())
        splits = _divided(labelled, data, True)
        held += [splits["val"]] if "val" in splits else []
        splits = _limited(splits, data, True)
        pool = [pool[0].take(np.flatnonzero(pool[0].labels == NO_LABEL))]
    if data.unlabelled:
        further = open_source(data.unlabelled, labels="optional")
        others = _with_train(further, data.unlabelled, data.bit_depth)
        pool, held = [*pool, others.pop("train")], [*held, *others.values()]

    parts = [_limited({"train": x.without_labels()}, data, False)["train"] for x in pool if len(x)]
    if "train" in splits:
        train = splits["train"]
        if data.labelled:
            kept = np.isin(np.arange(len(train)), _labels_kept(train, data, True))
            train = dataclasses.replace(train, labels=np.where(kept, train.labels, NO_LABEL))
        parts.insert(0, train)
    return splits | {"train": _each_once(joined(parts), held)}


def _each_once(train: Examples, held: list[Examples]) -> Examples:
    """Drops copies, and sorts by content. The order of the folders would leak hidden labels."""
    hashes = content_hashes(train)
    by_label = np.argsort(train.labels == NO_LABEL, kind="stable")
    rows = by_label[np.unique(hashes[by_label], return_index=True)[1]]
    forbidden = np.concatenate([hashes[:0], *map(content_hashes, held)])
    rows = rows[(hashes[rows] != UNREADABLE) & ~np.isin(hashes[rows], forbidden)]
    rows = np.concatenate([rows, np.flatnonzero(hashes == UNREADABLE)])  # They are reported later.
    if not len(rows):
        raise InputError("Every training image is also a held-out one. Add others.")
    if left_out := len(train) - len(rows):
        say(f"Leaving out {left_out:,} copies of other training images, or of held-out ones.")
    return train.take(rows)


# These choices follow from what an image shows, and not from its name or from the other images.
# So they stay as they are when a data set grows or is sorted anew, and copies are treated alike.


def draws(hashes: np.ndarray, seed: int, purpose: str) -> np.ndarray:
    """Gives each image a pseudo-random number from 0 to 1 that depends only on its pixels."""
    return np.array([hash_of(f"{purpose} {seed} {each}".encode()) / 2**64 for each in hashes])


def hold_out_by_content(
    hashes: np.ndarray, labels: np.ndarray, fraction: float, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Gives the rows to keep and to hold out. A class of two or more is on both sides."""
    drawn = draws(hashes, seed, "val")
    drawn[hashes == UNREADABLE] = np.inf  # They would give a class's side nothing.
    held, kept = [drawn[drawn < fraction]], []
    for label in np.unique(labels):
        own = np.unique(drawn[(labels == label) & np.isfinite(drawn)])
        held.append(own[:-1][:1])
        kept.append(own[-1:])
    is_held = np.isin(drawn, np.setdiff1d(np.concatenate(held), np.concatenate(kept)))
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


def balanced_sample(hashes: np.ndarray, labels: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Samples the classes in turn. A larger sample holds all the rows of a smaller one."""
    drawn = draws(hashes, seed, "labelled")
    grouped = np.lexsort((drawn, labels))
    turn = np.empty(len(labels), int)
    turn[grouped] = np.arange(len(labels)) - np.searchsorted(labels[grouped], labels[grouped])
    return np.sort(np.lexsort((drawn, turn))[:count])
