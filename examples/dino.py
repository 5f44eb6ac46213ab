"""DINO (Caron et al. 2021, arXiv:2104.14294): without labels, a student learns to sort crops of an
image among prototypes as its teacher does. The teacher is the student's own moving average.

python main.py --config=examples/dino.py --workdir=/tmp/dino
python main.py evaluate /tmp/dino --code=examples/dino.py
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from vit_jax import load_config
from vit_jax.tasks import Pretraining


def unit_length(x: Array) -> Array:
    return x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-12)


class Prototypes(nn.Module):
    """Gives the cosine between a projection of the features and each of `count` learned vectors."""

    count: int

    @nn.compact
    def __call__(self, features: Array) -> Array:
        # Batch normalisation, as in the paper's head for CNNs, keeps this model from collapsing.
        x = nn.BatchNorm(use_running_average=False)(nn.Dense(128, name="hidden")(features))
        x = nn.BatchNorm(use_running_average=False)(nn.Dense(32, name="project")(nn.gelu(x)))
        table = self.param("table", nn.initializers.normal(1.0), (self.count, 32))
        return unit_length(x) @ unit_length(table).T


class Dino(Pretraining):
    prototypes: int = 128
    local_crops: int = 2
    teacher_temperature: float = 0.07  # At the end of training, rising from 0.04.

    def helper(self, model: nn.Module, size: tuple[int, int]) -> nn.Module:
        return Prototypes(self.prototypes)

    def initial_state(self) -> dict[str, Any]:
        return {"centre": jnp.zeros(self.prototypes)}

    def next_state(self, state: dict[str, Any], means: dict[str, Array]) -> dict[str, Any]:
        return {"centre": 0.9 * state["centre"] + 0.1 * means["centre"]}  # Equation 4.

    def views(self, batch: dict[str, Any], augment: Any) -> dict[str, Any]:
        """Two crops of most of the image, and smaller ones that only the student sees."""
        views = {"targets": batch["targets"]}
        for n in range(2 + self.local_crops):
            options = {"area": (0.8, 1.0)} if n < 2 else {"area": (0.6, 0.8), "scale": 0.75}
            views[f"{n}_pixels"], _ = augment(batch["pixels"], batch["targets"], n, **options)
        return views

    def forward(self, model: Any, batch: dict[str, Any]) -> Any:
        crops = [batch[f"{n}_images"] for n in range(2 + self.local_crops)]
        student = jnp.stack([batch["helper"](model(x, train=True)) for x in crops], axis=1)
        seen = [batch["average_helper"](batch["average"](x, train=False)) for x in crops[:2]]
        teacher = jax.lax.stop_gradient(jnp.stack(seen, axis=1))  # [batch, 2, prototypes]
        # Centring keeps one prototype from taking every image. Sharpening keeps the answers from
        # becoming uniform. Either alone would collapse (section 5.3).
        temperature = 0.04 + (self.teacher_temperature - 0.04) * batch["progress"]
        answers = jax.nn.softmax((teacher - batch["state"]["centre"][None, None]) / temperature)
        return student, answers, teacher.mean(axis=1)

    def loss(self, outputs: Any, targets: Array) -> dict[str, Array]:
        """Equation 3: the cross-entropy from each of the teacher's crops to every other crop."""
        student, answers, centre = outputs
        pairs = -jnp.einsum("btp,bsp->bts", answers, jax.nn.log_softmax(student / 0.1))
        others = ~jnp.eye(2, student.shape[1], dtype=bool)[None]
        entropy = jax.scipy.special.entr(answers).sum(axis=-1).mean(axis=1)
        return {"loss": pairs.mean((1, 2), where=others), "entropy": entropy, "centre": centre}

    def pictures(self, outputs: Any, batch: dict[str, Any]) -> dict[str, Array]:
        return {f"Crop {n + 1}": batch[f"{n}_images"] for n in range(2 + self.local_crops)}


def get_config() -> ConfigDict:
    keys = {"task": f"{__file__}:Dino", "train.ema_decay": 0.98, "train.label_smoothing": 0.0}
    keys |= {"model.positions": "sincos", "init.positions": "random", "model.pool": "mean"}
    return load_config("quickstart", keys | {"model.patch_size": 2, "augment.crop_padding": 0})
