"""One self-contained HTML page about one run or several."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from vit_jax import own_code, registry
from vit_jax.data.examples import Examples
from vit_jax.data.image_split import ImageSplit
from vit_jax.data.loader import Sampler
from vit_jax.data.sampling import sample
from vit_jax.datasets.groups import effective_size
from vit_jax.inference import evaluation
from vit_jax.inference.classifier import Classifier
from vit_jax.inference.loader import LoadOptions, open_model
from vit_jax.messages import InputError, as_text, note_on_accuracy, say
from vit_jax.sweeps.compare import Comparison, Trial, compare_trials, find_trials
from vit_jax.sweeps.tables import cells
from vit_jax.tasks.classification import Classification
from vit_jax.tasks.mistakes import MISTAKES_KEPT
from vit_jax.tasks.task import first_context
from vit_jax.tasks.two_classes import flagged_at_thresholds
from vit_jax.training.build import image_loader
from vit_jax.training.helpers import bound_helpers
from vit_jax.training.state import HELPER
from vit_jax.training.views import Views
from vit_jax.viz import figures
from vit_jax.viz.attention import NoAttention
from vit_jax.viz.figures import against, caption, plain_text
from vit_jax.viz.pages import render, small, uri
from vit_jax.workdir import runs
from vit_jax.workdir.curves import draw_curves, metric_names
from vit_jax.workdir.metadata import Metadata, read_json
from vit_jax.workdir.restoring import StoredCheckpoints
from vit_jax.workdir.same_run import require_same_data

SHOWN_IMAGES = 16
MAX_MISTAKES = 500  # How many get an image when a whole split is scored.
MAX_PLOTS = 8
MAX_SCORED_PIXELS = 2**24  # All of CIFAR-10's test split, or some 300 images of 224x224.


@dataclasses.dataclass
class Run:
    name: str
    folder: Path
    metadata: Metadata
    lines: list[dict[str, Any]]
    results: dict[str, Any]  # An unfinished run has its latest logged metrics here.
    state: str  # "diverged", "unfinished", or empty for a finished run.
    parts: dict[str, Any] = dataclasses.field(default_factory=dict)
    left_out: list[str] = dataclasses.field(default_factory=list)


def render_report(
    workdirs: Sequence[str],
    load_options: LoadOptions,
    source: str = "",
    table: dict[str, str] | None = None,
) -> str:
    trials = find_trials(workdirs)
    shared = os.path.commonpath([trial.folder.parent for trial in trials])
    comparison, notes = _compared(trials)
    if load_options.precision != "float32":
        precision = load_options.precision
        notes = [*notes, f"The scores for each class and the mistakes are in {precision}."]
    # In a sweep, each group's first seed gets curves, and only the best group's model is loaded.
    named = {os.path.abspath(runs.as_workdir(name)) for name in workdirs}
    rows = comparison.rows if comparison else [{"workdirs": [str(t.folder)]} for t in trials]
    drawn = named | {row["workdirs"][0] for row in rows}
    opened = named | {(comparison.best if comparison else rows[0])["workdirs"][0]}
    found = [
        _read_run(t, str(t.folder.relative_to(shared))) for t in trials if str(t.folder) in drawn
    ]
    if source and all(run.metadata.reads_text for run in found):
        raise InputError("--data shows the mistakes of image models. Leave it out.")
    with plain_text():
        for run in found:
            if not run.metadata.reads_text and str(run.folder) in opened:
                _look_inside(run, load_options, source, table)
            for reason in run.left_out:
                say(f"Warning: {run.name}: {reason}")
        lines = {caption(run.name): run.lines for run in found}
        curves = {by: uri(draw_curves(lines, by)) for by in ("step", "seconds")}
        plots = {}
        compute = None
        if comparison:
            varied = list(comparison.rows[0]["settings"])[:MAX_PLOTS]
            plots = {key: uri(against(comparison, key)) for key in varied}
            if len({row["tflop"] for row in comparison.rows} - {None, 0}) > 1:
                compute = uri(figures.against_compute(comparison))
    configs = [run.metadata.config for run in found]
    metrics = metric_names(run.results for run in found)
    names = [f"{split}_{name}" for name in metrics for split in ("train", "val", "test")]
    scores = [name for name in names if any(name in run.results for run in found)]
    keys = dict.fromkeys(key for config in configs for key in config)
    return render(
        "report.html",
        runs=found,
        curves=curves,
        scores=scores,
        score=as_text,
        differing=[key for key in keys if any(c.get(key) != configs[0].get(key) for c in configs)],
        comparison=cells(comparison) if comparison else None,
        notes=notes,
        plots=plots,
        compute=compute,
        groups=comparison.rows if comparison else [],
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


def _look_inside(
    run: Run, load_options: LoadOptions, source: str, table: dict[str, str] | None
) -> None:
    """Adds the parts of a run's page that need its model or its data."""
    try:
        model = open_model(run.folder, load_options)
    except InputError as error:
        if source:
            raise
        run.left_out.append(f"Everything that needs the model is left out: {error}")
        return
    if model.backbone.grid:
        if np.ndim(model.weights.get("params/positions", 0)) == 3:
            with contextlib.suppress(NoAttention):
                run.parts["positions"] = uri(figures.position_similarity(model))
        kernel = model.weights.get("params/patches/kernel", np.zeros(0))
        if kernel.ndim == 4 and kernel.shape[2] == 3 and not getattr(model.module, "stem", None):
            run.parts["filters"] = uri(figures.patch_filters(model))
    if source:
        model.require_head()
        _add_scores(run, model, source, table)
    try:
        if model.class_names and not source and model.metadata.config["data.hold_out"]:
            _add_scores(run, model, "")
        _add_images(run, model)
    except InputError as error:
        run.left_out.append(f"Everything that needs the data is left out: {error}")


def _add_scores(
    run: Run, model: Classifier, source: str, table: dict[str, str] | None = None
) -> None:
    found = evaluation.find(model, source, None, table)
    name = found.name
    examples = found.examples
    task = model.task
    # Out-of-fold outputs cost nothing, and a sample's IoU would say little of a rare class.
    is_whole = source or "fold" in examples.columns or examples.dense
    limit = 0 if is_whole else _sample_size(model, examples)
    rows = sample(examples.labels * task.categorical, limit, 0)
    split = evaluation.read(model, name, examples.take(rows), skip_unreadable=True)
    if found.needs_check and len(rows) == len(examples):
        require_same_data(run.metadata, name, split.fingerprint())
    split, kind = evaluation.without_seen(model, found, split)
    scores, outputs, targets = evaluation.assess(model, split, top_k=5)
    if task.labels in registry.REPORT_PARTS:
        make_part = registry.find(registry.REPORT_PARTS[task.labels])
        run.parts[task.labels] = scores | kind | make_part(model, split, scores)
    if not isinstance(task, Classification) or "per_class" not in scores:
        return
    mistakes = task.mistakes(outputs, targets, split.examples.ids)
    for wrong in mistakes[: MAX_MISTAKES if is_whole else MISTAKES_KEPT]:
        wrong["image"] = small(split.examples.read(wrong["path"]))
    about = kind | {"source": source, "whole": len(examples), "mistakes": mistakes}
    run.parts["scores"] = scores | about | {"note": note_on_accuracy(scores)}
    if task.categorical and len(task.names) == 2 and "auroc" in scores:
        probabilities = np.asarray(task.finish(outputs))
        run.parts["thresholds"] = _threshold_tables(task.names, probabilities, split)
    if "confusion" in scores:
        run.parts["confusion"] = uri(figures.confusion_matrix(scores))
        run.parts["reliability"] = uri(figures.reliability(scores))


def _sample_size(model: Classifier, examples: Examples) -> int:
    """Returns how many images to score. With a rare class and a common one, that takes more."""
    pixels = int(np.prod(model.preprocessing.size))
    size = max(MAX_SCORED_PIXELS // pixels, len(model.task.names))
    _, counts = np.unique(examples.labels, return_counts=True)
    if model.task.categorical and len(counts) == 2:
        return round(size * counts.mean() / counts.min())  # The rare class gets half of `size`.
    return size


def _threshold_tables(
    names: list[str], probabilities: np.ndarray, split: ImageSplit
) -> list[dict[str, Any]]:
    """Returns a table for catching each of two classes, with the rarer class first."""
    groups = evaluation.groups_of(split)

    def column(label: int, scores: np.ndarray) -> list[dict[str, Any]]:
        has_label = split.labels == label
        return flagged_at_thresholds(scores[has_label], effective_size(groups[has_label]))

    tables = []
    for sought in np.argsort(np.bincount(split.labels), kind="stable"):
        other = 1 - sought
        caught = column(sought, probabilities[:, sought])
        rejected = column(other, probabilities[:, sought])
        rows = list(zip(caught, rejected, strict=True))
        tables.append({"sought": names[sought], "other": names[other], "rows": rows})
    return tables


def _add_images(run: Run, model: Classifier) -> None:
    train = evaluation.find(model, "", "train").examples
    train = train.labelled() if model.class_names else train
    rows = sample(np.maximum(train.labels, 0) * model.task.categorical, SHOWN_IMAGES, seed=0)
    split = evaluation.read(model, "train", train.take(rows), skip_unreadable=True)
    views = training_views(model, run.folder, split)
    run.parts["views"] = {title: list(map(uri, pixels)) for title, pixels in views.items()}
    if model.backbone.blocks and not model.is_segmenter:
        with contextlib.suppress(NoAttention):
            pixels = split.even_sample(2**15)
            run.parts["distance"] = uri(figures.attention_distance(model, pixels))


def training_views(model: Classifier, workdir: Path, split: ImageSplit) -> dict[str, np.ndarray]:
    """Returns the task's `pictures` of a training batch as pixels, such as its augmented views.

    A task's helper module, such as MAE's decoder, gets its weights from the newest checkpoint.
    """
    task = model.task
    preprocessing = model.preprocessing
    weights = dict(model.weights)
    config = model.metadata.as_config()
    config.augment.function = evaluation.if_allowed(config.augment.function, model)
    if config.augment.flip == "auto":  # A finished run's results have the flips that it chose.
        file = workdir / runs.RESULTS_FILE
        results = read_json(file) if file.is_file() else {}
        config.augment.flip = results.get("flip", "none")
    views = Views.of(config, task, preprocessing, model.module)
    helper = task.helper(model.module, preprocessing.size)
    for name, array in (StoredCheckpoints(workdir).newest_state() if helper else {}).items():
        field, _, path = name.partition("/")
        if field in ("params", "batch_stats", "frozen") and f"/{HELPER}/" in path:
            weights[path] = array

    def draw(variables: Any, batch: dict[str, Any]) -> list[Any]:
        def run(bound: Any) -> Any:
            inputs = views(jax.random.key(0), batch) | first_context(task) | {"average": bound}
            if helper:
                inputs |= bound_helpers(helper, bound, bound)
            return task.pictures(task.forward(bound, inputs) if helper else None, inputs)

        found, _ = model.module.apply(variables, method=run, rngs=jax.random.key(1), mutable=True)
        titles.extend(found)
        return list(found.values())

    titles: list[str] = []
    with own_code.blamed():
        loader = image_loader(config, task, split, Sampler(split.labels, len(split), seed=0))
        batch = loader.batch(0, np.arange(len(split)))
        drawn = jax.jit(draw)(unflatten_dict(weights, sep="/"), batch)
    shown = (preprocessing.shown(preprocessing.unnormalize(np.array(x))) for x in drawn)
    return dict(zip(titles, shown, strict=True))
