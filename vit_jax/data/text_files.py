"""Users' text files are UTF-8, with or without a byte-order mark, with any line ending."""

from pathlib import Path

from vit_jax.messages import InputError

MAX_TABLE_BYTES = 2**28  # About five million rows.
MAX_CORPUS_BYTES = 2**30  # About seven million sentences.


def read_text(file: Path, limit: int, newline: str | None = None) -> str:
    try:
        if (size := file.stat().st_size) > limit:
            raise InputError(
                f"{file} has {size >> 20:,} MiB, and the limit is {limit >> 20:,}. Use part of it."
            )
        with open(file, encoding="utf-8-sig", newline=newline) as text:
            return text.read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{file}, line {line} is not UTF-8. Save the file as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error


def read_lines(file: Path, rules: int) -> list[str]:
    """Only a line feed ends a line, as for `wc -l`, unless the file has none.

    `str.splitlines` also splits at characters that occur inside sentences.
    """
    text = read_text(file, MAX_CORPUS_BYTES, "" if rules > 1 else None)
    text = text if "\n" in text else text.replace("\r", "\n")
    return text.removesuffix("\n").split("\n") if text else []
