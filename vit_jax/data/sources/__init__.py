"""From a SOURCE's name to its examples. Each kind of source has a file here.

To add a kind, write a function that gives `Examples` for each split, and list it in `NAMED`.
"""

from collections.abc import Callable

from vit_jax.data.examples import Source
from vit_jax.data.sources.digits import open_digits
from vit_jax.data.sources.folder import open_folder
from vit_jax.data.sources.table import open_table
from vit_jax.data.sources.tfds import open_tfds
from vit_jax.files import local_path
from vit_jax.messages import InputError

# Sources that have a name and not a path: `KIND`, or `KIND:ARGUMENT` where the key ends in a colon.
# Each function gets the argument, and the config's `data.archive`.
NAMED: dict[str, Callable[[str, str], Source]] = {
    "digits": lambda argument, archive: open_digits(),
    "tfds:": open_tfds,
}
TOY_CORPUS = "toy"  # The one named source of sentences. See `parallel_text.py`.


def is_files(source: str) -> bool:
    return source not in ("", TOY_CORPUS) and _kind_of(source) not in NAMED


def _kind_of(source: str) -> str:
    return "".join(source.partition(":")[:2])


def absolute_source(source: str, key: str = "data.source") -> str:
    """The same source, named so that it is found from any working directory."""
    return str(local_path(source, key)) if is_files(source) else source


def open_source(source: str, archive: str = "", labels: str = "required") -> Source:
    """Finds a source's examples. `labels` is `Task.labels`. A missing label is the class ""."""
    if (kind := _kind_of(source)) in NAMED:
        return NAMED[kind](source.removeprefix(kind), archive)
    path = local_path(source, "A data source")
    if source and path.is_dir():
        return open_folder(path, loose=labels == "optional")
    if path.is_file() and path.suffix.lower() in (".csv", ".tsv", ".txt"):
        return open_table(path, labels)
    cause = (
        f"{source} is not a kind of data that is read"
        if path.is_file()
        else f"There is no data at {source!r}"
    )
    raise InputError(
        f"{cause}. A data source (--config.data.source, or --data) is an unpacked image folder, "
        "a CSV of file names and labels, tfds:NAME (such as tfds:cifar10) or digits."
    )
