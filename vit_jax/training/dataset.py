"""A run's data: its splits, decoded or tokenized, and the loader that makes batches of them."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from ml_collections import ConfigDict

from vit_jax import own_code
from vit_jax.cache import digest
from vit_jax.config import typed
from vit_jax.config.builders import task_class
from vit_jax.config.combinations import scratch_image_size
from vit_jax.config.keys import flatten
from vit_jax.data import image_split
from vit_jax.data.bands import KINDS
from vit_jax.data.blocks import Window
from vit_jax.data.decoding import DecodeOptions
from vit_jax.data.examples import NO_LABEL, Source, class_names_of
from vit_jax.data.large_split import LargeSplit
from vit_jax.data.loader import Loader, Sampler
from vit_jax.data.memory import Matching, Memory
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.data.sources import parallel_text
from vit_jax.data.splitting import (
    MIN_VAL_GROUPS,
    NO_FOLD,
    DataOptions,
    Needs,
    can_spare_val,
    independent_count,
    split_images,
    split_sentences,
    without_leaks,
    without_repeats,
    without_suggestions,
)
from vit_jax.data.tokenizer import Tokenizer
from vit_jax.inference.classifier import Classifier
from vit_jax.inference.segmenting import check_masks
from vit_jax.messages import InputError, listed
from vit_jax.runtime import hosts
from vit_jax.tasks import Segmentation, Task
from vit_jax.training.views import growing_sizes, with_crops
from vit_jax.workdir import runs
from vit_jax.workdir.splits import StoredSplits

if TYPE_CHECKING:
    from vit_jax.training.model import Model

MAX_CLASSES_SHOWN = 30


@dataclasses.dataclass(frozen=True)
class Dataset:
    splits: dict[str, Any]  # Each is an `ImageSplit`, or `EncodedPairs` of sentences.
    preprocessing: Any  # A `Preprocessing` for images, or a `Tokenizer`.
    fingerprints: dict[str, str]  # A resumed run must have the same.
    description: str
    options: DataOptions
    left_out: dict[str, int]  # How many examples were left out to keep the scores honest.

    @property
    def large_split(self) -> LargeSplit | None:
        return train if isinstance(train := self.splits["train"], LargeSplit) else None

    @property
    def is_cross_validated(self) -> bool:
        train = self.splits["train"]
        return isinstance(train, image_split.ImageSplit) and "fold" in train.examples.columns

    @property
    def folds(self) -> int:
        return _folds(self.splits["train"])

    @property
    def is_too_small_to_tune(self) -> bool:
        """Says whether there are too few unrelated images to tell fine-tuning from a probe."""
        if "val" not in self.splits:
            return not can_spare_val(without_suggestions(self.splits["train"].examples))
        return (
            self.is_cross_validated
            or independent_count(self.splits["val"].examples) < MIN_VAL_GROUPS
        )

    def trained_on(self, task: Task) -> Memory:
        """Returns what a model learns from `train`. Of a large split, that is only the subjects."""
        train = self.splits["train"]
        hashes = train.hashes[:0] if self.large_split else train.hashes
        if not isinstance(train, image_split.ImageSplit) or train.examples.curated:
            return Memory(np.unique(hashes))
        sketched = not (self.large_split or self.options.is_large(train))
        how = self.options.matching(task.categorical)
        return Memory.of(train.examples, hashes, how, sketched=sketched)

    def holds_out_any(self, memory: Memory, task: Task) -> bool:
        """Says whether a model with this memory may know any of the held-out images."""
        how = Matching(self.options.group, self.options.same_subjects or "yes", task.categorical)
        return (
            memory.has_gaps
            or memory.lost_subjects
            or any(
                memory.recognises(split.examples, split.is_among(memory.hashes), how).any()
                for name, split in self.splits.items()
                if name != "train"
            )
        )

    def stored_splits(self) -> StoredSplits:
        found = {name: getattr(x, "examples", None) or x.text for name, x in self.splits.items()}
        return StoredSplits.of(self.options, found, self.left_out, not self.large_split)


def load_dataset(
    config: ConfigDict,
    task: Task,
    pretrained: Classifier | None,
    needs: Needs,
    workdir: Path | None,
    given: Any = None,
) -> Dataset:
    """Also lets the task study the labels, which tells it how many outputs it needs."""
    options = typed(DataOptions, config.data, given=given)
    stored = hosts.on_primary(lambda: _stored_run(config, options, workdir)) if workdir else None
    splits = StoredSplits(**stored["splits"]).restore(options, task.labels) if stored else None
    preprocessing = stored["preprocessing"] if stored and splits else None
    if config.task == "translation":
        data = _sentences(config, task, options, splits, preprocessing)
    else:
        scanned = stored["splits"]["scanned"] if stored and splits else None
        data = _images(config, task, options, splits, preprocessing, scanned, pretrained, needs)
    if stored and splits:  # The files are the same, whatever today's decoders make of them.
        kept = {name: stored["inputs"][name] for name in data.fingerprints}
        return dataclasses.replace(data, fingerprints=kept, left_out=stored["splits"]["left_out"])
    return data


def _stored_run(config: ConfigDict, options: DataOptions, workdir: Path) -> dict[str, Any] | None:
    """What the run in the workdir stored about its data, unless it asked for other data."""
    if not (metadata := runs.stored_run(workdir)):
        return None
    asked, before = flatten(config), flatten(metadata.as_config())
    keys = [key for key in asked if key.startswith(("data.", "task"))]
    if any(runs.setting(key, asked[key]) != runs.setting(key, before.get(key)) for key in keys):
        return None
    splits = StoredSplits.read(workdir, metadata, options)
    if not splits:
        return None
    return {
        "splits": vars(splits),
        "inputs": metadata.inputs,
        "preprocessing": metadata.preprocessing,
    }


def _images(
    config: ConfigDict,
    task: Task,
    options: DataOptions,
    source: Source | None,
    stored: dict[str, Any] | None,
    scanned: bool | None,
    pretrained: Classifier | None,
    needs: Needs,
) -> Dataset:
    source = source or split_images(options, needs)
    _study(task, source)
    train = source["train"]
    preprocessing = (
        Preprocessing.from_json(stored)
        if stored
        else preprocessing_for(config, pretrained, train.reading)
    )
    if scanned is None:  # A probe needs every image's features before its first step in any case.
        scanned = config.transfer.method == "linear_probe" or not options.is_large(train)
    splits = image_split.read_splits(
        {name: x for name, x in source.items() if scanned or name != "train"},
        preprocessing,
        stream=config.runtime.stream,
        skip_unreadable=config.data.skip_unreadable,
        check_depth=not stored,
    )
    if not scanned:
        held_out = [] if options.score_seen else list(splits.values())
        splits = {"train": LargeSplit.of(train, preprocessing, held_out)} | splits
    splits, left_out = (splits, {}) if stored else without_leaks(splits, options, needs)
    if not stored:
        preprocessing = normalised(config, pretrained, splits["train"])

    fingerprints = {f"{name} data": split.fingerprint() for name, split in splits.items()}
    if isinstance(task, Segmentation):
        for name, split in splits.items():
            check_masks(task, split, whole=name != "train")
    elif task.names and not task.categorical:
        fingerprints["labels"] = digest(class_names_of(source))[:16]
    return Dataset(splits, preprocessing, fingerprints, _describe(splits, task), options, left_out)


def preprocessing_for(
    config: ConfigDict, pretrained: Classifier | None, reading: DecodeOptions
) -> Preprocessing:
    """Says how images are read and resized. `normalised` adds their mean and deviation."""
    keys, channels = config.data, reading.channels or 3
    start = pretrained.preprocessing if pretrained else Preprocessing(scratch_image_size(config))
    # A run rounds in the usual way whatever it starts from, so that every export can follow it.
    changes: dict[str, Any] = {"rounding": Preprocessing.rounding, "trim": Preprocessing.trim}
    changes |= {"bit_depth": reading.bit_depth, "first_page": keys.first_page}
    changes |= {"resize": keys.resize, "crop_fraction": 1.0} if keys.resize != "auto" else {}
    changes |= {"resize": "squash", "crop_fraction": 1.0} if has_masks(config) else {}
    changes |= {"crop_fraction": keys.crop_fraction} if keys.crop_fraction else {}
    changes |= {"interpolation": keys.interpolation} if keys.interpolation != "auto" else {}
    if keys.normalize == "range" and reading.values not in ("", "uint8"):
        raise InputError("data.normalize=range is for images of 8 bits. For these, set it to auto.")
    if keys.normalize == "range" or (channels, reading.values) != start.channels:
        changes |= {"mean": (0.5,) * channels, "std": (0.5,) * channels, "values": reading.values}
    return dataclasses.replace(start, **changes)


def has_masks(config: ConfigDict) -> bool:
    return task_class(config).labels == "masks"


def normalised(
    config: ConfigDict, pretrained: Classifier | None, train: image_split.ImageSplit
) -> Preprocessing:
    """Pretrained weights keep their own normalisation, unless the channels are new to them."""
    fit = train.preprocessing
    is_known = pretrained and pretrained.preprocessing.channels == fit.channels
    return (
        fit
        if is_known or config.data.normalize == "range"
        else fit.measured_on(train.even_sample())
    )


def _study(task: Task, source: Source) -> None:
    """Also turns every label into a target, so that a bad one stops the run before it starts."""
    name, texts = type(task).__name__, class_names_of(source)
    if task.categorical:
        task.names = texts
    with own_code.blamed():
        task.study([texts[label] for label in source["train"].labelled().labels.tolist()])
        if not isinstance(getattr(task, "names", None), list | tuple):
            raise InputError(
                f"{name}.study must set self.names, a list with a name for each output."
            )
        task.names = [str(output) for output in task.names]
        texts = [] if task.labels == "masks" else texts  # They are checked with their images.
        for some in (texts[start : start + 1024] for start in range(0, len(texts), 1024)):
            targets = np.asarray(task.targets(some))
            if targets.shape[:1] != (len(some),) or targets.dtype.kind not in "biuf":
                raise InputError(f"{name}.targets must give numbers, with a row for each label.")
            finite = np.isfinite(targets).reshape(len(some), -1).all(axis=1)
            if bad := [label for label, good in zip(some, finite, strict=True) if not good]:
                raise InputError(f"{name}.targets is not finite for the labels:{listed(bad)}")


def _folds(train: image_split.ImageSplit) -> int:
    return len(set(train.examples.columns["fold"].tolist()) - {NO_FOLD})


def _describe(splits: dict[str, image_split.ImageSplit], task: Task) -> str:
    train = splits["train"]
    rows, columns = train.preprocessing.size
    sizes = ", ".join(f"{len(split):,} {name}" for name, split in splits.items())
    if "fold" in train.examples.columns:
        sizes = f"{_folds(train)} folds of {len(train):,}"
    parts = [f"{sizes} images of {rows}x{columns}"]
    if kind := train.preprocessing.values:
        parts.append(f"{train.preprocessing.shape[2]} channel(s) of {KINDS[kind]}")
    if train.streamed:
        parts.append("streamed with no scan" if isinstance(train, LargeSplit) else "streamed")
    if hidden := int((train.labels == NO_LABEL).sum()):
        parts.append(f"{len(train) - hidden:,} of the first with labels")
    if task.names:
        names = listed(task.names, MAX_CLASSES_SHOWN).replace("\n  ", ", ")[2:]
        kind = "classes" if task.categorical or train.examples.dense else "output(s)"
        parts.append(f"{len(task.names)} {kind}: {names}")
    return ", ".join(parts)


def _sentences(
    config: ConfigDict,
    task: Task,
    options: DataOptions,
    text: dict[str, Any] | None,
    stored: dict[str, Any] | None,
) -> Dataset:
    keys = config.data
    is_new, text = not text, text or split_sentences(options)
    text, left_out = without_repeats(text) if is_new and not options.score_seen else (text, {})
    task.study(text["train"].targets)
    if stored:
        tokenizer = Tokenizer(**stored)
    else:
        both_sides = text["train"].sources + text["train"].targets
        tokenizer = Tokenizer.learn(both_sides, keys.vocab_size, keys.max_length)
    splits = {
        name: parallel_text.encode_pairs(pairs, tokenizer, skip_too_long=keys.skip_too_long)
        for name, pairs in text.items()
    }

    fingerprints = {f"{name} data": pairs.fingerprint() for name, pairs in splits.items()}
    sizes = ", ".join(f"{len(pairs):,} {name}" for name, pairs in splits.items())
    description = f"{sizes} sentence pairs, {tokenizer.vocab_size:,} pieces"
    return Dataset(splits, tokenizer, fingerprints, description, options, left_out)


def build_loader(config: ConfigDict, task: Task, data: Dataset, model: "Model") -> Loader:
    train, batch_size = data.splits["train"], config.train.batch_size
    if config.task == "translation":  # Sentences of one length go together, to need little padding.
        return Loader(
            train, task.collate, Sampler(train.padded_lengths, batch_size, config.seed, group=True)
        )
    sampler = Sampler(
        train.labels, batch_size, config.seed, config.augment.repeats, config.data.balance_classes
    )
    if not isinstance(model.splits["train"], image_split.ImageSplit):  # A probe's features.
        return Loader(model.splits["train"], task.collate, sampler)
    # With labels for only some images, an epoch shows each image beside a labelled one.
    few_labels = task.labels == "optional" and task.names
    labelled_rows = np.flatnonzero(train.labels != NO_LABEL) if few_labels else None
    sizes = growing_sizes(config.train.image_sizes, data.preprocessing.size, model.module)
    window = Window.of(train.examples.columns, train.labels, batch_size, config.data.shuffle_buffer)
    sampler = dataclasses.replace(sampler, window=window)
    loader = Loader(
        train, task.collate, sampler, labelled_rows, sizes, candidates=config.train.candidates
    )
    return with_crops(loader, task, config.augment)
