"""The one loader: from whatever a MODEL names to a model that is ready to use."""

from pathlib import Path

import flax.linen as nn

from vit_jax.config import default_config
from vit_jax.inference.classifier import Classifier
from vit_jax.messages import InputError
from vit_jax.models import specs
from vit_jax.runtime import startup
from vit_jax.workdir.metadata import METADATA_FILE, Metadata, Weights


def load(model: str | Path, *, module: nn.Module | None = None) -> Classifier:
    """Opens a workdir. Loading never runs stored code.

    So a run that was trained with the caller's own Flax module needs that `module` again.
    """
    startup.start(default_config().runtime)
    metadata, weights = read_model(model)
    if module is None:
        if metadata.model["module"] == specs.CUSTOM:
            raise InputError(
                f"{model} was trained with its author's own module, {metadata.model['description']}"
                ". Open it from Python with vit_jax.load(MODEL, module=that_module)."
            )
        module = specs.from_spec(metadata.model)
    return Classifier(module, weights, metadata)


def read_model(model: str | Path) -> tuple[Metadata, Weights]:
    path = Path(model).expanduser()
    if (path / METADATA_FILE).is_file():
        from vit_jax.workdir.checkpoints import Checkpoints

        return Metadata.read(path), Checkpoints(path).newest_model()
    cause = f"has no {METADATA_FILE}, so it holds no model" if path.exists() else "does not exist"
    raise InputError(f"{model} {cause}. Name the --workdir of a training run.")
