"""A source's list of classes, such as its `classes.txt`.

A line has a class's name, and perhaps its number and its colour, as in `3 road 128,64,128`. Without
numbers, the lines count from 0. The file may also be a table, with a title and a header.
"""

import csv
import re
from pathlib import Path
from typing import NamedTuple

from vit_jax.datasets.sources.names import plain, tidy_label
from vit_jax.messages import InputError
from vit_jax.text_files import read_lines

CLASS_LISTS = ("classes.txt", "classes.csv", "class_dict.csv", "labelmap.txt", "label_colors.txt")
MAX_TITLE_LINES = 5

# What each header stands for, in lower case and without punctuation. The first that fits is taken.
_HEADERS = {
    "r": "r|red",
    "g": "g|green",
    "b": "b|blue",
    "colour": "(hex|rgb)?colou?r(hex|rgb)?|rgb|hex",
    "number": "(class|label|category|pixel|train)?(id|idx|index|number|no|nr|value)",
    "name": "(class|label|category|display)?names?",
    "class": "class(es)?|labels?|category|categories",  # A name, or a number beside a name.
}
_NUMBER = r"\d+(?:[.]\d+)?(?:[eE]\+?\d+)?"  # A spreadsheet may write 128 as 128.0 or 1.28E+02.
_GAP = r'[\s,;"]+'
_COLOUR = (
    rf"(?:#([0-9a-fA-F]{{6}})|(?<![\w.])({_NUMBER}){_GAP}({_NUMBER}){_GAP}({_NUMBER}))(?![\w.])"
)
# A line such as "Classes of the survey" or "Defects:" is a title, even above plain names.
_TITLE = re.compile(r"(?i)\b(classes|labels|categories|legend|(class|label) (list|names))\b|:$")
_PUNCTUATION = ' \t,;:="'


class ListedClass(NamedTuple):
    line: int
    name: str
    number: int | None = None
    colour: int | None = None  # As 0xRRGGBB.


def class_list_of(source: Path) -> Path | None:
    """Finds the list of classes at the top of a folder, or beside a file."""
    top = source if source.is_dir() else source.parent
    files = [top / name for name in CLASS_LISTS]
    return next((file for file in files if file.is_file() and file != source), None)


def read_class_list(file: Path) -> dict[int, ListedClass]:
    """Returns the classes by their numbers, in rising order."""
    lines = {
        number: line.strip()
        for number, line in enumerate(read_lines(file), start=1)
        if not re.fullmatch(r'#(\s.*)?|"?sep=.?"?[,;]*', line.strip(), re.IGNORECASE)
    }
    classes = _below_header(file, lines)
    if classes is None:
        classes = _without_header(file, lines)
    while classes and not classes[-1].name:
        classes.pop()
    has_numbers = any(entry.number is not None for entry in classes)
    has_colours = any(entry.colour is not None for entry in classes)
    if has_numbers or has_colours:
        # Only where nothing else says what a line stands for does a blank one take a place.
        classes = [x for x in classes if x != ListedClass(x.line, "")]

    found: dict[int, ListedClass] = {}
    for place, entry in enumerate(classes):
        where = f"{file}, line {entry.line}"
        if not entry.name:
            raise InputError(f"{where} is empty. Each line names a class. Remove any title.")
        if entry.colour is None and has_colours:
            raise InputError(
                f"{where}: this line has no colour, and other lines do. Give all lines a colour, "
                "as in road 128,64,128, or none. If the line is not a class, remove it."
            )
        if entry.number is None and has_numbers:
            raise InputError(
                f"{where}: only some lines have a number. Give all lines a number, as in 3 road, "
                "or none."
            )
        number = place if entry.number is None else entry.number
        if found.setdefault(number, entry) is not entry:
            raise InputError(f"{where} repeats the number {number}. Give each class its own.")
    return dict(sorted(found.items()))


def _below_header(file: Path, lines: dict[int, str]) -> list[ListedClass] | None:
    """Reads the rows below a header such as `id,name`. Returns None if there is no header."""
    # A title may look like a header too, so the last line that does is taken.
    starts = [x for x in list(lines)[:MAX_TITLE_LINES] if _is_header(lines[x], lines.get(x - 1))]
    if not starts:
        return None
    start = min(x for x in starts if lines[x] == lines[starts[-1]])  # A header may be repeated.
    separator = _separator(lines[start])
    header = _cells(lines[start], separator)
    below = {number: text for number, text in lines.items() if number > start}
    if len(header) == 1:
        return _without_header(file, below)
    roles = list(map(_role, header))
    if "name" not in roles:
        roles[max(n for n, role in enumerate(roles) if role == "class")] = "name"
    rows = {number: _cells(text, separator) for number, text in below.items()}
    return _rows(file, header, roles, rows)


def _is_header(line: str, line_above: str | None) -> bool:
    cells = _cells(line, _separator(line))
    roles = set(map(_role, cells))
    has_values = any(re.fullmatch(_NUMBER, x) or _name_and_colour(x)[1] is not None for x in cells)
    if has_values or not roles & {"name", "class"}:
        return False
    # A lone word such as "label" is a class, unless it comes first or below a title.
    is_below_title = not line_above or bool(re.search(r"(?i)class|label|categor|\d{4}", line_above))
    return len(cells) > 1 or is_below_title


def _separator(line: str) -> str:
    return max(",;\t", key=line.count)


def _cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return list(map(tidy_label, cells))


def _role(header: str) -> str:
    return next((role for role, x in _HEADERS.items() if re.fullmatch(x, plain(header))), "")


def _rows(
    file: Path, header: list[str], roles: list[str], rows: dict[int, list[str]]
) -> list[ListedClass]:
    if sum(role in ("number", "class") for role in roles) > 1 and roles.count("number") != 1:
        raise InputError(f"{file} has several columns that may number the classes. Keep one.")
    classes = []
    for line, cells in rows.items():
        if cells == header:
            continue
        if any(cells[len(header) :]):
            raise InputError(
                f"{file}, line {line} has more cells than the header. Put quotes around a cell "
                "that contains the separator."
            )
        row = dict(reversed(list(zip(roles, cells, strict=False))))  # A role's first column counts.
        levels = " ".join(row.get(role, "").replace(",", ".") for role in "rgb")
        colour = _name_and_colour(row.get("colour") or levels.strip())[1]
        number = _whole(row.get("number", row.get("class", "")).replace(",", "."))
        classes.append(ListedClass(line, row.get("name", ""), number, colour))
    return classes


def _without_header(file: Path, lines: dict[int, str]) -> list[ListedClass]:
    """Reads plain lines. A title may stand above them."""
    classes = []
    for line, text in lines.items():
        name, colour = _name_and_colour(text)
        classes.append(ListedClass(line, name, None, colour))
    filled = [entry for entry in classes if entry.name]
    if not filled:
        return classes
    first = filled[0]
    # A title is set apart by a blank line, and a header in other words has several cells.
    is_set_apart = not lines.get(first.line + 1, "x").strip(_PUNCTUATION)
    has_cells = bool(re.search(r"[,;\t]", lines[first.line]))
    may_be_title = (is_set_apart or has_cells) and first.colour is None and len(filled) > 2

    if numbered := _with_numbers(filled):
        return numbered
    if numbered := _with_numbers(filled[1:]):
        if may_be_title or min(entry.number or 0 for entry in numbered) == 0:
            return numbered
        raise InputError(f"{file}, line {first.line} has no number. Give it one, or remove it.")
    if may_be_title and all(entry.colour is not None for entry in filled[1:]):
        classes.remove(first)
    elif first.colour is None and _TITLE.search(first.name) and len(filled) > 2:
        classes = classes[classes.index(filled[1]) :]
    return [entry._replace(name=_unquoted(entry.name)) for entry in classes]


def _with_numbers(classes: list[ListedClass]) -> list[ListedClass] | None:
    """Takes a number from the start or the end of each name, if every line has one of its own."""
    starts = rf'"?(?P<number>{_NUMBER})"?(?P<gap>\s*[,;:=\t]|[.)]\s|\s+-\s|\s)\s*(?P<name>.+)'
    ends = rf'(?P<name>.+?)(?P<gap>\s*[,;:=\t]|\s)\s*"?(?P<number>{_NUMBER})"?'
    for pattern in (starts, ends):
        matches = [re.fullmatch(pattern, entry.name) for entry in classes]
        found = [match for match in matches if match]
        numbers = [_whole(match["number"]) for match in found]
        if len(found) < max(len(classes), 2) or None in numbers:
            continue
        names = [_unquoted(match["name"]) for match in found]
        # After only a space, a number may be part of a name, as in "grade 1" or "50 mph".
        may_be_names = any(match["gap"] == " " for match in found)
        are_counted = bool({0, 1} & set(numbers)) and len(set(numbers)) == len(numbers)
        # Masks may give one class two values, such as 1 and 255.
        names_differ = len(set(names)) > 0.9 * len(names) or 255 in numbers
        if may_be_names and not (are_counted and names_differ):
            continue
        rows = zip(classes, names, numbers, strict=True)
        return [entry._replace(name=name, number=number) for entry, name, number in rows]
    return None


def _name_and_colour(line: str) -> tuple[str, int | None]:
    """Takes a colour, such as 128,64,0 or #804000, from the end or the start of a line."""
    found = re.search(rf"{_COLOUR}(?=\W*$)", line) or re.match(rf"\W*?{_COLOUR}", line)
    if not found:
        return line.strip(",;") if tidy_label(line) else "", None
    if found[1]:
        colour = int(found[1], 16)
    else:
        levels = [level for level in map(_whole, found.groups()[1:]) if level is not None]
        if len(levels) < 3 or max(levels) > 255:
            return line, None
        colour = int.from_bytes(bytes(levels))
    rest = re.sub(r"\(\s*\)|\[\s*\]", "", line[: found.start()] + line[found.end() :])
    return rest.strip(_PUNCTUATION), colour


def _whole(text: str) -> int | None:
    is_whole = re.fullmatch(f"-?{_NUMBER}", text) and float(text).is_integer()
    return int(float(text)) if is_whole else None


def _unquoted(name: str) -> str:
    return tidy_label(name.strip(' \t,;"'))
