"""Makes python.md from the signatures and docstrings of the names in `PUBLIC_NAMES`."""

import ast
import dataclasses
import inspect
import pkgutil
import sys
from collections.abc import Iterator
from typing import Any

from docs.generate.markdown import code, paragraphs, prose, table
from docs.generate.source import Source, definition, definitions_of, described, member_of, source_of
from vit_jax import models, registry
from vit_jax.tasks import Task
from vit_jax.training.step import TrainState

PYTHON_INTRODUCTION = """\
The names on this page are kept in later releases, as are the flags, the config keys and
[the stored format](format.md). [The changelog](../../CHANGELOG.md) has an upgrade step for any
exception. Everything else in `vit_jax` is there to be read, and may change. For examples, see
[the guide to Python](../guides/use-from-python.md)."""


@dataclasses.dataclass(frozen=True)
class Public:
    """A public function, class or constant, with the public members of a class."""

    path: str  # Where it is imported from, below `vit_jax`.
    members: str = ""
    instance: str = ""  # What the page calls an instance of the class.
    is_returned: bool = False  # Users get an instance from us, so the class's path is not public.


def _functions(*paths: str) -> list[Public]:
    return [Public(path) for path in paths]


PUBLIC_NAMES = {
    "Training": _functions("train", "load_config", "config.default_config", "sweep", "compare"),
    "Opening and saving a model": _functions("load", "save"),
    "An image model": [
        Public(
            "inference.Classifier",
            "predict embed evaluate outputs prepare predict_prepared evidence activations "
            "replacing without_heads class_names preprocessing is_segmenter batch_size module "
            "variables weights metadata",
            instance="model",
            is_returned=True,
        ),
        Public(
            "data.preprocessing.Preprocessing",
            "fit normalize shown size shape",
            instance="model.preprocessing",
            is_returned=True,
        ),
        Public(
            "segmentation.model.SegmentationModel",
            "predict class_colours",
            instance="segmenter",
            is_returned=True,
        ),
    ],
    "A translation model": [
        Public(
            "translation.translator.Translator",
            "translate search evaluate tokenizer module variables weights metadata",
            instance="translator",
            is_returned=True,
        ),
        Public(
            "translation.tokenizer.Tokenizer",
            "encode decode",
            instance="translator.tokenizer",
            is_returned=True,
        ),
    ],
    "Searching, auditing and labelling": [
        *_functions("search", "audit"),
        Public(
            "Labelling",
            "next compute_features worth_labelling having suggested missing search summary images "
            "thumbnail add_class rename_class delete_class label unlabel mark restore accept undo "
            "audit findings settle paths unreadable",
            instance="session",
        ),
    ],
    "The Flax modules": [
        Public("models.ViT", "embed encode readout token_coords"),
        Public("models.ModernViT"),
        Public("models.PRESETS"),
        Public("models.EncoderBlock"),
        Public("models.Attention", "attend score_bias"),
        *_functions("models.Mlp", "models.Windows", "models.ConvStem", "models.ResNet"),
        *(Public(f"models.{name}") for name in registry.MODULES),
    ],
    "Tasks to subclass": [
        Public(
            "tasks.Task",
            "study targets loss collate views forward helper initial_state next_state metrics "
            "summarize scores details pictures finish predictions names main_score maximize "
            "categorical labels whole_batch score_in_batches fits_on_features",
        ),
        Public("tasks.Classification"),
        *(Public(f"tasks.{name}") for name in registry.BASE_TASKS),
    ],
    "The training step": [
        Public("training.step.train_step"),
        Public(
            "training.objective.StepOptions",
            "micro_batches precision ema_decay axis_name",
            instance="options",
            is_returned=True,
        ),
        Public("training.step.TrainState", "create"),
    ],
    "Smaller pieces": _functions(
        "models.attention.attention_weights",
        "models.positions.sinusoids",
        "training.optimizer.schedule",
        "data.augment.random_crop",
        "runtime.startup.start",
        "data.special_tokens",
    ),
    "Errors": _functions("InputError", "RunError"),
}

# What the names of a section have in common.
PYTHON_NOTES = {
    "Training": (
        "Other pages have the rules for [`data=`](data-sources.md#data-from-python) and "
        "[`module=`](own-parts.md#a-module-from-python)."
    ),
    "An image model": (
        "To change a weight, put another array in `model.weights`, or at any depth of "
        "`model.variables`. [Looking inside](looking-inside.md#activations) lists the names of the "
        "activations."
    ),
    "The Flax modules": (
        "These are plain `flax.linen` modules. Call a model as "
        "`module.apply(variables, images, train=False)`, with normalised images "
        "`[batch, rows, columns, channels]`. A field of `ViT` means what "
        "[the `model.*` key](keys.md#the-model) of the same name does."
    ),
    "The training step": (
        "`train_step` is a pure function, for use under `jax.jit`, `jax.shard_map` or `jax.pmap`. "
        "The step folds its number into `key`, so pass the same key each time. `micro_batches` "
        "must divide the batch, and `ema_decay` needs `TrainState.create(..., ema=True)`. In a "
        "padded batch, `example_mask` is False for the padding."
    ),
}


def _parameter(name: str, annotation: Any, default: Any, source: Source) -> str:
    text = f"{name}: {source.text_of(annotation)}" if annotation else name
    if default is None:
        return text
    value = source.text_of(default)
    if value.rpartition(".")[2].isupper():  # A constant's value says more than its name.
        value = repr(eval(value, vars(sys.modules[source.module]))).replace("'", '"')
    return f"{text} = {value}"


def parameters_of(function: ast.FunctionDef, source: Source) -> list[str]:
    arguments = function.args
    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    found = [(x.arg, x.annotation, y) for x, y in zip(arguments.args, defaults, strict=True)]
    if arguments.vararg:
        found.append((f"*{arguments.vararg.arg}", arguments.vararg.annotation, None))
    elif arguments.kwonlyargs:
        found.append(("*", None, None))
    keywords = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    found += [(x.arg, x.annotation, default) for x, default in keywords]
    if arguments.kwarg:
        found.append((f"**{arguments.kwarg.arg}", arguments.kwarg.annotation, None))
    return [_parameter(*each, source) for each in found if each[0] not in ("self", "cls")]


def signature(name: str, parameters: list[str], returns: str = "") -> str:
    ending = f") -> {returns}" if returns else ")"
    text = f"{name}({', '.join(parameters)}{ending}"
    if len(text) > 88:
        text = f"{name}(\n" + "".join(f"    {each},\n" for each in parameters) + ending
    return f"```python\n{text}\n```"


def _class_signature(name: str, cls: Any) -> str | None:
    """Returns how a class is constructed, or None if users do not call its constructor."""
    if issubclass(cls, Task | TrainState | Exception):
        return None
    if not dataclasses.is_dataclass(cls):
        source, node = member_of(cls, "__init__")
        return signature(name, parameters_of(node, source))
    parameters = []
    for field in dataclasses.fields(cls):
        if field.name not in ("parent", "name"):  # Flax adds these two to every module.
            source, node = member_of(cls, field.name)
            parameters.append(_parameter(field.name, node.annotation, node.value, source))
    return signature(name, parameters)


def _function(name: str, node: ast.FunctionDef, source: Source, docstring: str | None) -> list[str]:
    assert node.returns, f"{name} has no return annotation."
    shown = signature(name, parameters_of(node, source), source.text_of(node.returns))
    return [shown, *paragraphs(described(docstring, name))]


def _method_docstring(cls: type, name: str) -> str | None:
    """Returns the docstring of a method, or else that of the method that it overrides."""
    docstrings = (ast.get_docstring(node) for _, node in definitions_of(cls, name))
    return next(filter(None, docstrings), None)


def _members(cls: type, instance: str, names: list[str]) -> Iterator[str]:
    """Yields a table of a class's attributes, and then a section for each method."""
    attributes = []
    methods = []
    for name in names:
        source, node = member_of(cls, name)
        title = f"{instance}.{name}"
        if not isinstance(node, ast.FunctionDef):
            attributes.append((title, source.comment_at(node.lineno)))
        elif "property" in map(ast.unparse, node.decorator_list):
            attributes.append((title, ast.get_docstring(node)))
        else:
            methods.append(f"#### `{title}`")
            methods += _function(title, node, source, _method_docstring(cls, name))
    if attributes:
        rows = [[code(title), prose(described(text, title))] for title, text in attributes]
        yield table(["attribute", "meaning"], rows)
    yield from methods


def _constants(module: str) -> Iterator[str]:
    source = source_of(module)
    yield prose(described(ast.get_docstring(source.tree), module))
    after_docstring = source.lines[source.tree.body[0].end_lineno :]
    yield "```python\n" + "\n".join(after_docstring).strip() + "\n```"


def entry(public: Public) -> Iterator[str]:
    """Yields the heading, the signature and the description of one public name."""
    path = f"vit_jax.{public.path}"
    thing = pkgutil.resolve_name(path)
    name = public.path.rpartition(".")[2]
    yield f"### `{public.instance if public.is_returned else path}`"
    if inspect.ismodule(thing):
        yield from _constants(path)
    elif thing is models.PRESETS:
        yield 'The standard sizes, for use as in `ViT(num_classes=1000, **PRESETS["S"])`.'
        rows = [[code(size), *map(str, fields.values())] for size, fields in thing.items()]
        yield table(["size", *map(code, thing["mini"])], rows)
    elif thing.__name__ != name:
        yield f"Another name for `{thing.__name__}`."
    else:
        source = source_of(thing.__module__)
        node = definition(name, source.tree.body)
        if isinstance(node, ast.FunctionDef):
            yield from _function(name, node, source, ast.get_docstring(node))
            return
        if not public.is_returned and (shown := _class_signature(name, thing)):
            yield shown
        yield from paragraphs(described(ast.get_docstring(node), path))
        yield f"The class is in {source.link()}."
        yield from _members(thing, public.instance or name, public.members.split())


def python_page() -> Iterator[str]:
    yield "# Python"
    yield PYTHON_INTRODUCTION
    for title, names in PUBLIC_NAMES.items():
        yield f"## {title}"
        if title in PYTHON_NOTES:
            yield PYTHON_NOTES[title]
        for public in names:
            yield from entry(public)
