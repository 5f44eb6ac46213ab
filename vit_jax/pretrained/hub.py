"""`hf:OWNER/NAME`: a model on the Hugging Face hub, fetched into the hub's own cache."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from vit_jax.messages import InputError
from vit_jax.pretrained.foreign import no_safetensors
from vit_jax.workdir.metadata import read_json


def fetch_config(name: str) -> Path:
    """First and alone, so that an unsupported model is refused before its weights are fetched."""
    if not (file := _fetch(name, "config.json")):
        raise InputError(f"hf:{name} has no config.json, so its architecture is unknown.")
    return file


def fetch_rest(name: str, config: Path, optional: tuple[tuple[str, ...], ...]) -> None:
    """Into the config's folder, from the same commit. Of each optional group, the first found."""
    commit = config.parent.name
    for group in optional:
        any(_fetch(name, file, commit) for file in group)
    if _fetch(name, "model.safetensors", commit):
        return
    if index := _fetch(name, "model.safetensors.index.json", commit):
        for shard in sorted(set(read_json(index)["weight_map"].values())):
            _fetch(name, Path(shard).name, commit)
        return
    with _explained(name):
        pickled = huggingface_hub.file_exists(name, "pytorch_model.bin", revision=commit)
    raise InputError(no_safetensors(f"hf:{name}", ["pytorch_model.bin"] * pickled))


def _fetch(name: str, file: str, revision: str | None = None) -> Path | None:
    """None if the repository has no such file."""
    known = (
        huggingface_hub.try_to_load_from_cache(name, file, revision=revision) if revision else None
    )
    if known is not None:
        return Path(known) if isinstance(known, str) else None
    with _explained(name), contextlib.suppress(errors.RemoteEntryNotFoundError):
        try:
            return Path(huggingface_hub.hf_hub_download(name, file, revision=revision))
        except Exception as error:
            if not revision or _status(error) != 404:  # A mirror may not say what is missing.
                raise
    return None


def _status(error: Exception) -> int | None:
    """The client reports some refusals as "check your connection", with the status behind it."""
    responses = (getattr(cause, "response", None) for cause in (error, error.__cause__))
    return next((each.status_code for each in responses if each is not None), None)


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError as error:
        raise InputError(f"hf:{name} is not valid. Write hf:OWNER/NAME.") from error
    except Exception as error:
        if (status := _status(error)) in (401, 403, 404):
            raise InputError(
                f"The hub has no model {name} that you may read (HTTP {status}). Check the name. "
                "For a private or gated model, set HF_TOKEN."
            ) from error
        raise InputError(
            f"Could not fetch hf:{name}: {error.__cause__ or error}\nCheck the connection, or "
            "download the model elsewhere and name its folder."
        ) from error
