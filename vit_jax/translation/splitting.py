"""Which sentence pairs a run trains on, and which it holds out."""

import dataclasses

import numpy as np

from vit_jax.data.sampling import hold_out
from vit_jax.data.splitting import SCORE_SEEN
from vit_jax.datasets.splitting import DataOptions
from vit_jax.datasets.stored_splits import contents_of
from vit_jax.messages import InputError, say
from vit_jax.translation.parallel_text import Pairs, open_parallel
from vit_jax.workdir.splits import StoredSplits


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextOptions(DataOptions):
    """The config's `data` keys of the same names."""

    source_language: str
    target_language: str

    @property
    def languages(self) -> tuple[str, str]:
        return self.source_language, self.target_language


def split_sentences(data: TextOptions) -> dict[str, Pairs]:
    """Returns `train`, `val` and `test`. Pairs with one source sentence stay together."""
    splits = data.wanted(data.with_room_for_val(open_parallel(data.source, data.languages)))
    if not splits.get("train"):
        raise InputError(f"{data.source} has no sentence pairs in train.{data.source_language}.")
    if fraction := data.fraction_to_hold_out(splits):
        train = splits["train"]
        numbers: dict[str, int] = {}
        groups = [numbers.setdefault(sentence, len(numbers)) for sentence in train.sources]
        _, held = hold_out(np.zeros(len(numbers), int), fraction, data.split_seed)
        is_held = np.isin(groups, held)
        splits["val"] = train.take(np.flatnonzero(is_held))
        splits["train"] = train.take(np.flatnonzero(~is_held))
    return {
        name: pairs.take(data.sample_of(name, np.zeros(len(pairs), int)))
        for name, pairs in splits.items()
        if pairs
    }


def without_repeats(splits: dict[str, Pairs]) -> tuple[dict[str, Pairs], dict[str, int]]:
    """Takes the sentences that are also held out from `train`, and counts them."""
    held = {x for name, pairs in splits.items() if name != "train" for x in pairs.sources}
    train = splits["train"]
    kept = [row for row, sentence in enumerate(train.sources) if sentence not in held]
    if not kept:
        raise InputError(f"Every training sentence is also a held-out one. {SCORE_SEEN}")
    count = len(train) - len(kept)
    if not count:
        return splits, {}
    say(f"Leaving {count:,} sentence(s) out of train, since they are also held out.")
    return splits | {"train": train.take(kept)}, {"copies_left_out": count}


def restore(stored: StoredSplits, data: TextOptions) -> dict[str, Pairs] | None:
    """Returns the listed pairs again, or None if the source has changed."""
    if stored.contents != contents_of(data, {}, stored.scanned):
        return None
    source = open_parallel(data.source, data.languages)
    homes = {id: (pairs, row) for pairs in source.values() for row, id in enumerate(pairs.ids)}
    splits = {}
    for name, ids in stored.ids.items():
        pairs, _ = homes[ids[0]]  # All the pairs of a split come from one pair of files.
        splits[name] = pairs.take([homes[id][1] for id in ids])
    return splits
