"""A linear probe: the solver's head on a frozen model, with the features that suit the data best.

Under cross-validation, everything that is chosen is chosen again without each fold: the features,
the penalty and the temperature. So no image's score profits from a choice that it took part in.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from vit_jax import own_code
from vit_jax.data.image_split import ImageSplit
from vit_jax.data.sampling import sample
from vit_jax.datasets.blocks import blocks_of
from vit_jax.datasets.dataset import ImageData
from vit_jax.datasets.groups import group_numbers
from vit_jax.datasets.sources.columns import ACCEPTED
from vit_jax.datasets.splitting import NO_FOLD
from vit_jax.inference.evaluation import OutOfFold
from vit_jax.inference.familiarity import Familiarity
from vit_jax.inference.image_runner import ImageRunner
from vit_jax.messages import InputError
from vit_jax.models.conventions import HEADS
from vit_jax.tasks.task import Task
from vit_jax.transfer import solver
from vit_jax.transfer.familiarity import fit_familiarity
from vit_jax.transfer.features import LAST, MAX_FOR_CHOOSING, Features, FeatureSet, feature_sets
from vit_jax.transfer.head import head_of
from vit_jax.transfer.weights import shapes_of
from vit_jax.workdir.metadata import Weights


@dataclasses.dataclass(frozen=True)
class Probe:
    module: Any
    weights: Weights
    chosen: FeatureSet
    head: solver.Head
    features: Features
    train_outputs: np.ndarray
    out_of_fold: OutOfFold | None  # Only cross-validated data has these.
    losses: dict[str, float]  # The held-out loss of each set that was tried, by its name.
    flops: float  # Of the training images' pass through the model.

    def outputs(self, images: ImageSplit, title: str) -> Iterator[np.ndarray]:
        self.features.compute(images, [self.chosen], title)
        return map(self.head.outputs, self.features.batches(images.hashes, self.chosen))

    def scores(self, task: Task, splits: dict[str, ImageSplit]) -> dict[str, float]:
        """Returns the task's scores on `train` and on the held-out splits."""
        on_train = task.score_split([self.train_outputs], splits["train"])
        scores = {f"train_{name}": x for name, x in on_train.items() if name != "examples"}
        if folds := self.out_of_fold:
            return scores | task.evaluate(lambda split, _: [folds.of(split.hashes)], splits)
        return scores | task.evaluate(self.outputs, splits)

    def familiarity(self, config: ConfigDict, data: ImageData) -> Familiarity:
        def summaries(images: ImageSplit) -> np.ndarray:
            self.features.compute(images, [self.chosen], "Features")
            return self.features.read(images.hashes, self.chosen.summary)

        return fit_familiarity(config, data, summaries)


def kind_of(task: Task) -> solver.Kind:
    if task.labels == "tags":
        return "tags"
    return "classes" if task.categorical else "numbers"


def fit_probe(config: ConfigDict, task: Task, data: ImageData, features: Features) -> Probe:
    """Fits the head. `features` runs the frozen model, whose own head is not used."""
    train = data.splits["train"]
    sets = feature_sets(config.transfer.features, features.runner.module, data.preprocessing.size)
    problem = _Problem(config, task, data, features)
    losses = problem.losses(sets)
    best = np.argmin(list(losses.values()), axis=0)
    fits = problem.fits([list(sets.values())[number] for number in best])
    chosen, head = fits[0]

    out_of_fold = None
    if data.is_cross_validated:
        outputs = np.zeros_like(problem.targets, np.float32)
        for fold, (of_fold, fold_head) in enumerate(fits[1:]):
            rows = np.flatnonzero(problem.folds == fold)
            batches = features.batches(train.hashes[rows], of_fold)
            outputs[rows] = np.concatenate([outputs[:0], *map(fold_head.outputs, batches)])
        out_of_fold = OutOfFold(train.hashes, outputs)

    module = chosen.read_by(features.runner.module).clone(num_classes=len(task.names))
    return Probe(
        module=module,
        weights=_with_head(features.runner, module, chosen, head),
        chosen=chosen,
        head=head,
        features=features,
        train_outputs=np.concatenate([*map(head.outputs, features.batches(train.hashes, chosen))]),
        out_of_fold=out_of_fold,
        losses={name: each[0] for name, each in losses.items()},
        flops=features.flops(sets.values()) * len(train),
    )


def _with_head(runner: ImageRunner, module: Any, chosen: FeatureSet, head: solver.Head) -> Weights:
    """Returns the head's weights, with those of the frozen model that `module` needs."""
    gain = 1.0 if chosen.blocks else head_of(runner).gain
    weights = {}
    for name, x in shapes_of(module, runner.preprocessing).items():
        weights[name] = (
            np.zeros(x.shape, x.dtype) if name.startswith(HEADS) else runner.weights[name]
        )
    weights["params/head/kernel"] = head.kernel / np.float32(gain)
    weights["params/head/bias"] = head.bias / np.float32(gain)
    return weights


class _Problem:
    """The training images as the solver sees them."""

    def __init__(
        self,
        config: ConfigDict,
        task: Task,
        data: ImageData,
        features: Features,
    ) -> None:
        self.config = config
        self.task = task
        self.data = data
        self.features = features
        self.train = data.splits["train"]
        self.folds = self.train.examples.columns.get("fold", np.zeros(len(self.train), int))
        with own_code.blamed():
            labels = [self.train.label(row) for row in range(len(self.train))]
            self.targets = np.asarray(task.targets(labels))
        if self.targets.shape != (len(self.train), len(task.names)):
            raise InputError("fits_on_features needs a task with one target for each output.")

        columns = self.train.examples.columns
        is_suggestion = columns.get(ACCEPTED, np.zeros(len(self.train), bool)).astype(bool)
        self.is_own_label = ~is_suggestion & (self.folds != NO_FOLD)
        # One head is fitted to every image, and under cross-validation one more without each fold.
        self.subsets = [np.ones(len(self.train), bool)]
        for fold in range(self.folds.max() + 1 if data.is_cross_validated else 0):
            self.subsets.append(self.is_own_label & (self.folds != fold))

    def losses(self, sets: dict[str, FeatureSet]) -> dict[str, list[float]]:
        """Returns each set's held-out loss on a sample of each subset. One set needs no trial."""
        if len(sets) == 1:
            return {name: [0.0] * len(self.subsets) for name in sets}
        rows = np.flatnonzero(self.is_own_label)
        labels = self.train.labels[rows] * self.task.categorical
        rows = rows[sample(labels, MAX_FOR_CHOOSING, 0, blocks_of(self.train.examples.take(rows)))]
        self.features.compute(self.train.take(rows), sets.values(), "Features to choose from")
        return {
            name: [head.loss for head in self._heads(each, rows, self.subsets)]
            for name, each in sets.items()
        }

    def fits(self, chosen: list[FeatureSet]) -> list[tuple[FeatureSet, solver.Head]]:
        """Fits each subset's head to the features that were chosen for it."""
        needed = [*chosen, LAST] if self._must_find_groups else chosen
        self.features.compute(self.train, needed, "Features of train")
        fits = {}
        for each in dict.fromkeys(chosen):
            numbers = [number for number, x in enumerate(chosen) if x == each]
            subsets = [self.subsets[number] for number in numbers]
            heads = self._heads(each, np.arange(len(self.train)), subsets)
            for number, subset, head in zip(numbers, subsets, heads, strict=True):
                fits[number] = each, self._with_thresholds(head, subset)
        return [fits[number] for number in range(len(chosen))]

    def _heads(
        self, chosen: FeatureSet, rows: np.ndarray, subsets: list[np.ndarray]
    ) -> Iterator[solver.Head]:
        """Yields a head for each subset's part of these rows."""
        hashes = self.train.hashes[rows]
        some = np.random.default_rng(0).permutation(hashes)[: solver.MAX_RANK]
        basis = solver.Basis.of(self.features.read(some, chosen.taps))  # A basis uses no label.
        reduced = np.concatenate([*map(basis.reduced, self.features.batches(hashes, chosen))])
        groups = self._groups(rows)
        for subset in subsets:
            # A sample may lie wholly in one fold, whose scores then profit a little from it.
            is_used = subset[rows] if subset[rows].any() else np.ones(len(rows), bool)
            used = rows[is_used]
            head = solver.ridge(
                reduced if is_used.all() else reduced[is_used],
                self.targets[used],
                kind_of(self.task),
                self._left_out_together(groups[is_used], used),
                self._weights(used),
                is_scored=self.is_own_label[used],
            )
            yield basis.expanded(head)

    @property
    def _must_find_groups(self) -> bool:
        """Related images are left out together, also where the user has made the splits."""
        return not ("group" in self.train.examples.columns or self.train.examples.curated)

    def _groups(self, rows: np.ndarray) -> np.ndarray:
        examples = self.train.examples.take(rows)
        if not self._must_find_groups:
            return examples.columns.get("group", np.arange(len(rows)))
        how = self.config.data.group
        if self.data.options.is_large(self.train):
            return group_numbers(examples, how, None, self.task.categorical, by_pixels=False)[0]
        pooled = self.features.read(self.train.hashes[rows], LAST.taps)
        return group_numbers(examples, how, pooled, self.task.categorical)[0]

    def _left_out_together(self, groups: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Dissolves a group that is all of a class or a tag, which no other group could teach."""
        if kind_of(self.task) == "numbers":
            return groups
        is_only_group = np.zeros(len(rows), bool)
        for has_label in self.targets[rows].T > 0:
            if len(np.unique(groups[has_label])) == 1:
                is_only_group |= has_label
        return np.where(is_only_group, groups.max() + 1 + np.arange(len(rows)), groups)

    def _weights(self, rows: np.ndarray) -> np.ndarray | None:
        labels = self.train.labels[rows]
        return 1 / np.bincount(labels)[labels] if self.config.data.balance_classes else None

    def _with_thresholds(self, head: solver.Head, subset: np.ndarray) -> solver.Head:
        """Shifts the outputs by `Task.thresholds`, as found on this head's held-out outputs."""
        if not self.task.thresholds:
            return head
        is_own_label = self.is_own_label[subset]
        found = head.held_out[is_own_label], self.targets[subset][is_own_label]
        return dataclasses.replace(head, bias=head.bias - np.float32(self.task.thresholds(*found)))
