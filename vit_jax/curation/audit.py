"""A data set's likely wrong labels, copies and strangers. It changes no file."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.cache import cached_rows, digest
from vit_jax.config import load_config
from vit_jax.curation import findings
from vit_jax.curation.pictures import readable
from vit_jax.data.batches import on_all_cores
from vit_jax.data.images.examples import UNSPLIT, Examples, joined
from vit_jax.data.images.preprocessing import Preprocessing
from vit_jax.data.images.sources import absolute_source, open_source
from vit_jax.data.images.splits import DECODER, Split
from vit_jax.inference.classifier import Classifier, runner_of
from vit_jax.inference.features import cached_features
from vit_jax.inference.loader import load_classifier
from vit_jax.inference.witness import Trust
from vit_jax.messages import InputError, listed, say

THUMBNAIL = Preprocessing((12, 12), "squash", interpolation="bilinear")


@dataclasses.dataclass(frozen=True)
class Audit:
    pictures: Examples
    findings: list[dict[str, Any]]  # By kind, and within one the surest first.


def audit(source: str | Path, model: Classifier | str | Path | None = None) -> list[dict[str, Any]]:
    """What `audit --json` prints."""
    return run_audit(str(source), model, Trust()).findings


def run_audit(source: str, model: Classifier | str | Path | None, trust: Trust) -> Audit:
    found = open_source(source, labels="optional")
    model = _judge(model, trust, source)
    parts: list[Split] = []
    names: list[str] = []
    problems: list[str] = []
    for name in sorted(found.splits, key=lambda split: split != "train"):
        part, bad = readable(model, found.splits[name])
        parts, names, problems = [*parts, part], names + [name] * len(part), problems + bad
    if not names:
        raise InputError(f"No picture can be read:{listed(problems)}")
    if problems:
        say(f"Warning: {len(problems):,} picture(s) cannot be read:{listed(problems, 50)}")
    pictures = joined([part.examples for part in parts])
    hashes = np.concatenate([part.hashes for part in parts])
    everything = Split(pictures, model.preprocessing, hashes, None, 0.0)
    features = cached_features(runner_of(model))(everything, "Features")
    texts = [found.class_names[label] for label in pictures.labels]

    def finding(row: int, kind: str, score: float, **more: Any) -> dict[str, Any]:
        about = {"label": texts[row]} | ({"split": names[row]} if names[row] != UNSPLIT else {})
        return {"path": pictures.names[row], "kind": kind, "score": score} | more | about

    groups, twins = np.arange(len(pictures)), []
    for row, first, score in findings.copies(features, _thumbnails(everything)):
        groups[row] = first
        other = {"same_as": pictures.names[first], "other_label": texts[first]}
        twins.append(
            finding(row, "duplicate", score, **other, across_splits=names[row] != names[first])
        )
    far = dict(findings.outliers(features, groups))
    known = np.flatnonzero([bool(text) and ";" not in text for text in texts])
    doubted = (
        findings.wrong_labels(features[known], pictures.labels[known], groups[known])
        if len(known)
        else []
    )
    wrong = [
        finding(known[row], "label", score, suggestion=found.class_names[better])
        for row, better, score in doubted
        if known[row] not in far  # No other class would suit it either.
    ]
    strangers = [finding(row, "outlier", score) for row, score in far.items()]
    ranked = [
        sorted(kind, key=lambda each: (not each.get("across_splits"), -each["score"]))
        for kind in (wrong, twins, strangers)
    ]
    return Audit(pictures, [each for kind in ranked for each in kind])


def _judge(model: Classifier | str | Path | None, trust: Trust, source: str) -> Classifier:
    """By default the backbone of `linear_probe`, which then finds every feature in the cache."""
    if model is None:
        probe = load_config("linear_probe")
        model = load_classifier(probe.init_from, trust, "audit", probe.data.image_size)
        whole = {"resize": probe.data.resize, "crop_fraction": 1.0}
        model.preprocessing = dataclasses.replace(model.preprocessing, **whole)
        return model
    if not isinstance(model, Classifier):
        model = load_classifier(model, trust, "audit")
    config = model.metadata.config
    learned = model.class_names and config.get("transfer.method") != "linear_probe"
    if learned and config.get("data.source") == absolute_source(source):
        say(
            "Warning: this model was trained on these labels, and will defend the wrong ones. "
            "Leave out --model, or name one that never saw them."
        )
    return model


def _thumbnails(split: Split) -> np.ndarray:
    def one(row: int) -> np.ndarray:
        return THUMBNAIL.fit(split.examples.read(split.examples.names[row]))

    key = digest("thumbnails", DECODER, THUMBNAIL)
    return cached_rows(key, split.hashes, lambda rows: list(on_all_cores(one, rows)))
