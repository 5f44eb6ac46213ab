"""Metrics that add up over batches, as those of a dense task must."""

import jax.numpy as jnp
import numpy as np
import pytest
from clu.metrics import Average
from sklearn.metrics import jaccard_score

import vit_jax
from tests.support import logged, tiny_config
from vit_jax.tasks import Task

OVERLAP = """
import jax.numpy as jnp, optax
from clu.metrics import Average
from vit_jax.tasks import Classification, Task
class Overlap(Classification):
    scores, details, main_score = Task.scores, Task.details, "iou"
    def metrics(self, outputs, batch):
        mask = batch["example_mask"][:, None]
        said = jnp.eye(3, dtype=bool)[outputs.argmax(-1)] & mask
        true = (batch["targets"] > 0) & mask
        overlap = Average((said & true).sum(0) * 1.0, (said | true).sum(0) * 1.0)
        return super().metrics(outputs, batch) | {"iou": overlap}
    def summarize(self, totals):
        iou = totals.pop("iou")
        return super().summarize(totals) | {"iou": (iou.total / iou.count).mean()}
"""


@pytest.mark.slow
def test_a_mean_iou_is_that_of_the_whole_split_and_not_a_mean_over_batches(colours, tmp_path):
    (file := tmp_path / "overlap.py").write_text(OVERLAP)
    keys = {"task": f"{file}:Overlap", "optimizer.learning_rate": 1e-6, "train.epochs": 1}
    results = vit_jax.train(tiny_config(colours, keys | {"runtime.devices": 2}), tmp_path / "run")
    model, images = (
        vit_jax.load(tmp_path / "run", code=file, batch_size=2),
        sorted(colours.glob("test/*/*")),
    )
    said = [prediction.labels[0] for prediction in model.predict(images)]
    expected = jaccard_score([image.parent.name for image in images], said, average="macro")
    assert 0 < expected < 1
    assert [results["test_iou"], model.evaluate()["iou"]] == pytest.approx([expected] * 2)
    assert 0 < logged(tmp_path / "run")[0]["train_iou"] < 1


class Pixels(Task):
    """Its label is a number of pixels, each with a loss of that number."""

    def study(self, labels):
        self.names = ["x"]

    def targets(self, labels):
        return np.float32(labels)

    def loss(self, outputs, targets):
        return {"loss": targets}

    def metrics(self, outputs, batch):
        return {"loss": Average(jnp.sum(batch["targets"] ** 2), jnp.sum(batch["targets"]))}


class Labels(list):
    def label(self, row):
        return self[row]


def test_a_split_is_scored_a_batch_at_a_time_by_its_totals_and_counts():
    batches = (np.zeros((rows, 1)) for rows in (2, 1))
    scores = Pixels().score_split(batches, Labels(["1", "2", "7"]))
    assert scores == {"loss": (1 + 4 + 49) / 10, "examples": 3}
