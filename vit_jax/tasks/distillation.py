"""Learning from a teacher as well as from labels (Touvron et al. 2021, DeiT, section 4).

A CNN teacher passes on what its convolutions assume, which a ViT would need more data to find.
The teacher sees the student's augmented images, so its label fits even a crop or a mix that the
true label no longer describes.
"""

from collections.abc import Callable
from typing import Any

import jax
import optax

from vit_jax.tasks.classification import Classification


class Distillation(Classification):
    teacher: Callable[[Any, jax.Array], jax.Array]  # From its weights and pixels to its logits.
    kind: str
    weight: float
    temperature: float

    def forward(self, model: Any, batch: dict[str, Any]) -> Any:
        logits = model(batch["images"], train=True)
        # With a distillation token each loss has a head of its own. Without, they share one.
        heads = model.get_variable("outputs", "heads", [(logits, logits)])[0]
        return logits, *heads, self.teacher(batch["constants"], batch["pixels"])

    def loss(self, outputs: Any, targets: jax.Array) -> dict[str, jax.Array]:
        together, for_labels, for_teacher, teacher = outputs
        labelled = super().loss(for_labels, targets)["loss"]
        taught = distillation_loss(for_teacher, teacher, self.kind, self.temperature)
        return super().loss(together, targets) | {
            "loss": labelled + self.weight * (taught - labelled)
        }


def distillation_loss(
    student: jax.Array, teacher: jax.Array, kind: str, temperature: float
) -> jax.Array:
    if kind == "hard":  # Equation 3: the teacher's choice is a second label.
        return optax.softmax_cross_entropy_with_integer_labels(student, teacher.argmax(-1))
    # Equation 2. A temperature T shrinks the gradient by T squared, which the factor undoes.
    student, teacher = (jax.nn.log_softmax(x / temperature) for x in (student, teacher))
    return temperature**2 * optax.losses.kl_divergence_with_log_targets(student, teacher)
