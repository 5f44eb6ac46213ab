"""From a SOURCE's name to its splits."""

import dataclasses

import numpy as np
from ml_collections import ConfigDict

from vit_jax.data.images.digits import open_digits
from vit_jax.data.images.examples import (
    DEFAULT_VAL_FRACTION,
    UNSPLIT,
    Examples,
    Source,
    hold_out,
    sample,
)
from vit_jax.data.images.folders import open_folder
from vit_jax.data.images.labels import warn_of_slips
from vit_jax.data.images.tables import open_table
from vit_jax.data.images.tfds import open_tfds
from vit_jax.files import local_path
from vit_jax.messages import InputError, listed


def absolute_source(source: str) -> str:
    """The same source, named so that it is found from any working directory."""
    if source in ("", "digits", "toy") or source.startswith("tfds:"):
        return source
    return str(local_path(source, "data.source"))


def open_source(source: str, archive: str = "", rules: int = 2) -> Source:
    """`rules` are those of the run that reads it (docs/format.md)."""
    found = _open(source, archive, rules)
    splits = {name: examples.read_with(rules=rules) for name, examples in found.splits.items()}
    return Source(found.class_names, splits)


def _open(source: str, archive: str, rules: int) -> Source:
    if source == "digits":
        return open_digits()
    if source.startswith("tfds:"):
        return open_tfds(source.removeprefix("tfds:"), archive)
    path = local_path(source, "A data source")
    if source and path.is_dir():
        return open_folder(path, rules)
    if path.is_file() and path.suffix.lower() in (".csv", ".tsv", ".txt"):
        return open_table(path, rules)
    cause = (
        f"{source} is not a kind of data that is read"
        if path.is_file()
        else f"There is no data at {source!r}"
    )
    raise InputError(
        f"{cause}. A data source (--config.data.source, or --data) is an unpacked image folder, "
        "a CSV of file names and labels, tfds:NAME (such as tfds:cifar10) or digits."
    )


def experiment_splits(data: ConfigDict, categorical: bool = True, rules: int = 2) -> Source:
    """`train`, and whichever of `val` and `test` exist, as the config's `data` section asks.

    Labels that are not `categorical`, such as numbers, are not kept in proportion or compared.
    """
    source = open_source(data.source, data.archive, rules)
    if categorical:
        warn_of_slips(source.class_names)
    found = {"train" if name == UNSPLIT else name: split for name, split in source.splits.items()}
    wanted = ("train", "val", "test") if data.score_test else ("train", "val")
    splits = {name: found[name] for name in wanted if name in found}
    if "train" not in splits:
        raise InputError(f"{data.source} has no train split, only {', '.join(found)}. Add one.")
    if data.val_fraction and "val" in splits:
        raise InputError(f"{data.source} has a val split of its own. Set data.val_fraction=0.")

    trained = np.unique(splits["train"].labels)
    if categorical and len(trained) < 2:
        raise InputError(
            f"The training pictures of {data.source} are all of one class, "
            f"{source.class_names[trained[0]]!r}. A classifier needs two or more: add a class "
            "or, if the class folders are further down, name the folder that holds them."
        )
    class_names = [source.class_names[n] for n in trained] if categorical else source.class_names

    if fraction := data.val_fraction or (DEFAULT_VAL_FRACTION if len(splits) == 1 else 0):
        kept, held = hold_out(splits["train"].labels * categorical, fraction, data.split_seed)
        splits |= {"val": splits["train"].take(held), "train": splits["train"].take(kept)}
    chosen = {}
    for name, split in splits.items():
        if len(split):
            split = relabel(split, source.class_names, class_names, f"The {name} split")
            limit = data.train_limit if name == "train" else data.eval_limit
            chosen[name] = split.take(sample(split.labels * categorical, limit, data.split_seed))
    return Source(class_names, chosen)


def relabel(examples: Examples, names: list[str], wanted: list[str], what: str) -> Examples:
    """Numbers the labels by the model's class names, whichever classes the data happens to have."""
    if names == wanted:
        return examples
    index = {name: number for number, name in enumerate(wanted)}
    if unknown := [names[n] for n in np.unique(examples.labels) if names[n] not in index]:
        raise InputError(
            f"{what} has classes that the model is not trained on:{listed(unknown, 10)}\n"
            f"Rename or remove them. The model's classes are:{listed(wanted, 10)}"
        )
    table = np.array([index.get(name, -1) for name in names], np.int32)
    return dataclasses.replace(examples, labels=table[examples.labels])
