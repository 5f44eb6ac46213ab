"""The earlier versions of a file of labels, which tell an edit from an old copy.

A spreadsheet saves all the rows that it read, however long ago that was. So each version of the
file has a name in its header, and a saved file is compared with the version that it began as. Only
what differs is an edit. The history is a hidden file of JSON lines, so that it outlasts a kill.
"""

import contextlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from vit_jax.datasets.sources.label_sheet import Row
from vit_jax.datasets.sources.table import as_written
from vit_jax.files import write_whole
from vit_jax.messages import InputError

FIRST_LINE = b'"The earlier versions of a file of labels. It is safe to delete."'


class Entry(NamedTuple):
    """An image with its row."""

    path: str
    checksum: int  # 0 if it is not known.
    row: Row


Entries = dict[int, Entry]  # By the images' numbers.


class _Step(NamedTuple):
    version: str
    is_edit: bool  # True for what another program made of this version, and not a new version.
    changes: Entries


class History:
    """`name_of` gives an image's path as the file of labels has it, so that both can be moved."""

    def __init__(self, labels: Path, name_of: Callable[[str], str]) -> None:
        self.labels = labels
        self.file = labels.with_name(f".{labels.name}.history")
        self._name_of = name_of
        self._steps: list[_Step] = []
        self._is_whole = False  # Whether the file has all the steps, and nothing else.
        try:
            first_line, *lines = self.file.read_bytes().split(b"\n")
        except OSError:
            return
        if first_line != FIRST_LINE:
            raise InputError(
                f"{self.file} was not written by the label command, and will not be overwritten. "
                "Remove it, or choose another --out."
            )
        if not labels.exists():  # To delete the labels is to start again.
            return
        with contextlib.suppress(ValueError, TypeError, AttributeError):  # A kill may cut a line.
            for line in lines:
                self._steps.append(self._parsed(line))
            self._is_whole = True

    def _parsed(self, line: bytes) -> _Step:
        version, is_edit, listed = json.loads(line)
        changes = {
            number: Entry(as_written(self.labels, name), checksum, Row(*row))
            for number, name, checksum, *row in listed
        }
        return _Step(version, is_edit, changes)

    def latest(self) -> list[Entry]:
        entries: Entries = {}
        for step in self._steps:
            if not step.is_edit:
                entries |= step.changes
        return list(entries.values())  # Images are numbered in the order in which they came.

    def last_seen(self, version: str) -> Entries | None:
        """Returns a version with the edits that were saved to it, or None if it is unknown."""
        entries: Entries = {}
        is_reached = False
        for step in self._steps:
            if step.version == version:
                entries |= step.changes
                is_reached = True
            elif not (is_reached or step.is_edit):
                entries |= step.changes
        return entries if is_reached else None

    def add(self, version: str, changes: Entries, *, is_edit: bool = False) -> None:
        """Records a new version by its changes, or another program's edits to an old one."""
        self._steps.append(_Step(version, is_edit, changes))
        can_append = self._is_whole and self.file.exists()
        self._is_whole = False
        # The labels themselves are saved by now. A version that is missing here is read as it is.
        with contextlib.suppress(OSError):
            if can_append:
                with open(self.file, "ab") as file:
                    file.write(self._line_of(self._steps[-1]))
                    file.flush()
                    os.fsync(file.fileno())
            else:
                write_whole(self.file, FIRST_LINE + b"".join(map(self._line_of, self._steps)))
            self._is_whole = True

    def _line_of(self, step: _Step) -> bytes:
        listed = [
            [number, self._name_of(entry.path), entry.checksum, *entry.row]
            for number, entry in step.changes.items()
        ]
        return b"\n" + json.dumps([step.version, step.is_edit, listed]).encode()
