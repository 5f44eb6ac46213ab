"""Once the images are read, takes out those that would make a held-out score too high."""

import numpy as np

from vit_jax.data.examples import Examples
from vit_jax.data.image_split import ImageSplit
from vit_jax.data.joining import joined
from vit_jax.data.splitting import without_copies
from vit_jax.datasets.copies import components, copy_links, links_of, overlapping
from vit_jax.datasets.groups import Links, guessed_links
from vit_jax.datasets.large_split import LargeSplit
from vit_jax.datasets.splitting import NO_NEAR_COPIES, DataOptions, Needs, all_seen
from vit_jax.datasets.subjects import subjects_of
from vit_jax.messages import say, say_once


def without_leaks(
    splits: dict[str, ImageSplit], data: DataOptions, needs: Needs
) -> tuple[dict[str, ImageSplit], dict[str, int]]:
    """Takes copies of held-out images out of `train`, and seen images out of the other splits.

    Also returns the counts, for `results.json`.
    """
    train = splits["train"]
    held = {name: x for name, x in splits.items() if name != "train"}
    if held and data.is_large(train) and not train.examples.curated:
        say_once(NO_NEAR_COPIES)
    if not held or data.score_seen or "fold" in train.examples.columns:
        return splits, {}
    counts: dict[str, int] = {}
    if not isinstance(train, LargeSplit):  # A large split leaves its copies out as it is read.
        train, counts = without_copies(train, _leaks(train, held, data, needs))
    for name, split in held.items():
        is_exact = split.is_among(needs.seen.hashes)
        seen = needs.seen.recognises(split.examples, is_exact, data.matching(needs.categorical))
        if seen.all():
            raise all_seen(name)
        if seen.any():
            say(
                f"Leaving {seen.sum():,} image(s) out of {name}, since an earlier model saw them "
                "or their subjects."
            )
            counts["seen_left_out"] = counts.get("seen_left_out", 0) + int(seen.sum())
            held[name] = split.take(np.flatnonzero(~seen))
    return {"train": train} | held, counts


def _leaks(
    train: ImageSplit, held: dict[str, ImageSplit], data: DataOptions, needs: Needs
) -> np.ndarray:
    """Says which training images have a copy or a near-copy among the held-out ones."""
    parts = [train, *held.values()]
    if train.examples.curated or data.group == "none" or data.is_large(train):
        links = links_of(np.concatenate([part.hashes for part in parts]))
    else:
        whole = joined(part.examples for part in parts)
        links = copy_links(whole)
        # A `val` that was held out here has groups already, though with a limit not by features.
        is_grouped = "group" in whole.columns and not (data.train_limit and needs.features)
        if data.group == "auto" and not is_grouped and not _has_subjects(train.examples, needs):
            guesses = guessed_links(whole, _features(whole, parts, needs), needs.categorical)
            # A wrong guess would cost a training image, so the pixels must bear it out.
            links += overlapping(whole, _across(guesses, len(train), len(whole)))
    groups = components(sum(map(len, parts)), links)
    return np.isin(groups[: len(train)], groups[len(train) :])


def _features(whole: Examples, parts: list[ImageSplit], needs: Needs) -> np.ndarray | None:
    """Returns a vector for each image of all the splits, if the run has a pretrained model."""
    if not needs.features:
        return None
    # A segmenter's feature maps are cached only for a set that is not too large, so each split goes
    # alone. Images that are not RGB must go together, since they are normalised by their own mean.
    if whole.dense and not whole.reading.channels:
        return np.concatenate([needs.features(part.examples) for part in parts])
    return needs.features(whole)


def _across(links: Links, trained: int, count: int) -> Links:
    """Keeps the links of the groups that lie both in and after the `trained` first rows."""
    groups = components(count, links)
    is_divided = np.isin(groups, np.intersect1d(groups[:trained], groups[trained:]))
    return [link for link in links if is_divided[link[0]]]


def _has_subjects(examples: Examples, needs: Needs) -> bool:
    """Says whether subjects relate so many images that a guess could only join different ones."""
    subjects = subjects_of(examples, "auto", needs.categorical).values()
    return any(len(links_of(ids, "")) >= len(examples) / 3 for ids in subjects)
