"""The file that `label` writes, which is a SOURCE with a row for every image, labelled or not.

    path,label,label_status,audited
    photos/1.jpg,magpie,labelled,
    photos/2.jpg,zebra,accepted,
    photos/3.jpg,,,

Each change replaces the whole file in one step, and only then the rows in memory. So the file is
always whole, and nothing counts as done that is not in it.
"""

import contextlib
import csv
import io
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vit_jax.cache import file_stamp
from vit_jax.data.examples import UNSPLIT, class_names_of
from vit_jax.data.joining import joined
from vit_jax.datasets.sources import is_loose, open_source
from vit_jax.datasets.sources.columns import (
    LABELLED,
    NO_CLASS,
    STATUS,
    own_label_column,
    read_splits,
    statuses,
)
from vit_jax.datasets.sources.folder import find_images
from vit_jax.datasets.sources.names import folders_below_class, plain, tidy_label
from vit_jax.datasets.sources.options import NONE, TableOptions
from vit_jax.datasets.sources.table import as_written, read_table
from vit_jax.datasets.subjects import subject_folders
from vit_jax.files import local_path, write_whole
from vit_jax.messages import InputError, cannot_write, listed, say
from vit_jax.text_files import MAX_TABLE_BYTES, as_cell, from_cell, read_text, relative_path

MAX_IMAGES = 200_000  # Their features are kept in memory.
AUDITED = "audited"
HELD_OUT = ("val", "test")


class Row(NamedTuple):
    label: str = ""  # Tags have semicolons between them.
    status: str = ""
    audited: str = ""  # The kinds of finding that the user has looked at, and let stand.


class Sheet:
    """The rows of a file of labels, by their images' paths. Without a `file`, none is saved."""

    def __init__(self, source: Path, file: Path | None, table: TableOptions, tags: bool) -> None:
        self.file = file
        self.tags = tags
        self.rows: dict[str, Row] = {}
        self.others: dict[str, dict[str, str]] = {}  # Further columns, such as the split.
        self.classes: list[str] = []
        self.held_out: set[str] = set()  # The images of a val or a test split.
        self._replaced: dict[str, set[Row]] = {}  # What each row has been, since the start.
        self._stamp: object = None
        self._cells: dict[str, str] = {}
        if is_sheet(source):
            self._read(source)
        else:
            self._read_source(source, table)
        if file and classes_file(file).exists() and _listed_classes(file) is None:
            raise InputError(
                f"{classes_file(file)} is not label's own list of classes, and stays as it is. "
                "Remove it, or choose another --out."
            )
        if file and file.exists():
            if not is_sheet(file):
                raise InputError(
                    f"{file} is not label's own, and stays as it is. Choose another --out."
                )
            self._read(file)
        if file:
            self._drop_unwritable_names(file)
        if not 0 < len(self.rows) <= MAX_IMAGES:
            raise InputError(
                f"{source} has {len(self.rows):,} images. Give from 1 to {MAX_IMAGES:,}."
            )
        self._note_classes()

    def _drop_unwritable_names(self, file: Path) -> None:
        """Leaves out images whose names would not read back, such as those with a line break."""
        unfit = [
            path for path in self.rows if as_written(file, from_cell(self._cell(path))) != path
        ]
        if unfit:
            say(f"Warning: leaving out these, whose names a table cannot hold:{listed(unfit, 5)}")
        for path in unfit:
            del self.rows[path]

    def _read_source(self, source: Path, table: TableOptions) -> None:
        """Takes the images, and any labels and splits, from a folder or a table of the user's."""
        if not is_loose(str(source)):
            raise InputError("label is for a folder or a table of image files. Unpack them first.")
        if source.is_dir() and table.label_column == NONE:
            self.rows = dict.fromkeys(map(os.path.normpath, find_images(source)), Row())
            return
        found = open_source(source, labels="optional", table=table)
        self.tags |= any(re.search("[;|]", name) for name in class_names_of(found))
        is_tagged = self.tags and source.is_file() and any(class_names_of(found))
        if is_tagged:
            found = open_source(source, labels="tags", table=table)
        images = joined(found.values())
        names = [split for split, examples in found.items() for _ in range(len(examples))]
        paths = list(map(os.path.normpath, images.ids))
        labels = list(map(images.label, range(len(images))))
        # A few rows without a tag have none. Where there are many, they have yet to be labelled.
        blank = Row("", NO_CLASS) if is_tagged and 2 * labels.count("") < len(labels) else Row()
        self.rows = {
            p: Row(x, LABELLED) if x else blank for p, x in zip(paths, labels, strict=True)
        }
        self.held_out = {p for p, x in zip(paths, names, strict=True) if x in HELD_OUT}
        columns = {"split": np.array(names)} if UNSPLIT not in found else {}
        if table.group == "auto" and any(folders_below_class(images)):
            # Training finds a subject's folder below its class's, which a new label would hide.
            folders = zip(names, subject_folders(images, categorical=True), strict=True)
            columns["group_id"] = np.array([x and f"{split}/{x}" for split, x in folders])
        for name, cells in images.columns.items():  # Subjects and folds must reach training.
            columns["fold" if name == "given fold" else name.removeprefix("subject:")] = cells
        self.others = {n: dict(zip(paths, x.tolist(), strict=True)) for n, x in columns.items()}
        if source.is_dir() and any(images.class_names) and not (self.file and self.file.exists()):
            say(
                f"Taking the folders in {source} for classes. If they are none, start again with "
                "--label-column=none and a new --out."
            )

    def _read(self, file: Path) -> None:
        """Reads a sheet. Its rows replace the source's, and stay even if their images are gone."""
        stamp = file_stamp(file)
        table = read_table(file)
        paths = [as_written(file, name) for name in table.columns[table.path]]
        label = own_label_column(table)
        audited = [table.columns[n] for n in table.known((AUDITED,))] or [[""] * len(paths)]
        rows = map(Row, map(tidy_label, table.columns[label]), statuses(table), audited[0])
        self.rows |= dict(zip(paths, rows, strict=True))
        ours = {table.path, label, *table.known((plain(STATUS), AUDITED))}
        for n in sorted(set(range(len(table.header))) - ours):
            cells = self.others.setdefault(table.header[n] or f"column {n + 1}", {})
            cells.update(zip(paths, table.columns[n], strict=True))
        with contextlib.suppress(InputError):  # Training will refuse such splits.
            _, splits = read_splits(table, TableOptions())
            self.held_out |= {
                x for x, split in zip(paths, splits, strict=True) if split in HELD_OUT
            }
        self.tags |= plain(table.header[label]) == "tags"
        self.classes = _listed_classes(file) or self.classes
        self._stamp = stamp if file == self.file else None

    def _note_classes(self) -> None:
        labels = {row.label for row in self.rows.values()}
        self.tags |= any(";" in label for label in labels)
        used = sorted({name.strip() for label in labels for name in label.split(";")} - {""})
        self.classes = list(dict.fromkeys([*self.classes, *used]))

    def refresh(self) -> bool:
        """Reads the file again if another program has saved it, and says whether one has.

        A spreadsheet may have opened the file long ago. So a row that it turns back into what the
        row once was keeps its newer label.
        """
        if not self.file or file_stamp(self.file) in (self._stamp, ()):
            return False
        if not is_sheet(self.file):
            raise InputError(f"{self.file} has been replaced by another table. Move that away.")
        ours = dict(self.rows)
        self._read(self.file)
        newer = {path: ours[path] for path, old in self._replaced.items() if self.rows[path] in old}
        is_stale = any(self.rows[path] != row for path, row in newer.items())
        self.rows |= newer
        self._note_classes()
        if is_stale:
            self.save({}, self.classes)
        return True

    def save(self, changes: dict[str, Row], classes: list[str]) -> None:
        """Writes the file with these changes, and only then makes them in memory."""
        rows = self.rows | changes
        if self.file:
            self._write(self.file, self._as_csv(rows), classes)
        for path in changes:
            self._replaced.setdefault(path, set()).add(self.rows[path])
        self.rows = rows
        self.classes = classes

    def _as_csv(self, rows: dict[str, Row]) -> str:
        text = io.StringIO()
        table = csv.writer(text, lineterminator="\n")
        header = ["path", "tags" if self.tags else "label", STATUS, AUDITED, *self.others]
        table.writerow(map(as_cell, header))
        cells = {row: tuple(map(as_cell, row)) for row in set(rows.values())}
        for path, row in rows.items():
            others = [as_cell(column.get(path, "")) for column in self.others.values()]
            table.writerow((self._cell(path), *cells[row], *others))
        return text.getvalue()

    def _write(self, file: Path, text: str, classes: list[str]) -> None:
        # Without a byte-order mark, Excel does not read the file as UTF-8.
        encoding = "utf-8" if text.isascii() else "utf-8-sig"
        try:
            write_whole(classes_file(file), json.dumps(classes).encode())
            write_whole(file, text.encode(encoding))
        except OSError as error:
            with contextlib.suppress(OSError):
                write_whole(classes_file(file), json.dumps(self.classes).encode())
            raise cannot_write(file, error, "--out") from error
        self._stamp = file_stamp(file)

    def _cell(self, path: str) -> str:
        """Returns an image's path as the file has it. "./" protects a leading space or sign."""
        if path not in self._cells:
            assert self.file
            name = relative_path(path, self.file.parent).replace(os.sep, "/")
            starts_plainly = name[0].isalnum() or name[0] == "."
            self._cells[path] = as_cell(name if starts_plainly else f"./{name}")
        return self._cells[path]


def is_sheet(file: Path) -> bool:
    """Says whether a file has our column, even if a title stands above the header."""
    with contextlib.suppress(OSError), open(file, encoding="utf-8", errors="replace") as text:
        return plain(STATUS) in map(plain, re.split(r"[,;\t\n]", text.read(2**12)))
    return False


def classes_file(file: Path) -> Path:
    """Returns the file that keeps the classes' order, and the classes with no image yet."""
    return file.with_name(f".{file.name}.classes")


def _listed_classes(file: Path) -> list[str] | None:
    """Reads a sheet's `classes_file`. Returns None if that is missing, or is something else."""
    with contextlib.suppress(InputError, ValueError, TypeError):
        names = json.loads(read_text(classes_file(file), MAX_TABLE_BYTES))
        if isinstance(names, list):
            return [name for name in map(tidy_label, names) if name]
    return None


def checked_file(out: str | Path) -> Path:
    if (file := local_path(out, "--out")).suffix.lower() != ".csv":
        raise InputError(f"--out={out} must end in .csv.")
    return Path(os.path.normpath(file))
