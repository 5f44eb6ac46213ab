"""From a SOURCE's name to its pictures and their labels."""

import dataclasses

import numpy as np

from vit_jax.data.images.digits import open_digits
from vit_jax.data.images.examples import NO_LABEL, Examples, Source
from vit_jax.data.images.folders import open_folder
from vit_jax.data.images.tables import open_table
from vit_jax.data.images.tfds import open_tfds
from vit_jax.files import local_path
from vit_jax.messages import InputError, listed


def is_files(source: str) -> bool:
    return source not in ("", "digits", "toy") and not source.startswith("tfds:")


def absolute_source(source: str, key: str = "data.source") -> str:
    """The same source, named so that it is found from any working directory."""
    return str(local_path(source, key)) if is_files(source) else source


def open_source(source: str, archive: str = "", rules: int = 2, labels: str = "required") -> Source:
    """`rules` are those of the run that reads it (docs/format.md), and `labels` its task's.

    A picture without a label, where that is allowed, has the class name "".
    """
    found = _open(source, archive, rules, labels)
    splits = {name: examples.read_with(rules=rules) for name, examples in found.splits.items()}
    return Source(found.class_names, splits)


def _open(source: str, archive: str, rules: int, labels: str) -> Source:
    if source == "digits":
        return open_digits()
    if source.startswith("tfds:"):
        return open_tfds(source.removeprefix("tfds:"), archive)
    path = local_path(source, "A data source")
    if source and path.is_dir():
        return open_folder(path, rules, loose=labels == "optional")
    if path.is_file() and path.suffix.lower() in (".csv", ".tsv", ".txt"):
        return open_table(path, rules, labels)
    cause = (
        f"{source} is not a kind of data that is read"
        if path.is_file()
        else f"There is no data at {source!r}"
    )
    raise InputError(
        f"{cause}. A data source (--config.data.source, or --data) is an unpacked image folder, "
        "a CSV of file names and labels, tfds:NAME (such as tfds:cifar10) or digits."
    )


def relabel(examples: Examples, names: list[str], wanted: list[str], what: str) -> Examples:
    """Numbers the labels by the model's class names, whichever classes the data happens to have."""
    if names == wanted:
        return examples
    index = {name: number for number, name in enumerate(wanted)}
    present = [names[n] for n in np.unique(examples.labels) if n != NO_LABEL]
    if unknown := [name for name in present if name and name not in index]:
        raise InputError(
            f"{what} has classes that the model is not trained on:{listed(unknown, 10)}\n"
            f"Rename or remove them. The model's classes are:{listed(wanted, 10)}"
        )
    table = np.array([*(index.get(name, NO_LABEL) for name in names), NO_LABEL], np.int32)
    return dataclasses.replace(examples, labels=table[examples.labels])
