"""From a SOURCE's name to its examples. Each kind of source has a file here.

To add a kind, write a function that gives `Examples` for each split, and list it in `NAMED`.
"""

from collections.abc import Callable
from pathlib import Path

from vit_jax.data.examples import Source, source_of_files
from vit_jax.data.sources.digits import open_digits
from vit_jax.data.sources.folder import open_folder
from vit_jax.data.sources.names import splits_among
from vit_jax.data.sources.table import TableOptions, open_table
from vit_jax.data.sources.tfds import is_prepared, open_tfds
from vit_jax.files import local_path
from vit_jax.messages import InputError

# Sources that have a name and not a path: `KIND`, or `KIND:ARGUMENT` where the key ends in a colon.
# Each function gets the argument, and the config's `data.archive`.
NAMED: dict[str, Callable[[str, str], Source]] = {
    "digits": lambda argument, archive: open_digits(),
    "tfds:": open_tfds,
}
SPLIT_TABLE = "_classes.csv"
TOY_CORPUS = "toy"  # The one named source of sentences. See `parallel_text.py`.


def is_files(source: str) -> bool:
    return source not in ("", TOY_CORPUS) and _kind_of(source) not in NAMED


def is_at_hand(source: str) -> bool:
    """Says whether there is a source, and one that can be opened with no download."""
    return bool(source) and (not source.startswith("tfds:") or is_prepared(source[5:]))


def _kind_of(source: str) -> str:
    return "".join(source.partition(":")[:2])


def absolute_source(source: str, key: str = "data.source") -> str:
    """The same source, named so that it is found from any working directory."""
    return str(local_path(source, key)) if is_files(source) else source


def open_source(
    source: str, archive: str = "", labels: str = "required", table: TableOptions | None = None
) -> Source:
    """Finds a source's examples. `labels` is `Task.labels`. A missing label is the class ""."""
    if (kind := _kind_of(source)) in NAMED:
        return NAMED[kind](source.removeprefix(kind), archive)
    path, table = local_path(source, "A data source"), table or TableOptions()
    if source and path.is_dir():
        return _table_in_each_split(path, labels, table) or open_folder(
            path, loose=labels == "optional"
        )
    if path.is_file() and path.suffix.lower() in (".csv", ".tsv", ".txt"):
        return open_table(path, labels, table)
    if path.is_file() and path.suffix.lower() in (".xlsx", ".xls", ".xlsm", ".ods", ".numbers"):
        raise InputError(f"{source} is a workbook. Save it as CSV (UTF-8), and name that file.")
    cause = (
        f"{source} is not a kind of data that is read"
        if path.is_file()
        else f"There is no data at {source!r}"
    )
    raise InputError(
        f"{cause}. A data source (--config.data.source, or --data) is an unpacked image folder, "
        "a CSV of file names and labels, tfds:NAME (such as tfds:cifar10) or digits."
    )


def _table_in_each_split(root: Path, labels: str, table: TableOptions) -> Source:
    """Reads Roboflow's layout, `SPLIT/_classes.csv`. It gives nothing for any other folder."""
    files = {file.parent.name: file for file in sorted(root.glob(f"*/{SPLIT_TABLE}"))}
    pairs: dict[str, list[tuple[str, str]]] = {}
    for folder, split in splits_among(list(files)).items():
        for name, found in open_table(files[folder], labels, table, split).items():
            texts = map(found.label, range(len(found)))
            pairs.setdefault(name, []).extend(zip(found.ids, texts, strict=True))
    return source_of_files(pairs)
