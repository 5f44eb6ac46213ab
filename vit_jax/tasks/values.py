"""Numbers for an image, as an imported regression model gives them: a label is `3.5` or `1;2`."""

from typing import Any

import jax
import numpy as np

from vit_jax.messages import InputError
from vit_jax.tasks.task import Task


class Values(Task):
    def study(self, labels: list[str]) -> None:
        self.names = [f"value_{n}" for n in range(len(labels[0].split(";")))]

    def targets(self, labels: list[str]) -> np.ndarray:
        try:
            rows = np.array([label.split(";") for label in labels], np.float32)
            return rows.reshape(len(labels), len(self.names))
        except ValueError as error:
            raise InputError(f"Each label must be {len(self.names)} number(s): {error}.") from None

    def loss(self, outputs: Any, targets: jax.Array) -> dict[str, jax.Array]:
        return {"loss": ((outputs - targets) ** 2).mean(axis=-1)}
