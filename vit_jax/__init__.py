"""An annotated Vision Transformer in JAX and Flax.

`load` and `save` open and write a model, `train` runs an experiment, `load_config` reads a config,
`sweep` and `compare` say whether a change helped, `audit` and `search` look through images,
`Labelling` labels them, and `models` holds the plain Flax modules. Each is imported on first use,
so that importing this package neither starts JAX nor changes it.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vit_jax import models
    from vit_jax.config import load_config
    from vit_jax.export.saving import save
    from vit_jax.inference import load
    from vit_jax.inference.search import search
    from vit_jax.labelling.audit import audit
    from vit_jax.labelling.session import Labelling
    from vit_jax.messages import InputError, RunError
    from vit_jax.sweeps.compare import compare
    from vit_jax.sweeps.sweep import sweep
    from vit_jax.training.train import train

__version__ = "0.4.0"
__all__ = ["InputError", "Labelling", "RunError", "audit", "compare", "load", "load_config"]
__all__ += ["models", "save", "search", "sweep", "train"]

_HOMES = {
    "InputError": "messages",
    "Labelling": "labelling.session",
    "RunError": "messages",
    "audit": "labelling.audit",
    "compare": "sweeps.compare",
    "load": "inference",
    "load_config": "config",
    "save": "export.saving",
    "search": "inference.search",
    "sweep": "sweeps.sweep",
    "train": "training.train",
}


def __getattr__(name: str) -> Any:
    if name == "models":
        return importlib.import_module("vit_jax.models")
    if name in _HOMES:
        return getattr(importlib.import_module(f"vit_jax.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'vit_jax' has no attribute {name!r}")
