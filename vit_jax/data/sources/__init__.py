"""Packaged datasets, which have a name and not a path: `tfds:NAME` and `digits`."""

import os
from typing import Any

from vit_jax import registry
from vit_jax.data.examples import Source
from vit_jax.data.sources.identity import identified
from vit_jax.files import local_path
from vit_jax.messages import InputError

FROM_PYTHON = "python:"  # What a run records in place of the objects that it was given.


def is_packaged(source: str) -> bool:
    return kind_of(source) in registry.PACKAGED_SOURCES


def open_packaged(source: str, archive: str = "") -> Source:
    """Finds a packaged dataset's examples. `archive` is the config's `data.archive`."""
    kind = kind_of(source)
    if archive and kind != "tfds:":
        raise InputError(f"data.archive is for a tfds: source, and not for {source}. Leave it out.")
    splits = registry.find(registry.PACKAGED_SOURCES[kind])(source.removeprefix(kind), archive)
    return {name: identified(examples) for name, examples in splits.items()}


def kind_of(source: str) -> str:
    """Returns a source's name up to and with its first colon."""
    return "".join(source.partition(":")[:2])


def is_files(source: Any) -> bool:
    """Says whether a source is a path. `FILE.py:name` starts with one."""
    is_text = isinstance(source, str) and source not in ("", FROM_PYTHON, *registry.NAMED_CORPORA)
    return is_text and not is_packaged(source)


def name_of_source(source: Any) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else FROM_PYTHON


def absolute_source(source: str, key: str = "data.source") -> str:
    """Returns the same source, named so that it is found from any working directory."""
    return str(local_path(source, key)) if is_files(source) else source
