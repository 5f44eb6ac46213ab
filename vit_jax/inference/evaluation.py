"""A loaded image model, scored on labelled data."""

import dataclasses
from typing import Any

import numpy as np

from vit_jax import own_code
from vit_jax.config import stored_config
from vit_jax.data.images.choosing import experiment_splits
from vit_jax.data.images.examples import UNSPLIT, Examples, Source
from vit_jax.data.images.sources import open_source, relabel
from vit_jax.data.images.splits import Split, read_splits
from vit_jax.inference import neighbours
from vit_jax.inference.features import cached_features
from vit_jax.inference.image_runner import ImageRunner, the_outputs
from vit_jax.inference.scoring import as_plain, score
from vit_jax.messages import InputError
from vit_jax.pretrained import imagenet
from vit_jax.tasks import Task
from vit_jax.tasks.classification import where_it_fails
from vit_jax.workdir.metadata import Metadata


@dataclasses.dataclass(frozen=True)
class Subject:
    runner: ImageRunner
    task: Task
    metadata: Metadata

    def evaluate(self, source: str, split: str | None, top_k: int, skip: bool) -> dict[str, Any]:
        name, found = self.find(source, split)
        skip = skip or (not source and self.metadata.config["data.skip_unreadable"])
        data = self.read(name, found.splits[name], skip)
        if not source:
            self.metadata.require_same_data(name, data.fingerprint())
        if not len(data := data.take(np.flatnonzero(data.labels >= 0))):
            raise InputError(
                "These pictures have no labels. Name some that do, with --data=SOURCE."
            )
        if self.task.names:
            return {"split": name} | self.assess(data, found.class_names, top_k)[0]
        train = found.splits.get("train") if name != "train" else None
        bank = (
            self.read("train", train.take(neighbours.voters(train.labels)), skip) if train else None
        )
        return {"split": name} | self._by_neighbours(data, bank, found.class_names, top_k)

    def find(self, source: str, split: str | None) -> tuple[str, Source]:
        """A split's name, and a source in which its labels index the model's classes, if any."""
        task, config = self.task, self.metadata.config
        if source:
            found = open_source(source, labels=task.labels.replace("optional", "required"))
        elif config.get("data.source"):
            stored = stored_config(self.metadata.config_for(split))
            found = experiment_splits(stored.data, task.categorical, stored.rules, task.labels)
        else:
            cause = (
                "An export holds no path of its data"
                if config
                else "This model was not trained here"
            )
            raise InputError(f"{cause}, so name the data with --data=SOURCE.")
        name = split or next((n for n in ("test", "val", UNSPLIT) if n in found.splits), "train")
        if name not in found.splits:
            raise InputError(f"There is no split {name!r}. Choose from {', '.join(found.splits)}.")
        if not (split or source or config.get("data.hold_out", True)) and name == "train":
            raise InputError(
                "This run trained on every picture. Name others with --data=SOURCE, or score those "
                "all the same with --split=train."
            )
        if not (task.categorical and task.names):
            return name, found
        what = f"The data ({source or name})"
        labels = imagenet.respelled(found.class_names, task.names)
        examples = relabel(found.splits[name], labels, task.names, what)
        return name, Source(task.names, {name: examples})

    def read(self, name: str, examples: Examples, skip: bool) -> Split:
        options: dict[str, Any] = {"skip_unreadable": skip, "skip_flag": "--skip-unreadable"}
        return read_splits({name: examples}, self.runner.preprocessing, **options)[name]

    def assess(self, data: Split, texts: list[str], top_k: int) -> tuple[dict[str, Any], Any, Any]:
        """Scores and details, outputs and targets. `texts` are what the labels' numbers mean."""
        outputs = self.runner.run(the_outputs, data, "Evaluating")
        with own_code.blamed():
            targets = np.asarray(self.task.targets([texts[label] for label in data.labels]))
            details = self.task.details(outputs, targets, data.examples.names, top_k)
        return score(self.task, outputs, targets) | as_plain(details), outputs, targets

    def _by_neighbours(
        self, data: Split, bank: Split | None, names: list[str], top_k: int
    ) -> dict[str, Any]:
        """With no training split to vote, each picture is judged by the others."""
        if len(names) < 2 or len(data) < 2:
            raise InputError("A model without a head is scored on two or more classes. Add some.")
        features = cached_features(self.runner)
        asked = features(data, "Features")
        if bank is None:
            votes = neighbours.votes(None, asked, data.labels, len(names))
        else:
            votes = neighbours.votes(
                asked, features(bank, "Features of train"), bank.labels, len(names)
            )
        accuracy = float((votes.argmax(axis=-1) == data.labels).mean())
        details = where_it_fails(votes, data.labels, names, data.examples.names, top_k)
        del details["calibration_error"], details["reliability"]  # Votes are no probabilities.
        scores = {"accuracy": accuracy, "knn_accuracy": accuracy, "examples": len(data)}
        return scores | {"voters": len(bank) if bank else len(data) - 1} | as_plain(details)
