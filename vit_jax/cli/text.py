"""Users' names and labels, made safe for a terminal or a spreadsheet."""

import unicodedata


def printable(text: str) -> str:
    """Control characters, and bytes of a file name that are no text, are shown as escapes."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") else c for c in text)


def cell(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
