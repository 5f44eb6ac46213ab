"""Finds and reads a table's labels: one column of text, or a column of 0 and 1 for each class."""

import ast
import json
import re
from typing import Any

from vit_jax.datasets.sources.cells import IDS, PATHS, Table, marks_of, mostly_marks
from vit_jax.datasets.sources.class_list import class_list_of, read_class_list
from vit_jax.datasets.sources.labels import (
    ClassNames,
    Parts,
    is_multi_hot,
    label_texts,
    labels_are_masks,
    numbered,
    parts_of,
    split_tags,
    whole_number,
    without_unlabelled_splits,
)
from vit_jax.datasets.sources.names import MISSING_LABEL, plain
from vit_jax.datasets.sources.options import NONE, TableOptions
from vit_jax.messages import InputError, listed, say_once

# Well-known headers, as `plain` gives them.
LABELS = (
    *("label", "class", "classname", "category", "labels", "target", "tags", "label1"),
    *("labelname", "findinglabels", "choice", "cls"),
)
MASKS = ("mask", "maskpath", "maskfile", "label")
_NEVER_TAGS = ("", "note", "notes", "comment", "comments", "annotator", "confidence", "error")
FEW_ROWS = 10  # In fewer rows, it says little that a column's values all differ, or are all alike.


def read_labels(
    table: Table, kind: str, options: TableOptions, used: set[int], splits: list[str]
) -> tuple[list[str | None], str, list[str]]:
    """Returns each row's label, the labels' header, and the names that numbers were given.

    `used` are the columns that hold something else.
    """
    columns = given_label_columns(table, options)
    if kind == "masks":
        columns = columns or table.known(MASKS)
        if not columns:
            raise table.unclear("has no column of masks", "label_column")
        return list(table.columns[columns[0]]), table.header[columns[0]], []
    if not options.label_column:
        columns = _label_columns(table, kind, used)
    if len(columns) != 1 or (kind == "tags" and _is_one_tag(table, columns[0])):
        marked = _marked(table, columns, kind, options.minus_one)
        return without_unlabelled_splits(marked, splits), "", []

    (column,) = columns
    header = table.header[column]
    if table.holds_images(column):
        raise labels_are_masks(table.file)
    labels = _parts(table, column, kind, options.tag_separator)
    class_names = _class_names(table, header, labels)
    texts = label_texts(labels, splits, class_names, kind, options.minus_one, table.file)
    if kind == "tags" or options.tag_separator:
        present = _present(table, used | {column})
        texts = [text if keep else "" for text, keep in zip(texts, present, strict=True)]
    distinct = {id(names): names for names in class_names}.values()
    return texts, header, [name for names in distinct for name in names.values()]


# Which columns hold the labels.


def given_label_columns(table: Table, options: TableOptions) -> list[int]:
    """Returns the columns that `data.label_column` names."""
    if options.label_column in ("", NONE):
        return []
    is_one_header = options.label_column in table.header
    names = [options.label_column] if is_one_header else options.label_column.split(",")
    return [table.named(name.strip(), "label_column") for name in names]


def known_label_columns(table: Table) -> list[int]:
    """Returns the columns whose headers, or whose files, say that they hold labels."""
    if table.usual_label in table.header and table.usual_label:
        return [table.header.index(table.usual_label)]
    known = sorted({*table.known(LABELS), *map(table.header.index, table.class_names)})
    if table.known(("labels",)):  # `predict --csv` for tags also has the likeliest, as `label_1`.
        known = [n for n in known if n not in table.known(("label1",))]
    if len(known) > 1 and _are_same_classes(table, known):  # Such as `label` and `label_name`.
        return [min(known, key=lambda n: plain(table.header[n]) != "label")]
    return known


def _are_same_classes(table: Table, columns: list[int]) -> bool:
    """Says whether columns give one division into classes under different names."""
    cells = [table.columns[n] for n in columns]
    if all(map(mostly_marks, cells)):
        return False
    combinations = len(set(zip(*cells, strict=True)))
    return 1 < combinations < len(table) and all(len(set(x)) == combinations for x in cells)


def _label_columns(table: Table, kind: str, used: set[int]) -> list[int]:
    known = known_label_columns(table)
    if table.usual_label and table.usual_label in table.header:
        return known
    spare = {*used, *table.known(PATHS + IDS + _NEVER_TAGS)}
    others = [n for n, cells in enumerate(table.columns) if n not in spare and any(cells)]
    images = [n for n in others if n not in known and table.holds_images(n)]
    others = [n for n in others if n in known or not (n in images or _is_free_text(table, n))]
    marked = [n for n in others if mostly_marks(table.columns[n])]
    if len(marked) > 1:  # Beside columns of tags, one that never repeats a value is something else.
        others = [n for n in others if n in (*marked, *known) or _repeats(table, n)]
    if marked and marked == others and {*known} <= {*marked} and _are_marks(table, marked, kind):
        return marked

    if len(known) == 1 and known[0] not in marked:
        known += [n for n in others if n != known[0] and _may_correct(table, n, known[0])]
    may_be_one_of_the_tags = kind == "tags" and len(marked) > 1 and {*known} <= {*marked}
    if len(known) == 1 and not may_be_one_of_the_tags:
        return known
    if not known and (len(others) == 1 or (not others and kind == "optional")):
        return others  # As in id,breed.
    if images and not others:
        raise labels_are_masks(table.file)
    problem = "has several columns that may hold the labels" if others else "has no labels"
    problem += f" (the key may also be {NONE})" if kind == "optional" else ""
    likely = known[:1] if len(known) > 1 else marked or others[:1]
    raise table.unclear(problem, "label_column", _headers(table, likely) or "NAME")


def _headers(table: Table, columns: list[int]) -> str:
    return ",".join(table.header[n] for n in columns)


def _repeats(table: Table, column: int) -> bool:
    return len(set(table.columns[column])) < len(table)


def _is_free_text(table: Table, column: int) -> bool:
    """Says whether a column is words that never repeat, such as captions or addresses."""
    cells = list(filter(None, table.columns[column]))
    if len(cells) < FEW_ROWS or len(set(cells)) < len(cells):
        return False
    return not any(re.fullmatch(r"[-+\d.,;eE\s]+|\[.*\]|.*[;|].*", x) for x in cells[:FEW_ROWS])


def _are_marks(table: Table, marked: list[int], kind: str) -> bool:
    """Says whether columns of 0 and 1 each stand for a class, or refuses if that is unclear."""
    known = known_label_columns(table)
    if len(marked) > 1 and known and kind != "tags":
        rows = zip(*(marks_of(table.columns[n]) for n in marked), strict=True)
        if all(row.count(1) == 1 for row in rows):
            problem = f"has a column {table.header[known[0]]} that may be the label, or one class"
            raise table.unclear(problem, "label_column", table.header[known[0]])
        return False
    always = [n for n in marked if set(marks_of(table.columns[n])) == {1}]
    if always and len(table) >= FEW_ROWS and len(marked) > len(known):
        problem = f"has a column {table.header[always[0]]} that says yes in every row"
        rest = [n for n in marked if n not in always]
        raise table.unclear(problem, "label_column", _headers(table, rest))
    return True


def _may_correct(table: Table, column: int, labels: int) -> bool:
    """Says whether a column holds labels too. `predict --csv`'s further guesses do not count."""
    if table.known(("probability1",)) and re.fullmatch(r"label\d+", plain(table.header[column])):
        return False
    if table.columns[column] == table.columns[labels]:
        return False
    cells = set(table.columns[column]) - {""}
    names = set(table.columns[labels])
    return not all(map(str.isdecimal, cells)) and 2 * len(cells & names) > len(cells)


# A column of 0 and 1 for each class.


def _is_one_tag(table: Table, column: int) -> bool:
    """Says whether a lone column is a yes or no for the tag that its header names."""
    has_class_names = table.header[column] in table.class_names
    return not has_class_names and None not in marks_of(table.columns[column])


def _marked(table: Table, columns: list[int], kind: str, minus_one: str) -> list[str]:
    """Returns each row's label from columns of 0 and 1. A blank means no."""
    names = [table.header[n].replace(";", ",") for n in columns]
    marks = [marks_of(table.columns[n]) for n in columns]
    for name, cells in zip(names, marks, strict=True):
        if None in cells:
            problem = f"has neither 0 nor 1 for {name} on {table.place(cells.index(None))}"
            raise table.unclear(problem, "label_column", ",".join(x for x in names if x != name))
    values = {mark for cells in marks for mark in cells}
    if {0, -1} <= values and not minus_one:  # Beside only 1, -1 can mean nothing but no.
        problem = "has -1 beside 0 or blanks, which may mean yes or no"
        raise table.unclear(problem, "minus_one", "no")
    if columns:
        say_once(f"Taking the labels of {table.file} from the columns:{listed(names)}")
    yes = (1, -1) if minus_one == "yes" else (1,)
    labels = []
    for row in range(len(table)):
        tags = [name for name, cells in zip(names, marks, strict=True) if cells[row] in yes]
        if len(tags) > 1 and kind == "required":
            raise InputError(f"{table.where(row)} has several labels. Use --config=multi_label.")
        labels.append(";".join(tags))
    return labels


# One column of text, numbers or lists.


def _parts(table: Table, column: int, kind: str, separator: str) -> list[Parts]:
    """Splits each cell into its tags or its numbers."""
    cells = table.columns[column]
    lists = {cell: found for cell in set(cells) if (found := _as_list(cell)) is not None}
    texts = set(cells) - lists.keys()
    if kind == "tags" and not separator:
        separator = _tag_separator(table, texts, has_lists=bool(lists))
    values = lists | {text: split_tags(text, separator) for text in texts}
    parts = {cell: parts_of(value, table.file) for cell, value in values.items()}
    for cell in lists:  # A semicolon would later split a list's item in two.
        parts[cell] = tuple(part.replace(";", ",") for part in parts[cell] or ())

    if "" in parts:
        # A blank means "no tags", unless the column has another way to say so.
        filled = [found for cell, found in parts.items() if cell]
        is_unlabelled = kind != "tags" or () in filled or is_multi_hot(filled)
        parts[""] = None if is_unlabelled else ()
    return [parts[cell] for cell in cells]


def _as_list(cell: str) -> list[Any] | None:
    """Reads a list as JSON, Python or NumPy prints it, or Label Studio's {"choices": [...]}."""
    if not cell.startswith(("[", "{")):
        return None
    item = r"""'[^',]*'|-?\d[\d.e+-]*|True|False"""
    if re.fullmatch(rf"\[\s*(?:{item})(?:\s+(?:{item}))+\s*\]", cell):  # NumPy has no commas.
        cell = f"[{','.join(re.findall(item, cell))}]"
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(cell)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        value = value.get("choices") if isinstance(value, dict) else value
        return list(value) if isinstance(value, list | set) else None
    return cell[1:-1].split(",") if re.fullmatch(r"\[.*,.*\]", cell) else None


def _tag_separator(table: Table, texts: set[str], has_lists: bool) -> str:
    """Returns ";" or "|". A space or a comma may be part of a name, and so must be asked about."""
    found = [mark for mark in ";|" if any(mark in text for text in texts)]
    if len(found) == 1:
        return found[0]
    tags_are_apart = has_lists or _repeats(table, table.path)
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
    names = table.columns[table.path]
    keep = [True] * len(table)
    for column in set(range(len(table.header))) - used - {*table.known(("annotator",))}:
        cells = table.columns[column]
        marks = marks_of(cells)
        if column in table.known(("confidence",)):
            keep = [not x or mark not in (0, -1) for x, mark in zip(cells, marks, strict=True)]
            continue
        differs_within_an_image = len(set(zip(names, marks, strict=True))) > len(set(names))
        if None not in marks and all(cells) and differs_within_an_image:
            raise InputError(
                f"{table.file}: the column {table.header[column]} may say whether a row's tag is "
                "present. If so, name it Confidence. If not, remove it."
            )
    return keep


def _class_names(table: Table, header: str, labels: list[Parts]) -> list[ClassNames]:
    """Returns, for each row, what its numbers stand for: by its own file, or by `classes.txt`."""
    declared = table.class_names.get(header, [{}] * len(table))
    parts = {part for each in set(labels) for part in each or ()}
    are_numbers = bool(parts) and (None not in map(whole_number, parts) or is_multi_hot(labels))
    file = class_list_of(table.file)
    if not file or not are_numbers or all(declared):
        return declared
    names = numbered({number: entry.name for number, entry in read_class_list(file).items()})
    is_class_column = re.search("label|class|cls|categor|target|tag", header, re.IGNORECASE)
    if not is_class_column and not set(map(whole_number, parts)) <= {*names, -1, None}:
        return declared  # The list is for another column than this one, which may hold ages.
    if parts <= set(names.values()) and not is_multi_hot(labels):  # The names are numbers too.
        by_number = [names.get(int(float(part))) for part in parts]
        if None in by_number:
            return declared
        if by_number != list(parts):
            raise InputError(
                f"The labels of {table.file} may be the names in {file}, or their line numbers. "
                "If they are the names, remove that file. If not, write names such as `class 7`."
            )
    return [own or names for own in declared]
