"""The one place where the core learns of features. Each is imported when a run first needs it.

A name has the form `MODULE:ATTRIBUTE`, below `vit_jax`. To add a task, a source or a way of
fine-tuning, write a file and give it a line here.
"""

import importlib
from typing import Any

# The values of the key `task`.
TASKS = {
    "classification": "tasks.classification:Classification",
    "multi_label": "tasks.multi_label:MultiLabel",
    "regression": "tasks.regression:Regression",
    "values": "tasks.regression:Values",
    "segmentation": "segmentation.task:Segmentation",
    "mae": "pretraining.mae:Mae",
    "simclr": "pretraining.simclr:Simclr",
    "semi_supervised": "pretraining.semi_supervised:SemiSupervised",
    "translation": "translation.task:Translation",
}

# The tasks that `vit_jax.tasks` offers to subclass.
BASE_TASKS = {
    "Segmentation": TASKS["segmentation"],
    "Pretraining": "pretraining.task:Pretraining",
}

# The features that add config keys to every image task. Each has a table in its `keys.py`. If any
# of those keys is set, the `problems` in its `config.py` are checked.
IMAGE_FEATURES = [
    "datasets",
    "transfer",
    "segmentation",
]
# The tasks whose feature's keys and checks take the place of all those for images.
OTHER_FEATURES = {
    "translation": "translation",
}
# Functions that complete a config's values before a run records them, if their key is set.
COMPLETERS = {
    "transfer.image_size": "transfer.config:completed",
    "transfer.resize": "transfer.config:completed",
}

# A recipe's suggestions. An override of the key on the right sets one back to its default.
SUGGESTIONS = {
    "transfer.image_size": "data.image_size",
    "transfer.probe_size": "data.image_size",
    "transfer.resize": "data.resize",
}

# Sources with a name: `KIND`, or `KIND:ARGUMENT` where the key ends in a colon. Each function gets
# the argument and the config's `data.archive`, and returns `Examples` for each split.
PACKAGED_SOURCES = {
    "digits": "data.sources.digits:open_digits",
    "tfds:": "data.sources.tfds:open_tfds",
}
NAMED_CORPORA = ["toy"]  # These are sentences, and their task's builder opens them.
# Files by their extension, and folders by their layout. Each function gets the path, the task's
# kind of `labels` and the keys for reading a table.
FILE_SOURCES = {
    "class folders": "datasets.sources.mask_files:open_folder_without_masks",
    "folder with tables": "datasets.sources.folder_tables:open_folder_with_tables",
    "mask folders": "segmentation.source:open_mask_folder",
    "mask tables": "segmentation.source:open_mask_table",
    ".csv": "datasets.sources.table:open_table",
    ".tsv": "datasets.sources.table:open_table",
    ".txt": "datasets.sources.table:open_table",
    ".jsonl": "datasets.sources.table:open_table",
    ".parquet": "datasets.sources.parquet:open_parquet",
    ".tar": "datasets.sources.webdataset:open_webdataset",
    ".npz": "datasets.sources.npz:open_npz",
}
# The core splits a packaged dataset itself. This feature's function loads any other images.
ANY_DATA_FEATURE = "datasets"
ANY_DATA = "datasets.dataset:load_images"

# Functions from a config, its task and the caller's `Inputs` to an `Experiment`. A builder is
# chosen by the task's kind of `labels`, or else by the first of these keys that is set.
BUILDERS_BY_LABELS = {
    "masks": "segmentation.experiment:build",
    "sentences": "translation.experiment:build",
}
BUILDERS_BY_KEY = {
    "init_from": "transfer.experiment:build",
    "teacher": "transfer.experiment:build",
}

# Functions from one `Experiment` to another. Each comes with the value that turns its key off.
EXTENSIONS: dict[str, tuple[Any, str]] = {
    "train.image_sizes": ((), "training.growing:with_growing_sizes"),
    "train.candidates": (1, "training.hard_examples:with_hard_examples"),
    "train.keep_best": (False, "training.keep_best:with_keep_best"),
    "train.patience": (0, "training.keep_best:with_keep_best"),
    "train.keep_every": (0, "training.kept_steps:with_kept_steps"),
    "runtime.tensorboard": (False, "training.logs:with_tensorboard"),
    "runtime.writer": ("", "training.own_writer:with_own_writer"),
}

# The values of the key `optimizer.name`.
OPTIMIZERS = {
    "adamw": "training.optimizer:adamw",
    "muon": "training.muon:muon_with_adamw",
    "sgd": "training.other_optimizers:sgd",
}
ANY_OPTIMIZER = "training.other_optimizers:named_optimizer"  # optax:NAME or FILE.py:name.
ANY_SCHEDULE = "training.other_optimizers:other_schedule"  # Any but the cosine.

# Flax modules that a stored model may name, and that `vit_jax.models` offers, beside the core's.
MODULES = {
    "Segmenter": "segmentation.segmenter",
    "Transformer": "translation.transformer",
}

# What the tools use of a stored model, by its task's kind of `labels`.
LOADED_MODELS = {
    "masks": "segmentation.model:SegmentationModel",
    "sentences": "translation.translator:Translator",
}
REPORT_PARTS = {
    "masks": "segmentation.report:worst_masks",
}
EXPLAIN_FIGURES = {
    "sentences": "translation.figure:explain_sentence",
}
EXPLAIN_PAGES = {
    "sentences": "translation.page:sentence_page",
}

UPGRADE = "upgrade"  # The module that reads what older releases stored.


def module(name: str) -> Any:
    return importlib.import_module(f"vit_jax.{name}")


def find(name: str) -> Any:
    """Imports the module of a `MODULE:ATTRIBUTE`, and returns the attribute."""
    home, _, attribute = name.partition(":")
    return getattr(module(home), attribute)
