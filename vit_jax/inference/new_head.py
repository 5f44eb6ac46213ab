"""`load(..., num_classes=N)`: a loaded model with an untrained head in place of its own."""

import dataclasses
import numbers
from typing import Any

import numpy as np

from vit_jax.inference.classifier import Classifier
from vit_jax.messages import InputError
from vit_jax.models.conventions import HEADS, fields_of
from vit_jax.models.wrapped import wraps_backbone
from vit_jax.workdir.modules import spec_of
from vit_jax.workdir.rebuilding import stored_task, variable_shapes

# A head of zeros would give every other weight a gradient of zero in the first step.
HEAD_STD = 1e-3


def with_untrained_head(model: Any, num_classes: int) -> Classifier:
    """Returns the model with a linear head for the classes "0", "1" and so on, or with 0 none."""
    if not isinstance(num_classes, numbers.Integral) or num_classes < 0:
        raise InputError(f"num_classes={num_classes!r} must be a whole number, 0 or more.")
    module = model.module
    is_classifier = isinstance(model, Classifier) and not wraps_backbone(module)
    if not is_classifier or "num_classes" not in fields_of(module):
        raise InputError(
            "num_classes is for a model of whole images that has a field of that name, such as a "
            f"ViT. This one is a {type(module).__name__}, so leave it out."
        )
    module = module.clone(num_classes=int(num_classes))
    if getattr(module, "head", None) == "mlp":
        module = module.clone(head="linear")

    weights = {name: x for name, x in model.weights.items() if not name.startswith(HEADS)}
    shapes = variable_shapes(module, model.preprocessing.shape)
    head = {name: x.shape for name, x in shapes.items() if name.startswith(HEADS)}
    if num_classes and not head:
        raise InputError('To be given a new head, the model must end in an nn.Dense named "head".')
    random = np.random.default_rng(0)
    for name, shape in head.items():
        std = HEAD_STD if name.endswith("/kernel") else 0.0
        weights[name] = random.normal(scale=std, size=shape).astype(np.float32)

    metadata = dataclasses.replace(
        model.metadata,
        # A lone output gets a sigmoid, since its softmax would always say 100%.
        task="multi_label" if num_classes == 1 else "classification",
        task_attributes={},
        model=spec_of(module),
        class_names=[str(number) for number in range(num_classes)],
    )
    return dataclasses.replace(
        model,
        module=module,
        weights=weights,
        metadata=metadata,
        task=stored_task(metadata, (), "The model"),
        familiarity=None,
        out_of_fold=None,
        text_tower=None if num_classes else model.text_tower,  # Logits match no sentence.
    )
