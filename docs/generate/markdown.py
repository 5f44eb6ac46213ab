"""Writes Markdown that a git host and the site both show as it was meant."""

import re
from collections.abc import Iterable, Sequence

PROGRAM = "python main.py"


def code(text: str) -> str:
    """Marks text as code. Markdown's dialects differ on a pipe between backticks in a table."""
    if "|" in text or "`" in text:
        return f"<code>{_escaped(text)}</code>"
    return f"`{text}`"


def prose(text: str) -> str:
    """Returns text on one line, in which only `backticks` are markup. Flags become code too."""
    parts = re.split(r"(`[^`]+`|(?<![\w-])--[a-z](?:[\w.=-]*\w)?)", " ".join(text.split()))
    return "".join(
        code(part.strip("`")) if index % 2 else _escaped(part) for index, part in enumerate(parts)
    )


def _escaped(text: str) -> str:
    markup = r"[&<>|*\[\]\\$`~]|(?<![^\W_])_|_(?![^\W_])"  # An underscore within a word is plain.
    return re.sub(markup, lambda found: f"&#{ord(found[0])};", text)


def paragraphs(docstring: str) -> list[str]:
    """Returns a docstring's paragraphs, lists and commands as blocks of Markdown."""
    blocks = []
    for block in docstring.split("\n\n"):
        if block.startswith(PROGRAM):
            blocks.append(f"```bash\n{block}\n```")
        elif block.startswith("- "):
            items = re.split(r"^- ", block, flags=re.MULTILINE)[1:]
            blocks.append("\n".join(f"- {prose(item)}" for item in items))
        else:
            blocks.append(prose(block))
    return blocks


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
