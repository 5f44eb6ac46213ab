"""The table that `predict --csv` writes, read back as labelled data."""

import re
from pathlib import Path

from vit_jax.data.images.table_tags import Rows
from vit_jax.messages import say_once

_GUARD = re.compile(r"""(^|;)'(?=[\s"]*[-=+@])""")  # What kept a cell from running as a formula.


def plain_header(cell: str) -> str:
    """In lower case, and without spaces or punctuation."""
    return re.sub(r"[\W_]", "", cell.lower())


def is_prediction(header: list[str]) -> bool:
    return "label1" in map(plain_header, header)


def as_typed(file: Path, header: list[str], rows: Rows) -> Rows:
    """Without the guards, and without the pictures that could not be read."""
    named = [dict(zip(map(plain_header, header), cells, strict=False)) for _, cells in rows]
    failed = [bool(row.get("error") and not row.get("label1")) for row in named]
    if any(failed):
        say_once(f"Leaving out the {sum(failed)} row(s) of {file} that have an error and no label.")
    return [
        (line, [_GUARD.sub(r"\1", cell) for cell in cells])
        for (line, cells), bad in zip(rows, failed, strict=True)
        if not bad
    ]
