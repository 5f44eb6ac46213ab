"""Sharpness-aware minimisation (Foret et al. 2021, arXiv:2010.01412): seek flat minima.

Each step first climbs to the worst weights nearby, and then descends by the gradient that it finds
there. That costs two gradients, so compare it with AdamW at an equal `train.tflop`.

python main.py --config=quickstart --workdir=/tmp/sam \\
  --config.optimizer.name=examples/sam.py:sam --config.optimizer.rho=0.1
"""

from typing import Any

import optax


def sam(
    learning_rate: optax.Schedule, weight_decay: float, mask: Any, rho: float = 0.05
) -> optax.GradientTransformation:
    """`rho` is how far a step climbs. Like any further argument, it is a key: optimizer.rho."""
    descend = optax.adamw(learning_rate, weight_decay=weight_decay, mask=mask)
    climb = optax.chain(optax.contrib.normalize(), optax.sgd(rho))
    # In this mode optax calls the step's `grad_fn`, so both gradients are of the same batch.
    return optax.contrib.sam(descend, climb, opaque_mode=True)
