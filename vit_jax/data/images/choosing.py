"""Which of a source's pictures a run trains on, which it holds out, and which labels it sees."""

import dataclasses

import numpy as np
from ml_collections import ConfigDict

from vit_jax.data.images.content import (
    UNREADABLE,
    balanced_sample,
    content_hashes,
    hold_out_by_content,
)
from vit_jax.data.images.examples import (
    DEFAULT_VAL_FRACTION,
    NO_LABEL,
    UNSPLIT,
    Examples,
    Source,
    hold_out,
    joined,
    sample,
)
from vit_jax.data.images.labels import warn_of_slips
from vit_jax.data.images.sources import is_files, open_source, relabel
from vit_jax.messages import InputError, say

Splits = dict[str, Examples]


def experiment_splits(
    data: ConfigDict, categorical: bool = True, rules: int = 2, labels: str = "required"
) -> Source:
    """`train`, and whichever of `val` and `test` exist, as the config's `data` section asks.

    Labels that are not `categorical`, such as numbers, are not kept in proportion or compared.
    Where `labels` are "optional", some training pictures may have `NO_LABEL`.
    """
    source = open_source(data.source, data.archive, rules, labels)
    names, found = source.class_names, _with_train(source, data.source, data.bit_depth)
    if categorical:
        warn_of_slips(names)
    if labels == "optional":
        return _partly_labelled(names, found, data, categorical, rules)
    names, splits = _divided(names, found, data, categorical, rules)
    splits = _limited(splits, data, categorical)
    if data.labelled:
        splits["train"] = splits["train"].take(_labels_kept(splits["train"], data, categorical))
    return Source(names, splits)


def _with_train(source: Source, name: str, bit_depth: int) -> Splits:
    found = {
        "train" if split == UNSPLIT else split: examples.read_with(bit_depth=bit_depth)
        for split, examples in source.splits.items()
    }
    if "train" not in found:
        raise InputError(f"{name} has no train split, only {', '.join(found)}. Add one.")
    return found


def _divided(
    names: list[str], found: Splits, data: ConfigDict, categorical: bool, rules: int
) -> tuple[list[str], Splits]:
    wanted = ("train", "val", "test") if data.score_test else ("train", "val")
    splits = {name: found[name] for name in wanted if name in found}
    if data.val_fraction and "val" in splits:
        raise InputError(f"{data.source} has a val split of its own. Set data.val_fraction=0.")
    train = splits["train"]
    trained = [names[n] for n in np.unique(train.labels)] if categorical else names
    if categorical and len(trained) < 2:
        have = f"are all of one class, {trained[0]!r}" if trained else "have no labels"
        raise InputError(
            f"The training pictures of {data.source} {have}. A classifier needs two or more: add a "
            "class or, if the class folders are further down, name the folder that holds them."
        )
    if fraction := data.val_fraction or DEFAULT_VAL_FRACTION * (len(splits) == 1 and data.hold_out):
        groups = train.labels * categorical, fraction, data.split_seed
        grows = rules > 1 and is_files(data.source)
        kept, held = (
            hold_out_by_content(content_hashes(train), *groups) if grows else hold_out(*groups)
        )
        splits |= {"val": train.take(held), "train": train.take(kept)}
    return trained, {
        name: relabel(split, names, trained, f"The {name} split")
        for name, split in splits.items()
        if len(split)
    }


def _limited(splits: Splits, data: ConfigDict, categorical: bool) -> Splits:
    limits = {name: data.train_limit if name == "train" else data.eval_limit for name in splits}
    return {
        name: split.take(sample(split.labels * categorical, limits[name], data.split_seed))
        for name, split in splits.items()
    }


def _labels_kept(train: Examples, data: ConfigDict, categorical: bool) -> np.ndarray:
    groups = train.labels * categorical
    if data.labelled < (classes := len(np.unique(groups))):
        raise InputError(f"data.labelled={data.labelled} must be at least the {classes} classes.")
    if data.labelled > len(train):
        say(f"Note: data.labelled={data.labelled}, and there are only {len(train):,} labels.")
    return balanced_sample(content_hashes(train), groups, data.labelled, data.split_seed)


def _partly_labelled(
    names: list[str], found: Splits, data: ConfigDict, needs_classes: bool, rules: int
) -> Source:
    """Held-out pictures stay out of training, under whatever name and by whichever source."""
    classes = [name for name in names if name]
    found = {split: relabel(examples, names, classes, "") for split, examples in found.items()}
    labelled = {split: x.labelled() for split, x in found.items() if len(x.labelled())}
    held, pool = [x for split, x in found.items() if split != "train"], [found["train"]]
    splits: Splits = {}
    if needs_classes or len(np.unique(pool[0].labelled().labels)) > 1:
        labelled.setdefault("train", pool[0].labelled())
        classes, splits = _divided(classes, labelled, data, True, rules)
        held += [splits["val"]] if "val" in splits else []
        splits = _limited(splits, data, True)
        pool = [pool[0].take(np.flatnonzero(pool[0].labels == NO_LABEL))]
    else:
        classes = []
    if data.unlabelled:
        further = open_source(data.unlabelled, "", rules, "optional")
        others = _with_train(further, data.unlabelled, data.bit_depth)
        pool, held = [*pool, others.pop("train")], [*held, *others.values()]

    parts = [_limited({"train": x.without_labels()}, data, False)["train"] for x in pool if len(x)]
    if "train" in splits:
        train = splits["train"]
        if data.labelled:
            kept = np.isin(np.arange(len(train)), _labels_kept(train, data, True))
            train = dataclasses.replace(train, labels=np.where(kept, train.labels, NO_LABEL))
        parts.insert(0, train)
    return Source(classes, splits | {"train": _each_once(joined(parts), held)})


def _each_once(train: Examples, held: list[Examples]) -> Examples:
    """In the order of their content, since that of their folders would give hidden labels away."""
    hashes = content_hashes(train)
    by_label = np.argsort(train.labels == NO_LABEL, kind="stable")
    rows = by_label[np.unique(hashes[by_label], return_index=True)[1]]
    forbidden = np.concatenate([hashes[:0], *map(content_hashes, held)])
    rows = rows[(hashes[rows] != UNREADABLE) & ~np.isin(hashes[rows], forbidden)]
    rows = np.concatenate([rows, np.flatnonzero(hashes == UNREADABLE)])  # They are reported later.
    if not len(rows):
        raise InputError("Every training picture is also a held-out one. Add others.")
    if left_out := len(train) - len(rows):
        say(f"Leaving out {left_out:,} copies of other training pictures, or of held-out ones.")
    return train.take(rows)
