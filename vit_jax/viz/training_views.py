"""What a run's training step sees and, for a task that paints, what it makes of that."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from vit_jax import own_code
from vit_jax.config import stored_config, typed
from vit_jax.data.images.augment import Augmentation
from vit_jax.data.images.examples import NO_LABEL
from vit_jax.data.images.splits import Split
from vit_jax.inference.classifier import Classifier, task_of
from vit_jax.inference.training_pass import HELPER, TrainingPass
from vit_jax.workdir.checkpoints import Checkpoints


def training_views(
    model: Classifier, workdir: Path, split: Split, texts: list[str]
) -> dict[str, np.ndarray]:
    """Pixels by title. The helper's weights are no part of the model, and come from the state."""
    task, preprocessing, weights = task_of(model), model.preprocessing, dict(model.weights)
    augmentation = typed(Augmentation, stored_config(model.metadata.config).augment)
    helper = task.helper(model.module, preprocessing.size)
    passing = TrainingPass(task, helper, augmentation, preprocessing)
    for name, array in (Checkpoints(workdir).newest_state() if helper else {}).items():
        if name.startswith(f"params/params/{HELPER}/"):
            weights[name.removeprefix("params/")] = array

    def draw(variables: Any, batch: dict[str, Any]) -> list[Any]:
        def run(bound: Any) -> Any:
            inputs = passing.inputs(bound, passing.views(jax.random.key(0), batch))
            return task.pictures(task.forward(bound, inputs) if helper else None, inputs)

        found, _ = model.module.apply(variables, method=run, rngs=jax.random.key(1), mutable=True)
        titles.extend(found)
        return list(found.values())

    titles: list[str] = []
    order = np.random.default_rng(0).permutation(len(split))
    labels = ["" if label == NO_LABEL else texts[label] for label in split.labels[order]]
    batch = {"pixels": split.pixels(order), "unlabelled_pixels": split.pixels(order[::-1])}
    with own_code.blamed():
        batch |= {"targets": np.asarray(task.targets(labels)), "visits": order, "place": order}
        drawn = jax.jit(draw)(unflatten_dict(weights, sep="/"), batch)
    levels = (np.array(x) * preprocessing.std + preprocessing.mean for x in drawn)
    return {
        t: np.rint(255 * x.clip(0, 1)).astype(np.uint8) for t, x in zip(titles, levels, strict=True)
    }
