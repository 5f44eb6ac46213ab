"""Groups of related images, which must fall on one side of a split and count once in an interval.

If two photographs of one patient are on different sides, a model scores by recognising the patient.
"""

import os

import numpy as np

from vit_jax.data.copies import components, copy_links, links_of, looks
from vit_jax.data.examples import Examples
from vit_jax.data.neighbours import nearest, unit
from vit_jax.data.subjects import subject_columns, subject_folders
from vit_jax.data.summaries import UNREADABLE, content_hashes, summaries
from vit_jax.messages import InputError, say

Links = list[tuple[int, int]]

# Two images are near-copies if their features are closer than NEAR times the distance from each to
# its NEIGHBOUR-th nearest image. Being relative, it leaves alone a set whose images are all alike.
NEAR, NEIGHBOUR = 0.4, 20
VARIED = 0.1  # Thumbnails that are all nearer than this, as under a fixed camera, say nothing.
MIN_GROUPS = 10
MAX_FOR_THUMBNAILS = 10_000  # The time goes with the square of the images.


def group_numbers(
    examples: Examples,
    how: str = "auto",
    features: np.ndarray | None = None,
    categorical: bool = True,
    *,
    by_pixels: bool = True,
) -> tuple[np.ndarray, list[str]]:
    """Gives each image's group, and the reasons that joined any. `how` is `data.group`."""
    found: dict[str, Links] = {}
    if by_pixels:
        found["exact copies"] = links_of(content_hashes(examples), UNREADABLE)
    subjects = subject_columns(examples)
    if how not in ("auto", "none", "folder") and not subjects:
        raise InputError(f"data.group={how} needs a table. For a folder, use auto, folder or none.")
    for header, cells in subjects.items():
        found[header] = links_of(cells, "")
    if how == "folder":
        found["folder"] = links_of(np.array(list(map(os.path.dirname, examples.ids))))
    if how == "auto" and examples.are_files:
        found["folder"] = links_of(subject_folders(examples, categorical), "")
    if how == "auto" and by_pixels:
        # Where most images' subjects are known, a guess could only join different subjects.
        guesses = all(len(x) < len(examples) / 3 for n, x in found.items() if n != "exact copies")
        found["copies"] = copy_links(examples)
        if guesses:
            found["near-copies"] = guessed_links(examples, features, categorical)

    links: Links = []
    groups, reasons = np.arange(len(examples)), list[str]()
    for reason, more in found.items():
        if any(groups[one] != groups[other] for one, other in more):
            links, reasons = links + more, [*reasons, reason]
            groups = components(len(examples), links)
    return groups, reasons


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
    if _are_too_few(groups, examples.labels * categorical) and set(reasons) - {
        "exact copies",
        "near-copies",
    }:
        raise InputError(
            f"Keeping related images together puts {summary}, which leaves too little to score on. "
            "Add images of other subjects, or say what relates these: --config.data.group=folder "
            "for each image's own folder, or a column's name. If nothing does, data.group=none."
        )
    say(f"Grouped {summary}. Each group stays on one side (data.group).")
    return examples.with_columns({"group": groups})


def _are_too_few(groups: np.ndarray, labels: np.ndarray) -> bool:
    """Says whether there are few groups, or half of the classes are each a single group."""
    classes = np.unique(labels)
    in_class = np.bincount(np.unique(np.c_[labels, groups], axis=0)[:, 0])[classes]
    lone = (in_class == 1) & (np.bincount(labels)[classes] > 1)
    return len(np.unique(groups)) < min(MIN_GROUPS, len(groups) / 2) or 2 * lone.sum() >= len(lone)


def guessed_links(examples: Examples, features: np.ndarray | None, categorical: bool) -> Links:
    """Links near-copies by their features or, in a set that is not too large, their thumbnails."""
    if features is not None:
        return near_copy_links(features, examples.labels, categorical)
    if len(examples) > MAX_FOR_THUMBNAILS:
        return []
    vectors = looks(summaries(examples)["thumbnail"])  # These show only the smaller shifts.
    return near_copy_links(vectors, examples.labels, categorical, VARIED)


def near_copy_links(
    features: np.ndarray, labels: np.ndarray, categorical: bool = True, least: float = 0.0
) -> Links:
    """Links crops, mirror images and video frames, by a pretrained model's features.

    The images of a small class are all near each other, so there a nearer neighbour is the measure.
    A chain of links stops at a quarter of a large class, or at half of a small one.
    """
    if len(features) < 3:
        return []
    _, label_of, counts = np.unique(labels, return_inverse=True, return_counts=True)
    sizes = counts[label_of] if categorical else np.maximum(counts[label_of], len(labels) // 5)
    cosines, others = nearest(None, unit(features), NEIGHBOUR)
    ranks = np.clip(sizes // 2, 1, cosines.shape[1])
    usual = 1 - cosines[np.arange(len(labels)), ranks - 1]
    usual[usual < least] = 0
    rows, columns = np.nonzero(
        np.abs(1 - cosines) < NEAR * np.minimum(usual[:, None], usual[others])
    )

    from scipy.cluster.hierarchy import DisjointSet

    sets, largest, links = DisjointSet(range(len(labels))), np.maximum(ranks, sizes // 4), []
    for index in np.argsort(-cosines[rows, columns], kind="stable"):
        pair = int(rows[index]), int(others[rows[index], columns[index]])
        if sum(map(sets.subset_size, pair)) <= largest[list(pair)].min() and sets.merge(*pair):
            links.append(pair)
    return links


def effective_size(groups: np.ndarray) -> float:
    """Counts the groups, with unequal ones counting for less (Kish's effective sample size)."""
    sizes = np.unique(groups, return_counts=True)[1]
    return float(sizes.sum() ** 2 / (sizes**2).sum())
