"""A folder whose images are described by tables within it.

Hugging Face's layout has a `metadata.jsonl`, `.csv` or `.parquet`, at the top or in each split.
Roboflow's has a `_classes.csv` in each split.
"""

import os
from pathlib import Path

from vit_jax.data.examples import UNSPLIT, Source
from vit_jax.datasets.sources.cells import Table, stacked
from vit_jax.datasets.sources.folder import find_images, is_folder, visible
from vit_jax.datasets.sources.label_columns import known_label_columns
from vit_jax.datasets.sources.layout import tables_below
from vit_jax.datasets.sources.mask_files import open_folder_without_masks, without_masks
from vit_jax.datasets.sources.names import plain, require_one_set_each, split_and_rest, splits_among
from vit_jax.datasets.sources.options import FOLDER, NONE, TableOptions
from vit_jax.datasets.sources.table import (
    NoFileColumn,
    find_files,
    read_table,
    source_of_table,
    table_of_values,
)
from vit_jax.messages import InputError, listed, say_once


def open_folder_with_tables(root: Path, kind: str, options: TableOptions) -> Source:
    """Reads the tables as one. If they name no labels, the class folders are one more column."""
    tables = [table for file in tables_below(root) if (table := _table_of_images(file, options))]
    if not tables:
        return open_folder_without_masks(root, kind, options)
    files = [table.file for table in tables]
    if len({file.parent for file in files}) < len(files):
        raise InputError(f"A folder has several tables of its images. Keep one:{listed(files)}")
    say_once(f"Reading these tables of the images in {root}:{listed(files, 5)}")

    split_folders = _split_folders(root, files)
    table = _joined(root, tables, split_folders)
    by_folder = options.label_column == FOLDER or not (
        options.label_column or known_label_columns(table)
    )
    in_table = set(table.columns[table.path])
    unlisted = [x for x in map(os.path.normpath, find_images(root)) if x not in in_table]
    in_classes = [path for path in unlisted if _split_and_class(path, root, split_folders)[1]]
    if kind == "optional" or (by_folder and in_classes and kind != "tags"):
        _add_rows(table, unlisted, split_folders)
    elif unlisted:
        _check_unlisted(table, in_classes, split_folders)
        say_once(
            f"Leaving out {len(unlisted):,} image(s) that no table lists:{listed(unlisted, 3)}"
        )
    classes = [_split_and_class(x, root, split_folders)[1] for x in table.columns[table.path]]
    if by_folder and len(set(classes) - {""}) > 1 and FOLDER not in table.header:
        table.header.append(FOLDER)
        table.columns.append(classes)

    source = source_of_table(table, kind, options)
    if len(source) > 1 and (outside := source.pop(UNSPLIT, None)):
        say_once(f"Leaving out {len(outside):,} image(s) in no split:{listed(outside.ids, 3)}")
    return without_masks(source, root)


def _table_of_images(file: Path, options: TableOptions) -> Table | None:
    """Reads a table, or returns None if it is about something else than image files."""
    needs_columns = options.path_column or any(
        value not in ("", NONE, FOLDER, "auto")
        for value in (options.label_column, options.split_column, options.group)
    )
    try:
        if file.suffix == ".parquet":
            from vit_jax.datasets.sources.parquet import read_values

            values = read_values(file)
            rows = list(range(len(next(iter(values.values()), ()))))
            table = table_of_values(file, values, rows, options.path_column)
        else:
            table = read_table(file, options.path_column)
    except NoFileColumn:
        if needs_columns:
            raise
        return None
    may_list_classes = plain(table.header[table.path]) in ("id", "name")
    if may_list_classes and not needs_columns:
        names_images = any(map(os.path.isfile, find_files(table, [UNSPLIT] * len(table))))
        return table if names_images else None
    return table


def _split_folders(root: Path, tables: list[Path]) -> dict[str, str]:
    """Returns the split that each folder holds, by its path. The splits may lie in `data/`."""
    for top in (root, root / "data", *(table.parent for table in tables)):
        if not top.is_dir():
            continue
        names = [entry.name for entry in visible(top) if is_folder(entry)]
        splits = splits_among(names)
        guessed = {name: split_and_rest(name)[0] or "" for name in names}
        if all(guessed.values()) and len(set(guessed.values())) > 1:
            splits = guessed
        # Beside "car" and "bus", "train" is a class, unless it has a table of its own.
        has_own_table = any(table.parent in [top / name for name in splits] for table in tables)
        if splits and (has_own_table or len(splits) == len(names) or len({*splits.values()}) > 1):
            require_one_set_each(top, splits)
            return {os.path.normpath(top / name): split for name, split in splits.items()}
    return {}


def _split_and_class(path: str, root: Path, split_folders: dict[str, str]) -> tuple[str, str]:
    """Returns the split whose folder holds a file, and the next folder below that, or ""."""
    for folder, split in [*split_folders.items(), (os.path.normpath(root), UNSPLIT)]:
        if path.startswith(folder + os.sep):
            *folders, _ = path[len(folder) + 1 :].split(os.sep)
            return split, folders[0] if folders else ""
    return UNSPLIT, ""


def _joined(root: Path, tables: list[Table], split_folders: dict[str, str]) -> Table:
    """Puts the tables below each other, with each image's whole path."""
    paths = []
    others = []
    for table in tables:
        split = _split_and_class(os.path.normpath(table.file), root, split_folders)[0]
        paths += find_files(table, [split] * len(table))
        columns = enumerate(zip(table.header, table.columns, strict=True))
        others.append({header: cells for n, (header, cells) in columns if n != table.path})
    cells = stacked(others, list(map(len, tables)))
    return Table(
        file=root,
        header=[tables[0].header[tables[0].path], *cells],
        lines=[line for table in tables for line in table.lines],
        columns=[paths, *cells.values()],
        path=0,
        files=[table.file for table in tables for _ in table.lines],
        splits=[_split_and_class(path, root, split_folders)[0] for path in paths],
    )


def _add_rows(table: Table, paths: list[str], split_folders: dict[str, str]) -> None:
    """Adds a row for each of these images, with nothing in it but the path."""
    for column, cells in enumerate(table.columns):
        cells += paths if column == table.path else [""] * len(paths)
    table.lines.extend([0] * len(paths))
    table.files.extend(map(Path, paths))
    table.splits.extend(_split_and_class(path, table.file, split_folders)[0] for path in paths)


def _check_unlisted(table: Table, in_classes: list[str], split_folders: dict[str, str]) -> None:
    """Refuses to leave out images in class folders, if they are a whole split or most images."""
    splits = {_split_and_class(path, table.file, split_folders)[0] for path in in_classes}
    if splits - {UNSPLIT, *table.splits} or len(in_classes) > len(table):
        raise InputError(
            f"No table in {table.file} lists {len(in_classes):,} images that may be in class "
            f"folders:{listed(in_classes, 3)}\nList them, or take every label from the folders, "
            "with --config.data.label_column=folder."
        )
