"""Which of a packaged dataset's examples a run trains on, and which it holds out for its scores."""

import dataclasses
from collections.abc import Collection
from typing import Any, TypeVar

import numpy as np

from vit_jax.data.examples import UNSPLIT, Source
from vit_jax.data.image_split import ImageSplit
from vit_jax.data.sampling import hold_out, sample
from vit_jax.messages import InputError, listed, say, say_once

T = TypeVar("T")

DEFAULT_VAL_FRACTION = 0.1  # Held out of a source that has nothing else to be scored on.
SCORE_SEEN = "To score them anyway, add --config.data.score_seen=true."


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitOptions:
    """The config's `data` keys of the same names."""

    source: str
    val_fraction: float
    train_limit: int
    eval_limit: int
    split_seed: int
    score_test: bool
    score_seen: bool = False
    hold_out: bool = True

    def with_room_for_val(self, splits: dict[str, T]) -> dict[str, T]:
        """Where `val` is to be held out of `train`, the source's own `val` serves as `test`."""
        if not (self.val_fraction and "val" in splits):
            return splits
        role = "is not used, since it has a test split" if "test" in splits else "is scored as test"
        say_once(f"With data.val_fraction, val is a part of train. The source's own val {role}.")
        return {"test": splits["val"]} | {name: x for name, x in splits.items() if name != "val"}

    def wanted(self, splits: dict[str, T]) -> dict[str, T]:
        names = ("train", "val", "test") if self.score_test else ("train", "val")
        return {name: splits[name] for name in names if name in splits}

    def fraction_to_hold_out(self, splits: Collection[str]) -> float:
        has_nothing_to_score = len(splits) == 1 and self.hold_out
        return self.val_fraction or (DEFAULT_VAL_FRACTION if has_nothing_to_score else 0.0)

    def sample_of(self, split: str, strata: np.ndarray, blocks: Any = None) -> np.ndarray:
        """Returns the rows of a split that its limit leaves, with the strata in proportion."""
        limit = self.train_limit if split == "train" else self.eval_limit
        return sample(strata, limit, self.split_seed, blocks)


def split_packaged(source: Source, options: SplitOptions, categorical: bool) -> Source:
    """Returns `train`, and whichever of `val` and `test` exist or are held out."""
    splits = options.wanted(options.with_room_for_val(with_train(source, options.source)))
    splits = of_trained_classes(splits, options.source, categorical)
    if fraction := options.fraction_to_hold_out(splits):
        train = splits["train"]
        kept, held = hold_out(train.labels * categorical, fraction, options.split_seed)
        splits |= {"val": train.take(held), "train": train.take(kept)}
    return {
        name: examples.take(options.sample_of(name, examples.labels * categorical))
        for name, examples in splits.items()
        if len(examples)
    }


def with_train(source: Source, name: str) -> Source:
    """Returns the splits by name. A source that has no splits is all `train`."""
    splits = {"train" if split == UNSPLIT else split: x for split, x in source.items()}
    if "train" not in splits:
        raise InputError(f"{name} has no train split, only {', '.join(splits)}. Add one.")
    return splits


def of_trained_classes(splits: Source, name: str, categorical: bool) -> Source:
    """Numbers the labels by the classes that `train` has, and refuses any other class."""
    train = splits["train"]
    classes = train.class_names
    if categorical:
        classes = [classes[label] for label in np.unique(train.labels)]
    if categorical and len(classes) < 2:
        have = f"are all of one class, {classes[0]!r}" if classes else "have no labels"
        raise InputError(
            f"The training images of {name} {have}. A classifier needs two or more: add a class "
            "or, if the class folders are further down, name the folder that holds them."
        )
    return {split: x.relabelled(classes, f"The {split} split") for split, x in splits.items()}


def without_copies(train: ImageSplit, is_copy: np.ndarray) -> tuple[ImageSplit, dict[str, int]]:
    """Takes the copies of held-out images out of `train`, and counts them for `results.json`."""
    if not is_copy.any():
        return train, {}
    if is_copy.all():
        raise InputError(f"Every training image is also a held-out one. {SCORE_SEEN}")
    count = int(is_copy.sum())
    names = listed(train.examples.take(np.flatnonzero(is_copy)).ids, 5)
    say(
        f"Leaving {count:,} image(s) out of train, whose copies or near-copies are held out:{names}"
    )
    return train.take(np.flatnonzero(~is_copy)), {"copies_left_out": count}
