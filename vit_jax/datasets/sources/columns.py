"""Which columns hold the labels, the splits and the subjects, in any source that has columns.

A CSV, JSON lines, parquet, a tar and an `.npz` each become a `Table` of text, and `read_columns`
reads them all. A column is used if a key names it, or if its header is well known and there is only
one way to read the table. Otherwise the table is refused, with the key that settles it.
"""

import dataclasses
import itertools
import re

import numpy as np

from vit_jax.data.examples import UNSPLIT
from vit_jax.datasets.sources.cells import Table, marks_of, mostly_marks
from vit_jax.datasets.sources.label_columns import (
    given_label_columns,
    known_label_columns,
    read_labels,
)
from vit_jax.datasets.sources.names import SUBJECTS, plain, split_named, tidy_label
from vit_jax.datasets.sources.options import FOLDER, NONE, TableOptions
from vit_jax.messages import InputError, say_once

# Well-known headers, as `plain` gives them.
FOLDS = ("fold", "kfold", "cvfold")
_SPLITS = re.compile(r".*split|subset|set|partition|holdout|usage")
_FLAG = re.compile(r"(?i)(is|in|for)[\W_]*")

# The column that `label` adds says who gave each row's label. See `labelling/sheet.py`.
STATUS = "label_status"
LABELLED = "labelled"
ACCEPTED = "accepted"
NO_CLASS = "none"
REMOVED = "removed"


@dataclasses.dataclass(frozen=True)
class Rows:
    """What a table says of each of its rows."""

    labels: list[str | None]  # None where a row has no label.
    splits: list[str]
    columns: dict[str, np.ndarray]  # For `Examples.columns`: subjects, folds and suggestions.
    label_column: str  # The header of the labels, if one column holds them.
    class_names: list[str]  # The names that numbered labels were given, in their order.


def read_columns(table: Table, kind: str, options: TableOptions) -> Rows:
    """Reads a table's meaning. `kind` is `Task.labels`."""
    subjects = _subject_columns(table, options)
    split_columns, splits = read_splits(table, options)
    used = {table.path, *subjects, *split_columns, *table.known(FOLDS)}
    columns = {f"subject:{table.header[n]}": np.array(table.columns[n]) for n in subjects}

    is_sheet = bool(table.known((plain(STATUS),))) and kind != "masks"
    labels: list[str | None]
    if is_sheet and not options.label_column:
        own = own_label_column(table)
        labels = list(map(tidy_label, table.columns[own]))
        label_column = table.header[own]
        class_names: list[str] = []
    else:
        labels, label_column, class_names = read_labels(table, kind, options, used, splits)
    if is_sheet:
        row_statuses = statuses(table)
        labels = [_by_status(*row, kind) for row in zip(labels, row_statuses, strict=True)]
        if ACCEPTED in row_statuses and kind != "optional":
            columns[ACCEPTED] = np.array(row_statuses) == ACCEPTED
    elif kind == "required":
        _check_blanks(table, labels, splits)

    if options.group != NONE and (folds := table.known(FOLDS)):
        cells = table.columns[folds[0]]
        for row, cell in enumerate(cells):
            if not cell and labels[row] and splits[row] == UNSPLIT:
                raise InputError(f"{table.where(row)} has no fold. Fill it in.")
        columns["given fold"] = np.array(cells)
    return Rows(labels, splits, columns, label_column, class_names)


def _check_blanks(table: Table, labels: list[str | None], splits: list[str]) -> None:
    """Refuses blanks beside a single class, where a blank may stand for the other class."""
    if len(set(filter(None, labels))) != 1:
        return
    labelled = {split for label, split in zip(labels, splits, strict=True) if label}
    for row, label in enumerate(labels):
        if not label and splits[row] in labelled:
            raise InputError(f"{table.where(row)} has no label. Fill it in, or remove the row.")


def _subject_columns(table: Table, options: TableOptions) -> list[int]:
    if options.group in (NONE, FOLDER):
        return []
    if options.group != "auto":
        return [table.named(options.group, "group")]
    labels = given_label_columns(table, options)
    # A column called "group" may also be the classes, unless another column holds those.
    has_labels = labels or known_label_columns(table)
    found = table.known((*SUBJECTS, "group") if has_labels else SUBJECTS)
    if len(table.header) <= 2 and options.label_column != NONE:
        return []
    return [n for n in found if n not in labels and not mostly_marks(table.columns[n])]


# The splits.


def read_splits(table: Table, options: TableOptions) -> tuple[list[int], list[str]]:
    """Returns the columns that say which split a row is in, and each row's split."""
    by_file = table.splits or [UNSPLIT] * len(table)
    if options.split_column == NONE:
        return [], by_file
    if options.split_column:
        columns = [table.named(options.split_column, "split_column")]
    else:
        columns = _split_columns(table, options)
    if not columns:
        return [], by_file
    splits = splits_in(table, columns)
    headers = " and ".join(table.header[n] for n in columns)
    files_are_split = len(set(by_file)) > 1
    if files_are_split and splits != by_file and not options.split_column:
        problem = f"has a column {headers} that gives other splits than the files' names do"
        raise table.unclear(problem, "split_column", NONE)
    say_once(f"Taking the splits of {table.file} from {headers}.")
    return columns, splits


def _split_columns(table: Table, options: TableOptions) -> list[int]:
    labels = given_label_columns(table, options) or known_label_columns(table)
    others = [n for n in range(len(table.header)) if n not in (table.path, *labels)]
    columns = [n for n in others if _looks_like_split(table, n)]
    for column in columns:
        header = table.header[column]
        if flagged_split(header) and not _FLAG.match(header):  # "train" may also be a tag.
            are_tags = all(mostly_marks(table.columns[n]) for n in labels)
            problem = f"has a column {header} that may mark a split, or be something else"
            raise table.unclear(problem, "split_column", NONE if are_tags else header)
    return columns


def _looks_like_split(table: Table, column: int) -> bool:
    header = table.header[column]
    cells = table.columns[column]
    if flagged_split(header) and mostly_marks(cells):
        return True
    named = set(map(split_named, itertools.islice(dict.fromkeys(cells), 20)))
    if named == {"train"} or ("train" in named and len(named - {None}) > 1):
        return True
    files_are_split = len(set(table.splits)) > 1
    return bool(_SPLITS.fullmatch(plain(header))) and (named != {None} or not files_are_split)


def flagged_split(header: str) -> str | None:
    """Returns the split that a header such as `is_valid` or `test` stands for."""
    return split_named(_FLAG.sub("", header, 1) if _FLAG.match(header) else header)


def splits_in(table: Table, columns: list[int]) -> list[str]:
    """Reads one column of the splits' names, or true-or-false columns such as `is_valid`."""
    if not columns:
        return [UNSPLIT] * len(table)
    flags = {flagged_split(table.header[n]): marks_of(table.columns[n]) for n in columns}
    if None not in flags and not any(None in marks for marks in flags.values()):
        unmarked = next((name for name in ("train", "test", "val") if name not in flags), "train")
        # A row that is marked both ways is held out.
        order = sorted(filter(None, flags), key=lambda name: name == "train")
        rows = range(len(table))
        return [next((name for name in order if flags[name][r] == 1), unmarked) for r in rows]
    if len(columns) > 1:
        problem = "has several columns that may be the split"
        raise table.unclear(problem, "split_column", table.header[columns[0]])

    cells = table.columns[columns[0]]
    named = {cell: split_named(cell) for cell in set(cells)}
    splits = []
    for row, cell in enumerate(cells):
        by_file = table.splits[row] if table.splits and not cell else UNSPLIT
        split = named[cell] or by_file
        if split == UNSPLIT:
            problem = (
                f"has the split {cell!r} on {table.place(row)}, which must be train, val or test"
            )
            raise table.unclear(problem, "split_column", NONE)
        splits.append(split)
    return splits


# The table that `label` writes, which is only partly labelled.


def statuses(table: Table) -> list[str]:
    """Returns each row's status. A label that was typed into a blank row is the user's."""
    cells = table.columns[table.known((plain(STATUS),))[0]]
    labels = table.columns[own_label_column(table)]
    found = []
    for row, (cell, label) in enumerate(zip(cells, labels, strict=True)):
        status = cell.lower()
        if status not in ("", LABELLED, ACCEPTED, NO_CLASS, REMOVED):
            raise InputError(
                f"{table.where(row)} has the {STATUS} {cell!r}. It must be {LABELLED}, {ACCEPTED}, "
                f"{NO_CLASS}, {REMOVED} or blank."
            )
        if label:
            found.append(status if status in (ACCEPTED, REMOVED) else LABELLED)
        else:
            found.append(status if status in (NO_CLASS, REMOVED) else "")
    return found


def own_label_column(table: Table) -> int:
    if not (found := table.known(("label", "tags"))):
        raise InputError(
            f"{table.file} has a column {STATUS}, but no column called label or tags. Put that "
            "column back."
        )
    return found[0]


def _by_status(label: str | None, status: str, kind: str) -> str | None:
    """Returns a row's label for a task of this kind."""
    if status == LABELLED:
        return label
    if status == ACCEPTED:  # A task whose labels are optional makes its own guesses.
        return None if kind == "optional" else label
    return "" if status == NO_CLASS else None


def unwanted_rows(table: Table, kind: str) -> set[int]:
    """Returns the rows that the user has set aside, which even a task without labels leaves out."""
    if kind != "optional" or not table.known((plain(STATUS),)):
        return set()
    return {row for row, status in enumerate(statuses(table)) if status in (NO_CLASS, REMOVED)}
