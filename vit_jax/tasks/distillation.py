"""Learning from a teacher as well as from labels (Touvron et al. 2021, DeiT, section 4).

A CNN teacher passes on what its convolutions assume, which a ViT would need more data to find.
The teacher sees the student's augmented pictures, so its label fits even a crop or a mix that the
true label no longer describes.
"""

import dataclasses
from typing import Any

import jax
import numpy as np
import optax
from ml_collections import ConfigDict

from vit_jax.cache import checksum
from vit_jax.data.splits import ImageData
from vit_jax.inference.classifier import Classifier, require_head
from vit_jax.messages import InputError, listed
from vit_jax.tasks.classification import Classification
from vit_jax.tasks.starts import Start
from vit_jax.tasks.task import Batch, in_precision


class Distillation(Classification):
    def __init__(
        self, config: ConfigDict, data: ImageData, start: Start, teacher: Classifier
    ) -> None:
        super().__init__(config, data, start)
        class_names = data.class_names
        require_head(teacher)
        if sorted(teacher.class_names) != sorted(class_names):
            only = [
                f"{name} ({'data' if name in class_names else 'teacher'})"
                for name in sorted(set(teacher.class_names) ^ set(class_names))
            ]
            raise InputError(
                f"teacher={config.teacher} must have the same classes as the data. Only one of the "
                f"two has:{listed(only, 10)}\nTrain the teacher on this data first."
            )
        self.teacher, self.loss_inputs = teacher, teacher.variables
        self.teacher_order = np.array([teacher.class_names.index(name) for name in class_names])
        inputs = self.metadata.inputs | {"teacher's weights": checksum(teacher.weights)[:16]}
        self.metadata = dataclasses.replace(self.metadata, inputs=inputs)

    def example_losses(
        self, logits: jax.Array, outputs: dict[str, Any], inputs: Any, batch: Batch
    ) -> jax.Array:
        # With a distillation token each loss has a head of its own. Without, they share one.
        for_labels, for_teacher = in_precision(outputs.get("heads", [(logits,) * 2])[0], "float32")
        taught = distillation_loss(
            for_teacher,
            self.teacher_logits(inputs, batch["pixels"]),
            self.config.distill.kind,
            self.config.distill.temperature,
        )
        labelled = super().example_losses(for_labels, outputs, inputs, batch)
        return labelled + self.config.distill.weight * (taught - labelled)

    def teacher_logits(self, variables: Any, pixels: jax.Array) -> jax.Array:
        """At the teacher's own resolution and normalisation, in the student's order of classes."""
        own = self.teacher.preprocessing
        method = "bicubic" if own.interpolation == "bicubic" else "bilinear"
        images = own.normalize(jax.image.resize(pixels, (len(pixels), *own.size, 3), method))
        params, images = in_precision((variables["params"], images), self.config.train.precision)
        logits: Any = self.teacher.module.apply(variables | {"params": params}, images, train=False)
        return logits.astype("float32")[:, self.teacher_order]


def distillation_loss(
    student: jax.Array, teacher: jax.Array, kind: str, temperature: float
) -> jax.Array:
    if kind == "hard":  # Equation 3: the teacher's choice is a second label.
        return optax.softmax_cross_entropy_with_integer_labels(student, teacher.argmax(-1))
    # Equation 2. A temperature T shrinks the gradient by T squared, which the factor undoes.
    student, teacher = (jax.nn.log_softmax(x / temperature) for x in (student, teacher))
    return temperature**2 * optax.losses.kl_divergence_with_log_targets(student, teacher)
