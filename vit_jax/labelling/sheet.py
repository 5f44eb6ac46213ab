"""The file that `label` writes, which is a SOURCE with a row for every image, labelled or not.

    path,label,label_status,audited,label_accepted,image_checksum,version_3fa9c2d1
    photos/1.jpg,magpie,labelled,,,x5b0e...,
    photos/2.jpg,zebra,accepted,,zebra,x91c4...,
    photos/3.jpg,,,,,x07d2...,

Each change replaces the whole file in one step, and only then the rows in memory. So the file is
always whole, and nothing counts as done that is not in it. People may edit the file and rename its
images at any time, and `refresh` takes that in.
"""

import contextlib
import csv
import dataclasses
import functools
import io
import json
import os
import secrets
import time
from collections.abc import Sequence
from pathlib import Path

from vit_jax.cache import file_stamp
from vit_jax.datasets.sources.columns import REMOVED, STATUS
from vit_jax.datasets.sources.folder import is_image
from vit_jax.datasets.sources.label_sheet import (
    ACCEPTED_NAMES,
    AUDITED,
    CHECKSUM,
    TAG_SEPARATOR,
    Row,
    checksum_cell,
    checksums_of,
    common_folder,
    follow_renames,
    in_words,
    joined_names,
    names_in,
)
from vit_jax.datasets.sources.names import tidy_label
from vit_jax.datasets.sources.options import TableOptions
from vit_jax.datasets.sources.table import as_written
from vit_jax.files import local_path, write_whole
from vit_jax.labelling.contents import (
    OWN_COLUMNS,
    VERSION,
    Column,
    Contents,
    is_sheet,
    read_sheet,
    read_source,
)
from vit_jax.labelling.history import Entries, Entry, History
from vit_jax.messages import InputError, RunError, cannot_write, listed, printable, say
from vit_jax.text_files import MAX_TABLE_BYTES, as_cell, from_cell, read_text, relative_path

MAX_IMAGES = 200_000  # Their features are kept in memory.
QUIET_SECONDS = 0.1  # A file or a folder that changed less long ago may be changing still.
NO_ROW = Row(status=REMOVED, is_listed=False)  # An image whose row the user has deleted.


@dataclasses.dataclass(frozen=True)
class Notice:
    """Tells the user what came of a change that was made outside the page."""

    text: str
    before: dict[int, Row] = dataclasses.field(default_factory=dict)  # The rows that it replaced.


class Sheet:
    """The images by number, with their rows. Without a `file`, nothing is saved."""

    def __init__(self, source: Path, file: Path | None, table: TableOptions, tags: bool) -> None:
        self.file = file
        self.tags = tags
        self.entries: list[Entry] = []
        self.classes: list[str] = []
        self.held_out: set[int] = set()  # The images of a val or a test split.
        self.missing: set[int] = set()  # The images whose files are gone.
        self.notices: list[Notice] = []  # Those that the user has yet to be shown.
        self.top = os.sep  # The folder of all the images.

        # What the file has beside the rows, and must keep.
        self._title: list[list[str]] = []
        self._columns: list[str | Column] = list(OWN_COLUMNS)
        self._cells: dict[Column, dict[int, str]] = {}
        self._order: list[int] = []
        self._names: dict[str, str] = {}

        self._version = ""
        self._stamp: object = ()  # Of the file as it was last read or written.
        self._recorded: list[Entry] = []  # The entries of the history's latest version.
        self._history: History | None = None
        self._listings: dict[str, tuple[object, int]] = {}  # For a folder, its stamp and a hash.

        if file:
            self._open(file)
        found = self._read_source(source, table)
        self._follow_images([entry.path for entry in found.entries])
        self._add_images(found)
        count = sum(entry.row.is_listed for entry in self.entries)
        if not 0 < count <= MAX_IMAGES:
            raise InputError(f"{source} has {count:,} images. Give from 1 to {MAX_IMAGES:,}.")
        self._follow_images()
        self._note_classes()
        self._save_if_changed()

    def _open(self, file: Path) -> None:
        if classes_file(file).exists() and _listed_classes(file) is None:
            raise InputError(
                f"{classes_file(file)} is not a list of classes that the label command wrote, and "
                "will not be overwritten. Remove it, or choose another --out."
            )
        if file.exists() and not is_sheet(file):
            raise InputError(
                f"{file} has no column {STATUS}, so it was not written by the label command, and "
                "will not be overwritten. Choose another --out."
            )
        self._history = History(file, self._name_of)
        self.entries = self._history.latest()
        self._recorded = list(self.entries)
        if file.exists():
            self.classes = _listed_classes(file) or []
            self._take_in(file)

    def _read_source(self, source: Path, table: TableOptions) -> Contents:
        if self.file and self.file.exists() and source.exists() and source.samefile(self.file):
            return Contents([])
        if is_sheet(source):
            found = read_sheet(source, self.tags)
            self.classes = self.classes or _listed_classes(source) or []
        else:
            found = read_source(source, table, self.tags)
        if not self.entries:
            self.tags = found.tags
            if source.is_dir() and any(entry.row.label for entry in found.entries):
                say(
                    f"Taking the folders in {source} for classes. If they are not classes, start "
                    "again with --label-column=none and a new --out."
                )
        return found

    def _add_images(self, source: Contents) -> None:
        """Adds the source's images that are new. For the others, the file of labels is right."""
        numbers = {entry.path: number for number, entry in enumerate(self.entries)}
        is_first_start = not numbers
        unfit = []
        for position, entry in enumerate(source.entries):
            # A user's table may still list an image that has been renamed since the first start.
            if entry.path not in numbers and (is_first_start or os.path.isfile(entry.path)):
                if not self._can_hold(entry.path):
                    unfit.append(entry.path)
                    continue
                numbers[entry.path] = len(self.entries)
                self.entries.append(entry._replace(row=self._checked_row(entry)))
            if (number := numbers.get(entry.path)) is None:
                continue
            if entry.path in source.held_out:
                self.held_out.add(number)
            for column, cells in source.cells.items():
                self._cells.setdefault(column, {}).setdefault(number, cells[position])
        self._columns += [column for column in source.cells if column not in self._columns]
        if unfit:
            say(
                "Warning: leaving out these images, whose names a table cannot "
                f"hold:{listed(unfit, 5)}"
            )

    def _checked_row(self, entry: Entry) -> Row:
        """Returns a source's row as it will read back from the file."""
        if TAG_SEPARATOR.search(entry.row.label) and not self.tags:
            raise InputError(
                f"{entry.path} has the label {entry.row.label!r}, which looks like several. "
                "Correct it. If an image may have several labels, add --tags."
            )
        names = set(map(tidy_label, TAG_SEPARATOR.split(entry.row.label))) - {""}
        return entry.row._replace(label=joined_names(names))

    def _note_classes(self) -> None:
        labels = {entry.row.label for entry in self.entries}
        used = sorted({name for label in labels for name in names_in(label)})
        self.classes = list(dict.fromkeys([*self.classes, *used]))

    def shown_name(self, path: str) -> str:
        return printable(relative_path(path, self.top))

    # Changes from outside.

    def refresh(self) -> bool:
        """Takes in an edit of the file, and renamed or deleted images. Says whether there were any.

        A file that cannot be read raises InputError, and nothing is changed until it is corrected.
        """
        is_edited = bool(self.file) and file_stamp(self.file or "") not in (self._stamp, ())
        if self.file and is_edited:
            self._take_in(self.file)
            self._note_classes()
        elif not self._have_folders_changed():
            return False
        self._follow_images()
        # Excel locks a file that it has open. The next change will then say that it is not saved.
        with contextlib.suppress(InputError, RunError):
            self._save_if_changed()
        return True

    def _take_in(self, file: Path) -> None:
        """Takes each row that differs from the version of the file that its editor began with."""
        stamp = _settled_stamp(file)
        contents = read_sheet(file, self.tags)
        if file_stamp(file) != stamp:
            raise InputError(f"Another program is saving {file}. Try again in a moment.")
        assert self._history
        ours = dict(enumerate(self.entries))
        seen = self._history.last_seen(contents.version)
        base = ours if seen is None else seen
        numbers = self._numbers_of(contents.entries, base)
        theirs = {number: entry._replace(row=NO_ROW) for number, entry in base.items()}
        theirs |= dict(zip(numbers, contents.entries, strict=True))

        edits = {n: x for n, x in theirs.items() if n not in base or x.row != base[n].row}
        replaced = {}
        for number, entry in sorted(edits.items()):
            if number not in ours:
                self.entries.append(entry)
            elif entry.row != ours[number].row:
                replaced[number] = ours[number].row
                self.entries[number] = ours[number]._replace(row=entry.row)
        self.top = common_folder([entry.path for entry in self.entries])
        self._tell_of_edits(file, replaced, theirs, contents.remarks)

        self.tags = contents.tags
        self._keep_layout(contents, numbers)
        self._stamp = stamp
        self._version = contents.version
        if seen is None:
            self._record(contents.version or _new_version())
        elif edits:
            self._record(_new_version())
            self._history.add(contents.version, edits, is_edit=True)

    def _numbers_of(self, listed: list[Entry], base: Entries) -> list[int]:
        """Numbers a file's images, by the paths that they had in its version, or have now."""
        then = {entry.path: number for number, entry in base.items()}
        now = {entry.path: number for number, entry in enumerate(self.entries)}
        taken = {then[entry.path] for entry in listed if entry.path in then}
        numbers = []
        unused = len(self.entries)
        for entry in listed:
            if entry.path in then:
                numbers.append(then[entry.path])
            elif entry.path in now and now[entry.path] not in taken:
                numbers.append(now[entry.path])
            else:
                numbers.append(unused)
                unused += 1
        return numbers

    def _keep_layout(self, contents: Contents, numbers: list[int]) -> None:
        self._title = contents.title
        self._order = numbers
        self._columns = contents.order + [x for x in OWN_COLUMNS if x not in contents.order]
        self._cells = {
            column: self._cells.get(column, {}) | dict(zip(numbers, cells, strict=True))
            for column, cells in contents.cells.items()
        }
        for number, entry, name in zip(numbers, contents.entries, contents.names, strict=True):
            self._names[entry.path] = name
            if entry.path in contents.held_out:
                self.held_out.add(number)

    def _tell_of_edits(
        self, file: Path, replaced: dict[int, Row], theirs: Entries, remarks: list[str]
    ) -> None:
        def change(number: int, old: Row) -> str:
            path, _, new = self.entries[number]
            now = in_words(new) if new.is_listed else "deleted"
            return f"{self.shown_name(path)} was {in_words(old)}, and is {now}"

        if replaced:
            changes = listed((change(*pair) for pair in replaced.items()), 3)
            text = f"An edit of {file.name} changed {len(replaced):,} row(s):{changes}"
            self.notices.append(Notice(text, replaced))
        newer = sum(entry.row != self.entries[number].row for number, entry in theirs.items())
        if newer:
            text = f"{file.name} was saved from an older copy. {newer:,} newer label(s) were kept."
            self.notices.append(Notice(text))
        self.notices += [Notice(f"In {file.name}: {remark}") for remark in remarks]

    def _have_folders_changed(self) -> bool:
        before = self._listings
        self._listings = {folder: _listing(folder, known) for folder, known in before.items()}
        return any(self._listings[folder][1] != names for folder, (_, names) in before.items())

    def _follow_images(self, others: Sequence[str] = ()) -> None:
        """Finds the images that were renamed, and notes those that are gone."""
        old_paths = [entry.path for entry in self.entries]
        # A folder is listed before its files are read, so that no later change is missed.
        self._watch(old_paths)
        expected = [entry.checksum for entry in self.entries]
        paths = follow_renames(old_paths, expected, [entry.row for entry in self.entries], others)
        paths = [
            new if new == old or self._can_hold(new) else old
            for old, new in zip(old_paths, paths, strict=True)
        ]
        self._watch(paths)
        checksums = checksums_of(paths)
        self.missing = {n for n, x in enumerate(paths) if not (checksums[n] or os.path.isfile(x))}
        self.top = common_folder(paths)
        renamed = []
        changed = []
        for number, (path, checksum, row) in enumerate(self.entries):
            self.entries[number] = Entry(paths[number], checksums[number] or checksum, row)
            if paths[number] != path and number not in self.missing:
                renamed.append(f"{self.shown_name(path)} is now {self.shown_name(paths[number])}")
            elif row.label and checksum not in (0, self.entries[number].checksum):
                changed.append(self.shown_name(path))
        if renamed:
            text = f"{len(renamed):,} renamed image(s) kept their rows:{listed(renamed, 3)}"
            self.notices.append(Notice(text))
        if changed:
            text = f"{len(changed):,} image(s) were edited, and kept their labels:"
            self.notices.append(Notice(text + listed(changed, 3)))

    def _watch(self, paths: list[str]) -> None:
        folders = {os.path.dirname(path) for path in paths} - self._listings.keys()
        self._listings |= {folder: _listing(folder) for folder in folders}

    # Writing.

    def save(self, changes: dict[int, Row], classes: list[str]) -> None:
        """Writes the file with these changes, and only then makes them in memory."""
        entries = list(self.entries)
        for number, row in changes.items():
            entries[number] = entries[number]._replace(row=row)
        version = _new_version()
        if self.file:
            self._write(self.file, self._as_csv(entries, version), classes)
        self.entries = entries
        self.classes = classes
        self._version = version
        self._record(version)

    def _save_if_changed(self) -> None:
        """Saves, unless the file is right as it is. A spreadsheet warns of a file that changed."""
        if not self.file:
            return
        if self._version and self.file.exists():
            text = read_text(self.file, MAX_TABLE_BYTES)
            if text == self._as_csv(self.entries, self._version):
                return
        self.save({}, self.classes)

    def _record(self, version: str) -> None:
        if self._history:
            known = dict(enumerate(self._recorded))
            changes = {n: entry for n, entry in enumerate(self.entries) if entry != known.get(n)}
            self._history.add(version, changes)
            self._recorded = list(self.entries)

    def _as_csv(self, entries: list[Entry], version: str) -> str:
        numbers = dict.fromkeys([*self._order, *range(len(entries))])
        listed = {number: entries[number] for number in numbers if entries[number].row.is_listed}
        if not listed:
            raise InputError(f"That would leave {self.file} with no row.")
        rows = [entry.row for entry in listed.values()]
        names = [self._name_of(entry.path) for entry in listed.values()]
        checksums = [entry.checksum for entry in listed.values()]
        own_cells = {
            "path": list(map(_own_cell, names)),
            "label": [_own_cell(row.label) for row in rows],
            STATUS: [row.status for row in rows],
            AUDITED: [_own_cell(row.audited) for row in rows],
            ACCEPTED_NAMES: [_own_cell(row.accepted) for row in rows],
            CHECKSUM: list(map(checksum_cell, names, checksums)),
            VERSION: [""] * len(rows),
        }
        headers = {"label": "tags" if self.tags else "label", VERSION: f"{VERSION}_{version}"}
        columns = []
        for column in self._columns:
            if isinstance(column, Column):
                cells = self._cells[column]
                columns.append([column.header, *(cells.get(number, "") for number in listed)])
            else:
                columns.append([headers.get(column, column), *own_cells[column]])
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([*self._title, *zip(*columns, strict=True)])
        return text.getvalue()

    def _write(self, file: Path, text: str, classes: list[str]) -> None:
        # Without a byte-order mark, Excel does not read the file as UTF-8.
        encoding = "utf-8" if text.isascii() else "utf-8-sig"
        try:
            write_whole(classes_file(file), json.dumps(classes).encode())
            if file_stamp(file) not in (self._stamp, ()):
                raise InputError(f"Another program has just saved {file}. Try again.")
            write_whole(file, text.encode(encoding))
        except (OSError, InputError) as error:
            with contextlib.suppress(OSError):
                write_whole(classes_file(file), json.dumps(self.classes).encode())
            if isinstance(error, InputError):
                raise
            raise cannot_write(file, error, "--out") from error
        self._stamp = file_stamp(file)

    def _name_of(self, path: str) -> str:
        """Returns an image's path as the file has it. "./" protects a leading space or sign."""
        if path not in self._names:
            assert self.file
            name = relative_path(path, self.file.parent).replace(os.sep, "/")
            starts_plainly = name[0].isalnum() or name[0] == "."
            self._names[path] = name if starts_plainly else f"./{name}"
        return self._names[path]

    def _can_hold(self, path: str) -> bool:
        """Says whether a path would read back from the file. One with a line break would not."""
        if not self.file:
            return True
        return as_written(self.file, from_cell(_own_cell(self._name_of(path)))) == path


_own_cell = functools.lru_cache(maxsize=2 * MAX_IMAGES)(as_cell)  # Each save writes every cell.


def _new_version() -> str:
    return secrets.token_hex(4)


def _settled_stamp(file: Path) -> object:
    """Returns a file's stamp once it has stopped changing, since many programs save in place."""
    stamp = None
    while stamp != (stamp := file_stamp(file)) and _is_changing(file):
        time.sleep(QUIET_SECONDS)
    return stamp


def _is_changing(path: str | Path) -> bool:
    with contextlib.suppress(OSError):
        return abs(time.time() - os.stat(path).st_mtime) < QUIET_SECONDS
    return False


def _listing(folder: str, known: tuple[object, int] = (None, 0)) -> tuple[object, int]:
    """Returns a folder's stamp, and a hash of which image file has which name in it."""
    stamp = file_stamp(folder)
    if stamp == known[0]:
        return known
    names: frozenset[tuple[str, int]] = frozenset()
    with contextlib.suppress(OSError, ValueError), os.scandir(folder) as entries:
        names = frozenset((entry.name, entry.inode()) for entry in entries if is_image(entry))
    # A second change within one tick of the clock would leave the stamp as it is.
    return None if _is_changing(folder) else stamp, hash(names)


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
