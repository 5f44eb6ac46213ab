"""Makes keys.md from the tables of keys, and the comment beside or above each key."""

import ast
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from docs.generate.markdown import code, prose, table
from docs.generate.source import described, member_of, source_of
from vit_jax import registry
from vit_jax.config import keys

KEYS_INTRODUCTION = """\
Set a key on the command line, as in `--config.train.epochs=5`, or in a config file, as in
`config.train.epochs = 5`. A mistyped key or a value out of range is refused before the run starts.

The defaults below are those of `default_config()`. Each [packaged config](configs.md) changes some
of them, and `--dry-run` prints the values that a run would use. A key that belongs to something
that is turned off, such as Muon's learning rate under AdamW, has no effect."""

# By the first part of a key's name: the section's title, and what its keys have in common.
KEY_SECTIONS = {
    "": ("The run", "A MODEL is a workdir, or [any other model that you can load](models.md)."),
    "data": (
        "Data",
        "These keys say which images are read, and how they are split and resized. The rules are "
        "in [Data sources](data-sources.md), [Tables of labels](tables.md), "
        "[How images are read](images.md) and [Splits](splits.md).",
    ),
    "model": (
        "The model",
        "With `init_from`, a key at its default leaves the pretrained architecture as it is. "
        "[Options of the ViT](model-options.md) explains the choices, and `FILE.py:Name` is "
        "[a part of your own](own-parts.md).",
    ),
    "stem": ("The convolutional stem", "A stem turns a ViT into a hybrid."),
    "init": ("Initial weights", "These keys change no layer, only the values that it starts with."),
    "augment": ("Augmentation", "Only training images are augmented."),
    "train": (
        "Training",
        "A step is one update of the weights, on one batch. [Training runs](training.md) has more.",
    ),
    "optimizer": (
        "The optimiser",
        "The further arguments of an `optax:` optimiser become keys too, such as `optimizer.eps`.",
    ),
    "transfer": (
        "Pretrained models",
        "These keys apply to a run with `init_from`. A probe is a linear head on frozen features. "
        "[Probes and fine-tuning](transfer.md) has the rules.",
    ),
    "distill": ("Distillation", "These keys apply to a run with a `teacher`."),
    "runtime": (
        "Devices and hosts",
        "These keys say how a run is executed, and may change when it resumes. They alter only the "
        "rounding, and which masks dropout draws. [Devices, memory and hosts](hardware.md) "
        "says when to set them.",
    ),
}


@functools.cache
def meanings_in(module: str) -> dict[str, str]:
    """Returns the comment of each key in a module's tables."""
    source = source_of(f"vit_jax.{module}")
    tables = [node for node in ast.walk(source.tree) if isinstance(node, ast.Dict)]
    names = [name for node in tables for name in node.keys if isinstance(name, ast.Constant)]
    return {str(name.value): source.comment_at(name.lineno) for name in names}


def meanings_of(task: str) -> dict[str, str]:
    """Returns the meaning of each of a task's keys."""
    modules = ["config.keys"]
    if task not in registry.OTHER_FEATURES:
        modules.append("config.image_keys")
    modules += [f"{feature}.keys" for feature in keys.features_of(task)]
    meanings = {name: text for module in modules for name, text in meanings_in(module).items()}
    for name in keys.keys_of(task):
        if name.startswith("loss."):
            cls = registry.find(registry.TASKS[task])
            source, node = member_of(cls, name.removeprefix("loss."))
            meanings[name] = source.comment_at(node.lineno)
    return meanings


def as_typed(value: Any) -> str:
    """Returns a value as one would type it on the command line."""
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _value_cell(value: Any) -> str:
    return code(as_typed(value)) if as_typed(value) else "empty"


def keys_table(task: str, names: Iterable[str]) -> str:
    known = keys.keys_of(task)
    meanings = meanings_of(task)
    rows = []
    for name in names:
        meaning = described(meanings.get(name), f"The key {name}")
        expected = known[name].expected
        if name == "task":
            expected = f"one of {', '.join(registry.TASKS)}, or FILE.py:Name"
        expected = expected.replace("one of , ", "empty, ").removeprefix("one of ")
        default = known[name].default
        if isinstance(default, bool):
            expected = "true, false"
        rows.append([code(name), _value_cell(default), prose(meaning), prose(expected or "text")])
    return table(["key", "default", "meaning", "values"], rows)


def keys_page() -> Iterator[str]:
    yield "# Config keys"
    yield KEYS_INTRODUCTION
    usual = keys.keys_of("classification")
    sections: dict[str, list[str]] = {section: [] for section in KEY_SECTIONS}
    for name in usual:
        sections[name.rpartition(".")[0]].append(name)
    for section, (title, introduction) in KEY_SECTIONS.items():
        yield f"## {title}"
        yield introduction
        yield keys_table("classification", sections[section])

    yield "## The keys of other tasks"
    yield (
        "A task on images has the keys above, and may add `loss.*` keys. Translation has its own "
        "`model.*` keys, and none of the keys that are about images or pretrained models."
    )
    for task in registry.TASKS:
        own = [
            name
            for name, key in keys.keys_of(task).items()
            if name != "task" and key is not usual.get(name)
        ]
        if own:
            yield f"### task={task}"
            yield keys_table(task, own)
