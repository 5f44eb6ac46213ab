"""Groups of related images, which must fall on one side of a split and count once in an interval.

If two photographs of one patient are on different sides, a model scores by recognising the patient.
"""

import collections
import os
from pathlib import PurePath

import numpy as np

from vit_jax.data.copies import components, copy_links, links_of, looks
from vit_jax.data.examples import Examples, Source
from vit_jax.data.image_split import UNREADABLE, content_hashes, summaries
from vit_jax.data.neighbours import nearest, unit
from vit_jax.data.sources.names import MISSING_LABEL, folders_below_class, tidy_label
from vit_jax.messages import InputError, listed, say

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
    subjects = _subjects(examples)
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
        if guesses and features is not None:
            found["near-copies"] = near_copy_links(features, examples.labels, categorical)
        elif guesses and len(examples) <= MAX_FOR_THUMBNAILS:  # These show only the smaller shifts.
            vectors = looks(summaries(examples)["thumbnail"])
            found["near-copies"] = near_copy_links(vectors, examples.labels, categorical, VARIED)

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


def _subjects(examples: Examples) -> dict[str, np.ndarray]:
    """Gives a table's columns of subjects by their headers. An unknown subject is ""."""
    return {
        name.removeprefix("subject:"): np.array(
            ["" if MISSING_LABEL.fullmatch(x) else tidy_label(x).casefold() for x in cells]
        )
        for name, cells in examples.columns.items()
        if name.startswith("subject:")
    }


def require_subjects_apart(source: Source) -> None:
    """Refuses a table whose own splits have one subject on both sides."""
    trained = _subjects(source["train"])
    for name in source.keys() - {"train"}:
        for header, cells in _subjects(source[name]).items():
            if both := sorted(set(cells) & set(trained.get(header, ())) - {""}):
                raise InputError(
                    f"These values of {header} are in both train and {name}, which would flatter "
                    f"the score:{listed(both, 5)}\nTo have the data split anew, add "
                    "--config.data.split_column=none. If it is meant, add --config.data.group=none."
                )


def subject_folders(examples: Examples, categorical: bool) -> np.ndarray:
    """Gives each image's folder below its class, past any folders that hold the whole class."""
    below, by_class = folders_below_class(examples), collections.defaultdict(list)
    if not any(below):  # A table's paths may not name the class. Many folders are still subjects.
        own = np.array(list(map(os.path.dirname, examples.ids)))
        sizes = collections.Counter(
            label for label, _ in set(zip(examples.labels, own, strict=True))
        )
        is_class = np.array([categorical and sizes[label] == 1 for label in examples.labels], bool)
        own[is_class] = ""
        return own if len(set(own)) >= 2 * MIN_GROUPS else np.full(len(own), "")
    for label, folders in zip(examples.labels, below, strict=True):
        by_class[label].append("/".join(folders))
    skipped = {label: len(PurePath(os.path.commonpath(x)).parts) for label, x in by_class.items()}
    pairs = zip(examples.labels, below, strict=True)
    return np.array(["".join(folders[skipped[label] :][:1]) for label, folders in pairs])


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
