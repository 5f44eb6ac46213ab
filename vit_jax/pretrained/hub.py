"""`hf:OWNER/NAME@REVISION`: a model on the Hugging Face hub, fetched into the hub's own cache."""

import contextlib
import glob
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors, utils

from vit_jax.messages import InputError, say
from vit_jax.pretrained import adapters, processor
from vit_jax.pretrained.checkpoint import INDEX_FILE, WEIGHTS_FILE, weight_files

CONFIG_FILE = "config.json"
# The hub's converter leaves safetensors in a pull request, and many owners never merge it.
CONVERSION_TITLE = "Adding `safetensors` variant of this model"
CONVERSION_AUTHOR = "SFconvertbot"


def fetch_config(model: str) -> Path:
    """Fetches the config alone, so that an unsupported model is refused before its weights."""
    name, at, revision = model.partition("@")
    if at and not revision:
        raise InputError(f"hf:{model} names no revision. Put a branch, a tag or a commit after @.")
    with _explained(model):
        folder = _snapshot(name, revision or None, adapters.CONFIG_FILE)
    adapters.refuse_adapter(folder, f"hf:{model}")
    file = folder / CONFIG_FILE
    if not file.is_file():
        raise InputError(f"hf:{model} has no {CONFIG_FILE}, so its architecture is unknown.")
    return file


def config_file(name: str) -> Path:
    """Fetches a config whose version does not matter, so that a cached copy will do."""
    cached = huggingface_hub.try_to_load_from_cache(name, CONFIG_FILE)
    return Path(cached) if isinstance(cached, str) else fetch_config(name)


def fetch_rest(model: str, config: Path, optional: Sequence[str], fallback: str = "") -> Path:
    """Fetches the weights and any optional files of the config's commit. Returns their folder.

    `fallback` is another file of weights, which is fetched only if the usual ones are missing.
    """
    name = model.partition("@")[0]
    files = (*optional, WEIGHTS_FILE, INDEX_FILE)
    with _explained(model):
        folder = _snapshot(name, config.parent.name, *files)
        if fallback and not weight_files(folder):
            _snapshot(name, folder.name, fallback)
            if (folder / fallback).is_file():
                return folder
        if not weight_files(folder):
            folder = _snapshot(name, _conversion(name, folder), *files)
        shards = weight_files(folder)
        _snapshot(name, folder.name, *shards)
        if missing := [shard for shard in shards if not (folder / shard).is_file()]:
            raise FileNotFoundError(f"{missing[0]} is missing.")
        if processor.FILES[0] in optional and not processor.saved_options(folder):
            _require_absent(name, folder.name, processor.FILES[0])
    return folder


class _Progress(utils.tqdm):
    """Shows nothing for files that are already in the cache."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"delay": 1})


def _snapshot(name: str, revision: str | None, *files: str) -> Path:
    patterns = [glob.escape(file) for file in (CONFIG_FILE, *files)]
    folder = huggingface_hub.snapshot_download(
        name, revision=revision, allow_patterns=patterns, tqdm_class=_Progress
    )
    return Path(folder)


def _conversion(name: str, snapshot: Path) -> str:
    """Finds the commit that adds safetensors to this snapshot, and remembers it in the cache."""
    ref = snapshot.parents[1] / "refs" / "safetensors" / snapshot.name
    if ref.is_file() and (commit := ref.read_text()):
        return commit
    try:
        found = next(_conversions(name, snapshot.name), None)
    except errors.HfHubHTTPError as error:
        if _status(error) not in (403, 404):  # Pull requests are off, or a mirror has none.
            raise
        found = None
    if not found:
        raise InputError(
            f"hf:{name} has no {WEIGHTS_FILE}, and no pull request from the hub's converter adds "
            "one. We do not read a pickle, which can run code. Save the weights as safetensors "
            "with the library that made them, or name a revision that has them with @REVISION."
        )
    request, commit = found
    say(f"hf:{name} has no safetensors of its own, so they come from the hub's {request}.")
    with contextlib.suppress(OSError):  # A shared cache may be read-only.
        ref.parent.mkdir(parents=True, exist_ok=True)
        ref.write_text(commit)
    return commit


def _conversions(name: str, parent: str) -> Iterator[tuple[str, str]]:
    """Lists the converter's pull requests that transformers would use. We never ask for one."""
    api = huggingface_hub.HfApi()
    for each in api.get_repo_discussions(name, discussion_status="open"):
        if each.title != CONVERSION_TITLE or each.status != "open" or not each.git_reference:
            continue
        # Anyone can open a pull request on a public model. A private one's are its owners'.
        if each.author == CONVERSION_AUTHOR or api.model_info(name).private:
            commits = [
                x.commit_id for x in api.list_repo_commits(name, revision=each.git_reference)
            ]
            if commits[1:2] == [parent]:
                yield each.git_reference, commits[0]


def _require_absent(name: str, commit: str, file: str) -> None:
    """Checks that the model really lacks a file, which may just not have been downloaded."""
    if huggingface_hub.try_to_load_from_cache(name, file, revision=commit) is not None:
        return
    with contextlib.suppress(Exception):  # Only newer clients keep the list of a commit's files.
        if file not in [
            x.path for x in huggingface_hub.get_cached_repo_tree(name, revision=commit)
        ]:
            return
    try:
        huggingface_hub.hf_hub_download(name, file, revision=commit)
    except Exception as error:
        if _status(error) != 404:
            raise


def _status(error: Exception) -> int | None:
    """Finds the HTTP status behind an error. The client reports some as connection problems."""
    responses = (getattr(cause, "response", None) for cause in (error, error.__cause__))
    return next((each.status_code for each in responses if each is not None), None)


@contextlib.contextmanager
def _explained(model: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except errors.HFValidationError as error:
        raise InputError(f"hf:{model} is not valid. Write hf:OWNER/NAME[@REVISION].") from error
    except errors.RevisionNotFoundError as error:
        raise InputError(
            f"The hub has no such revision as {model}. Check what follows @."
        ) from error
    except Exception as error:
        if constants.HF_HUB_OFFLINE:
            raise InputError(
                f"The cache does not hold all of hf:{model}, and HF_HUB_OFFLINE is set. Load the "
                "model once without it."
            ) from error
        if (status := _status(error)) in (401, 403, 404):
            raise InputError(
                f"The hub has no model {model} that you may read (HTTP {status}). Check the name. "
                "For a private or gated model, set HF_TOKEN."
            ) from error
        raise InputError(
            f"Could not fetch hf:{model}: {error.__cause__ or error}\nCheck the connection, or "
            "download the model elsewhere and name its folder."
        ) from error
