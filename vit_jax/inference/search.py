"""Embeds image files, and finds those that are most like another image or a sentence."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.data.examples import Examples
from vit_jax.data.image_split import ImageSplit
from vit_jax.data.neighbours import nearest, unit
from vit_jax.data.summaries import UNREADABLE, content_hashes
from vit_jax.datasets.sources.folder import named_images
from vit_jax.inference.classifier import Classifier
from vit_jax.inference.loader import LoadOptions, load_classifier
from vit_jax.messages import InputError, UnreadableImage, listed, say


def search(
    model: Classifier | str | Path,
    folder: str | Path,
    *,
    like: Any = None,
    text: str | None = None,
    top_k: int = 10,
    skip_unreadable: bool = False,
) -> list[dict[str, Any]]:
    """Returns the images in a folder that are most like the image `like`, or like a `text`.

    Each result has a `path` and a `score`, which is the cosine similarity of the features, and the
    best comes first. `model` is a MODEL, or what `load` returned. An unreadable image is an error,
    unless `skip_unreadable` is set.
    """
    if (like is None) == (text is None):
        raise InputError("Give either an image (--like) or some words (--text).")
    if top_k < 1:
        raise InputError("top_k must be 1 or more.")
    if text is not None and not text.strip():
        raise InputError("--text needs some words.")
    if not isinstance(model, Classifier):
        model = load_classifier(model, LoadOptions(), "search")
    if text is None:
        query = model.embed([like])
    else:
        query = model.require_text_tower("--text").embed([text])
    split, features, problems = embed_paths(model, [folder])
    if problems:  # The best match may be among them.
        report = f"{len(problems):,} image(s) cannot be read:{listed(problems)}"
        if not skip_unreadable:
            raise InputError(
                f"{report}\nReplace or remove them, or skip them with --skip-unreadable."
            )
        say(f"Warning: skipping these. {report}")
    (scores,), (rows,) = nearest(unit(query), unit(features), top_k)
    pairs = zip(rows, scores, strict=True)
    return [{"path": split.examples.ids[row], "score": float(score)} for row, score in pairs]


# Images that are read only as far as their features are not yet known.


def readable(model: Classifier, examples: Examples) -> tuple[ImageSplit, dict[str, str]]:
    """Returns the images that can be read, and what is wrong with each of the others."""
    examples = examples.read_with(**model.preprocessing.reading)
    hashes = content_hashes(examples)
    problems = {}
    for row in np.flatnonzero(hashes == UNREADABLE).tolist():
        try:
            examples.read(examples.ids[row])
        except UnreadableImage as error:
            problems[examples.ids[row]] = str(error)
    split = ImageSplit(examples, model.preprocessing, hashes, None, 0.0)
    return split.take(np.flatnonzero(hashes != UNREADABLE)), problems


def embed_paths(
    model: Classifier, paths: Iterable[str | Path]
) -> tuple[ImageSplit, np.ndarray, list[str]]:
    """Returns the images in these files and folders, their features, and what cannot be read."""
    named = dict(named_images(paths))
    files = [path for path, why in named.items() if not why]
    split, unread = readable(model, Examples.of_files(files))
    problems = [f"{path}: {why}" for path, why in (named | unread).items() if why]
    if not len(split):
        raise InputError(f"There is no image that can be read:{listed(problems)}")
    return split, model.runner.cached(split, "Features"), problems
