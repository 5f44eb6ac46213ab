"""Which of a source's examples a run trains on, which it holds out, and which labels it sees.

The rule is that nothing is scored on what it, or a model that it builds on, has been trained on.
"""

import dataclasses
import math
from collections.abc import Callable, Sized
from typing import Any

import numpy as np

from vit_jax.data.decoding import hash_of
from vit_jax.data.examples import MAX_SCANNED, NO_LABEL, Examples, Source, class_names_of
from vit_jax.data.joining import BLOCK, joined
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.data.sampling import hold_out
from vit_jax.data.splitting import (
    DEFAULT_VAL_FRACTION,
    SCORE_SEEN,
    SplitOptions,
    of_trained_classes,
    with_train,
)
from vit_jax.data.summaries import UNREADABLE, bit_depth_of, content_hashes, summaries
from vit_jax.datasets.blocks import blocks_of
from vit_jax.datasets.channels import channels_of
from vit_jax.datasets.groups import effective_size, grouped
from vit_jax.datasets.memory import Matching, Memory
from vit_jax.datasets.sources import open_source
from vit_jax.datasets.sources.columns import ACCEPTED
from vit_jax.datasets.sources.label_checks import check_classes, check_spelling
from vit_jax.datasets.sources.options import NONE, TableOptions
from vit_jax.datasets.subjects import require_subjects_apart
from vit_jax.messages import InputError, listed, say, say_once

MIN_VAL_GROUPS = 50  # With fewer, fine-tuning cannot be told from the probe that it began with.
MIN_GROUPS_TO_TUNE = 500  # A smaller training set cannot spare a `val` of that size.
FOLDS = 5
MAX_FOLDS = 10
NO_FOLD = -1  # The fold of an image that only the final head is trained on.
MAX_DEFAULT_VAL = 10_000  # The most images that a large source holds out by default.
NO_NEAR_COPIES = "Note: near-copies were not checked, since the source is large (data.scan)."
_KEEP_TAGS = " To score them as never found, add --config.data.check_labels=false."


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataOptions(SplitOptions, TableOptions):
    """The config's `data` keys of the same names."""

    labelled: int = 0
    unlabelled: str = ""
    archive: str = ""
    bit_depth: int = 0
    channels: int = 0
    first_page: bool = False
    scan: str = "auto"
    given: Any = None  # The objects that `vit_jax.train` got as `data=`, in place of the source.
    check_labels: bool = True
    same_subjects: str = ""

    def open(self, labels: str) -> Source:
        return open_source(
            self.source if self.given is None else self.given, self.archive, labels, self
        )

    def matching(self, categorical: bool) -> Matching:
        return Matching(self.group, self.same_subjects, categorical)

    def is_large(self, examples: Sized) -> bool:
        """Says whether these are too many to read before the first step."""
        if getattr(examples, "dense", False):  # Every mask is read in any case.
            return False
        return self.scan == "never" or (self.scan == "auto" and len(examples) > MAX_SCANNED)


@dataclasses.dataclass(frozen=True)
class Needs:
    """What a run's task and its starting weights ask of the splits."""

    categorical: bool = True  # Other labels, such as numbers, are not kept in proportion.
    labels: str = "required"  # If labels are "optional", training images may have `NO_LABEL`.
    cross_validation: bool = False  # A probe can train once for each fold, in place of a `val`.
    # Fine-tuning picks its weights on `val`, so hold one out even if there is a `test`.
    val: bool = False
    # What the run's starting weights and its teacher were trained on.
    seen: Memory = dataclasses.field(default_factory=Memory)
    features: Callable[[Examples], np.ndarray] | None = None  # For finding near-copies.
    start: Preprocessing | None = None  # How the run's starting weights read images.
    needs_every_image: bool = False  # Whether even a large source is read before the first step.


def split_images(data: DataOptions, needs: Needs) -> Source:
    """Returns `train`, and whichever of `val` and `test` exist or are held out.

    Under cross-validation `val` is part of `train`, and both have the column "fold".
    """
    found = data.with_room_for_val(with_train(data.open(needs.labels), data.source))
    is_curated = found["train"].curated
    if data.check_labels and not is_curated and needs.categorical:
        check_classes(joined(found.values()))
    elif data.check_labels and needs.labels == "tags":
        check_spelling(sorted({tag for x in class_names_of(found) for tag in x.split(";") if tag}))
    if not data.hold_out:
        found = {"train": joined(found.values())}
    if data.check_labels and needs.labels == "tags":
        for name in found.keys() - {"train"}:
            known = tags_in(found["train"])
            require_known_tags(found[name], known, f"The {name} split", _KEEP_TAGS)
    if not (data.score_seen or is_curated or data.same_subjects == "no"):
        require_subjects_apart(found, data.group, needs.categorical)
    reading = _how_to_read(found["train"], data, needs.start)
    found = {name: x.read_with(**reading) for name, x in found.items()}
    if not is_curated and not data.is_large(max(found.values(), key=len)):
        found |= {name: _by_content(found[name]) for name in data.wanted(found)}
    split = _with_suggestions if ACCEPTED in found["train"].columns else divide
    return {name: _by_block(x) for name, x in split(found, data, needs).items()}


def tags_in(examples: Examples) -> set[str]:
    labels = (examples.class_names[number] for number in np.unique(examples.labelled().labels))
    return {tag.strip() for label in labels for tag in label.split(";")} - {""}


def require_known_tags(examples: Examples, known: set[str], what: str, advice: str = "") -> None:
    """Refuses tags that a model has no output for, which are most often misspelt."""
    if unknown := sorted(tags_in(examples) - known):
        raise InputError(
            f"{what} has tags that the model is not trained on:{listed(unknown, 10)}\nRename or "
            f"remove them.{advice} The model's tags are:{listed(sorted(known), 10)}"
        )


def _how_to_read(train: Examples, data: DataOptions, start: Preprocessing | None) -> dict[str, Any]:
    """Returns the `DecodeOptions` that the images and the starting weights call for."""
    given = data.channels or (start.reading["channels"] if start else 0)
    if given or not train.curated:
        channels, values = channels_of(train, given, data.first_page)
        if channels:  # These images are not RGB.
            return {
                "channels": channels,
                "values": values,
                "first_page": data.first_page,
                "bit_depth": data.bit_depth,
            }
    if data.bit_depth or train.curated:
        return {"bit_depth": data.bit_depth or (start.bit_depth if start else 0)}
    found = bit_depth_of(train.spread(1000) if data.is_large(train) else train)
    return {"bit_depth": max(found, start.bit_depth if start else 0)}


def _by_content(examples: Examples) -> Examples:
    """Sorts images by their pixels, to give one result however they are named or stored."""
    if blocks_of(examples) is not None:
        return examples
    return examples.take(np.argsort(content_hashes(examples), kind="stable"))


def _by_block(examples: Examples) -> Examples:
    """Keeps each block's examples together, so that going through them reads it only once."""
    blocks = blocks_of(examples)
    if blocks is None or np.count_nonzero(np.diff(blocks)) < len(np.unique(blocks)):
        return examples
    return examples.take(np.argsort(blocks, kind="stable"))


def independent_count(examples: Examples) -> float:
    return effective_size(_groups(examples))


def can_spare_val(train: Examples) -> bool:
    return independent_count(train) >= MIN_GROUPS_TO_TUNE


def without_suggestions(examples: Examples) -> Examples:
    """Leaves out the rows whose labels are suggestions that the user accepted in bulk."""
    accepted = examples.columns.get(ACCEPTED)
    return examples if accepted is None else examples.take(np.flatnonzero(~accepted))


def _with_suggestions(found: Source, data: DataOptions, needs: Needs) -> Source:
    """Splits the user's own labels, and adds the accepted suggestions where they flatter no score.

    The suggestions came from a head that had seen all of the user's training labels. So a model
    that learns from suggestions has, in effect, seen those labels, and cannot be scored on them.
    """
    extra = found["train"].take(np.flatnonzero(found["train"].columns[ACCEPTED]))
    own = {name: kept for name, x in found.items() if len(kept := without_suggestions(x))}
    if "train" not in own:
        raise InputError(
            f"{data.source} has only accepted suggestions, and no labels of your own. Label some "
            "images yourself."
        )
    splits = divide(own, data, needs)
    train = splits["train"]
    in_folds = "fold" in train.columns
    is_held_out = "val" in splits and "val" not in own and not in_folds
    if is_held_out or data.train_limit or data.labelled:
        why = "the labels are limited"
        if is_held_out:
            why = "they were made from the labels that val is held out of"
        say(
            f"Leaving out the {len(extra):,} accepted suggestion(s), since "
            f"{why}. A probe uses them, as does data.hold_out=false."
        )
        return splits
    is_known = np.isin(np.array(extra.class_names)[extra.labels], train.class_names)
    is_new = ~np.isin(content_hashes(extra), content_hashes(train))
    extra = extra.take(np.flatnonzero(is_known & is_new)).relabelled(train.class_names)
    more = {"group": _groups(train).max() + 1 + np.arange(len(extra))}
    more["fold"] = np.full(len(extra), NO_FOLD)
    say(f"The model also learns from {len(extra):,} accepted suggestion(s). No score counts them.")
    return splits | {"train": joined([train, extra.with_columns(more)])}


def divide(found: Source, data: DataOptions, needs: Needs) -> Source:
    """Holds out a `val` or makes folds, as the run needs, and applies the limits on each split."""
    if needs.labels == "optional":
        return _partly_labelled(found, data, needs)
    if needs.val and "val" not in found:
        # Fine-tuning with too little data to spare a `val` keeps its probe, which uses folds.
        train = found["train"]
        if not data.train_limit and data.hold_out:
            train = _grouped(train, data, needs, by_features=True)
            found = found | {"train": train}
        enough = can_spare_val(train) and (data.train_limit or math.inf) >= MIN_GROUPS_TO_TUNE
        needs = dataclasses.replace(needs, val=enough, cross_validation=not enough)
    has_nothing_held_out = len(found) == 1 and not data.val_fraction and data.hold_out
    is_large = data.is_large(found["train"].ids[: data.train_limit or None])
    if needs.cross_validation and has_nothing_held_out and not is_large:
        found = of_trained_classes(found, data.source, needs.categorical)
        found = _labels_kept_only(_limited(found, data, needs.categorical), data, needs)
        return _in_folds(found["train"], data, needs)
    splits = _limited(_with_val(found, data, needs), data, needs.categorical)
    return _labels_kept_only(splits, data, needs)


def _with_val(found: Source, data: DataOptions, needs: Needs) -> Source:
    """Moves whole groups from `train` to `val`, if the config or the run asks for one."""
    splits = of_trained_classes(data.wanted(found), data.source, needs.categorical)
    required = data.fraction_to_hold_out(splits)
    is_wanted = needs.val and data.hold_out and "val" not in splits
    if is_wanted and not data.val_fraction:
        required = 0.0
    if not (required or is_wanted):
        return splits
    fraction = required
    if not required:  # Hold out a tenth of what is trained on, but enough to choose weights by.
        count = independent_count(splits["train"])
        trained_on = min(count, data.train_limit or count)
        fraction = max(1.5 * MIN_VAL_GROUPS, DEFAULT_VAL_FRACTION * trained_on) / count
    is_large = data.is_large(splits["train"])
    if is_large and not data.val_fraction:
        fraction = min(fraction, MAX_DEFAULT_VAL / len(splits["train"]))
    # With a limit, features are computed only for the sample. `without_leaks` then uses them.
    train = _grouped(splits["train"], data, needs, by_features=not data.train_limit)
    # For a large source, the seen images are taken out of `val` later, once it has been read.
    unseen = np.ones(len(train), bool) if is_large else _unseen(train, data, needs)
    labels = train.labels * needs.categorical
    if not unseen.any():
        if required or len(splits) == 1:
            raise all_seen("val")
        return splits
    if not unseen.all():
        # If the starting weights held out about as much as is wanted, `val` takes all of that.
        fraction = 1.0 if unseen.mean() < 1.5 * fraction else fraction / unseen.mean()

    if (folds := _given_folds(train)) is not None:
        count = folds.max() + 1
        taken = np.clip(round(data.val_fraction * count), 1, count - 1)
        is_held = ((folds - data.split_seed) % count < taken) & unseen
    elif is_large:
        _, firsts, groups = np.unique(_groups(train), return_index=True, return_inverse=True)
        blocks = train.columns[BLOCK][firsts] if BLOCK in train.columns else None
        is_held = np.isin(groups, hold_out(labels[firsts], fraction, data.split_seed, blocks)[1])
    elif not train.curated:  # A folder may grow, and a packaged dataset does not.
        is_held = hold_out_by_content(_group_draws(train, data), labels, fraction, unseen)
    else:
        rows = np.flatnonzero(unseen)
        held = rows if fraction == 1 else rows[hold_out(labels[rows], fraction, data.split_seed)[1]]
        is_held = np.isin(np.arange(len(train)), held)
    splits |= {
        "val": train.take(np.flatnonzero(is_held)),
        "train": train.take(np.flatnonzero(~is_held)),
    }
    return {name: split for name, split in splits.items() if len(split)}


def _in_folds(train: Examples, data: DataOptions, needs: Needs) -> Source:
    train = with_folds(_grouped(train, data, needs, by_features=True), data, needs.categorical)
    if not (unseen := _unseen(train, data, needs)).any():
        raise all_seen("val")
    val = _limited({"val": train.take(np.flatnonzero(unseen))}, data, needs.categorical)
    return {"train": train} | val


def with_folds(examples: Examples, data: DataOptions, categorical: bool) -> Examples:
    """Adds the column "fold". Each group goes to the fold that has the fewest of its class."""
    if (folds := _given_folds(examples)) is None:
        groups = _groups(examples)
        labels = examples.labels * categorical
        _, firsts, group_of, sizes = np.unique(
            groups, return_index=True, return_inverse=True, return_counts=True
        )
        filled = np.zeros((labels.max() + 1, FOLDS))  # Images so far, by class and fold.
        fold_of = np.zeros(len(firsts), int)
        for group in np.lexsort((_group_draws(examples, data)[firsts], -sizes)):
            own = filled[labels[firsts[group]]]
            fold_of[group] = np.lexsort((filled.sum(axis=0), own))[0]
            own[fold_of[group]] += sizes[group]
        folds = fold_of[group_of]
    return examples.with_columns({"fold": folds})


def _given_folds(examples: Examples) -> np.ndarray | None:
    """Reads a table's `fold` column. A group that it divides goes to one of its folds."""
    names, folds = np.unique(examples.columns.get("given fold", ()), return_inverse=True)
    if len(names) < 2:
        return None
    _, firsts, group_of = np.unique(_groups(examples), return_index=True, return_inverse=True)
    folds = np.unique(folds[firsts][group_of] % MAX_FOLDS, return_inverse=True)[1]
    return folds if folds.any() else None


def _grouped(examples: Examples, data: DataOptions, needs: Needs, *, by_features: bool) -> Examples:
    if examples.curated or "group" in examples.columns:
        return examples
    if data.is_large(examples):
        say_once(NO_NEAR_COPIES)
        return grouped(examples, data.group, None, needs.categorical, by_pixels=False)
    features = None
    if needs.features and by_features and data.group == "auto":
        features = needs.features(examples)
    return grouped(examples, data.group, features, needs.categorical, by_pixels=True)


def _groups(examples: Examples) -> np.ndarray:
    return examples.columns.get("group", np.arange(len(examples)))


def _unseen(examples: Examples, data: DataOptions, needs: Needs) -> np.ndarray:
    """Says which examples are in a group of which no earlier model has seen any image."""
    if not needs.seen:
        return np.ones(len(examples), bool)
    found = summaries(examples)
    is_exact = np.isin(found["hash"], needs.seen.hashes)
    is_exact |= np.isin(found["quick_hash"], needs.seen.hashes)
    is_seen = needs.seen.recognises(examples, is_exact, data.matching(needs.categorical))
    groups = _groups(examples)
    return ~np.isin(groups, groups[is_seen])


def all_seen(split: str) -> InputError:
    return InputError(
        f"init_from or the teacher has been trained on every image that could be in {split}, or on "
        "its subject, so the score would be too high. Add new images, or train that model again "
        f"with some held out. {SCORE_SEEN}"
    )


def _labels_kept_only(splits: Source, data: DataOptions, needs: Needs) -> Source:
    if not data.labelled:
        return splits
    train = splits["train"]
    return splits | {"train": train.take(_labels_kept(train, data, needs.categorical))}


def _limited(splits: Source, data: DataOptions, categorical: bool) -> Source:
    return {
        name: x.take(data.sample_of(name, x.labels * categorical, blocks_of(x)))
        for name, x in splits.items()
    }


def _labels_kept(train: Examples, data: DataOptions, categorical: bool) -> np.ndarray:
    """Returns the `data.labelled` rows that keep their labels, as many of each class."""
    groups = train.labels * categorical
    if data.labelled < (classes := len(np.unique(groups))):
        raise InputError(
            f"data.labelled={data.labelled} must be at least the number of classes, which is "
            f"{classes}."
        )
    if data.labelled > len(train):
        say(f"Note: data.labelled={data.labelled}, and there are only {len(train):,} labels.")
    hashes = np.arange(len(train)) if data.is_large(train) else content_hashes(train)
    return balanced_sample(hashes, groups, data.labelled, data.split_seed)


def _partly_labelled(found: Source, data: DataOptions, needs: Needs) -> Source:
    """Splits data in which labels are optional. No copy of a held-out image is trained on."""
    classes = [name for name in class_names_of(found) if name]
    found = {split: examples.relabelled(classes) for split, examples in found.items()}
    labelled = {split: x.labelled() for split, x in found.items() if len(x.labelled())}
    held = [x for split, x in found.items() if split != "train"]
    pool = [found["train"]]  # The images to train on without labels.
    splits: Source = {}
    if needs.categorical or len(np.unique(pool[0].labelled().labels)) > 1:
        labelled.setdefault("train", pool[0].labelled())
        splits = _with_val(labelled, data, dataclasses.replace(needs, categorical=True))
        held += [splits["val"]] if "val" in splits else []
        splits = _limited(splits, data, True)
        pool = [pool[0].take(np.flatnonzero(pool[0].labels == NO_LABEL))]
    if data.unlabelled:
        further = open_source(
            data.unlabelled, labels="optional", table=TableOptions(label_column=NONE)
        )
        others = {
            n: dataclasses.replace(x, reading=found["train"].reading)
            for n, x in with_train(further, data.unlabelled).items()
        }
        pool.append(others.pop("train"))
        held += others.values()

    parts = [_limited({"train": x.without_labels()}, data, False)["train"] for x in pool if len(x)]
    if "train" in splits:
        train = splits["train"]
        if data.labelled:
            kept = np.isin(np.arange(len(train)), _labels_kept(train, data, True))
            train = dataclasses.replace(train, labels=np.where(kept, train.labels, NO_LABEL))
        parts.insert(0, train)
    train = joined(parts)
    return splits | {"train": train if data.is_large(train) else _each_once(train, held)}


def _each_once(train: Examples, held: list[Examples]) -> Examples:
    """Drops copies, and sorts by content. The order of the folders would leak hidden labels."""
    hashes = content_hashes(train)
    by_label = np.argsort(train.labels == NO_LABEL, kind="stable")
    rows = by_label[np.unique(hashes[by_label], return_index=True)[1]]
    forbidden = np.concatenate([hashes[:0], *map(content_hashes, held)])
    rows = rows[(hashes[rows] != UNREADABLE) & ~np.isin(hashes[rows], forbidden)]
    rows = np.concatenate([rows, np.flatnonzero(hashes == UNREADABLE)])  # They are reported later.
    if not len(rows):
        raise InputError("Every training image is also a held-out one. Add more images.")
    if left_out := len(train) - len(rows):
        say(f"Leaving out {left_out:,} copies of other training images, or of held-out ones.")
    return train.take(rows)


# The choices below follow from what an image shows, and not from its name or the other images.
# So they stay as they are when a data set grows or is sorted anew, and copies are treated alike.


def draws(hashes: np.ndarray, seed: int, purpose: str) -> np.ndarray:
    """Gives each image a pseudo-random number from 0 to 1 that depends only on its pixels."""
    return np.array([hash_of(f"{purpose} {seed} {each}".encode()) / 2**64 for each in hashes])


def _group_draws(examples: Examples, data: DataOptions) -> np.ndarray:
    """Gives each image its group's number from 0 to 1. An image that cannot be read has none."""
    hashes = content_hashes(examples)
    groups = _groups(examples)
    least = np.full(groups.max() + 1, np.iinfo(np.uint64).max)
    np.minimum.at(least, groups[hashes != UNREADABLE], hashes[hashes != UNREADABLE])
    return np.where(hashes == UNREADABLE, np.inf, draws(least[groups], data.split_seed, "val"))


def hold_out_by_content(
    drawn: np.ndarray, labels: np.ndarray, fraction: float, allowed: np.ndarray
) -> np.ndarray:
    """Says which rows to hold out. A class of two or more groups is on both sides."""
    drawn = np.where(allowed, drawn, np.inf)
    held = [drawn[drawn < fraction]]
    kept = [drawn[:0]]
    for label in np.unique(labels):
        own = np.unique(drawn[(labels == label) & np.isfinite(drawn)])
        if allowed[labels == label].all():  # Otherwise the rows not allowed stay in `train`.
            kept.append(own[-1:])
            own = own[:-1]
        held.append(own[:1])
    return np.isin(drawn, np.setdiff1d(np.concatenate(held), np.concatenate(kept)))


def balanced_sample(hashes: np.ndarray, labels: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Samples the classes in turn. A larger sample holds all the rows of a smaller one."""
    drawn = draws(hashes, seed, "labelled")
    grouped = np.lexsort((drawn, labels))
    turn = np.empty(len(labels), int)
    turn[grouped] = np.arange(len(labels)) - np.searchsorted(labels[grouped], labels[grouped])
    return np.sort(np.lexsort((drawn, turn))[:count])
