"""The file that a command's --out names. A command replaces only its own earlier output."""

import dataclasses
import io
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from vit_jax.files import local_path, write_whole
from vit_jax.messages import InputError, cannot_write
from vit_jax.outputs import output_mark, require_replaceable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PAGE = ("html", "htm")
FIGURE = ("png", "jpg", "svg", "pdf")


@dataclasses.dataclass(frozen=True)
class Output:
    """Each method puts the command's mark in the format's own metadata."""

    path: Path
    command: str

    @classmethod
    def checked(cls, out: str, command: str, suffixes: tuple[str, ...]) -> Self:
        """Refuses a bad --out before the command has done any work."""
        output = cls(local_path(out, "--out"), command)
        if output.suffix not in suffixes:
            raise InputError(f"--out={out} must end in .{' or .'.join(suffixes)}.")
        require_replaceable(output.path, command)
        return output

    @property
    def suffix(self) -> str:
        return self.path.suffix.lower().removeprefix(".")

    def write_page(self, html: str) -> None:
        marked = f"{html}\n<!-- {output_mark(self.command)} -->\n"
        self._write(marked.encode(errors="backslashreplace"))

    def write_figure(self, figure: "Figure") -> None:
        mark = output_mark(self.command)
        options: dict[str, Any] = {"metadata": {"Creator": mark}}
        if self.suffix == "jpg":  # Matplotlib writes no metadata in a JPEG, but Pillow does.
            options = {"pil_kwargs": {"comment": mark}}
        file = io.BytesIO()
        figure.savefig(file, format=self.suffix, **options)
        self._write(file.getvalue())

    def write_arrays(self, **arrays: Any) -> None:
        file = io.BytesIO()
        np.savez(file, **arrays)
        with zipfile.ZipFile(file, "a") as archive:
            archive.comment = output_mark(self.command).encode()
        self._write(file.getvalue())

    def _write(self, content: bytes) -> None:
        require_replaceable(self.path, self.command)  # A file may have appeared during the work.
        write_file(self.path, content)


def write_file(path: Path, content: bytes) -> None:
    """Writes a file at or below --out, and makes its folder."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, content)
    except OSError as error:
        raise cannot_write(path, error, "--out") from error
