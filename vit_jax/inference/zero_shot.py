"""From the names of classes to a classifier, by way of a text tower (`models/text_tower.py`)."""

import collections
import csv
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import numpy as np

from vit_jax.data.neighbours import unit
from vit_jax.datasets.sources.names import tidy_label
from vit_jax.inference.image_runner import ImageRunner
from vit_jax.messages import InputError
from vit_jax.models.text_tower import ZeroShot
from vit_jax.tasks import Classification, Task
from vit_jax.tasks.multi_label import MultiLabel
from vit_jax.workdir.metadata import Weights

PROMPT = "an image of a {}."  # The best on average in `python -m benchmarks.pretrained prompts`.
SUGGESTED = "hf:google/siglip-base-patch16-224"


def checked_names(labels: Sequence[str] | str) -> tuple[str, ...]:
    """Checks the labels. In one string, commas separate them, except within quotes."""
    if isinstance(labels, str):
        labels = [x for row in csv.reader(labels.splitlines(), skipinitialspace=True) for x in row]
    names = tuple(filter(None, map(tidy_label, labels)))
    if not names:
        raise InputError("Give the names of the classes, as in --labels=cat,dog.")
    if twice := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise InputError(f"The label {twice[0]!r} is given twice. Remove one.")
    return names


def build(
    images: ImageRunner, sentences: Any, names: tuple[str, ...], prompt: str
) -> tuple[nn.Module, Weights, Task]:
    """Returns the image tower with a head whose weights are the embeddings of the names."""
    if "{}" not in prompt:
        raise InputError(f"The prompt {prompt!r} needs a {{}}, where each label goes.")
    if sentences.is_clip and len(names) < 2:
        raise InputError(
            "CLIP's probabilities add up to 100% over the labels, so give two or more labels."
        )
    # Names often come from folders, where an underscore stands for a space.
    spelled = (" ".join(name.replace("_", " ").split()) for name in names)
    vectors = unit(sentences.embed([prompt.replace("{}", name) for name in spelled]))
    scale, bias = sentences.scale_and_bias
    weights = {name.replace("/", "/tower/", 1): x for name, x in images.weights.items()}
    weights["params/head/kernel"] = np.ascontiguousarray(scale * vectors.T)
    weights["params/head/bias"] = np.full(len(names), bias, np.float32)
    task = (Classification if sentences.is_clip else MultiLabel)(names=list(names))
    return ZeroShot(images.module, len(names)), weights, task
