"""The `onnx` extra, and how to install it without disabling an accelerator."""

import contextlib
import importlib.metadata
import re
import shlex
from collections.abc import Iterator

from vit_jax.messages import InputError, cause_of

# As in pyproject.toml.
REQUIREMENTS = ("jax2onnx>=0.17", "onnxruntime>=1.24.1", "onnxscript>=0.7", "jax!=0.12.2")


@contextlib.contextmanager
def needing_the_extra(purpose: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise InputError(
            f"{purpose} needs an extra ({cause_of(error)}). Run: {install_command()}"
        ) from error


def require_extra(purpose: str) -> None:
    with needing_the_extra(purpose):
        import onnxruntime  # noqa: F401


def install_command() -> str:
    """JAX ignores a plugin of another version than its own, so pip must move the two together."""
    installed = {
        re.sub("[_.]", "-", (each.name or "").lower())
        for each in importlib.metadata.distributions()
    }
    extras = ["tpu"] if "libtpu" in installed else []
    for name in sorted(installed):
        if plugin := re.fullmatch(r"jax-(cuda(\d+)|rocm\d+|oneapi)-plugin", name):
            system_cuda = plugin[2] and f"nvidia-cudnn-cu{plugin[2]}" not in installed
            extras.append(f"{plugin[1]}-local" if system_cuda else plugin[1])
    return shlex.join(["pip", "install", *REQUIREMENTS, *(f"jax[{extra}]" for extra in extras)])
