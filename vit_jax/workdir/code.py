"""Which code made a run: a hash of each file, the commit and its diff, and the user's own files."""

import contextlib
import dataclasses
import functools
import inspect
import re
import subprocess
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax import own_code
from vit_jax.cache import cached_rows, digest
from vit_jax.files import write_whole
from vit_jax.own_code import PACKAGE, meaning_of

CODE_FOLDER = "code"
DIFF_FILE = "uncommitted.diff"

# Each file's hash, by the file's name. Code is identified by the hashes alone, so that a file may
# move. The names are for telling the user what has changed.
Hashes = dict[str, str]

# An import from the package says where a file lies, and so changes when that file moves.
_PACKAGE_IMPORT = re.compile(rb"^( *)from vit_jax[\w.]* import (\([^)]*\)|.*)", re.MULTILINE)
# The sources are read on import, since they may be edited while a run of the old ones goes on.
_SOURCES = {
    f"vit_jax/{file.relative_to(PACKAGE).as_posix()}": file.read_bytes()
    for file in sorted(PACKAGE.rglob("[!.]*.py"))
    if file.parent not in (PACKAGE / "configs", PACKAGE / "lessons")  # Only a wheel has these.
}


@functools.cache
def _package_files() -> Hashes:
    return package_hashes(_SOURCES)


def package_hashes(sources: dict[str, bytes]) -> Hashes:
    """Hashes each file that holds code, without its comments and its imports from the package."""
    texts = [_PACKAGE_IMPORT.sub(_without_location, source) for source in sources.values()]
    # Parsing the whole package takes a second, so only the files that are new are parsed.
    hashes = cached_rows(
        digest("meanings", inspect.getsource(own_code)),
        np.array([digest(text) for text in texts]),
        lambda rows: [meaning_of(texts[row]) for row in rows],
    )
    no_code = meaning_of(b"")
    return {name: x for name, x in zip(sources, hashes.tolist(), strict=True) if x != no_code}


def _without_location(statement: re.Match[bytes]) -> bytes:
    """Turns an import into `...`, which has no meaning. An import that renames something stays."""
    indent, names = statement.groups()
    return indent + (b"from vit_jax import " + names if b" as " in names else b"...")


def missing_from(others: Hashes, files: Hashes) -> set[str]:
    """Returns the names of the files whose content none of the others has."""
    known = set(others.values())
    return {name for name, x in files.items() if x not in known}


@dataclasses.dataclass(frozen=True)
class Code:
    """The package's code as this process imported it, together with the user's own."""

    own: dict[str, bytes]  # The user's files, by name.
    operations: str = ""  # The fingerprint of a module that was given as `module=`.

    @property
    def files(self) -> Hashes:
        files = _package_files() | {name: meaning_of(source) for name, source in self.own.items()}
        if self.operations:
            files["module="] = self.operations
        return files

    @property
    def source(self) -> str:
        """One hash of all the files, which names their folder in a workdir."""
        return digest(sorted(self.files.items()))[:16]

    def changed_since(self, before: Hashes) -> list[str]:
        """Lists the files that differ. A user's file that is not in use now does not count."""
        now = self.files
        removed = {name for name in missing_from(now, before) if name.startswith("vit_jax/")}
        return sorted(missing_from(before, now) | removed)

    def write(self, folder: Path, *, with_diff: bool = True) -> dict[str, Any]:
        """Copies the files below `folder`, and returns an entry for the metadata's `code`."""
        commit, diff = _checkout()
        copies = dict(self.own)
        if diff and with_diff:
            copies[DIFF_FILE] = diff
        for name, content in copies.items():
            path = folder / CODE_FOLDER / self.source / name
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, content)
        entry = {"commit": commit, "uncommitted": bool(diff), "source": self.source}
        return entry | {"files": self.files}


def _checkout() -> tuple[str | None, bytes]:
    """Returns the git commit and the uncommitted diff. An installed package has neither."""

    def git(*words: str, check: bool = True) -> bytes:
        command = ["git", "--no-optional-locks", "-C", str(PACKAGE.parent), *words]
        return subprocess.run(command, capture_output=True, check=check, timeout=60).stdout

    diff = ("diff", "--no-color", "--no-ext-diff", "--src-prefix=a/", "--dst-prefix=b/")
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        # This fails for a package that is merely installed inside some other repository.
        git("ls-files", "--error-unmatch", "vit_jax/__init__.py")
        changes = git(*diff, "HEAD", "--", ".")
        new = git("ls-files", "-z", "--others", "--exclude-standard", "vit_jax/*.py").decode()
        for name in filter(None, new.split("\0")):
            changes += git(*diff, "--no-index", "/dev/null", name, check=False)
        return git("rev-parse", "HEAD").decode().strip(), changes
    return None, b""
