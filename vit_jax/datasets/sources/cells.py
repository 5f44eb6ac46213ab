"""A table whose cells are text. Every source that has columns is first turned into one."""

import dataclasses
import json
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vit_jax.data.decoding import EXTENSIONS
from vit_jax.datasets.sources.labels import ClassNames, as_text
from vit_jax.datasets.sources.names import plain
from vit_jax.messages import InputError, printable

# Well-known headers of the column that names the images, as `plain` gives them, the best first.
PATHS = ("path", "filepath", "imagepath", "filename", "file", "imagename", "image", "img")
IDS = ("imageindex", "imageid", "imgid", "idcode", "fileid", "photoid", "pictureid", "id", "name")
IMAGE = "(embedded).png"  # The cell that stands for an image within a shard.
_MARKS = dict.fromkeys(("1", "true", "yes", "y", "x"), 1) | {"-1": -1}
_MARKS |= dict.fromkeys(("0", "false", "no", "n", ""), 0)


@dataclasses.dataclass(frozen=True)
class Table:
    file: Path  # The source: a file, or the folder of several.
    header: list[str]
    lines: list[int]  # Where each row is in its file.
    columns: list[list[str]]
    path: int  # The column that names the images.
    unit: str = "line"  # What `lines` counts.
    usual_label: str = ""  # The header that the file's format itself gives to labels.
    separator: str = ","  # Between the cells of a CSV.
    # The rest have an entry for each row, or none.
    files: list[Path] = dataclasses.field(default_factory=list)
    splits: list[str] = dataclasses.field(default_factory=list)  # By the name of the row's file.
    # By header, the class names that the row's file has for that column.
    class_names: dict[str, list[ClassNames]] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.lines)

    def known(self, names: tuple[str, ...]) -> list[int]:
        """Returns the columns that have one of these plain headers."""
        return [n for n, header in enumerate(self.header) if plain(header) in names]

    def named(self, name: str, key: str) -> int:
        """Returns the column that the config's `data.KEY` names."""
        exact = [n for n, header in enumerate(self.header) if header == name]
        found = exact or self.known((plain(name),))
        if not found:
            raise self.unclear(f"has no column {name!r}", key)
        return found[0]

    def holds_images(self, column: int) -> bool:
        first = next(filter(None, self.columns[column]), "")
        return first.lower().endswith(EXTENSIONS)

    def unclear(self, problem: str, key: str, value: str = "NAME") -> InputError:
        return unclear(self.file, self.header, problem, key, value)

    def place(self, row: int) -> str:
        """Says where a row is, in a message that has named the source."""
        place = f"{self.unit} {self.lines[row]}"
        is_in_other_file = self.files and self.files[row] != self.file
        return f"{place} of {self.files[row]}" if is_in_other_file else place

    def where(self, row: int) -> str:
        return f"{self.files[row] if self.files else self.file}, {self.unit} {self.lines[row]}"


def unclear(
    file: Path, header: Sequence[str], problem: str, key: str, value: str = "NAME"
) -> InputError:
    """Makes the refusal that shows a source's columns, and the flag to add."""
    columns = ", ".join(filter(None, header))
    return InputError(
        printable(f"{file} {problem}. Its columns are: {columns}.")
        + f"\nSay which reading is right, as in --config.data.{key}={printable(shlex.quote(value))}"
        f" (for evaluate, report and audit: --{key.replace('_', '-')})."
    )


def columns_of_records(records: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Turns rows into columns. A row that lacks a field has None there."""
    fields = dict.fromkeys(field for record in records for field in record)
    return {field: [record.get(field) for record in records] for field in fields}


def as_cells(columns: Mapping[str, Sequence[Any]]) -> dict[str, list[str]]:
    """Writes values as a CSV would hold them. A column of records gives a `COLUMN.FIELD` each."""
    cells: dict[str, list[str]] = {}
    for header, values in columns.items():
        if any(values) and all(value is None or isinstance(value, dict) for value in values):
            fields = as_cells(columns_of_records([value or {} for value in values]))
            cells |= {f"{header}.{field}": column for field, column in fields.items()}
        else:
            cells[header] = list(map(_as_cell, values))
    return cells


def _as_cell(value: Any) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=as_text)
    text = as_text(value).strip()
    is_binary = isinstance(value, bytes) and "\N{REPLACEMENT CHARACTER}" in text
    return IMAGE if is_binary else text


def stacked(
    parts: Sequence[Mapping[str, list[str]]], counts: Sequence[int]
) -> dict[str, list[str]]:
    """Puts several files' columns below each other. A file that lacks a column is blank there."""
    columns: dict[str, list[str]] = {header: [] for part in parts for header in part}
    for part, count in zip(parts, counts, strict=True):
        for header, cells in columns.items():
            cells += part.get(header, [""] * count)
    return columns


def marks_of(cells: list[str]) -> list[int | None]:
    """Reads cells as 1, 0, -1, or None. A spreadsheet may write 1 as 1.00, 1,0 or 1.00E+00."""
    number = re.compile(r"^(-?[01])([.,]0*)?(e[-+]?0+)?$")
    found = {cell: _MARKS.get(number.sub(r"\1", cell.lower())) for cell in set(cells)}
    return [found[cell] for cell in cells]


def mostly_marks(cells: list[str]) -> bool:
    """Says whether most of the filled cells are a yes or a no."""
    marks = marks_of(list(filter(None, cells)))
    return 2 * marks.count(None) < len(marks)
