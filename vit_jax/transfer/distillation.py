"""Learning from a teacher as well as from labels (Touvron et al. 2021, DeiT, section 4).

A CNN teacher passes on what its convolutions assume, which a ViT would need more data to find.
The teacher sees the student's augmented images, so its label fits even a crop or a mix that the
true label no longer describes.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from flax.traverse_util import unflatten_dict

from vit_jax.cache import checksum
from vit_jax.inference.classifier import Classifier
from vit_jax.messages import InputError, listed
from vit_jax.tasks.classification import Classification
from vit_jax.training.experiment import Experiment
from vit_jax.training.objective import in_precision


class Distillation(Classification):
    teacher: Callable[..., jax.Array]  # From its weights, pixels and a precision to its logits.
    kind: str
    weight: float
    temperature: float

    def forward(self, model: Any, batch: dict[str, Any]) -> Any:
        logits = model(batch["images"], train=True)
        # With a distillation token each loss has a head of its own. Without, they share one.
        heads = model.get_variable("outputs", "heads", [(logits, logits)])[0]
        precision = batch["images"].dtype
        return logits, *heads, self.teacher(batch["constants"], batch["pixels"], precision)

    def loss(self, outputs: Any, targets: jax.Array) -> dict[str, jax.Array]:
        together, for_labels, for_teacher, teacher = outputs
        labelled = super().loss(for_labels, targets)["loss"]
        taught = distillation_loss(for_teacher, teacher, self.kind, self.temperature)
        loss = labelled + self.weight * (taught - labelled)
        return super().loss(together, targets) | {"loss": loss}


def distillation_loss(
    student: jax.Array, teacher: jax.Array, kind: str, temperature: float
) -> jax.Array:
    if kind == "hard":  # Equation 3: the teacher's choice is a second label.
        return optax.softmax_cross_entropy_with_integer_labels(student, teacher.argmax(-1))
    # Equation 2. A temperature T shrinks the gradient by T squared, which the factor undoes.
    student = jax.nn.log_softmax(student / temperature)
    teacher = jax.nn.log_softmax(teacher / temperature)
    return temperature**2 * optax.losses.kl_divergence_with_log_targets(student, teacher)


def with_teacher(experiment: Experiment, teacher: Classifier) -> Experiment:
    """Returns the experiment with the distillation loss added to what its step minimises."""
    config = experiment.config
    task = experiment.task
    _require_same_problem(experiment, teacher)
    order = np.array([teacher.class_names.index(name) for name in task.names])
    fit = teacher.preprocessing

    def logits(variables: Any, pixels: jax.Array, precision: str) -> jax.Array:
        """Runs the teacher at its own resolution, and orders the classes as the student does."""
        method = "bicubic" if fit.interpolation == "bicubic" else "bilinear"
        images = fit.normalize(jax.image.resize(pixels, (len(pixels), *fit.shape), method))
        params, images = in_precision((variables["params"], images), precision)
        found: Any = teacher.module.apply(variables | {"params": params}, images, train=False)
        return found[:, order]

    variables = unflatten_dict(dict(teacher.weights), sep="/")
    fingerprint = {"teacher's weights": checksum(dict(teacher.weights))[:16]}
    return dataclasses.replace(
        experiment,
        objective=Distillation(**vars(task), **config.distill.to_dict(), teacher=logits),
        constants=variables,
        fingerprints=experiment.fingerprints | fingerprint,
    )


def _require_same_problem(experiment: Experiment, teacher: Classifier) -> None:
    key = f"teacher={experiment.config.teacher}"
    names = experiment.task.names
    teacher.require_head()
    if not teacher.task.categorical:
        raise InputError(f"{key} must give each image one class, and does not.")
    if teacher.preprocessing.channels != experiment.data.preprocessing.channels:
        raise InputError(f"{key} was trained on other channels than the data's.")
    unshared = sorted(set(teacher.class_names) ^ set(names))
    if unshared:
        owners = [f"{name} ({'data' if name in names else 'teacher'})" for name in unshared]
        raise InputError(
            f"{key} must have the same classes as the data. Only one of the two has:"
            f"{listed(owners, 10)}\nTrain the teacher on this data first."
        )
