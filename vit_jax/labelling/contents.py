"""Reads what `label` starts from: a file of labels, or else a folder or a table of the user's."""

import contextlib
import csv
import dataclasses
import io
import os
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vit_jax.data.examples import UNSPLIT, class_names_of
from vit_jax.data.joining import joined
from vit_jax.datasets.sources import is_loose, open_source
from vit_jax.datasets.sources.cells import Table
from vit_jax.datasets.sources.columns import (
    LABELLED,
    NO_CLASS,
    STATUS,
    own_label_column,
    read_splits,
)
from vit_jax.datasets.sources.folder import find_images
from vit_jax.datasets.sources.label_sheet import (
    ACCEPTED_NAMES,
    AUDITED,
    CHECKSUM,
    TAG_SEPARATOR,
    Row,
    cells_of,
    checksums_in,
    first_filled,
    has_tags,
    lines_by_image,
    merged_row,
    read_rows,
)
from vit_jax.datasets.sources.names import folders_below_class, plain
from vit_jax.datasets.sources.options import NONE, TableOptions
from vit_jax.datasets.sources.table import as_written, read_table
from vit_jax.datasets.subjects import subject_folders
from vit_jax.labelling.history import Entry
from vit_jax.messages import InputError, listed
from vit_jax.text_files import MAX_TABLE_BYTES, as_cell, read_text

HELD_OUT = ("val", "test")
VERSION = "version"  # An empty column, whose header names the file's version: version_3fa9c2d1.
OWN_COLUMNS = ("path", "label", STATUS, AUDITED, ACCEPTED_NAMES, CHECKSUM, VERSION)


class Column(NamedTuple):
    """A column that `label` only passes on, such as the split or the user's notes."""

    header: str
    repeat: int = 0  # How many columns before it have the same header.


@dataclasses.dataclass
class Contents:
    """Images with their rows. The lists have an item for each image."""

    entries: list[Entry]
    tags: bool = False
    cells: dict[Column, list[str]] = dataclasses.field(default_factory=dict)  # As in the file.
    held_out: set[str] = dataclasses.field(default_factory=set)  # The paths in val or test.
    # Only a file of labels has the rest.
    order: list[str | Column] = dataclasses.field(default_factory=list)  # Of all its columns.
    title: list[list[str]] = dataclasses.field(default_factory=list)  # The lines above the header.
    names: list[str] = dataclasses.field(default_factory=list)  # The paths as it spells them.
    version: str = ""
    remarks: list[str] = dataclasses.field(default_factory=list)  # What its user should be told.


def is_sheet(file: Path) -> bool:
    """Says whether a file has our column, even if a title stands above the header."""
    with contextlib.suppress(OSError), open(file, encoding="utf-8", errors="replace") as text:
        return plain(STATUS) in map(plain, re.split(r"[,;\t\n]", text.read(2**12)))
    return False


def read_sheet(file: Path, tags: bool) -> Contents:
    """Reads a file of labels. It has tags if its header says so, or if `tags` does."""
    table = read_table(file)
    if not table.known((plain(STATUS),)):
        raise InputError(f"{file} has no column {STATUS} in its header. Put it back.")
    tags = tags or has_tags(table)
    line_rows = read_rows(table, tags)
    if not tags:
        _require_classes(table, line_rows)
    paths = [as_written(file, name) for name in table.columns[table.path]]
    lines = lines_by_image(paths)
    checksums = checksums_in(table)
    entries = [
        Entry(path, checksums[positions[0]], merged_row(table, line_rows, positions, tags))
        for path, positions in lines.items()
    ]

    contents = Contents(entries, tags)
    contents.names = [table.columns[table.path][positions[0]] for positions in lines.values()]
    contents.remarks = _remarks(table, line_rows, lines)
    with contextlib.suppress(InputError):  # Training will refuse such splits.
        _, splits = read_splits(table, TableOptions())
        contents.held_out = {x for x, split in zip(paths, splits, strict=True) if split in HELD_OUT}

    contents.title, header, exact_rows = _exact_cells(table)
    own = {table.path: "path", own_label_column(table): "label"}
    for name in (STATUS, AUDITED, ACCEPTED_NAMES, CHECKSUM):
        own |= dict.fromkeys(table.known((plain(name),))[:1], name)
    for index, text in enumerate(header):
        version = re.fullmatch(rf"{VERSION}([0-9a-f]{{8}})", plain(text))
        if version and not any(table.columns[index]) and not contents.version:
            contents.version = version[1]
            contents.order.append(VERSION)
        elif index in own:
            contents.order.append(own[index])
        else:
            column = Column(text, header[:index].count(text))
            cells = [row[index] if index < len(row) else "" for row in exact_rows]
            contents.order.append(column)
            contents.cells[column] = [_one_cell(table, column, cells, x) for x in lines.values()]
    return contents


def _require_classes(table: Table, rows: list[Row]) -> None:
    for position, row in enumerate(rows):
        if TAG_SEPARATOR.search(row.label):
            raise InputError(
                f"{table.where(position)} has the label {row.label!r}, which looks like several. "
                "Correct it. If an image may have several labels, change the header label to tags."
            )


def _one_cell(table: Table, column: Column, cells: list[str], positions: list[int]) -> str:
    """Returns the cell that an image's lines have in a column, and refuses to drop another."""
    cell = first_filled(cells, positions)
    for position in positions:
        if cells[position] not in ("", cell):
            raise InputError(
                f"{table.where(position)} is a second row for {table.columns[table.path][position]}"
                f", after {table.place(positions[0])}, with another {column.header or 'cell'}. "
                "Make them one row."
            )
    return cell


def _remarks(table: Table, rows: list[Row], lines: dict[str, list[int]]) -> list[str]:
    """Says where the file will not be written back as its user typed it."""
    remarks = []
    if repeated := [table.place(x) for positions in lines.values() for x in positions[1:]]:
        remarks.append(
            f"These rows were joined with an earlier row of their image:{listed(repeated, 3)}"
        )
    typed = enumerate(zip(cells_of(table, STATUS), rows, strict=True))
    if both := [
        table.place(n) for n, (cell, row) in typed if cell.lower() == NO_CLASS and row.label
    ]:
        remarks.append(
            "These images had a row with a label and a row without, and keep the "
            f"label:{listed(both, 3)}"
        )
    return remarks


def _exact_cells(table: Table) -> tuple[list[list[str]], list[str], list[list[str]]]:
    """Returns the title's lines, the header and the rows, with their spaces and apostrophes."""
    text = read_text(table.file, MAX_TABLE_BYTES)

    def by_line(skips_spaces: bool) -> dict[int, list[str]]:
        stream = io.StringIO(text)
        reader = csv.reader(stream, delimiter=table.separator, skipinitialspace=skips_spaces)
        rows = {}
        line = 1
        for cells in reader:
            rows[line] = cells
            line = reader.line_num + 1
        return rows

    # `read_table` takes a quote after a space to open a cell, as in: a.jpg, "red, large".
    rows = by_line(skips_spaces=True)
    with contextlib.suppress(csv.Error):
        for line, cells in by_line(skips_spaces=False).items():
            if [x.lstrip(" ") for x in cells] == [x.lstrip(" ") for x in rows.get(line, ())]:
                rows[line] = cells
    above = [cells for line, cells in rows.items() if line < table.lines[0]]
    header_index = [[cell.strip() for cell in cells] for cells in above].index(table.header)
    title = [cells for cells in above[:header_index] if not "".join(cells).startswith("sep=")]
    return title, above[header_index], [rows[line] for line in table.lines]


def read_source(source: Path, options: TableOptions, tags: bool) -> Contents:
    """Takes the images, and any labels and splits, from a folder or a table of the user's."""
    if not is_loose(str(source)):
        raise InputError(
            "The label command needs a folder or a table of image files. Unpack the images first."
        )
    if source.is_dir() and options.label_column == NONE:
        return Contents([Entry(os.path.normpath(x), 0, Row()) for x in find_images(source)], tags)
    found = open_source(source, labels="optional", table=options)
    tags = tags or any(plain(examples.label_column) == "tags" for examples in found.values())
    is_tagged = tags and source.is_file() and any(class_names_of(found))
    if is_tagged:
        found = open_source(source, labels="tags", table=options)
    images = joined(found.values())
    splits = [split for split, examples in found.items() for _ in range(len(examples))]
    paths = list(map(os.path.normpath, images.ids))
    labels = list(map(images.label, range(len(images))))
    # A few rows without a tag have none. Where there are many, they have yet to be labelled.
    blank = Row("", NO_CLASS) if is_tagged and 2 * labels.count("") < len(labels) else Row()
    rows = [Row(label, LABELLED) if label else blank for label in labels]

    columns = {"split": np.array(splits)} if UNSPLIT not in found else {}
    if options.group == "auto" and any(folders_below_class(images)):
        # Training finds a subject's folder below its class's, which a new label would hide.
        folders = zip(splits, subject_folders(images, categorical=True), strict=True)
        columns["group_id"] = np.array([x and f"{split}/{x}" for split, x in folders])
    for name, cells in images.columns.items():  # Subjects and folds must reach training.
        columns["fold" if name == "given fold" else name.removeprefix("subject:")] = cells
    return Contents(
        [Entry(path, 0, row) for path, row in zip(paths, rows, strict=True)],
        tags,
        {Column(as_cell(name)): list(map(as_cell, x.tolist())) for name, x in columns.items()},
        held_out={path for path, split in zip(paths, splits, strict=True) if split in HELD_OUT},
    )
