"""What the rows of `label`'s file mean, once people have edited it or renamed its images.

Training and the page of `label` both read the file by these functions, so they always agree.
"""

import collections
import contextlib
import dataclasses
import os
import re
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from vit_jax.cache import file_checksums
from vit_jax.datasets.sources.cells import Table
from vit_jax.datasets.sources.columns import (
    ACCEPTED,
    LABELLED,
    REMOVED,
    STATUS,
    own_label_column,
    statuses,
)
from vit_jax.datasets.sources.folder import PassedOver, find_images
from vit_jax.datasets.sources.names import plain, tidy_label
from vit_jax.messages import InputError, listed, progress_bar, say_once

# The headers of the columns that `label` adds, beside STATUS.
AUDITED = "audited"
ACCEPTED_NAMES = "label_accepted"
CHECKSUM = "image_checksum"

TAG_SEPARATOR = re.compile("[;|]")
FILES_AT_ONCE = 2000  # So many are hashed between two updates of the progress bar.


class Row(NamedTuple):
    """What the file says of one image. Semicolons join the names in each field."""

    label: str = ""
    status: str = ""
    audited: str = ""  # The kinds of finding that the user has looked at, and let stand.
    accepted: str = ""  # The label, or those of its tags, that came from a suggestion.
    is_listed: bool = True  # False once the user has deleted the image's row from the file.


def names_in(text: str) -> set[str]:
    return set(text.split(";")) - {""}


def joined_names(names: Iterable[str]) -> str:
    return ";".join(sorted(names))


def row_with(names: set[str], accepted: set[str], audited: str) -> Row:
    """Returns a row with these names. It is the user's own once none of them is a suggestion."""
    accepted = accepted & names
    status = ACCEPTED if accepted else LABELLED
    return Row(joined_names(names), status if names else "", audited, joined_names(accepted))


def has_tags(table: Table) -> bool:
    return plain(table.header[own_label_column(table)]) == "tags"


def cells_of(table: Table, header: str) -> list[str]:
    """Returns one of `label`'s columns. An older file may lack it, and then it is blank."""
    found = table.known((plain(header),))
    return table.columns[found[0]] if found else [""] * len(table)


def read_rows(table: Table, tags: bool) -> list[Row]:
    """Reads each line of the table."""

    def names_of(cell: str) -> set[str]:
        parts = TAG_SEPARATOR.split(cell) if tags else [cell]
        return set(map(tidy_label, parts)) - {""}

    def row_of(label: str, status: str, typed_status: str, audited: str, accepted: str) -> Row:
        names = names_of(label)
        if not names:
            return Row("", "" if status in (LABELLED, ACCEPTED) else status, audited)
        suggested = set() if typed_status.lower() == LABELLED else names_of(accepted)
        if status == ACCEPTED and not suggested:
            suggested = names
        row = row_with(names, suggested, audited)
        return row._replace(status=REMOVED) if status == REMOVED else row

    labels = table.columns[own_label_column(table)]
    others = [cells_of(table, header) for header in (STATUS, AUDITED, ACCEPTED_NAMES)]
    lines = list(zip(labels, statuses(table), *others, strict=True))
    rows = {line: row_of(*line) for line in set(lines)}  # Most lines come many times.
    return [rows[line] for line in lines]


def lines_by_image(paths: Sequence[str]) -> dict[str, list[int]]:
    """Returns the positions of each image's lines, since people may add a second one."""
    positions = collections.defaultdict(list)
    for position, path in enumerate(paths):
        positions[path].append(position)
    return positions


def merged_row(table: Table, rows: list[Row], positions: list[int], tags: bool) -> Row:
    """Returns what an image's lines say together. Tags add up, and a contradiction is refused."""
    filled = [position for position in positions if rows[position].status] or positions[:1]
    first = rows[filled[0]]
    if len(filled) == 1:
        return first

    def meaning(row: Row) -> tuple[str, str]:
        return "" if tags else row.label, LABELLED if row.status == ACCEPTED else row.status

    names: set[str] = set()
    own: set[str] = set()
    audited: set[str] = set()
    for position in filled:
        row = rows[position]
        if meaning(row) != meaning(first):
            raise InputError(
                f"{table.file}: {table.columns[table.path][position]} is {in_words(first)} on "
                f"{table.place(filled[0])} and {in_words(row)} on {table.place(position)}. Remove "
                "one of the rows."
            )
        names |= names_in(row.label)
        own |= names_in(row.label) - names_in(row.accepted)
        audited |= names_in(row.audited)
    merged = row_with(names, names - own, joined_names(audited))
    return merged if first.status in (LABELLED, ACCEPTED) else merged._replace(status=first.status)


def in_words(row: Row) -> str:
    """Describes a row's label for a message."""
    if row.status == LABELLED:
        return repr(row.label)
    if row.status == ACCEPTED:
        return f"{row.label!r} (accepted)"
    return row.status or "blank"


def for_training(table: Table, paths: list[str], kind: str) -> Table:
    """Returns the table with one tidy line for each image, under the name that it has now.

    `paths` are the lines' images, as the table has them. `kind` is `Task.labels`.
    """
    tags = kind == "tags" or has_tags(table)
    line_rows = read_rows(table, tags)
    lines = lines_by_image(paths)
    rows = [merged_row(table, line_rows, positions, tags) for positions in lines.values()]
    columns = [
        [first_filled(cells, positions) for positions in lines.values()] for cells in table.columns
    ]
    columns[own_label_column(table)] = [row.label for row in rows]
    columns[table.known((plain(STATUS),))[0]] = [row.status for row in rows]
    for column in table.known((plain(ACCEPTED_NAMES),)):  # Its names could pass for splits.
        columns[column] = [""] * len(rows)
    first_lines = [table.lines[positions[0]] for positions in lines.values()]
    table = dataclasses.replace(table, lines=first_lines, columns=columns)

    old_paths = list(lines)
    expected = checksums_in(table)
    used = [n for n, row in enumerate(rows) if expected[n] and (row.status or kind == "optional")]
    if checksums_of([old_paths[n] for n in used]) == [expected[n] for n in used]:
        return table
    renamed = []
    for n, path in enumerate(follow_renames(old_paths, expected, rows)):
        if path != old_paths[n]:
            columns[table.path][n] = path
            renamed.append(f"{old_paths[n]} is now {path}")
    if renamed:
        say_once(f"Following the renamed images of {table.file}:{listed(renamed, 3)}")
    return table


def first_filled(cells: list[str], positions: list[int]) -> str:
    return next((cells[position] for position in positions if cells[position]), "")


# An image is known by the checksum of its file, so that its label follows it to a new name.


def checksum_cell(name: str, checksum: int) -> str:
    """Returns the cell that ties a checksum to a path, as the table spells that path.

    A spreadsheet can sort some columns and leave the others. Without the tie, each label would then
    follow the checksum beside it to another image. The letter keeps the cell from being a number.
    """
    tie = zlib.crc32(name.encode(errors="replace"))
    return f"x{checksum:016x}{tie:08x}" if checksum else ""


def checksums_in(table: Table) -> list[int]:
    """Returns each line's checksum, or 0 where the line has none of its own."""

    def checksum_of(name: str, cell: str) -> int:
        with contextlib.suppress(ValueError):
            checksum = int(cell[1:17], 16)
            if cell == checksum_cell(name, checksum):
                return checksum
        return 0

    return list(map(checksum_of, table.columns[table.path], cells_of(table, CHECKSUM)))


def checksums_of(paths: list[str]) -> list[int]:
    """Returns each file's checksum, or 0 for a file that is not there."""
    checksums: list[int] = []
    with progress_bar(total=len(paths), desc="Reading", unit=" files", leave=False, delay=2) as bar:
        for start in range(0, len(paths), FILES_AT_ONCE):
            some = paths[start : start + FILES_AT_ONCE]
            checksums += file_checksums(some).tolist()
            bar.update(len(some))
    return checksums


def follow_renames(
    paths: list[str], expected: list[int], rows: list[Row], others: Sequence[str] = ()
) -> list[str]:
    """Returns where each image is now, by the checksum that is `expected` of it.

    Images are sought among `others`, and below the folder that holds all of `paths`. An image that
    is not found keeps its path, since it may have been edited there.
    """
    found = checksums_of(paths)
    lost = [n for n, checksum in enumerate(expected) if checksum and checksum != found[n]]
    if not lost:
        return paths
    in_place = set(paths) - {paths[n] for n in lost}
    candidates = dict.fromkeys([*paths, *others, *_images_around(paths)])
    free = [path for path in candidates if path not in in_place]
    by_checksum: dict[int, list[str]] = collections.defaultdict(list)
    for path, checksum in zip(free, checksums_of(free), strict=True):
        by_checksum[checksum].append(path)

    # Among exact copies, a file that has kept its name goes first, and a removed image goes last.
    moved = {}
    lost.sort(key=lambda n: rows[n].status == REMOVED)
    for needs_same_name in (True, False):
        for n in lost:
            copies = by_checksum[expected[n]]
            if needs_same_name:
                copies = [x for x in copies if os.path.basename(x) == os.path.basename(paths[n])]
            if copies and n not in moved:
                moved[n] = copies[0]
                by_checksum[expected[n]].remove(moved[n])
    taken = set(moved.values())
    for n in lost:
        if n not in moved and paths[n] in taken:  # Another image was saved over this one.
            moved[n] = f"{paths[n]}.{expected[n]:016x}.replaced"
    return [moved.get(n, path) for n, path in enumerate(paths)]


def common_folder(paths: Sequence[str]) -> str:
    """Returns the folder that holds all the paths, or the root if they share none."""
    with contextlib.suppress(ValueError):  # Such as two Windows drives.
        return os.path.commonpath(list({os.path.dirname(path) for path in paths}))
    return os.sep


def _images_around(paths: list[str]) -> list[str]:
    folder = common_folder(paths)
    if folder == os.path.dirname(folder):  # A whole disk would take too long to search.
        return []
    return list(find_images(folder, passed_over=PassedOver()))
