"""A CSV of file names and labels, as spreadsheets save it."""

import collections
import csv
import dataclasses
import io
import os
import re
from pathlib import Path

from vit_jax.data.decoding import EXTENSIONS
from vit_jax.data.examples import UNSPLIT, Source, source_of_files
from vit_jax.data.sources.folder import PassedOver, find_images
from vit_jax.data.sources.names import SPLIT_NAMES, split_and_rest, tidy_label
from vit_jax.files import MAX_TABLE_BYTES, read_text
from vit_jax.messages import InputError, listed, say, say_once

Rows = list[tuple[int, list[str]]]  # The lines on which they start, and their cells.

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


def open_table(file: Path, kind: str = "required") -> Source:
    """File names are relative to the table's folder. Labels stay text: 007 is not 7.

    `kind` is the task's `labels`. "optional" ones may be blank. So may "tags", and they add up.
    """
    table = find_header(file, read_text(file, MAX_TABLE_BYTES), kind)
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
        raise InputError(f"{file} has a header and no rows. Add a row for each image.")
    for line, cells in table.rows:
        _check_cells(file, table, line, cells, kind)
    names, labels = (table.column(table.columns[name]) for name in ("path", "label"))
    labels = [tidy_label(x) for x in labels]
    splits = _splits(file, table)
    paths = found_by_id(file, names, splits)
    if predicted:  # Its names are relative to where `predict` ran.
        here = zip(paths, map(os.path.abspath, names), strict=True)
        paths = [path if os.path.isfile(path) or not os.path.isfile(x) else x for path, x in here]
    if kind == "tags":
        labels = tags_by_image(paths, labels)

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
                f"line {line}. An image has one class: remove one of the rows, or use "
                "--config=multi_label."
            )
        found.setdefault(split, set()).add((path, label))
    # In an order of their own, so that sorting the table changes no split and no result.
    return source_of_files({split: sorted(pairs) for split, pairs in found.items()})


def _check_cells(file: Path, table: _Table, line: int, cells: list[str], kind: str) -> None:
    for index, cell in enumerate(cells):
        used = index in table.columns.values()
        if "\n" in cell and (used or _holds_rows(table, cell)):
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
    """Says whether a cell has swallowed rows of the table, as happens after a stray quote."""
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


def _splits(file: Path, table: _Table) -> list[str]:
    if "split" not in table.columns:
        unused = {
            h: table.column(n)
            for n, h in enumerate(table.header)
            if n not in table.columns.values()
        }
        return other_split_column(file, unused) or [UNSPLIT] * len(table.rows)
    cells = table.column(table.columns["split"])
    for (line, _), cell in zip(table.rows, cells, strict=True):
        if cell.lower() not in SPLIT_NAMES:
            raise InputError(f"{file}, line {line}: split {cell!r} must be train, val or test.")
    return [SPLIT_NAMES[cell.lower()] for cell in cells]


def find_header(file: Path, text: str, kind: str) -> _Table:
    """Finds the header and the delimiter. A title may stand above the header."""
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


# Which column of a table says whether an image is for training.


_FLAGS = dict.fromkeys(("true", "yes", "y", "1", "1.0"), True)
_FLAGS |= dict.fromkeys(("false", "no", "n", "0", "0.0"), False)
_SUSPECT = re.compile(
    r".*(split|partition|fold(?!er)|holdout|(?<![a-z])(train|test|valid)).*|phase|stage|usage"
)


def other_split_column(file: Path, columns: dict[str, list[str]]) -> list[str] | None:
    """Finds each row's split in a column of any name, and warns of a doubtful column."""
    doubtful, flags = [], {}
    for header, cells in columns.items():
        named = {cell: split_and_rest(cell) for cell in set(cells)}
        splits = {cell: split for cell, (split, rest) in named.items() if split and not rest}
        flagged, rest = split_and_rest(re.sub(r"(?i)^(is|in|for)[\W_]*", "", header))
        if len(splits) == len(named) and "train" in splits.values():
            say(f"Taking the splits of {file} from its column {header}.")
            return [splits[cell] for cell in cells]
        if flagged and not rest and {_FLAGS.get(cell.lower()) for cell in named} == {True, False}:
            flags[flagged] = header, [_FLAGS[cell.lower()] for cell in cells]
        elif splits or (flagged and not rest) or _SUSPECT.fullmatch(header.lower()):
            doubtful.append(header)
    if flags:
        say(f"Taking the splits of {file} from {' and '.join(h for h, _ in flags.values())}.")
        rows = zip(*(marks for _, marks in flags.values()), strict=True)
        unmarked = next(
            (split for split in ("train", "test", "val") if split not in flags), "train"
        )
        # A row that is marked both ways is held out.
        order = sorted(enumerate(flags), key=lambda pair: pair[1] == "train")
        return [next((split for n, split in order if row[n]), unmarked) for row in rows]
    for header in doubtful:
        say(
            f"Warning: the column {header} of {file} is ignored, so any of its rows may be trained "
            "on. To use it, name it split, and write train, val or test in it."
        )
    return None


# From a table's names to files, even if they lack a folder or an extension, as ids do.


def as_written(table: Path, name: str) -> str:
    return os.path.normpath(table.parent / name.replace("\\", "/"))


def found_by_id(table: Path, names: list[str], splits: list[str]) -> list[str]:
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


# Several labels for an image in a table: as `cat;indoor`, in several rows, or a column each.


MARKS = dict.fromkeys(("1", "1.0", "true", "yes", "y", "x"), True)
MARKS |= dict.fromkeys(("0", "0.0", "false", "no", "n", ""), False)
_SPLIT_FLAG = re.compile(r"(?i)(is|in|for)[\W_]*(train|val|test).*|valid|test")


def _cell(cells: list[str], index: int) -> str:
    """Normalises a 0 or a 1, which a spreadsheet may write as 1.00, 1,0 or 1.00E+00."""
    return re.sub(r"^([01])([.,]0*)?(e[-+]?0+)?$", r"\1", "".join(cells[index : index + 1]).lower())


def only_marks(rows: Rows, index: int) -> bool:
    return all(_cell(cells, index) in MARKS for _, cells in rows)


def tag_columns(header: list[str], rows: Rows, used: dict[str, int]) -> list[int]:
    """Finds the columns that stand for tags: those in which most cells say yes or no."""

    def of_marks(index: int) -> bool:
        filled = [cell for _, cells in rows if (cell := _cell(cells, index))]
        return 2 * sum(cell in MARKS for cell in filled) > len(filled)

    named = [n for n, name in enumerate(header) if name and not _SPLIT_FLAG.fullmatch(name)]
    return [index for index in named if index not in used.values() and of_marks(index)]


def tags_in_columns(
    file: Path, header: list[str], rows: Rows, used: dict[str, int], kind: str
) -> list[str]:
    """Gives each row's label from the tag columns. A single-label task needs one mark a row."""
    columns, labels = tag_columns(header, rows, used) if kind != "optional" else [], []
    if columns:
        say_once(
            f"Taking the labels of {file} from the columns:{listed(header[n] for n in columns)}"
        )
    for line, cells in rows:
        if odd := [n for n in columns if _cell(cells, n) not in MARKS]:
            raise InputError(f"{file}, line {line}: {header[odd[0]]} must be 0 or 1.")
        marked = [header[n].replace(";", ",") for n in columns if MARKS[_cell(cells, n)]]
        if len(marked) > 1 and kind != "tags":
            raise InputError(f"{file}, line {line} has several labels. Use --config=multi_label.")
        labels.append(";".join(marked))
    return labels


def tags_by_image(paths: list[str], labels: list[str]) -> list[str]:
    tags: dict[str, set[str]] = collections.defaultdict(set)
    for path, label in zip(paths, labels, strict=True):
        tags[path] |= set(map(tidy_label, label.split(";"))) - {""}
    return [";".join(sorted(tags[path])) for path in paths]


# The table that `predict --csv` writes, read back as labelled data.


_GUARD = re.compile(r"""(^|;)'(?=[\s"]*[-=+@])""")  # What kept a cell from running as a formula.


def plain_header(cell: str) -> str:
    """Gives a header in lower case, and without spaces or punctuation."""
    return re.sub(r"[\W_]", "", cell.lower())


def is_prediction(header: list[str]) -> bool:
    return "label1" in map(plain_header, header)


def as_typed(file: Path, header: list[str], rows: Rows) -> Rows:
    """Undoes what `predict --csv` added: the apostrophes, and the rows of unreadable images."""
    named = [dict(zip(map(plain_header, header), cells, strict=False)) for _, cells in rows]
    failed = [bool(row.get("error") and not row.get("label1")) for row in named]
    if any(failed):
        say_once(f"Leaving out the {sum(failed)} row(s) of {file} that have an error and no label.")
    return [
        (line, [_GUARD.sub(r"\1", cell) for cell in cells])
        for (line, cells), bad in zip(rows, failed, strict=True)
        if not bad
    ]
