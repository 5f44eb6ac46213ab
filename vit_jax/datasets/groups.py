"""Groups of related images, which must fall on one side of a split and count once in an interval.

If two photographs of one patient are on different sides, a model scores by recognising the patient.
"""

import os

import numpy as np

from vit_jax.data.examples import Examples
from vit_jax.data.neighbours import nearest, unit
from vit_jax.data.summaries import UNREADABLE, content_hashes, summaries
from vit_jax.datasets.copies import components, copy_links, links_of, looks
from vit_jax.datasets.subjects import subject_columns, subject_folders
from vit_jax.messages import InputError, say

Links = list[tuple[int, int]]  # Pairs of rows.

# Two images are near-copies if their features are closer than NEAR times the distance from each to
# its NEIGHBOUR-th nearest image. A relative measure leaves alone a set whose images are all alike.
NEAR = 0.4
NEIGHBOUR = 20
# Thumbnails whose neighbours are all nearer than this, as under a fixed camera, are never linked.
VARIED = 0.1
MIN_GROUPS = 10
MAX_FOR_THUMBNAILS = 10_000  # The time grows with the square of the number of images.


def group_numbers(
    examples: Examples,
    how: str = "auto",
    features: np.ndarray | None = None,
    categorical: bool = True,
    *,
    by_pixels: bool = True,
) -> tuple[np.ndarray, list[str]]:
    """Returns each image's group, and the reasons that joined any images. `how` is `data.group`."""
    by_reason: dict[str, Links] = {}
    if by_pixels:
        by_reason["exact copies"] = links_of(content_hashes(examples), UNREADABLE)
    by_subject = _subject_links(examples, how, categorical)
    by_reason |= by_subject
    if how == "auto" and by_pixels:
        by_reason["copies"] = copy_links(examples)
        # Where most images' subjects are known, a guess could only join different subjects.
        subjects_are_known = any(len(links) >= len(examples) / 3 for links in by_subject.values())
        if not subjects_are_known:
            by_reason["near-copies"] = guessed_links(examples, features, categorical)

    groups = np.arange(len(examples))
    all_links: Links = []
    reasons = []
    for reason, links in by_reason.items():
        joins_groups = any(groups[one] != groups[other] for one, other in links)
        if joins_groups:
            all_links += links
            reasons.append(reason)
            groups = components(len(examples), all_links)
    return groups, reasons


def _subject_links(examples: Examples, how: str, categorical: bool) -> dict[str, Links]:
    """Links the images of each subject, by each column of ids and by the folders."""
    columns = subject_columns(examples)
    if how not in ("auto", "none", "folder") and not columns:
        raise InputError(f"data.group={how} needs a table. For a folder, use auto, folder or none.")
    links = {header: links_of(ids, "") for header, ids in columns.items()}
    if how == "folder":
        links["folder"] = links_of(np.array([os.path.dirname(path) for path in examples.ids]))
    if how == "auto" and examples.are_files:
        links["folder"] = links_of(subject_folders(examples, categorical), "")
    return links


def grouped(
    examples: Examples, how: str, features: np.ndarray | None, categorical: bool, by_pixels: bool
) -> Examples:
    """Adds the column "group", says what was grouped, and refuses if too few groups are left."""
    groups, reasons = group_numbers(examples, how, features, categorical, by_pixels=by_pixels)
    if not reasons:
        return examples.with_columns({"group": groups})
    summary = (
        f"{len(examples):,} images into {len(np.unique(groups)):,} groups, by {', '.join(reasons)}"
    )
    may_refuse = bool(set(reasons) - {"exact copies", "near-copies"})
    if may_refuse and _are_too_few(groups, examples.labels * categorical):
        raise InputError(
            f"Keeping related images together puts {summary}, which leaves too little to score on. "
            "Add images of other subjects, or say which images are related: "
            "--config.data.group=folder groups them by folder, and a column's name groups them by "
            "that column. If no images are related, use data.group=none."
        )
    say(f"Grouped {summary}. Each group stays on one side (data.group).")
    return examples.with_columns({"group": groups})


def groups_in_each_class(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Returns how many different groups have each label, indexed by the label."""
    distinct_pairs = np.unique(np.c_[labels, groups], axis=0)
    return np.bincount(distinct_pairs[:, 0])


def _are_too_few(groups: np.ndarray, labels: np.ndarray) -> bool:
    """Says whether there are few groups, or half of the classes are each a single group."""
    if len(np.unique(groups)) < min(MIN_GROUPS, len(groups) / 2):
        return True
    classes, sizes = np.unique(labels, return_counts=True)
    is_one_group = (groups_in_each_class(labels, groups)[classes] == 1) & (sizes > 1)
    return bool(is_one_group.mean() >= 0.5)


def guessed_links(examples: Examples, features: np.ndarray | None, categorical: bool) -> Links:
    """Links near-copies by their features or, in a set that is not too large, their thumbnails."""
    if features is not None:
        return near_copy_links(features, examples.labels, categorical)
    if len(examples) > MAX_FOR_THUMBNAILS:
        return []
    vectors = looks(summaries(examples)["thumbnail"])  # Thumbnails show only the smaller shifts.
    return near_copy_links(vectors, examples.labels, categorical, VARIED)


def near_copy_links(
    features: np.ndarray, labels: np.ndarray, categorical: bool = True, least: float = 0.0
) -> Links:
    """Links crops, mirror images and video frames, by a pretrained model's features.

    The images of a small class are all near each other, so there a nearer neighbour is the measure.
    A chain of links stops at a quarter of a large class, or at half of a small one. An image whose
    usual distance to its neighbours is under `least` is not linked.
    """
    if len(features) < 3:
        return []
    _, label_of, counts = np.unique(labels, return_inverse=True, return_counts=True)
    class_sizes = counts[label_of]
    if not categorical:  # Such labels make no classes, so assume about five.
        class_sizes = np.maximum(class_sizes, len(labels) // 5)

    cosines, neighbours = nearest(None, unit(features), NEIGHBOUR)
    distances = 1 - cosines  # [images, neighbours]
    ranks = np.clip(class_sizes // 2, 1, distances.shape[1])
    usual = distances[np.arange(len(labels)), ranks - 1]
    usual[usual < least] = 0
    is_near = np.abs(distances) < NEAR * np.minimum(usual[:, None], usual[neighbours])
    rows, columns = np.nonzero(is_near)

    from scipy.cluster.hierarchy import DisjointSet

    chains = DisjointSet(range(len(labels)))
    largest_chain = np.maximum(ranks, class_sizes // 4)
    links = []
    for index in np.argsort(-cosines[rows, columns], kind="stable"):  # The nearest pairs first.
        one = int(rows[index])
        other = int(neighbours[one, columns[index]])
        joined_size = chains.subset_size(one) + chains.subset_size(other)
        has_room = joined_size <= min(largest_chain[one], largest_chain[other])
        if has_room and not chains.connected(one, other):
            chains.merge(one, other)
            links.append((one, other))
    return links


def effective_size(groups: np.ndarray) -> float:
    """Counts the groups, with unequal ones counting for less (Kish's effective sample size)."""
    _, sizes = np.unique(groups, return_counts=True)
    return float(sizes.sum() ** 2 / (sizes**2).sum())
