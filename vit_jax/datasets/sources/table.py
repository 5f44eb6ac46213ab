"""A table of file names and labels: a CSV as spreadsheets save it, or JSON lines.

This file reads the cells and finds the images. `columns.py` says what the columns mean.
"""

import collections
import csv
import dataclasses
import io
import json
import os
import re
from pathlib import Path
from typing import Any

from vit_jax.data.decoding import EXTENSIONS
from vit_jax.data.examples import Source, class_names_of
from vit_jax.data.joining import source_of_files
from vit_jax.datasets.sources.cells import IDS, PATHS, Table, as_cells, columns_of_records, unclear
from vit_jax.datasets.sources.columns import STATUS, Rows, read_columns, unwanted_rows
from vit_jax.datasets.sources.folder import PassedOver, find_images
from vit_jax.datasets.sources.indexed import usable_label
from vit_jax.datasets.sources.label_columns import LABELS
from vit_jax.datasets.sources.label_sheet import for_training
from vit_jax.datasets.sources.names import plain, split_and_rest, split_named, tidy_label
from vit_jax.datasets.sources.options import TableOptions
from vit_jax.messages import InputError, listed, say, say_once
from vit_jax.text_files import MAX_TABLE_BYTES, from_cell, read_text

MAX_TITLE_ROWS = 20


class NoFileColumn(InputError):
    """A table has no column that names files."""


def open_table(file: Path, kind: str, options: TableOptions) -> Source:
    """Opens a table. Its paths are relative to its folder, and labels stay text: 007 is not 7."""
    table = read_table(file, options.path_column)
    if table.known((plain(STATUS),)) and kind != "masks":  # The file that `label` writes.
        paths = [as_written(file, name) for name in table.columns[table.path]]
        table = for_training(table, paths, kind)
    return source_of_table(table, kind, options)


def source_of_table(table: Table, kind: str, options: TableOptions) -> Source:
    """Returns the examples of a table whose rows name image files. `kind` is `Task.labels`."""
    rows = read_columns(table, kind, options)
    kept = _rows_to_use(table, rows, kind)
    splits = [rows.splits[row] for row in kept]
    paths = find_files(table, splits, kept)
    labels = [rows.labels[row] or "" for row in kept]
    if kind == "masks":
        labels = [as_written(table.file, label) for label in labels]
    if kind in ("tags", "optional"):
        labels = tags_by_image(paths, labels)

    label_of: dict[str, tuple[str, int]] = {}
    row_of: dict[str, dict[str, int]] = collections.defaultdict(dict)  # By split, and by path.
    for row, split, path, label in zip(kept, splits, paths, labels, strict=True):
        first_label, first_row = label_of.setdefault(path, (label, row))
        if label != first_label:
            raise InputError(
                f"{table.file}: {table.columns[table.path][row]} is {first_label!r} on "
                f"{table.place(first_row)} and {label!r} on {table.place(row)}. An image has one "
                "class: remove one of the rows, or use --config=multi_label."
            )
        row_of[split].setdefault(path, row)

    # The images are sorted, so that sorting the table changes no split and no result.
    pairs = {
        split: [(path, label_of[path][0]) for path in sorted(row_of[split])]
        for split in sorted(row_of)
    }
    source = source_of_files(pairs, dense=kind == "masks")
    present = dict.fromkeys(class_names_of(source))
    order = list(dict.fromkeys(name for name in rows.class_names if name in present) | present)
    for split, examples in source.items():
        own_rows = [row_of[split][path] for path in examples.ids]
        columns = {name: cells[own_rows] for name, cells in rows.columns.items()}
        examples = dataclasses.replace(examples, columns=columns, label_column=rows.label_column)
        source[split] = examples.relabelled(order)
    return source


def _rows_to_use(table: Table, rows: Rows, kind: str) -> list[int]:
    """Returns the rows that have the label that the task needs."""
    unwanted = unwanted_rows(table, kind)
    labels = [usable_label(label, kind) for label in rows.labels]
    kept = [row for row, label in enumerate(labels) if label is not None and row not in unwanted]
    if not kept:
        raise InputError(f"{table.file} has no labels yet. Give some, with the label command.")
    if None in labels and kind == "masks":
        row = labels.index(None)
        raise InputError(f"{table.where(row)} has no mask. Fill it in, or remove the row.")
    if len(kept) < len(table):
        say_once(
            f"Leaving out the {len(table) - len(kept):,} row(s) of {table.file} with no label."
        )
    return kept


def tags_by_image(paths: list[str], labels: list[str]) -> list[str]:
    """Gives each row all the tags of its image, which may have several rows."""
    tags: dict[str, set[str]] = collections.defaultdict(set)
    for path, label in zip(paths, labels, strict=True):
        tags[path] |= set(map(tidy_label, label.split(";"))) - {""}
    return [";".join(sorted(tags[path])) for path in paths]


# The cells.


def read_table(file: Path, path_column: str = "") -> Table:
    """Reads a table's cells, and finds the column that names the images."""
    wanted = (plain(path_column),) if path_column else PATHS + IDS
    if file.suffix.lower() != ".jsonl":
        return _read_csv(file, wanted)
    records = {}
    for line, text in enumerate(read_text(file, MAX_TABLE_BYTES).split("\n"), start=1):
        try:
            if text.strip():
                records[line] = dict(**json.loads(text))
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(
                f"{file}, line {line} is not a JSON object. Write one on each line, such as "
                '{"path": "a.jpg", "label": "cat"}.'
            ) from error
    return table_of_values(file, columns_of_records([*records.values()]), [*records], path_column)


def table_of_values(
    file: Path, values: dict[str, list[Any]], lines: list[int], path_column: str
) -> Table:
    """Makes a table of columns whose values are numbers, text or lists."""
    cells = as_cells(values)
    header = list(cells)
    path = _path_column(header, (plain(path_column),) if path_column else PATHS + IDS)
    if path is None:
        raise _no_file_column(file, header, "has no column of files, such as path")
    table = Table(file, header, lines, list(cells.values()), path)
    _require_paths(table)
    return table


def _path_column(header: list[str], wanted: tuple[str, ...]) -> int | None:
    names = list(map(plain, header))
    return next((names.index(name) for name in wanted if name in names), None)


def _no_file_column(file: Path, header: list[str], problem: str) -> NoFileColumn:
    return NoFileColumn(str(unclear(file, header, problem, "path_column")))


def _require_paths(table: Table) -> None:
    if "" in table.columns[table.path]:
        row = table.columns[table.path].index("")
        raise InputError(f"{table.where(row)} has no path. Fill it in, or remove the row.")


def _read_csv(file: Path, wanted: tuple[str, ...]) -> Table:
    text = read_text(file, MAX_TABLE_BYTES)
    separator, index, header = _find_header(file, text, wanted)
    rows = [row for row in _rows(file, text, separator)[index + 1 :] if row[1] != header]
    if {"label1", plain(STATUS)} & {*map(plain, header)}:
        rows = _as_typed(file, header, rows)
    if not rows:
        raise InputError(f"{file} has a header and no rows. Add a row for each image.")
    columns = [["".join(cells[n : n + 1]) for _, cells in rows] for n in range(len(header))]
    path = _path_column(header, wanted) or 0
    table = Table(file, header, [line for line, _ in rows], columns, path, separator=separator)
    for row, (_, cells) in enumerate(rows):
        _check_row(table, row, cells, separator)
    _require_paths(table)
    return table


def _find_header(file: Path, text: str, wanted: tuple[str, ...]) -> tuple[str, int, list[str]]:
    """Returns the separator, the header's index among the rows, and the header.

    A title may stand above the header. A table with no header has the index -1.
    """
    ranked = []
    for separator in ",;\t":
        rows = _rows(file, text[: 2**16], separator, whole=False)[:MAX_TITLE_ROWS]
        for index, (_, cells) in enumerate(rows):
            if index == 0 and len(cells) == 2 and cells[0].lower().endswith(EXTENSIONS):
                return separator, -1, ["path", "label"]
            headers = set(map(plain, cells))
            if not headers.isdisjoint(wanted):
                rank = (not headers.isdisjoint(LABELS), len(list(filter(None, cells))))
                ranked.append((rank, (separator, index, cells)))
    if not ranked:
        first = re.split(r"[,;\t]", text.strip().partition("\n")[0][:500])
        problem = "has no header row that names a column of files, such as path"
        raise _no_file_column(file, first, problem)
    return max(ranked, key=lambda candidate: candidate[0])[1]


def _rows(file: Path, text: str, separator: str, whole: bool = True) -> list[tuple[int, list[str]]]:
    """Returns the line on which each row starts, and its cells. Empty rows are left out."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows = []
    line = 1
    try:
        for cells in reader:
            rows.append((line, [cell.strip() for cell in cells]))
            line = reader.line_num + 1
    except csv.Error as error:
        if whole:
            raise InputError(f"{file}, line {line}: {error}. Check its quotes.") from error
    return [(line, cells) for line, cells in rows if any(cells)]


def _check_row(table: Table, row: int, cells: list[str], separator: str) -> None:
    for index, cell in enumerate(cells):
        if "\n" not in cell:
            continue
        if index in (table.path, *table.known(LABELS)) or _holds_rows(table, cell, separator):
            raise InputError(
                f"{table.where(row)} opens a quote that takes in a line break, and the rows after "
                "it. Close the quote, or remove it."
            )
    if any(cells[len(table.header) :]):
        raise InputError(
            f"{table.where(row)} has more cells than the header. Put quotes around a name that "
            "contains the separator."
        )


def _holds_rows(table: Table, cell: str, separator: str) -> bool:
    """Says whether a cell has swallowed rows of the table, as happens after a stray quote."""
    has_files = any(name.lower().endswith(EXTENSIONS) for name in table.columns[table.path][:9])
    for text in cell.split("\n")[1:]:
        parts = [part.strip(' "') for part in text.split(separator)]
        name = "".join(parts[table.path : table.path + 1])
        if name.lower().endswith(EXTENSIONS) if has_files else len(parts) > 1 and " " not in name:
            return True
    return False


def _as_typed(
    file: Path, header: list[str], rows: list[tuple[int, list[str]]]
) -> list[tuple[int, list[str]]]:
    """Undoes what a table of ours adds: the apostrophes, and the rows of unreadable images."""
    named = [dict(zip(map(plain, header), cells, strict=False)) for _, cells in rows]
    failed = [bool(row.get("error")) and row.get("label1") == "" for row in named]
    if any(failed):
        say_once(f"Leaving out the {sum(failed)} row(s) of {file} that have an error and no label.")
    return [
        (line, list(map(from_cell, cells)))
        for (line, cells), bad in zip(rows, failed, strict=True)
        if not bad
    ]


# From a table's names to files, even if they lack a folder or an extension, as ids do.


def find_files(table: Table, splits: list[str], rows: list[int] | None = None) -> list[str]:
    """Returns the image's path for each of these rows, or for every row."""
    names = table.columns[table.path]
    names = names if rows is None else [names[row] for row in rows]
    paths = _found_by_id(table.file, names, splits)
    if not table.known(("label1",)):
        return paths
    here = zip(paths, map(os.path.abspath, names), strict=True)  # From where `predict` ran.
    return [path if os.path.isfile(path) or not os.path.isfile(x) else x for path, x in here]


def as_written(table: Path, name: str) -> str:
    return os.path.normpath(table.parent / name.replace("\\", "/"))


def _found_by_id(table: Path, names: list[str], splits: list[str]) -> list[str]:
    """Finds the file for each id. An id that fits no image is later reported as missing."""
    written = [as_written(table, name) for name in names]
    if any(map(os.path.isfile, written)):
        return written
    images = collections.defaultdict(list)
    for path in find_images(table.parent, passed_over=PassedOver()):
        file = os.path.basename(path)
        for key in (file, os.path.splitext(file)[0]):
            images[key].append(path)

    def fitting(name: str, split: str) -> list[str]:
        *folders, last = name.replace("\\", "/").split("/")
        if name.startswith("/data/"):  # Label Studio's own folder, and its prefix on an upload.
            folders = []
            last = last if last in images else re.sub("^[0-9a-f]{8}-", "", last)
        last = last if last in images else last.removesuffix(".0")  # As pandas may write an id.
        tail = "".join(f"{os.sep}{folder}" for folder in folders if folder != ".")
        found = [path for path in images.get(last, ()) if os.path.dirname(path).endswith(tail)]
        # Ids often start again in each split. The row's split, or the table's name, says which.
        wanted = split_and_rest(split)[0] or split_and_rest(table.stem)[0]
        own = [path for path in found if wanted and wanted in _splits_above(path, table.parent)]
        # An image that is missing from `train` is never replaced by its namesake in `test`.
        return own or [
            p for p in found if not wanted or _splits_above(p, table.parent) <= {"train"}
        ]

    paths = []
    for name, split, fallback in zip(names, splits, written, strict=True):
        if len(found := fitting(name, split)) > 1:
            raise InputError(
                f"{table}: {name} fits several images. Write its folder and extension:"
                f"{listed(found, 5)}"
            )
        paths.append(found[0] if found else fallback)
    for name, path in zip(names, paths, strict=True):
        if os.path.isfile(path):
            say(f"Finding the images of {table} by their ids: {name} is {path}.")
            break
    return paths


def _splits_above(path: str, root: Path) -> set[str]:
    folders = Path(path).relative_to(root).parent.parts
    return set(filter(None, map(split_named, folders)))
