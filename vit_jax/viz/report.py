"""One self-contained HTML page about one run or several."""

import base64
import contextlib
import dataclasses
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jinja2
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from vit_jax.comparison.groups import Comparison, compare_trials
from vit_jax.comparison.table import cells
from vit_jax.comparison.trials import Trial, find_trials
from vit_jax.config import stored_config, typed
from vit_jax.data.images.augment import Augmentation
from vit_jax.data.images.examples import sample
from vit_jax.data.images.splits import Split, read_splits
from vit_jax.inference.classifier import Classifier, assess, find_examples, task_of
from vit_jax.inference.loader import open_model
from vit_jax.inference.witness import Trust
from vit_jax.messages import InputError, as_text, say
from vit_jax.models import ViT
from vit_jax.viz import model_plots
from vit_jax.viz.attention import NoAttention
from vit_jax.viz.comparisons import against
from vit_jax.viz.curves import draw_curves, metric_names
from vit_jax.viz.drawing import caption, plain_text
from vit_jax.workdir import runs
from vit_jax.workdir.metadata import Metadata

MAX_PLOTS = 8
MAX_SCORED_PIXELS = 2**24  # All of CIFAR-10's test split, or some 300 pictures of 224x224.


@dataclasses.dataclass
class Run:
    name: str
    folder: Path
    metadata: Metadata
    lines: list[dict[str, Any]]
    results: dict[str, Any]  # Of an unfinished run, the latest that was logged.
    state: str  # Empty if it has finished.
    parts: dict[str, Any] = dataclasses.field(default_factory=dict)
    left_out: list[str] = dataclasses.field(default_factory=list)


def render_report(workdirs: Sequence[str], trust: Trust) -> str:
    trials = find_trials(workdirs)
    shared = os.path.commonpath([trial.folder.parent for trial in trials])
    comparison, notes = _compared(trials)
    # Of a sweep, the first seed of each group is drawn, and only the best group's is looked into.
    named = {os.path.abspath(runs.as_workdir(name)) for name in workdirs}
    rows = comparison.rows if comparison else [{"workdirs": [str(t.folder)]} for t in trials]
    drawn = named | {row["workdirs"][0] for row in rows}
    opened = named | {(comparison.best if comparison else rows[0])["workdirs"][0]}
    found = [
        _read_run(t, str(t.folder.relative_to(shared))) for t in trials if str(t.folder) in drawn
    ]
    with plain_text():
        for run in found:
            if not run.metadata.reads_text and str(run.folder) in opened:
                _look_inside(run, trust)
            for reason in run.left_out:
                say(f"Warning: {run.name}: {reason}")
        lines = {caption(run.name): run.lines for run in found}
        curves = {by: _uri(draw_curves(lines, by)) for by in ("step", "seconds")}
        varied = list(comparison.rows[0]["settings"])[:MAX_PLOTS] if comparison else []
        plots = {key: _uri(against(comparison, key)) for key in varied if comparison}
    configs = [run.metadata.config for run in found]
    metrics = metric_names(run.results for run in found)
    names = [f"{split}_{name}" for name in metrics for split in ("train", "val", "test")]
    scores = [name for name in names if any(name in run.results for run in found)]
    keys = dict.fromkeys(key for config in configs for key in config)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("vit_jax.viz", "."), autoescape=True
    )
    return environment.get_template("report.html").render(
        runs=found,
        curves=curves,
        scores=scores,
        score=as_text,
        differing=[key for key in keys if any(c.get(key) != configs[0].get(key) for c in configs)],
        comparison=cells(comparison) if comparison else None,
        notes=notes,
        plots=plots,
    )


def _compared(trials: list[Trial]) -> tuple[Comparison | None, list[str]]:
    try:
        comparison = compare_trials(trials) if len(trials) > 1 else None
    except InputError as error:
        return None, [f"The runs are not compared. {error}"]
    return comparison, comparison.notes if comparison else []


def _read_run(trial: Trial, name: str) -> Run:
    lines = runs.read_metrics(trial.folder)
    latest = {name: value for line in lines for name, value in line.items()}
    state = "" if trial.results else "diverged" if trial.diverged else "unfinished"
    return Run(name, trial.folder, trial.metadata, lines, trial.results or latest, state)


def _look_inside(run: Run, trust: Trust) -> None:
    try:
        model = open_model(run.folder, trust)
    except InputError as error:
        return run.left_out.append(f"Everything that needs the model is left out: {error}")
    if isinstance(model.module, ViT):
        if "params/positions" in model.weights:
            with contextlib.suppress(NoAttention):
                run.parts["positions"] = _uri(model_plots.position_similarity(model))
        if not model.module.stem and "params/patches/kernel" in model.weights:
            run.parts["filters"] = _uri(model_plots.patch_filters(model))
    try:
        _add_data_parts(run, model)
    except InputError as error:
        run.left_out.append(f"Everything that needs the data is left out: {error}")


def _read_sample(
    model: Classifier, split: str | None, limit: int
) -> tuple[str, Split, int, list[str]]:
    name, examples, texts = find_examples(model, None, split)
    chosen = {
        name: examples.take(sample(examples.labels * task_of(model).categorical, limit, seed=0))
    }
    read = read_splits(chosen, model.preprocessing, skip_unreadable=True)[name]
    return name, read, len(examples), texts


def _add_data_parts(run: Run, model: Classifier) -> None:
    limit = max(MAX_SCORED_PIXELS // int(np.prod(model.preprocessing.size)), len(model.class_names))
    name, split, whole, texts = _read_sample(model, None, limit)
    if whole <= limit:
        model.metadata.require_same_data(name, split.fingerprint())
    names, scores = split.examples.names, assess(model, split, texts)
    if {"accuracy", "per_class"} <= scores.keys():
        for wrong in scores["worst_mistakes"]:
            wrong["picture"] = _uri(split.pixels(np.array([names.index(wrong["path"])]))[0])
        run.parts["scores"] = scores | {"split": name, "whole": whole}
        run.parts["confusion"] = _uri(model_plots.confusion_matrix(scores))
    if isinstance(model.module, ViT):
        with contextlib.suppress(NoAttention):
            pixels = split.spread_sample(2**15)
            run.parts["distance"] = _uri(model_plots.attention_distance(model, pixels))

    train = _read_sample(model, "train", 16)[1]
    order = np.random.default_rng(0).permutation(len(train))
    augment = jax.jit(typed(Augmentation, stored_config(run.metadata.config).augment).__call__)
    keys, targets = jax.random.split(jax.random.key(0), len(order)), np.zeros((len(order), 1))
    augmented, _ = augment(keys, train.pixels(order), targets, order)
    run.parts["batch"] = [
        _uri(picture) for picture in np.rint(np.asarray(augmented)).astype(np.uint8)
    ]


def _uri(picture: Figure | np.ndarray) -> str:
    file = io.BytesIO()
    if isinstance(picture, Figure):
        picture.savefig(file, format="png", metadata={"Software": None})
    else:
        Image.fromarray(picture).save(file, "png")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
