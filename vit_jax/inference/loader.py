"""The one loader: from whatever a MODEL names to a model that is ready to use."""

import dataclasses
from pathlib import Path
from typing import Any

import flax.linen as nn

from vit_jax.config import default_config
from vit_jax.inference.classifier import Classifier
from vit_jax.inference.own_modules import check_weights
from vit_jax.messages import MODEL_KINDS, InputError, say
from vit_jax.models import ViT, specs
from vit_jax.pretrained.importing import is_foreign, malformed_as_input_error, read_foreign
from vit_jax.pretrained.resizing import resize_positions
from vit_jax.runtime import startup
from vit_jax.workdir.exported import WEIGHTS_FILE, read_exported
from vit_jax.workdir.metadata import METADATA_FILE, Metadata, Weights


def load(model: str | Path, *, module: nn.Module | None = None) -> Any:
    """Opens a workdir, an export, `hf:OWNER/NAME`, a Hugging Face or timm folder, or an `.npz`.

    Loading never runs stored code. So a run that was trained with the caller's own Flax
    module needs that `module` again.
    """
    startup.start(default_config().runtime)
    metadata, weights = read_model(model)
    if metadata.task == "translation":
        from vit_jax.inference.translator import Translator

        return Translator(weights, metadata)
    if module is None:
        return Classifier(stored_module(metadata, model), weights, metadata)
    check_weights(module, tuple(metadata.preprocessing["size"]), weights)
    return Classifier(module, weights, metadata)


def load_classifier(model: str | Path, purpose: str) -> Classifier:
    if not isinstance(loaded := load(model), Classifier):
        raise InputError(f"{purpose} needs an image model, and {model} translates text.")
    return loaded


def stored_module(metadata: Metadata, model: str | Path) -> nn.Module:
    if metadata.model["module"] == specs.CUSTOM:
        raise InputError(
            f"{model} was trained with its author's own module, {metadata.model['description']}. "
            "Open it from Python with vit_jax.load(MODEL, module=that_module)."
        )
    return specs.from_spec(metadata.model)


def read_model(
    model: str | Path, image_size: tuple[int, int] | None = None
) -> tuple[Metadata, Weights]:
    """With an `image_size`, the model is adapted to it."""
    path = Path(model).expanduser()
    if (path / METADATA_FILE).is_file() and not is_foreign(str(model)):
        metadata = Metadata.read(path)
        if (path / WEIGHTS_FILE).exists():
            weights = read_exported(path)
        else:
            from vit_jax.workdir.checkpoints import Checkpoints

            weights = Checkpoints(path).newest_model()
        return _at_size(metadata, weights, image_size) if image_size else (metadata, weights)
    if is_foreign(str(model)):
        foreign = read_foreign(str(model))
        with malformed_as_input_error(str(model)):
            weights = foreign.weights(str(model))
        preprocessing = dataclasses.asdict(foreign.preprocessing)
        spec = specs.to_spec(foreign.module)
        metadata = Metadata("classification", spec, preprocessing, foreign.class_names)
        return _at_size(metadata, weights, image_size or foreign.preprocessing.size, foreign.grid)
    cause = "holds no model" if path.exists() else "does not exist"
    raise InputError(f"{model} {cause}. A MODEL is {MODEL_KINDS}.")


def _at_size(
    metadata: Metadata, weights: Weights, size: tuple[int, int], grid: tuple[int, int] | None = None
) -> tuple[Metadata, Weights]:
    """`grid` is what the positions were learned for, if that is not the model's own size."""
    module = specs.from_spec(metadata.model) if metadata.model["module"] == "ViT" else None
    if isinstance(module, ViT):
        old = grid or specs.patch_grid(module, tuple(metadata.preprocessing["size"]))
        new, stride = specs.patch_grid(module, size), specs.token_stride(module)
        if size[0] % stride or size[1] % stride:
            raise InputError(
                f"data.image_size={size[0]}x{size[1]} must be a multiple of {stride}, the side of "
                "this model's patches."
            )
        if old != new:
            say(f"Resized: positions, from {old[0]}x{old[1]} to {new[0]}x{new[1]} patches.")
            resized = resize_positions(weights["params/positions"], old, new)
            weights = weights | {"params/positions": resized}
    preprocessing = metadata.preprocessing | {"size": size}
    return dataclasses.replace(metadata, preprocessing=preprocessing), weights
