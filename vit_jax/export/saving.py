"""`vit_jax.save`: writes a loaded model, with any changes to it, for `load` and the commands."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from vit_jax.export import export
from vit_jax.files import local_path
from vit_jax.inference.classifier import Classifier
from vit_jax.messages import InputError, listed
from vit_jax.workdir.modules import spec_of
from vit_jax.workdir.rebuilding import weight_differences


def save(model: Any, folder: str | Path) -> None:
    """Writes a loaded model, as it now is, to a new folder that `load` can open.

    The folder is the same as that of `export --format=safetensors`. Nothing is overwritten.
    """
    path = local_path(folder, "The folder")
    if os.path.lexists(path):
        raise InputError(f"{path} exists already. Delete it, or choose another folder.")
    if wrong := weight_differences(model.module, model.metadata, model.weights):
        raise InputError(f"The model's weights do not fit its module:{listed(wrong)}")
    if isinstance(model, Classifier) and model.is_edited:
        metadata = dataclasses.replace(model.metadata, model=spec_of(model.module))
        # Familiarity and out-of-fold outputs were measured on the weights as they were loaded.
        model = dataclasses.replace(model, metadata=metadata, familiarity=None, out_of_fold=None)
    export(model, "safetensors", path)
