"""A run's data from any source of images, with related images kept on one side of each split."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from vit_jax.config import typed
from vit_jax.data.bands import KINDS
from vit_jax.data.image_split import ImageSplit
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.datasets import stored_splits
from vit_jax.datasets.blocks import Window
from vit_jax.datasets.large_split import LargeSplit, read_so_far
from vit_jax.datasets.leaks import without_leaks
from vit_jax.datasets.memory import Matching, Memory
from vit_jax.datasets.seen import Seen
from vit_jax.datasets.splitting import (
    MIN_VAL_GROUPS,
    NO_FOLD,
    DataOptions,
    Needs,
    can_spare_val,
    independent_count,
    split_images,
    without_suggestions,
)
from vit_jax.datasets.streamed import RecordStream
from vit_jax.tasks.task import Task
from vit_jax.training.dataset import (
    Dataset,
    describe,
    fingerprints_of,
    normalised,
    preprocessing_for,
    read_images,
    study,
)
from vit_jax.training.stored_data import stored_data


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageData(Dataset):
    options: DataOptions
    categorical: bool
    # The model also counts as having seen what its starting weights saw (`seen_before`), and what
    # any model that it learns from saw (`seen_by_others`). Later scores leave those images out.
    seen_before: Seen = dataclasses.field(default_factory=Seen)
    seen_by_others: Memory = dataclasses.field(default_factory=Memory)
    only_head_learns: bool = False

    @property
    def large_split(self) -> LargeSplit | None:
        train = self.splits["train"]
        return train if isinstance(train, LargeSplit) else None

    @property
    def is_cross_validated(self) -> bool:
        return "fold" in self.splits["train"].examples.columns

    @property
    def folds(self) -> int:
        return _count_folds(self.splits["train"])

    @property
    def is_too_small_to_tune(self) -> bool:
        """Whether there are too few unrelated images to tell fine-tuning from a probe."""
        if "val" not in self.splits:
            return not can_spare_val(without_suggestions(self.splits["train"].examples))
        has_few_in_val = independent_count(self.splits["val"].examples) < MIN_VAL_GROUPS
        return self.is_cross_validated or has_few_in_val

    def holds_out_any(self, memory: Memory) -> bool:
        """Says whether a model with this memory may know any of the held-out images."""
        if memory.has_gaps or memory.lost_subjects:
            return True
        how = Matching(self.options.group, self.options.same_subjects or "yes", self.categorical)
        return any(
            memory.recognises(split.examples, split.is_among(memory.hashes), how).any()
            for name, split in self.splits.items()
            if name != "train"
        )

    def trained_on(self) -> Memory:
        """Returns what a model learns from `train`. Of a large split, that is only the subjects."""
        train = self.splits["train"]
        hashes = train.hashes[:0] if self.large_split else train.hashes
        if train.examples.curated:
            return Memory(np.unique(hashes))
        sketched = not (self.large_split or self.options.is_large(train))
        how = self.options.matching(self.categorical)
        return Memory.of(train.examples, hashes, how, sketched=sketched)

    def seen(self, trained_on: Memory | None = None) -> Seen:
        """Returns what the model will have seen. Of a large split, that is what has been read."""
        trained = (self.trained_on() if trained_on is None else trained_on) | self.seen_by_others
        if self.large_split:
            trained |= Memory(read_so_far(self.large_split.hashes))
        seen = self.seen_before.after(trained, head_only=self.only_head_learns)
        return seen.settled() if self.options.same_subjects == "no" else seen

    def write_records(self, workdir: Path) -> None:
        examples = {name: split.examples for name, split in self.splits.items()}
        is_scanned = not self.large_split
        stored_splits.listing(self.options, examples, self.left_out, is_scanned).write(workdir)
        if is_scanned:  # Otherwise each checkpoint records what has been read by then.
            self.seen().write(workdir)


def load_images(
    config: ConfigDict, task: Task, workdir: Path | None, given: Any, needs: Needs | None = None
) -> ImageData:
    """Reads the config's source, or the `given` one. A run that has begun keeps its splits."""
    needs = needs or Needs(task.categorical, task.labels)
    options = typed(DataOptions, config.data, given=given)
    stored = stored_data(config, workdir, lambda run: stored_splits.read(workdir, run, options))
    source = stored and stored_splits.restore(stored.splits, options, task.labels)
    if not (stored and source):
        stored = None
        source = split_images(options, needs)
    study(task, source)

    train = source["train"]
    if stored:
        preprocessing = Preprocessing.from_json(stored.preprocessing)
        is_scanned = stored.splits.scanned
    else:
        preprocessing = preprocessing_for(config, task, train.reading, needs.start)
        is_scanned = needs.needs_every_image or not options.is_large(train)
    to_read = {name: x for name, x in source.items() if is_scanned or name != "train"}
    splits = read_images(config, to_read, preprocessing, check_depth=not stored)
    if not is_scanned:
        held_out = [] if options.score_seen else list(splits.values())
        splits = {"train": LargeSplit.of(train, preprocessing, held_out)} | splits

    if stored:
        fingerprints = stored.fingerprints
        left_out = stored.splits.left_out
    else:
        splits, left_out = without_leaks(splits, options, needs)
        preprocessing = normalised(config, splits["train"], needs.start)
        fingerprints = fingerprints_of(task, splits)
    columns = splits["train"].examples.columns
    labels = splits["train"].labels
    return ImageData(
        splits=splits,
        preprocessing=preprocessing,
        fingerprints=fingerprints,
        description=_describe(task, splits),
        left_out=left_out,
        window=Window.of(columns, labels, config.train.batch_size, config.data.shuffle_buffer),
        callbacks=() if is_scanned else (RecordStream,),
        options=options,
        categorical=task.categorical,
    )


def _count_folds(train: ImageSplit) -> int:
    return len(set(train.examples.columns["fold"].tolist()) - {NO_FOLD})


def _describe(task: Task, splits: dict[str, ImageSplit]) -> str:
    train = splits["train"]
    sizes = ""
    if "fold" in train.examples.columns:
        sizes = f"{_count_folds(train)} folds of {len(train):,}"
    notes = []
    if kind := train.preprocessing.values:
        notes.append(f"{train.preprocessing.shape[2]} channel(s) of {KINDS[kind]}")
    if train.streamed:
        notes.append("streamed with no scan" if isinstance(train, LargeSplit) else "streamed")
    return describe(task, splits, sizes, ", ".join(notes))
