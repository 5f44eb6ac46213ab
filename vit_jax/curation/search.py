"""The pictures that are most like another, or like a sentence."""

from pathlib import Path
from typing import Any

from vit_jax.curation.pictures import embed_paths
from vit_jax.inference.classifier import Classifier, sentences_of
from vit_jax.inference.loader import load_classifier
from vit_jax.inference.neighbours import nearest, unit
from vit_jax.inference.witness import Trust
from vit_jax.messages import InputError, listed, say


def search(
    model: Classifier | str | Path,
    folder: str | Path,
    *,
    like: Any = None,
    text: str | None = None,
    top_k: int = 10,
) -> list[dict[str, Any]]:
    """Each `path` with its `score`, the cosine of the features, best first."""
    if (like is None) == (text is None):
        raise InputError("Give either a picture (--like) or some words (--text).")
    if top_k < 1 or (text is not None and not text.strip()):
        raise InputError("top_k must be 1 or more." if top_k < 1 else "--text needs some words.")
    if not isinstance(model, Classifier):
        model = load_classifier(model, Trust(), "search")
    query = model.embed([like]) if text is None else sentences_of(model, "--text").embed([text])
    split, features, problems = embed_paths(model, [folder])
    if problems:
        say(f"Warning: passing over {len(problems):,} that cannot be read:{listed(problems)}")
    (scores,), (rows,) = nearest(unit(query), unit(features), top_k)
    pairs = zip(rows, scores, strict=True)
    return [{"path": split.examples.names[row], "score": float(score)} for row, score in pairs]
