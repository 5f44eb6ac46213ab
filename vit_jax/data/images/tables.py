"""A CSV of file names and labels, as spreadsheets save it."""

import csv
import dataclasses
import io
import os
import unicodedata
from pathlib import Path

from vit_jax.data.images.examples import SPLIT_NAMES, UNSPLIT, Source
from vit_jax.data.images.labels import tidy_label
from vit_jax.data.images.pictures import EXTENSIONS
from vit_jax.data.images.table_paths import as_written, found_by_id
from vit_jax.data.images.table_predicted import as_typed, is_prediction, plain_header
from vit_jax.data.images.table_splits import other_split_column
from vit_jax.data.images.table_tags import (
    Rows,
    only_marks,
    tag_columns,
    tags_by_picture,
    tags_in_columns,
)
from vit_jax.data.text_files import MAX_TABLE_BYTES, read_text
from vit_jax.messages import InputError

# Headers, in lower case and without spaces or punctuation. The first that a table has is used.
_COLUMNS = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "imagename", "image", "img"),
    "label": ("label", "class", "classname", "category", "labels", "target", "tags", "label1"),
    "split": ("split", "subset", "set"),
}
_IDS = ("id", "imageid", "imgid", "idcode", "fileid", "photoid", "pictureid", "name")


@dataclasses.dataclass(frozen=True)
class _Table:
    columns: dict[str, int]  # Where the path, the label and perhaps the split are.
    header: list[str]
    rows: Rows
    separator: str

    def column(self, index: int, most: int | None = None) -> list[str]:
        return [cells[index] if index < len(cells) else "" for _, cells in self.rows[:most]]


def open_table(file: Path, rules: int = 2, kind: str = "required") -> Source:
    """File names are relative to the table's folder. Labels stay text: 007 is not 7.

    `kind` is the task's `labels`. "optional" ones may be blank. So may "tags", and they add up.
    """
    table = _find_header(file, read_text(file, MAX_TABLE_BYTES), kind)
    if predicted := is_prediction(table.header):
        table = dataclasses.replace(table, rows=as_typed(file, table.header, table.rows))
    if "label" not in table.columns:
        labels = tags_in_columns(file, table.header, table.rows, table.columns, kind)
        width, rows = len(table.header), zip(table.rows, labels, strict=True)
        table = _Table(
            table.columns | {"label": width},
            [*table.header, "label"],
            [(n, [*(x + [""] * width)[:width], label, *x[width:]]) for (n, x), label in rows],
            table.separator,
        )
    if not table.rows:
        raise InputError(f"{file} has a header and no rows. Add a row for each picture.")
    for line, cells in table.rows:
        _check_cells(file, table, line, cells, rules, kind)
    names, labels = (table.column(table.columns[name]) for name in ("path", "label"))
    labels = [tidy_label(x) if rules > 1 else unicodedata.normalize("NFC", x) for x in labels]
    splits = _splits(file, table, rules)
    paths = found_by_id(file, names, splits) if rules > 1 else [as_written(file, n) for n in names]
    if predicted:  # Its names are relative to where `predict` ran.
        here = zip(paths, map(os.path.abspath, names), strict=True)
        paths = [path if os.path.isfile(path) or not os.path.isfile(x) else x for path, x in here]
    if kind == "tags":
        labels = tags_by_picture(paths, labels)

    found: dict[str, set[tuple[str, str]]] = {}
    labelled: dict[str, tuple[int, str]] = {}
    for (line, _), name, path, label, split in zip(
        table.rows, names, paths, labels, splits, strict=True
    ):
        if not label and kind == "required":
            raise InputError(f"{file}, line {line} has no label. Fill it in, or remove the row.")
        first_line, first_label = labelled.setdefault(path, (line, label))
        if first_label != label:
            raise InputError(
                f"{file}: {name} is {first_label!r} on line {first_line} and {label!r} on "
                f"line {line}. A picture has one class: remove one of the rows, or use "
                "--config=multi_label."
            )
        found.setdefault(split, set()).add((path, label))
    # In an order of their own, so that sorting the table changes no split and no result.
    return Source.of_files({split: sorted(pairs) for split, pairs in found.items()})


def _check_cells(
    file: Path, table: _Table, line: int, cells: list[str], rules: int, kind: str
) -> None:
    for index, cell in enumerate(cells):
        used = index in table.columns.values()
        if "\n" in cell and (used or (rules > 1 and _holds_rows(table, cell))):
            raise InputError(
                f"{file}, line {line} opens a quote that takes in a line break, and the rows after "
                "it. Close the quote, or remove it."
            )
    if any(cells[len(table.header) :]):
        raise InputError(
            f"{file}, line {line} has more cells than the header. Put quotes around a name "
            "that contains the separator."
        )
    needed = {
        name: at for name, at in table.columns.items() if name != "label" or kind == "required"
    }
    if empty := [name for name, at in needed.items() if not any(cells[at : at + 1])]:
        raise InputError(f"{file}, line {line} has no {empty[0]}. Fill it in, or remove the row.")


def _holds_rows(table: _Table, cell: str) -> bool:
    """A note may have several lines. One of them that reads as a row shows a stray quote."""
    path, label, width = table.columns["path"], table.columns["label"], len(table.header)
    labels = set(table.column(label, 100)) - {""}
    named = any(cell.lower().endswith(EXTENSIONS) for _, cells in table.rows[:9] for cell in cells)
    for text in cell.split("\n")[1:]:
        parts = [part.strip(' "') for part in text.split(table.separator)]
        name = "".join(parts[path : path + 1])
        labelled = "".join(parts[label : label + 1]) in labels
        fits = " " not in name and (labelled or len(parts) == width)
        if name.lower().endswith(EXTENSIONS) if named else fits:
            return True
    return False


def _splits(file: Path, table: _Table, rules: int) -> list[str]:
    if "split" not in table.columns:
        unused = {
            h: table.column(n)
            for n, h in enumerate(table.header)
            if n not in table.columns.values()
        }
        return (rules > 1 and other_split_column(file, unused)) or [UNSPLIT] * len(table.rows)
    cells = table.column(table.columns["split"])
    for (line, _), cell in zip(table.rows, cells, strict=True):
        if cell.lower() not in SPLIT_NAMES:
            raise InputError(f"{file}, line {line}: split {cell!r} must be train, val or test.")
    return [SPLIT_NAMES[cell.lower()] for cell in cells]


def _find_header(file: Path, text: str, kind: str) -> _Table:
    """A title may stand above it."""
    readings = {separator: _rows(file, text, separator) for separator in ",;\t"}
    unlabelled: list[_Table] = []
    for known in (_COLUMNS, _COLUMNS | {"path": _COLUMNS["path"] + _IDS}):
        for separator, rows in readings.items():
            for index, (_, cells) in enumerate(rows[:20]):
                headers = list(map(plain_header, cells))
                found = {name: [h for h in names if h in headers] for name, names in known.items()}
                columns = {name: headers.index(hits[0]) for name, hits in found.items() if hits}
                if (
                    known is not _COLUMNS
                    and len(cells) == 2
                    and columns == {"path": 0}
                    and cells[1]
                ):
                    seconds = {"".join(row[1:2]).lower() for _, row in rows[index + 1 :]}
                    is_tag = kind == "tags" and only_marks(rows[index + 1 :], 1)
                    if not seconds <= SPLIT_NAMES.keys() and not is_tag:
                        columns["label"] = 1  # As in id,breed.
                if "path" in columns:
                    below = [row for row in rows[index + 1 :] if row[1] != cells]
                    if "label" in columns:
                        return _Table(columns, cells, below, separator)
                    unlabelled.append(_Table(columns, cells, below, separator))
        for separator, rows in readings.items():  # With no header, two columns can mean one thing.
            if rows and len(rows[0][1]) == 2 and rows[0][1][0].lower().endswith(EXTENSIONS):
                return _Table({"path": 0, "label": 1}, ["path", "label"], rows, separator)
    for table in unlabelled:
        if kind == "optional" or len(tag_columns(table.header, table.rows, table.columns)) > (
            kind != "tags"
        ):
            return table
    raise InputError(
        f"{file} has no header row that names a file column and a label column. Start it with "
        "path,label (and add a split column for train, val and test, if you have them)."
    )


def _rows(file: Path, text: str, separator: str) -> Rows:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows, line = [], 1
    try:
        for cells in reader:
            rows.append((line, [cell.strip() for cell in cells]))
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{file}, line {line}: {error}. Check its quotes.") from error
    return [(line, cells) for line, cells in rows if any(cells)]
