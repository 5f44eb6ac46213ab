"""The user's own files, named as `FILE.py:Name`. They run only when the user names them."""

import ast
import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vit_jax.cache import digest
from vit_jax.messages import InputError, RunError

if TYPE_CHECKING:
    from vit_jax.own_imports import Script

PACKAGE = Path(__file__).resolve().parent
_PACKAGES = ("vit_jax", "flax", "abc", "builtins")

_scripts: dict[Path, "Script"] = {}  # The latest version of each file that was named.
_found: dict[Any, tuple["Script", str]] = {}  # Each class or function's file, and its name there.


def is_reference(value: object) -> bool:
    """Says whether a value has the form `FILE.py:Name`."""
    return isinstance(value, str) and bool(re.fullmatch(r"(?s).+\.py:\w+", value))


def find(reference: str, *, any_value: bool = False) -> Any:
    """Runs the file of a `FILE.py:Name`, and returns its class or function of that name."""
    file, _, name = reference.rpartition(":")
    script = run_file(Path(file).expanduser().resolve())
    names = vars(script.module)
    if any_value and name in names:
        return names[name]
    if not callable(names.get(name)):
        raise script.lacks(file, name, any_value=any_value)
    _found[names[name]] = (script, name)
    return names[name]


def name_of(thing: Any) -> str | None:
    """Returns a user's class as `FILE.py:Name`, with no folder, so that a model can be moved."""
    if thing not in _found:
        return None
    script, name = _found[thing]
    return f"{script.path.name}:{name}"


def files_behind(things: Iterable[Any]) -> dict[str, bytes]:
    """Returns the user's files that these classes and functions come from or import, by name."""
    files: dict[Path, bytes] = {}
    for thing in things:
        if thing in _found:
            script, _ = _found[thing]
            files |= script.sources
        elif not is_packaged(thing):
            from vit_jax.own_imports import sources_of

            files |= sources_of(thing)
    named: dict[str, bytes] = {}
    for path, source in files.items():
        # The name includes the file's package, and as many folders as set the file apart.
        start = next(folder for folder in path.parents if not (folder / "__init__.py").is_file())
        names = (path.relative_to(folder).as_posix() for folder in (start, *start.parents))
        named[next(name for name in names if name not in named)] = source
    return named


def is_packaged(thing: Any) -> bool:
    """Says whether a function, or a class with all its parents, is ours, Flax's or Python's."""
    homes = [getattr(part, "__module__", "builtins") for part in getattr(thing, "__mro__", [thing])]
    return all(str(home).partition(".")[0] in _PACKAGES for home in homes)


def meaning_of(source: bytes) -> str:
    """Hashes Python source, ignoring its comments, docstrings and formatting."""

    def plain(node: Any) -> Any:
        if isinstance(node, list):
            return [plain(each) for each in node if not _is_docstring(each)]
        if not isinstance(node, ast.AST):
            return node
        fields = ((name, x) for name, x in ast.iter_fields(node) if x is not None and x != [])
        return type(node).__name__, [(name, kept) for name, x in fields if (kept := plain(x)) != []]

    try:
        return digest(plain(ast.parse(source)))[:16]
    except (SyntaxError, ValueError):  # Running the file will report it.
        return digest(source)[:16]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


@contextlib.contextmanager
def blamed() -> Iterator[None]:
    """Turns an error that came through a user's file into an `InputError` that shows their line."""
    try:
        yield
    except (InputError, RunError, MemoryError):
        raise
    except Exception as error:
        from vit_jax.own_imports import error_with_users_line

        if explained := error_with_users_line(error, _scripts.values()):
            raise explained from error
        raise


def run_file(path: Path) -> "Script":
    """Runs the file once for each version of it and of the user's files that it imports."""
    from vit_jax.own_imports import Script

    if path not in _scripts or not _scripts[path].is_current():
        _scripts[path] = Script(path)
        with blamed():
            _scripts[path].run()
    return _scripts[path]
