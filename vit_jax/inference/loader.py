"""The one loader: from whatever a MODEL names to a model that is ready to use."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn

from vit_jax.config import default_config
from vit_jax.files import local_path
from vit_jax.inference.classifier import Classifier, task_of
from vit_jax.inference.familiarity import Familiarity
from vit_jax.inference.own_modules import (
    spec_of,
    stored_module,
    stored_task,
    warn_of_extra_positions,
    weight_differences,
)
from vit_jax.inference.witness import Trust, Witness
from vit_jax.messages import MODEL_KINDS, InputError, listed, say
from vit_jax.models import ViT, specs
from vit_jax.pretrained.importing import is_foreign, malformed_as_input_error, read_foreign
from vit_jax.pretrained.resizing import resize_positions
from vit_jax.runtime import startup
from vit_jax.workdir.exported import FAMILIARITY_FILE, WEIGHTS_FILE, read_arrays, with_data
from vit_jax.workdir.metadata import METADATA_FILE, Metadata, Weights

Size = tuple[int, int]


def load(
    model: str | Path,
    *,
    module: nn.Module | None = None,
    code: str | Path | Sequence[str | Path] = (),
    allow_changed_code: bool = False,
    precision: str = "float32",
    batch_size: int = 0,
) -> Any:
    """Opens a workdir, an export, `hf:OWNER/NAME`, a Hugging Face or timm folder, or an `.npz`.

    Loading never runs stored code. So a run with parts of the user's own needs their files as
    `code`, and one that was trained with a `module` needs that module again. With a `precision`
    of "bfloat16" or "int8", an image model's methods are faster, and round more. `batch_size`
    is how many examples it takes at once, which by default follows from the model.
    """
    return open_model(
        model, Trust.of(code, allow_changed_code, precision, batch_size), module=module
    )


def load_classifier(
    model: str | Path, trust: Trust, purpose: str, size: Size | None = None
) -> Classifier:
    if not isinstance(loaded := open_model(model, trust, size=size), Classifier):
        raise InputError(f"{purpose} needs an image model, and {model} translates text.")
    return loaded


def open_model(
    model: str | Path, trust: Trust, *, module: nn.Module | None = None, size: Size | None = None
) -> Any:
    """With a `size`, an image model is adapted to pictures of it."""
    startup.start(default_config().runtime)
    loaded = _opened(model, trust, module, size)
    if isinstance(loaded, Classifier):
        loaded._precision, loaded._batch_size = trust.precision, trust.batch_size
    elif trust.precision != "float32":
        say(f"Note: {trust.precision} is for image models. Translation stays in float32.")
    return loaded


def _opened(model: str | Path, trust: Trust, module: nn.Module | None, size: Size | None) -> Any:
    if is_foreign(str(model)):
        loaded = _imported(str(model), size)
        return loaded if module is None else _with_module(loaded, module)
    metadata, weights = read_stored(model)
    metadata = with_data(metadata)
    if metadata.reads_text:
        from vit_jax.inference.translator import Translator

        translator = stored_module(metadata, (), model)
        Witness(translator, metadata, None).require(metadata.witness, weights, model, trust)
        return Translator(weights, metadata, trust.batch_size)

    task = stored_task(metadata, trust.files, model)
    given = module is not None
    module = stored_module(metadata, trust.files, model) if module is None else module
    loaded = Classifier(module, weights, metadata, task)
    # A caller who passes another module than the one that was trained means it to differ.
    if not given or _is_stored(_with_module(loaded, module).module, metadata):
        Witness(module, metadata, task).require(metadata.witness, weights, model, trust)
    if size:
        return _at_size(loaded, size)
    if (file := local_path(model, "A MODEL") / FAMILIARITY_FILE).is_file():
        loaded._familiarity = Familiarity(**read_arrays(file))
    return loaded


def _is_stored(module: nn.Module, metadata: Metadata) -> bool:
    spec = json.loads(json.dumps(spec_of(module)))
    if specs.CUSTOM in (spec["module"], metadata.model["module"]):
        return specs.same_description(metadata.model, spec)
    return all(spec.get(name) == value for name, value in metadata.model.items())


def _with_module(loaded: Classifier, module: nn.Module) -> Classifier:
    if wrong := weight_differences(module, loaded.metadata, loaded.weights):
        raise InputError(f"Give the module that was trained. This one differs:{listed(wrong)}")
    return Classifier(module, loaded.weights, loaded.metadata, task_of(loaded))


def _imported(model: str, size: Size | None) -> Classifier:
    foreign = read_foreign(model)
    with malformed_as_input_error(model):
        weights = foreign.weights(model)
    preprocessing = dataclasses.asdict(foreign.preprocessing)
    metadata = Metadata(foreign.task, spec_of(foreign.module), preprocessing, foreign.class_names)
    loaded = Classifier(foreign.module, weights, metadata, stored_task(metadata, (), model))
    loaded = _at_size(loaded, size or foreign.preprocessing.size, foreign.grid, foreign.antialias)
    loaded._sentences = foreign.text
    return loaded


def read_stored(model: str | Path) -> tuple[Metadata, Weights]:
    """A workdir or an export, as data."""
    path = local_path(model, "A MODEL")
    if (path / METADATA_FILE).is_file():
        metadata = Metadata.read(path)
        if (path / WEIGHTS_FILE).exists():
            return metadata, read_arrays(path / WEIGHTS_FILE)
        from vit_jax.workdir.checkpoints import Checkpoints

        weights, witness = Checkpoints(path).newest_model()
        return dataclasses.replace(metadata, witness=witness), weights
    cause = "holds no model" if path.exists() else "does not exist"
    raise InputError(f"{model} {cause}. A MODEL is {MODEL_KINDS}.")


def _at_size(
    model: Classifier, size: Size, grid: Size | None = None, antialias: bool = False
) -> Classifier:
    """`grid` is what the positions were learned for, if that is not the model's own size."""
    module, weights = model.module, model.weights
    if isinstance(module, ViT):
        old = grid or specs.patch_grid(module, model.preprocessing.size)
        new, stride = specs.patch_grid(module, size), specs.token_stride(module)
        if size[0] % stride or size[1] % stride:
            raise InputError(
                f"data.image_size={size[0]}x{size[1]} must be a multiple of {stride}, the side of "
                "this model's patches."
            )
        if old != new and "params/positions" in weights:
            say(f"Resized: positions, from {old[0]}x{old[1]} to {new[0]}x{new[1]} patches.")
            warn_of_extra_positions(module, weights["params/positions"].shape[1], old)
            resized = resize_positions(weights["params/positions"], old, new, antialias)
            weights = weights | {"params/positions": resized}
    preprocessing = model.metadata.preprocessing | {"size": size}
    if tuple(size) != model.preprocessing.size:  # Whole patches leave nothing over.
        preprocessing["trim"] = (0, 0)
    metadata = dataclasses.replace(model.metadata, preprocessing=preprocessing)
    if not grid and (wrong := weight_differences(module, metadata, weights)):
        raise InputError(
            f"This model's weights fit only its own size. Leave out data.image_size:{listed(wrong)}"
        )
    return Classifier(module, weights, metadata, task_of(model))
