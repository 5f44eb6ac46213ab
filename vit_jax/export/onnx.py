"""An image model as an ONNX graph, which ONNX Runtime must run to our own outputs."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

from vit_jax.data.bands import KINDS
from vit_jax.data.neighbours import unit
from vit_jax.data.rgb import BACKGROUND
from vit_jax.data.sampling import sample
from vit_jax.datasets.sources import open_source
from vit_jax.datasets.sources.options import NONE, TableOptions
from vit_jax.export.card import onnx_snippet
from vit_jax.inference import evaluation, int8
from vit_jax.inference.classifier import Classifier
from vit_jax.inference.image_runner import pick_from, pick_outputs_and_summary
from vit_jax.inference.onnx_graph import (
    OPSET,
    check,
    convert,
    run_file,
    save,
    weight_bytes,
    weights_path,
)
from vit_jax.messages import InputError, say
from vit_jax.tasks.multi_label import THRESHOLD


def write_onnx(model: Any, file: Path, in_int8: bool = False, source: str = "") -> str:
    """Writes and checks the file. `source` has the images to compare int8 with float32 on."""
    if not isinstance(model, Classifier):
        raise InputError("ONNX export is for image models. Use --format=safetensors.")
    trial = trial_images(model, source) if in_int8 else None
    variables = jax.tree.map(jax.numpy.asarray, model.variables)
    task = model.task
    output = task.finished if model.class_names else "features"

    def finished(outputs: Any) -> Any:
        return task.finish(outputs) if model.class_names else outputs

    def forward(images: jax.Array) -> Any:
        if not model.familiarity:
            return finished(model.module.apply(variables, images, train=False))
        both = pick_from(model.module, pick_outputs_and_summary, variables, images)
        count = len(model.class_names)
        return finished(both[:, :count]), model.familiarity.traced(both[:, count:])

    graph = convert(
        forward,
        model.preprocessing,
        [output, *(["familiarity"] if model.familiarity else [])],
        "ONNX export",
    )
    graph.metadata_props.update(_description(model, file, in_int8))
    save(graph, file)
    worst = check(file, forward, model.preprocessing, "ONNX export")
    if not trial:
        return f"its {output} in ONNX Runtime match ours to within {worst:.1e} (opset {OPSET})"

    pixels, images = trial
    float32_bytes = weight_bytes(graph)
    graph = int8.quantized(graph)
    weights_path(file).unlink(missing_ok=True)
    save(graph, file)
    exact = np.asarray(finished(model.outputs(pixels)))
    rounded = run_file(file, *pixels[:, None])
    score, found = agreement(exact, rounded, output, task.categorical or model.is_segmenter)
    if not score >= LEAST_AGREEMENT:
        other_images = "" if source else " Or check it on more of your images, with --data=SOURCE."
        raise InputError(
            f"The agreement of int8 with float32 is under {LEAST_AGREEMENT:.0%}, so nothing was "
            f"written. On {images}, {found}. Export with --precision=float32.{other_images}"
        )
    fraction = weight_bytes(graph) / float32_bytes
    return f"in int8 its weights have {fraction:.0%} of float32's size. On {images}, {found}"


def _description(model: Classifier, file: Path, in_int8: bool) -> dict[str, str]:
    fitting = dataclasses.asdict(model.preprocessing)
    fit = model.preprocessing
    kind = f"{KINDS[fit.values]}, as in training" if fit.values else "RGB from 0 to 255"
    shape = f"float32 [batch, rows, columns, {fit.shape[2]}]"
    del fitting["mean"], fitting["std"]  # Whoever saw them would apply them a second time.
    return {
        "input": f"{shape}, {kind}. The graph normalises it.",
        "class_names": json.dumps(model.class_names),
        "preprocessing": json.dumps(fitting | {"exif_transpose": True, "background": BACKGROUND}),
        "snippet": onnx_snippet(model, file.name, in_int8),
    } | ({"familiar_from": repr(known.threshold.item())} if (known := model.familiarity) else {})


# How far a rounded model is from its original, on real images. Noise would say nothing of it.


MAX_IMAGES = 300
MAX_IMAGES_WITH_MASKS = 16
CROPS = 64
LEAST_AGREEMENT = 0.98


def trial_images(model: Classifier, source: str) -> tuple[np.ndarray, str]:
    """Returns images to check int8 on, and their description: the source's, or the run's own."""
    if source:
        unlabelled = "optional", TableOptions(label_column=NONE)
        splits = open_source(source, "", *(("masks", None) if model.is_segmenter else unlabelled))
        name = next(n for n in ("val", "test", *splits) if n in splits)
    else:
        try:
            found = evaluation.find(model, "", None)
        except InputError:
            if model.preprocessing.values:  # The stock photographs are RGB.
                raise
            say("Note: to measure the agreement on images like yours, add --data=SOURCE.")
            return _crops(model), f"{CROPS} crops of two stock photographs"
        name = found.name
        splits = found.splits
    count = MAX_IMAGES_WITH_MASKS if model.is_segmenter else MAX_IMAGES
    rows = sample(np.zeros(len(splits[name]), int), count, seed=0)
    split = evaluation.read(model, name, splits[name].take(rows), skip_unreadable=True)
    return split.pixels(np.arange(len(split))), f"{len(split)} image(s)"


def _crops(model: Classifier) -> np.ndarray:
    from sklearn.datasets import load_sample_images

    photographs = load_sample_images().images
    random = np.random.RandomState(0)
    crops = []
    for index in range(CROPS):
        photograph = photographs[index % 2]
        side = random.randint(224, 400)
        top, left = random.randint(np.array(photograph.shape[:2]) - side)
        crops.append(Image.fromarray(photograph[top : top + side, left : left + side]))
    return np.stack([model.preprocessing.fit(crop) for crop in crops])


def agreement(
    exact: np.ndarray, rounded: np.ndarray, kind: str, one_class: bool
) -> tuple[float, str]:
    """Returns how close the int8 outputs, [images, outputs], are to float32's, and says so."""
    gap = f"no output moves by more than {np.abs(exact - rounded).max():.2g}"
    if kind == "features":
        cosines = (unit(exact) * unit(rounded)).sum(axis=-1)
        score = cosines.mean()
        found = f"the features' cosine with float32's is {score:.3f}, at least {cosines.min():.3f}"
    elif one_class:
        score = (exact.argmax(axis=-1) == rounded.argmax(axis=-1)).mean()
        found = f"{score:.1%} of first choices are unchanged, and {gap}"
    elif kind == "probabilities":
        score = ((exact >= THRESHOLD) == (rounded >= THRESHOLD)).all(axis=-1).mean()
        found = f"{score:.1%} keep all their tags, and {gap}"
    else:
        score = 1 - ((exact - rounded) ** 2).mean() / (exact.var(axis=0).mean() + 1e-12)
        found = f"the outputs follow float32's with an R2 of {score:.3f}, and {gap}"
    return float(score), found
