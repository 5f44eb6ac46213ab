"""Which code made a run: a hash of each file, the commit and its diff, and the user's own files."""

import contextlib
import dataclasses
import functools
import subprocess
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.cache import cached_rows, digest
from vit_jax.files import write_whole
from vit_jax.own_code import PACKAGE, meaning_of

CODE_FOLDER = "code"
DIFF_FILE = "uncommitted.diff"
_NOT_TRAINING = tuple(
    f"vit_jax/{name}"
    for name in (
        "cli/",
        "viz/",
        "app/",
        "labelling/",
        "export/",
        "sweeps/",
        "inference/audit.py",
        "inference/evidence.py",
        "inference/search.py",
        "workdir/curves.py",
        "messages.py",
        "__",
    )
)
# Read on import, since the files may be edited while a run of the old ones goes on.
_SOURCES = {
    f"vit_jax/{file.relative_to(PACKAGE).as_posix()}": file.read_bytes()
    for file in sorted(PACKAGE.rglob("[!.]*.py"))
    if file.parent != PACKAGE / "configs"
}


@functools.cache
def _package_files() -> dict[str, str]:
    """Parsing the whole package takes a second, so only the files that are new are parsed."""
    sources = list(_SOURCES.values())
    ids = np.array([digest(source) for source in sources])
    key = digest("meanings", _SOURCES["vit_jax/own_code.py"])
    meanings = cached_rows(key, ids, lambda rows: [meaning_of(sources[row]) for row in rows])
    return dict(zip(_SOURCES, meanings.tolist(), strict=True))


def training_files(files: dict[str, str]) -> dict[str, str]:
    """Keeps the hashes of those files that can change a run's result."""
    return {name: x for name, x in files.items() if not name.startswith(_NOT_TRAINING)}


@dataclasses.dataclass(frozen=True)
class Code:
    own: dict[str, bytes]
    operations: str = ""  # The fingerprint of a module that was given as `module=`.

    @property
    def files(self) -> dict[str, str]:
        own = {name: meaning_of(source) for name, source in self.own.items()}
        return _package_files() | own | ({"module=": self.operations} if self.operations else {})

    @property
    def source(self) -> str:
        return digest(sorted(self.files.items()))[:16]

    def changed_since(self, before: dict[str, str]) -> list[str]:
        """Lists the files that differ. A user's file that is not in use now does not count."""
        now = self.files
        names = {*now, *(name for name in before if name.startswith("vit_jax/"))}
        renamed = set(before.values()) & {now[name] for name in self.own}
        return sorted(n for n in names if now.get(n) != before.get(n) and now.get(n) not in renamed)

    def write(self, folder: Path, *, with_diff: bool = True) -> dict[str, Any]:
        """Copies the files below `folder`, and returns an entry for the metadata's `code`."""
        commit, diff = _checkout()
        copies = self.own | ({DIFF_FILE: diff} if diff and with_diff else {})
        for name, content in copies.items():
            path = folder / CODE_FOLDER / self.source / name
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, content)
        entry = {"commit": commit, "uncommitted": bool(diff), "source": self.source}
        return entry | {"files": self.files}


def _checkout() -> tuple[str | None, bytes]:
    """Gives the git commit and the uncommitted diff. An installed package has neither."""

    def git(*words: str, check: bool = True) -> bytes:
        command = ["git", "--no-optional-locks", "-C", str(PACKAGE.parent), *words]
        return subprocess.run(command, capture_output=True, check=check, timeout=60).stdout

    diff = ("diff", "--no-color", "--no-ext-diff", "--src-prefix=a/", "--dst-prefix=b/")
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        git("ls-files", "--error-unmatch", "vit_jax/__init__.py")  # Not just inside a repository.
        changes = git(*diff, "HEAD", "--", ".")
        new = git("ls-files", "-z", "--others", "--exclude-standard", "vit_jax/*.py").decode()
        for name in filter(None, new.split("\0")):
            changes += git(*diff, "--no-index", "/dev/null", name, check=False)
        return git("rev-parse", "HEAD").decode().strip(), changes
    return None, b""
