"""A CSV of file names and labels, as spreadsheets save it."""

import csv
import io
import os
import re
import unicodedata
from pathlib import Path

from vit_jax.data.images.examples import SPLIT_NAMES, UNSPLIT, Source
from vit_jax.data.images.pictures import EXTENSIONS
from vit_jax.data.text_files import read_text
from vit_jax.messages import InputError

# Headers, in lower case and without spaces or punctuation. The first that a table has is used.
_COLUMNS = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "imagename", "image", "img"),
    "label": ("label", "class", "classname", "category", "labels", "target"),
    "split": ("split", "subset", "set"),
}
Rows = list[tuple[int, list[str]]]  # Line numbers and cells.


def open_table(file: Path) -> Source:
    """File names are relative to the table's folder. Labels stay text: 007 is not 7."""
    columns, width, rows = _find_header(file, read_text(file))
    splits: dict[str, list[tuple[str, str]]] = {}
    labelled: dict[str, tuple[int, str]] = {}
    for line, cells in rows:
        if any(cells[width:]):
            raise InputError(
                f"{file}, line {line} has more cells than the header. Put quotes around a name "
                "that contains the separator."
            )
        if any("\n" in cells[index] for index in columns.values() if index < len(cells)):
            raise InputError(
                f"{file} has a line break in a cell that ends on line {line}. Check its quotes."
            )
        row = {name: cells[index] if index < len(cells) else "" for name, index in columns.items()}
        if empty := [name for name, value in row.items() if not value]:
            raise InputError(
                f"{file}, line {line} has no {empty[0]}. Fill it in, or remove the row."
            )
        split = SPLIT_NAMES.get(row["split"].lower()) if "split" in row else UNSPLIT
        if not split:
            raise InputError(
                f"{file}, line {line}: split {row['split']!r} must be train, val or test."
            )
        path = os.path.normpath(file.parent / row["path"].replace("\\", "/"))
        label = unicodedata.normalize("NFC", row["label"])
        first_line, first_label = labelled.setdefault(path, (line, label))
        if first_label != label:
            raise InputError(
                f"{file}: {row['path']} is {first_label!r} on line {first_line} and {label!r} on "
                f"line {line}. A picture has one class: remove one of the rows."
            )
        splits.setdefault(split, []).append((path, label))
    if not splits:
        raise InputError(f"{file} has a header and no rows. Add a row for each picture.")
    # In an order of their own, so that sorting the table changes no split and no result.
    return Source.of_files({split: sorted(set(pairs)) for split, pairs in splits.items()})


def _find_header(file: Path, text: str) -> tuple[dict[str, int], int, Rows]:
    """The columns' places, the header's length, and the rows below. A title may stand above."""
    readings = [_rows(file, text, separator) for separator in ",;\t"]
    for rows in readings:
        for index, (_, cells) in enumerate(rows[:20]):
            headers = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
            found = {name: [h for h in known if h in headers] for name, known in _COLUMNS.items()}
            if found["path"] and found["label"]:
                columns = {
                    name: headers.index(matches[0]) for name, matches in found.items() if matches
                }
                return columns, len(cells), [row for row in rows[index + 1 :] if row[1] != cells]
    for rows in readings:  # With no header, two columns can mean only one thing.
        if rows and len(rows[0][1]) == 2 and rows[0][1][0].lower().endswith(EXTENSIONS):
            return {"path": 0, "label": 1}, 2, rows
    raise InputError(
        f"{file} has no header row that names a file column and a label column. Start it with "
        "path,label (and add a split column for train, val and test, if you have them)."
    )


def _rows(file: Path, text: str, separator: str) -> Rows:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"{file}, line {reader.line_num}: {error}. Check its quotes.") from error
    return [(line, cells) for line, cells in rows if any(cells)]
