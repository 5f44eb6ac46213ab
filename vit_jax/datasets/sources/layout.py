"""Tells which kind of source a path is."""

import itertools
from pathlib import Path

from vit_jax.datasets.sources.folder import PassedOver, find_images, is_folder, visible
from vit_jax.datasets.sources.names import split_and_rest
from vit_jax.messages import InputError

SHARDS = (".parquet", ".tar", ".npz")  # Files that hold the images themselves.
MASK_TABLES = (".csv", ".tsv", ".txt", ".jsonl", ".parquet")
SPLIT_TABLE = "_classes.csv"  # Roboflow's name. The others are Hugging Face's.
FOLDER_TABLES = (SPLIT_TABLE, "metadata.csv", "metadata.jsonl", "metadata.parquet")

FEW_IMAGES = 10  # A folder of shards may have so many beside them, such as its README's figures.
WORKBOOKS = (".xlsx", ".xls", ".xlsm", ".ods", ".numbers")


def layout_of(path: Path, labels: str) -> str:
    """Returns a path's key in `registry.FILE_SOURCES`, or something else if it has none."""
    if path.is_file():
        suffix = path.suffix.lower()
        if labels == "masks":
            return "mask tables" if suffix in MASK_TABLES else ""
        return suffix
    if not path.is_dir():
        return ""
    if labels == "masks":
        return "mask tables" if _suffix_of_shards(path) == ".parquet" else "mask folders"
    return _suffix_of_shards(path) or (
        "folder with tables" if tables_below(path) else "class folders"
    )


def _suffix_of_shards(folder: Path) -> str:
    images = list(itertools.islice(find_images(folder, passed_over=PassedOver()), FEW_IMAGES))
    if len(images) == FEW_IMAGES:
        return ""
    for suffix in SHARDS:
        names = [shard.relative_to(folder).as_posix() for shard in shards_below(folder, suffix)]
        if names and (not images or any(split_and_rest(name)[0] for name in names)):
            return suffix
    return ""


def shards_below(folder: Path, suffix: str, depth: int = 3) -> list[Path]:
    found = []
    for entry in visible(folder):
        if is_folder(entry):
            found += shards_below(Path(entry.path), suffix, depth - 1) if depth else []
        elif entry.name.lower().endswith(suffix) and entry.name not in FOLDER_TABLES:
            found.append(Path(entry.path))
    return found


def tables_below(folder: Path, depth: int = 2) -> list[Path]:
    """Finds the tables that describe a folder's images, such as `train/metadata.jsonl`."""
    found = [folder / name for name in FOLDER_TABLES if (folder / name).is_file()]
    for entry in visible(folder) if depth else ():
        if is_folder(entry):
            found += tables_below(Path(entry.path), depth - 1)
    return found


def unknown_source(source: str, labels: str) -> InputError:
    """Makes the error for a source of no known kind."""
    path = Path(source).expanduser()
    if path.is_file() and path.suffix.lower() in WORKBOOKS:
        return InputError(f"{source} is a workbook. Save it as CSV (UTF-8), and name that file.")
    if labels == "masks":
        return InputError(
            f"There are no images with masks at {source!r}. Give --config.data.source (or --data) "
            "the folder that holds the images with their masks or polygons, parquet files, or a "
            "table with the columns path and mask."
        )
    if path.is_file():
        cause = f"{source} is not a kind of data that is read"
    else:
        cause = f"There is no data at {source!r}"
    return InputError(
        f"{cause}. A data source (--config.data.source, or --data) is an unpacked image folder, "
        "a .csv or .jsonl of file names and labels, .parquet, .tar or .npz files or their folder, "
        "FILE.py:name, tfds:NAME (such as tfds:cifar10) or digits."
    )
