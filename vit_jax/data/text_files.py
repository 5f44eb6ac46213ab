"""Users' text files are UTF-8, with or without a byte-order mark, with any line ending."""

from pathlib import Path

from vit_jax.messages import InputError


def read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{file}, line {line} is not UTF-8. Save the file as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error


def split_lines(text: str) -> list[str]:
    """At newlines only. `str.splitlines` also splits at characters that occur inside sentences."""
    return text.removesuffix("\n").split("\n") if text else []
