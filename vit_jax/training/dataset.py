"""A run's data: its splits, decoded, with how they are resized and normalised."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from vit_jax import own_code, registry
from vit_jax.cache import digest
from vit_jax.config import typed
from vit_jax.config.combinations import scratch_image_size
from vit_jax.config.keys import uses_keys_of
from vit_jax.data.decoding import DecodeOptions
from vit_jax.data.examples import MAX_SCANNED, NO_LABEL, Source, class_names_of
from vit_jax.data.image_split import ImageSplit, read_splits
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.data.sources import is_packaged, open_packaged
from vit_jax.data.splitting import SplitOptions, split_packaged, without_copies
from vit_jax.messages import InputError, listed
from vit_jax.runtime import hosts
from vit_jax.tasks.task import Task
from vit_jax.training.callbacks import Callback
from vit_jax.workdir import runs
from vit_jax.workdir.splits import StoredSplits, write_seen

MAX_CLASSES_SHOWN = 30


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dataset:
    splits: dict[str, Any]  # For images, each is an `ImageSplit`.
    preprocessing: Any  # For images, a `Preprocessing`.
    fingerprints: dict[str, str]  # A resumed run must have the same ones.
    description: str
    left_out: dict[str, int]  # How many examples were left out to keep the scores honest.
    unit: str = "images"
    window: Any = None  # See `Sampler`.
    callbacks: tuple[type[Callback], ...] = ()

    def write_records(self, workdir: Path) -> None:
        """Records which examples are on which side, and which ones the model is trained on."""
        examples = {name: split.examples for name, split in self.splits.items()}
        StoredSplits.of(examples, self.left_out).write(workdir)
        write_seen(workdir, self.splits["train"].hashes)


def load_dataset(config: ConfigDict, task: Task, workdir: Path | None, given: Any) -> Dataset:
    """Reads the config's data. The task studies the labels, and so learns its number of outputs."""
    is_plain = task.labels == "required" and not uses_keys_of(config, registry.ANY_DATA_FEATURE)
    if is_plain and given is None and is_packaged(config.data.source):
        source = open_packaged(config.data.source, config.data.archive)
        is_simple = all(x.curated and len(x) <= MAX_SCANNED for x in source.values())
        if is_simple and (data := _packaged(config, task, source, workdir)):
            return data
    return registry.find(registry.ANY_DATA)(config, task, workdir, given)


def _packaged(
    config: ConfigDict, task: Task, source: Source, workdir: Path | None
) -> Dataset | None:
    """Loads a packaged dataset. Returns None for a stored run whose splits it cannot find."""
    if workdir and hosts.on_primary(lambda: bool(runs.stored_run(workdir))):
        from vit_jax.training.stored_data import resumed_packaged

        if not (stored := resumed_packaged(config, source, workdir)):
            return None
        source, preprocessing, fingerprints, left_out = stored
        study(task, source)
        splits = read_images(config, source, preprocessing)
    else:
        options = typed(SplitOptions, config.data)
        source = split_packaged(source, options, task.categorical)
        study(task, source)
        splits = read_images(
            config, source, preprocessing_for(config, task, source["train"].reading)
        )
        held_out = [split.hashes for name, split in splits.items() if name != "train"]
        left_out = {}
        if held_out and not options.score_seen:
            is_copy = np.isin(splits["train"].hashes, np.concatenate(held_out))
            splits["train"], left_out = without_copies(splits["train"], is_copy)
        preprocessing = normalised(config, splits["train"])
        fingerprints = fingerprints_of(task, splits)
    return Dataset(
        splits=splits,
        preprocessing=preprocessing,
        fingerprints=fingerprints,
        description=describe(task, splits),
        left_out=left_out,
    )


def read_images(
    config: ConfigDict, source: Source, preprocessing: Preprocessing, *, check_depth: bool = True
) -> dict[str, ImageSplit]:
    return read_splits(
        source,
        preprocessing,
        stream=config.runtime.stream,
        skip_unreadable=config.data.skip_unreadable,
        check_depth=check_depth,
    )


def preprocessing_for(
    config: ConfigDict, task: Task, reading: DecodeOptions, start: Preprocessing | None = None
) -> Preprocessing:
    """Says how images are read and resized: as the config says, or else as the `start` does."""
    keys = config.data
    start = start or Preprocessing(scratch_image_size(config))
    # A run rounds in the usual way whatever it starts from, so that every export can follow it.
    changes: dict[str, Any] = {"rounding": Preprocessing.rounding, "trim": Preprocessing.trim}
    changes |= {"bit_depth": reading.bit_depth, "first_page": keys.first_page}
    if task.resize or keys.resize != "auto":
        changes |= {"resize": task.resize or keys.resize, "crop_fraction": 1.0}
    if keys.crop_fraction:
        changes["crop_fraction"] = keys.crop_fraction
    if keys.interpolation != "auto":
        changes["interpolation"] = keys.interpolation
    if keys.normalize == "range" and reading.values not in ("", "uint8"):
        raise InputError("data.normalize=range is for images of 8 bits. For these, set it to auto.")
    channels = reading.channels or 3
    if keys.normalize == "range" or (channels, reading.values) != start.channels:
        changes |= {"mean": (0.5,) * channels, "std": (0.5,) * channels, "values": reading.values}
    return dataclasses.replace(start, **changes)


def normalised(
    config: ConfigDict, train: ImageSplit, start: Preprocessing | None = None
) -> Preprocessing:
    """Adds the training images' mean and deviation, unless the `start` knows their channels."""
    fit = train.preprocessing
    if config.data.normalize == "range" or (start and start.channels == fit.channels):
        return fit
    return fit.measured_on(train.even_sample())


def study(task: Task, source: Source) -> None:
    """Shows the task the training labels, and checks that it can turn every label into a target."""
    texts = class_names_of(source)
    if task.categorical:
        task.names = texts
    with own_code.blamed():
        task.study([texts[label] for label in source["train"].labelled().labels.tolist()])
    if own_code.name_of(type(task)) or not task.categorical:
        from vit_jax.tasks.checks import check_targets

        check_targets(task, [] if source["train"].dense else texts)


def fingerprints_of(task: Task, splits: dict[str, ImageSplit]) -> dict[str, str]:
    fingerprints = {f"{name} data": split.fingerprint() for name, split in splits.items()}
    train = splits["train"].examples
    if task.names and not (task.categorical or train.dense):  # The names do not tell the labels.
        fingerprints["labels"] = digest(list(train.class_names))[:16]
    return fingerprints


def describe(task: Task, splits: dict[str, ImageSplit], sizes: str = "", notes: str = "") -> str:
    """Says what the data is in one line. `sizes` replace those of the splits."""
    train = splits["train"]
    rows, columns = train.preprocessing.size
    sizes = sizes or ", ".join(f"{len(split):,} {name}" for name, split in splits.items())
    parts = [f"{sizes} images of {rows}x{columns}", notes or ("streamed" if train.streamed else "")]
    if unlabelled := int((train.labels == NO_LABEL).sum()):
        parts.append(f"{len(train) - unlabelled:,} of the first with labels")
    if task.names:
        names = listed(task.names, MAX_CLASSES_SHOWN).replace("\n  ", ", ")[2:]
        kind = "classes" if task.categorical or train.examples.dense else "output(s)"
        parts.append(f"{len(task.names)} {kind}: {names}")
    return ", ".join(filter(None, parts))
