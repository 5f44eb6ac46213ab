"""A CSV of file names and labels, as spreadsheets and labelling tools save it.

A column is used if a key names it, or if its header is well known and there is only one way to read
the table. Otherwise the table is refused, with its columns and the key that settles it.
"""

import ast
import collections
import csv
import dataclasses
import io
import itertools
import os
import re
import shlex
from pathlib import Path

import numpy as np

from vit_jax.data.decoding import EXTENSIONS
from vit_jax.data.examples import UNSPLIT, Source, source_of_files
from vit_jax.data.sources.folder import PassedOver, find_images
from vit_jax.data.sources.names import MISSING_LABEL, split_and_rest, tidy_label
from vit_jax.data.sources.options import NONE, TableOptions
from vit_jax.files import MAX_TABLE_BYTES, read_text
from vit_jax.messages import InputError, from_cell, listed, printable, say, say_once

# Well-known headers, in lower case and without spaces or punctuation.
# Every one of PATHS and IDS names the image, so the first that a table has is used.
PATHS = ("path", "filepath", "imagepath", "filename", "file", "imagename", "image", "img")
IDS = ("imageindex", "imageid", "imgid", "idcode", "fileid", "photoid", "pictureid", "id", "name")
LABELS = (
    *("label", "class", "classname", "category", "labels", "target", "tags", "label1"),
    *("labelname", "findinglabels", "choice"),
)
_RELATED = ("patient", "subject", "participant", "person", "lesion", "study", "case", "slide")
SUBJECTS = (*_RELATED[:2], *(f"{name}id" for name in (*_RELATED, "specimen", "video", "group")))
FOLDS = ("fold", "kfold", "cvfold")
_SPLITS = re.compile(r".*split|subset|set|partition|holdout|usage")
_NEVER_TAGS = ("", "note", "notes", "comment", "comments", "annotator", "confidence", "error")
_MARKS = dict.fromkeys(("1", "true", "yes", "y", "x"), 1) | {"-1": -1}
_MARKS |= dict.fromkeys(("0", "false", "no", "n", ""), 0)
# The column that `label` adds says who gave each row's label. See `labelling/sheet.py`.
STATUS, LABELLED, ACCEPTED, NO_CLASS, REMOVED = (
    "label_status",
    "labelled",
    "accepted",
    "none",
    "removed",
)


@dataclasses.dataclass(frozen=True)
class Table:
    file: Path
    header: list[str]
    lines: list[int]  # On which each row starts.
    columns: list[list[str]]
    path: int  # The column that names the images.

    def known(self, names: tuple[str, ...]) -> list[int]:
        return [n for n, header in enumerate(self.header) if plain(header) in names]

    def named(self, name: str, key: str) -> int:
        found = [n for n, header in enumerate(self.header) if header == name]
        if not (found := found or self.known((plain(name),))):
            raise self.unclear(f"has no column {name!r}", key)
        return found[0]

    def unclear(self, problem: str, key: str, value: str = "NAME") -> InputError:
        """Makes the refusal that shows the columns, and the flag to add."""
        columns, value = ", ".join(filter(None, self.header)), shlex.quote(value)
        return InputError(
            printable(f"{self.file} {problem}. Its columns are: {columns}.")
            + f"\nSay which reading is right, as in --config.data.{key}={printable(value)} (for "
            f"evaluate, report and audit: --{key.replace('_', '-')})."
        )

    def where(self, row: int) -> str:
        return f"{self.file}, line {self.lines[row]}"


def open_table(file: Path, kind: str, options: TableOptions, split: str = UNSPLIT) -> Source:
    """Reads a table. Its paths are relative to its folder, and labels stay text: 007 is not 7.

    `kind` is the task's `labels`. "optional" ones may be blank. So may "tags", and they add up.
    `split` is that of every row, unless a column says otherwise.
    """
    table = read_table(file, options.path_column)
    if kind != "masks":
        table = _without_blank_rows(table, kind, options)
    subjects = _subject_columns(table, options.group)
    split_columns, splits = _splits(table, options, split)
    used = {table.path, *subjects, *split_columns, *table.known(FOLDS)}
    labels = _masks(table, options) if kind == "masks" else _labels(table, kind, options, used)
    names, accepted = table.columns[table.path], np.array(statuses(table)) == ACCEPTED
    if kind == "optional":  # Such a task makes its own guesses.
        labels = ["" if is_guess else x for x, is_guess in zip(labels, accepted, strict=True)]
    paths = find_files(table, splits)
    if kind == "tags":
        labels = tags_by_image(paths, labels)

    rows: dict[tuple[str, str], int] = {}
    first_rows: dict[str, int] = {}
    for row, (path, label) in enumerate(zip(paths, labels, strict=True)):
        if not label and kind in ("required", "masks"):
            lacking = "mask" if kind == "masks" else "label"
            raise InputError(f"{table.where(row)} has no {lacking}. Fill it in, or remove the row.")
        if labels[first := first_rows.setdefault(path, row)] != label and kind != "optional":
            raise InputError(
                f"{file}: {names[row]} is {labels[first]!r} on line {table.lines[first]} and "
                f"{label!r} on line {table.lines[row]}. An image has one class: remove one of the "
                "rows, or use --config=multi_label."
            )
        rows.setdefault((splits[row], path), row)
    if kind == "optional":
        labels = tags_by_image(paths, labels)

    # In an order of their own, so that sorting the table changes no split and no result.
    by_split = collections.defaultdict(list)
    for (name, _), row in sorted(rows.items()):
        by_split[name].append(row)
    source = source_of_files(
        {n: [(paths[r], labels[r]) for r in x] for n, x in by_split.items()}, dense=kind == "masks"
    )
    hints = {f"subject:{table.header[n]}": np.array(table.columns[n]) for n in subjects}
    hints |= {ACCEPTED: accepted} if accepted.any() and kind != "optional" else {}
    if options.group != NONE and (folds := table.known(FOLDS)):
        hints["given fold"] = np.array(cells := table.columns[folds[0]])
        if blank := [row for row, x in enumerate(cells) if not x and splits[row] == UNSPLIT]:
            raise InputError(f"{table.where(blank[0])} has no fold. Fill it in.")
    return {
        name: x.with_columns({key: cells[by_split[name]] for key, cells in hints.items()})
        for name, x in source.items()
    }


# A table that is only partly labelled.


def statuses(table: Table) -> list[str]:
    """Gives each row's status. A label that was typed into a blank row is the user's."""
    if not (found := table.known((plain(STATUS),))):
        return [""] * len(table.lines)
    cells, labels = table.columns[found[0]], table.columns[own_label_column(table)]
    for row, cell in enumerate(cells):
        if cell.lower() not in ("", LABELLED, ACCEPTED, NO_CLASS, REMOVED):
            raise InputError(
                f"{table.where(row)} has the {STATUS} {cell!r}. It must be {LABELLED}, {ACCEPTED}, "
                f"{NO_CLASS}, {REMOVED} or blank."
            )
    kept = {True: {ACCEPTED, REMOVED}, False: {NO_CLASS, REMOVED}}  # By whether there is a label.
    return [
        cell.lower() if cell.lower() in kept[bool(label)] else LABELLED if label else ""
        for cell, label in zip(cells, labels, strict=True)
    ]


def own_label_column(table: Table) -> int:
    if not (found := table.known(("label", "tags"))):
        raise InputError(f"{table.file} has a {STATUS}, and no column label or tags. Put it back.")
    return found[0]


def _without_blank_rows(table: Table, kind: str, options: TableOptions) -> Table:
    """In a table of anyone else's, a few blank labels are more likely slips, and are refused."""
    if table.known((plain(STATUS),)):
        wanted = {LABELLED, ACCEPTED, *{"tags": [NO_CLASS], "optional": [""]}.get(kind, ())}
        keep = [status in wanted for status in statuses(table)]
    elif (
        kind == "required"
        and len(known := _given_labels(table, options) or table.known(LABELS)) == 1
    ):
        keep = list(map(bool, cells := table.columns[known[0]]))
        if 2 * sum(keep) > len(keep) or len(set(cells) - {""}) < 2:
            return table
    else:
        return table
    if not any(keep):
        raise InputError(f"{table.file} has no labels yet. Give some, with the label command.")
    if not all(keep):
        say_once(f"Leaving out the {keep.count(False):,} row(s) of {table.file} with no label.")
    columns = [list(itertools.compress(cells, keep)) for cells in table.columns]
    lines = list(itertools.compress(table.lines, keep))
    return dataclasses.replace(table, lines=lines, columns=columns)


# The cells.


def read_table(file: Path, path_column: str = "") -> Table:
    """Finds the separator and the header, above which a title may stand."""
    text, wanted = (
        read_text(file, MAX_TABLE_BYTES),
        (plain(path_column),) if path_column else PATHS + IDS,
    )
    best: tuple[tuple[bool, int], str, int, list[str]] | None = None
    for separator in ",;\t":
        for index, (_, cells) in enumerate(_rows(file, text[: 2**16], separator, whole=False)[:20]):
            headers = set(map(plain, cells))
            if index == 0 and len(cells) == 2 and cells[0].lower().endswith(EXTENSIONS):
                best = (True, 2**30), separator, -1, ["path", "label"]  # There is no header.
            rank = (not headers.isdisjoint(LABELS), len(list(filter(None, cells))))
            if not headers.isdisjoint(wanted) and (not best or rank > best[0]):
                best = rank, separator, index, cells
    if not best:
        first = re.split(r"[,;\t]", text.strip().partition("\n")[0][:500])
        raise Table(file, first, [], [], 0).unclear(
            "has no header row that names a column of files, such as path", "path_column"
        )

    _, separator, index, header = best
    rows = [row for row in _rows(file, text, separator)[index + 1 :] if row[1] != header]
    if {"label1", plain(STATUS)} & {*map(plain, header)}:
        rows = _as_typed(file, header, rows)
    if not rows:
        raise InputError(f"{file} has a header and no rows. Add a row for each image.")
    names = list(map(plain, header))
    path = next((names.index(name) for name in wanted if name in names), 0)
    columns = [["".join(cells[n : n + 1]) for _, cells in rows] for n in range(len(header))]
    table = Table(file, header, [line for line, _ in rows], columns, path)
    for row, (_, cells) in enumerate(rows):
        _check_row(table, row, cells, separator)
    return table


def plain(header: str) -> str:
    """Gives a header in lower case, and without spaces or punctuation."""
    return re.sub(r"[\W_]", "", header.lower())


def _rows(file: Path, text: str, separator: str, whole: bool = True) -> list[tuple[int, list[str]]]:
    """Gives the line on which each row starts, and its cells. Empty rows are left out."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows, line = [], 1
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
        if "\n" in cell and (
            index == table.path
            or index in table.known(LABELS)
            or _holds_rows(table, cell, separator)
        ):
            raise InputError(
                f"{table.where(row)} opens a quote that takes in a line break, and the rows after "
                "it. Close the quote, or remove it."
            )
    if any(cells[len(table.header) :]):
        raise InputError(
            f"{table.where(row)} has more cells than the header. Put quotes around a name that "
            "contains the separator."
        )
    if not table.columns[table.path][row]:
        raise InputError(f"{table.where(row)} has no path. Fill it in, or remove the row.")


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
    failed = [bool(row.get("error") and not row.get("label1")) for row in named]
    if any(failed):
        say_once(f"Leaving out the {sum(failed)} row(s) of {file} that have an error and no label.")
    return [
        (line, list(map(from_cell, cells)))
        for (line, cells), bad in zip(rows, failed, strict=True)
        if not bad
    ]


def marks_of(cells: list[str]) -> list[int | None]:
    """Reads cells as 1, 0, -1, or None. A spreadsheet may write 1 as 1.00, 1,0 or 1.00E+00."""
    number = re.compile(r"^(-?[01])([.,]0*)?(e[-+]?0+)?$")
    found = {cell: _MARKS.get(number.sub(r"\1", cell.lower())) for cell in set(cells)}
    return [found[cell] for cell in cells]


def mostly_marks(cells: list[str]) -> bool:
    marks = marks_of(list(filter(None, cells)))
    return 2 * marks.count(None) < len(marks)


# The subjects and the splits.


def _subject_columns(table: Table, group: str) -> list[int]:
    if group in ("none", "folder"):
        return []
    if group != "auto":
        return [table.named(group, "group")]
    return [
        n
        for n in table.known(SUBJECTS)
        if len(table.header) > 2 and not mostly_marks(table.columns[n])
    ]


def _splits(table: Table, options: TableOptions, usual: str) -> tuple[list[int], list[str]]:
    """Gives the columns that say which split a row is in, and each row's split."""
    if options.split_column == NONE:
        return [], [usual] * len(table.lines)
    if options.split_column:
        columns = [table.named(options.split_column, "split_column")]
    else:
        labels = _given_labels(table, options) or table.known(LABELS)
        others = [n for n in range(len(table.header)) if n not in (table.path, *labels)]
        columns = [n for n in others if _looks_like_split(table, n)]
        bare = [
            n
            for n in columns
            if flagged_split(table.header[n]) and not _FLAG.match(table.header[n])
        ]
        if bare:
            header, of_tags = (
                table.header[bare[0]],
                all(mostly_marks(table.columns[n]) for n in labels),
            )
            problem = f"has a column {header} that may mark a split, or be something else"
            raise table.unclear(problem, "split_column", NONE if of_tags else header)
    splits = splits_in(table, columns, usual)
    if columns:
        headers = " and ".join(table.header[n] for n in columns)
        say_once(f"Taking the splits of {table.file} from {headers}.")
    return columns, splits


_FLAG = re.compile(r"(?i)(is|in|for)[\W_]*")


def held_out_rows(table: Table) -> list[bool]:
    """Says which rows training would take for val or test."""
    return [name in ("val", "test") for name in _splits(table, TableOptions(), UNSPLIT)[1]]


def flagged_split(header: str) -> str | None:
    """Gives the split that a header such as `is_valid` or `test` stands for."""
    split, rest = split_and_rest(_FLAG.sub("", header, 1) if _FLAG.match(header) else header)
    return None if rest else split


def _split_named(cell: str) -> str | None:
    split, rest = split_and_rest(cell)
    return None if rest else split


def _looks_like_split(table: Table, column: int) -> bool:
    header, cells = table.header[column], table.columns[column]
    if flagged_split(header) and mostly_marks(cells):
        return True
    named = {_split_named(cell) for cell in list(dict.fromkeys(cells))[:20]}
    return (
        bool(_SPLITS.fullmatch(plain(header)))
        or ("train" in named and len(named - {None}) > 1)
        or named == {"train"}
    )


def splits_in(table: Table, columns: list[int], usual: str = UNSPLIT) -> list[str]:
    """Reads one column of the splits' names, or true-or-false columns such as `is_valid`."""
    flags = {flagged_split(table.header[n]): marks_of(table.columns[n]) for n in columns}
    if columns and None not in flags and not any(None in marks for marks in flags.values()):
        unmarked = next((name for name in ("train", "test", "val") if name not in flags), "train")
        order = sorted(flags, key=lambda name: name == "train")  # Marked both ways, it is held out.
        rows = range(len(table.lines))
        return [
            next((name for name in order if name and flags[name][r] == 1), unmarked) for r in rows
        ]
    if len(columns) > 1:
        raise table.unclear(
            "has several columns that may be the split", "split_column", table.header[columns[0]]
        )
    if not columns:
        return [usual] * len(table.lines)
    cells = table.columns[columns[0]]
    named = {cell: _split_named(cell) or "" for cell in set(cells)}
    if odd := [row for row, cell in enumerate(cells) if not named[cell]]:
        cell, line = cells[odd[0]], table.lines[odd[0]]
        problem = f"has the split {cell!r} on line {line}, which must be train, val or test"
        raise table.unclear(problem, "split_column", NONE)
    return [named[cell] for cell in cells]


# The labels: one column of text, or a column of 0 and 1 for each.


def _given_labels(table: Table, options: TableOptions) -> list[int]:
    if options.label_column in ("", NONE):
        return []
    whole = options.label_column in table.header
    names = [options.label_column] if whole else options.label_column.split(",")
    return [table.named(name.strip(), "label_column") for name in names]


def _labels(table: Table, kind: str, options: TableOptions, used: set[int]) -> list[str]:
    """Gives each row's label. Several tags are joined by semicolons."""
    columns = _given_labels(table, options)
    if not options.label_column and table.known((plain(STATUS),)):
        return list(map(tidy_label, table.columns[own_label_column(table)]))
    if not options.label_column:
        columns = _label_columns(table, kind, used)
    if len(columns) != 1 or (kind == "tags" and None not in marks_of(table.columns[columns[0]])):
        return _marked(table, columns, kind, options.minus_one)
    cells = table.columns[columns[0]]
    if kind != "tags" and not options.tag_separator:
        return [tidy_label(";".join(_as_list(cell) or [cell])) for cell in cells]
    separator = {"space": " ", "comma": ","}.get(options.tag_separator, options.tag_separator)
    separator = separator or _tag_separator(table, cells)
    tags = [_as_list(x) if _as_list(x) is not None else x.split(separator) for x in cells]
    present = _present(table, used | {*columns})
    return [";".join(each or ()) if keep else "" for each, keep in zip(tags, present, strict=True)]


def _masks(table: Table, options: TableOptions) -> list[str]:
    known = table.known(("mask", "maskpath", "maskfile", "label"))
    if not (columns := _given_labels(table, options) or known):
        raise table.unclear("has no column of masks", "label_column")
    return [cell and as_written(table.file, cell) for cell in table.columns[columns[0]]]


def _label_columns(table: Table, kind: str, used: set[int]) -> list[int]:
    spare = {*used, *table.known(PATHS + IDS + _NEVER_TAGS)}
    others = [n for n, cells in enumerate(table.columns) if n not in spare and any(cells)]
    known, marked = table.known(LABELS), [n for n in others if mostly_marks(table.columns[n])]
    if table.known(("labels",)) and table.known(("label1",)):  # `predict --csv` for tags has both.
        known = [n for n in known if n not in table.known(("label1",))]
    if len(marked) > 1:  # A column that never repeats a value, such as a caption, holds no labels.
        others = [
            n
            for n in others
            if n in (*marked, *known) or len(set(table.columns[n])) < len(table.lines)
        ]
    as_marks = bool(marked) and marked == others and {*known} <= {*marked}
    if as_marks and len(marked) > 1 and known and kind != "tags":
        rows = zip(*(marks_of(table.columns[n]) for n in marked), strict=True)
        if all(row.count(1) == 1 for row in rows):
            problem = f"has a column {table.header[known[0]]} that may be the label, or one class"
            raise table.unclear(problem, "label_column", table.header[known[0]])
        as_marks = False
    if (
        as_marks
        and (always := [n for n in marked if set(marks_of(table.columns[n])) == {1}])
        and len(table.lines) > 9
    ):
        problem = f"has a column {table.header[always[0]]} that says yes in every row"
        raise table.unclear(
            problem, "label_column", ",".join(table.header[n] for n in marked if n not in always)
        )
    if as_marks:
        return marked
    if len(known) == 1 and known[0] not in marked:
        known += [n for n in others if n != known[0] and _may_correct(table, n, known[0])]
    if len(known) == 1 and not (kind == "tags" and known[0] in marked and len(marked) > 1):
        return known
    if not known and (len(others) == 1 or (not others and kind == "optional")):
        return others  # As in id,breed.
    problem = "has several columns that may hold the labels" if others else "has no labels"
    likely = known[:1] if len(known) > 1 else marked or others[:1]
    raise table.unclear(
        problem, "label_column", ",".join(table.header[n] for n in likely) or "NAME"
    )


def _may_correct(table: Table, column: int, labels: int) -> bool:
    """Says whether a column holds labels too. `predict --csv`'s further guesses do not count."""
    if table.known(("probability1",)) and re.fullmatch(r"label\d+", plain(table.header[column])):
        return False
    cells, names = set(table.columns[column]) - {""}, set(table.columns[labels])
    return not all(map(str.isdecimal, cells)) and 2 * len(cells & names) > len(cells)


def _marked(table: Table, columns: list[int], kind: str, minus_one: str) -> list[str]:
    """Gives each row's label from columns of 0 and 1. A blank means no."""
    names = [table.header[n].replace(";", ",") for n in columns]
    marks = [marks_of(table.columns[n]) for n in columns]
    for name, cells in zip(names, marks, strict=True):
        if None in cells:
            problem = f"has neither 0 nor 1 for {name} on line {table.lines[cells.index(None)]}"
            raise table.unclear(problem, "label_column", ",".join(x for x in names if x != name))
    values = {mark for cells in marks for mark in cells}
    if {0, -1} <= values and not minus_one:  # Beside only 1, it can mean nothing but no.
        raise table.unclear(
            "has -1 beside 0 or blanks, which may mean yes or no", "minus_one", "no"
        )
    if columns:
        say_once(f"Taking the labels of {table.file} from the columns:{listed(names)}")
    yes, labels = (1, -1) if minus_one == "yes" else (1,), []
    for row in range(len(table.lines)):
        tags = [name for name, cells in zip(names, marks, strict=True) if cells[row] in yes]
        if len(tags) > 1 and kind == "required":
            raise InputError(f"{table.where(row)} has several labels. Use --config=multi_label.")
        labels.append(";".join(tags))
    return labels


def _as_list(cell: str) -> list[str] | None:
    """Reads a cell such as ["cat", "indoor"], or Label Studio's {"choices": ["cat", "indoor"]}."""
    if not cell.startswith(("[", "{")):
        return None
    try:
        value = ast.literal_eval(cell)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return (
            [x.strip() for x in cell[1:-1].split(",")] if re.fullmatch(r"\[.*,.*\]", cell) else None
        )
    value = value.get("choices") if isinstance(value, dict) else value
    return [str(x).replace(";", ",") for x in value] if isinstance(value, list | set) else None


def _tag_separator(table: Table, cells: list[str]) -> str:
    """Gives ";" or "|". A space or a comma may be part of a name, and so must be asked about."""
    names, texts = table.columns[table.path], {x for x in cells if _as_list(x) is None}
    found = [mark for mark in ";|" if any(mark in text for text in texts)]
    if len(found) == 1:
        return found[0]
    tags_are_apart = len(set(names)) < len(names) or len(texts) < len(set(cells))
    for mark in found or ",+/ ":
        doubtful = sorted(x for x in texts if mark in x and not MISSING_LABEL.fullmatch(x))
        if tags_are_apart and not found:  # Only a label that is made of other tags is in doubt.
            doubtful = [x for x in doubtful if set(map(str.strip, x.split(mark))) <= texts]
        if doubtful:
            problem = f"has the label {doubtful[0]!r}, which may be one tag (;) or several"
            raise table.unclear(problem, "tag_separator", "space" if mark == " " else mark)
    return ";"


def _present(table: Table, used: set[int]) -> list[bool]:
    """Says which rows give their tag. With a row for each tag, a Confidence of 0 denies it."""
    names, keep = table.columns[table.path], [True] * len(table.lines)
    for column in set(range(len(table.header))) - used - {*table.known(("annotator",))}:
        cells = table.columns[column]
        marks = marks_of(cells)
        if column in table.known(("confidence",)):
            keep = [
                not cell or mark not in (0, -1) for cell, mark in zip(cells, marks, strict=True)
            ]
        elif (
            None not in marks
            and all(cells)
            and len(set(zip(names, marks, strict=True))) > len(set(names))
        ):
            raise InputError(
                f"{table.file}: the column {table.header[column]} may say whether a row's tag is "
                "present. If so, name it Confidence. If not, remove it."
            )
    return keep


def tags_by_image(paths: list[str], labels: list[str]) -> list[str]:
    tags: dict[str, set[str]] = collections.defaultdict(set)
    for path, label in zip(paths, labels, strict=True):
        tags[path] |= set(map(tidy_label, label.split(";"))) - {""}
    return [";".join(sorted(tags[path])) for path in paths]


# From a table's names to files, even if they lack a folder or an extension, as ids do.


def find_files(table: Table, splits: list[str]) -> list[str]:
    names = table.columns[table.path]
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
            folders, last = [], last if last in images else re.sub("^[0-9a-f]{8}-", "", last)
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
    if example := next(
        (pair for pair in zip(names, paths, strict=True) if os.path.isfile(pair[1])), None
    ):
        say(f"Finding the images of {table} by their ids: {example[0]} is {example[1]}.")
    return paths


def _splits_above(path: str, root: Path) -> set[str]:
    folders = Path(path).relative_to(root).parent.parts
    return {split for split, rest in map(split_and_rest, folders) if split and not rest}
