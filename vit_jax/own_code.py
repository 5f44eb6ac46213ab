"""The user's own files, named as `FILE.py:Name`. They run only when the user names them."""

import contextlib
import difflib
import inspect
import linecache
import re
import sys
import sysconfig
import traceback
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from vit_jax.cache import digest
from vit_jax.messages import InputError, RunError

PACKAGE = Path(__file__).resolve().parent

# Parsing the whole package would add a second to every start. Strings are matched to be kept.
_STRING = rb"""(?P<quote>\"{3}|'{3}|["'])(?:\\.|[^\\])*?(?P=quote)"""
_REMARKS = re.compile(rb"(?P<text>" + _STRING + rb")|#[^\n]*", re.S)
_DOCSTRINGS = re.compile(rb'(\A|:[ \t]*\n)\s*"""(?:(?!""").)*"""(?=[ \t]*(?:\n|\Z))', re.S)

_modules: dict[Path, tuple[bytes, types.ModuleType]] = {}
_files: dict[Path, dict[Path, bytes]] = {}  # Each file and the neighbours that it imports, as run.
_found: dict[Any, tuple[Path, str]] = {}


def is_reference(value: object) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"(?s).+\.py:\w+", value))


def find(reference: str) -> Any:
    file, _, name = reference.rpartition(":")
    path = Path(file).expanduser().resolve()
    names = vars(_run(path))
    if not callable(names.get(name)):
        own = [n for n, x in names.items() if getattr(x, "__module__", "") == names["__name__"]]
        close = difflib.get_close_matches(name, own) or own
        hint = f" It has {', '.join(close)}." if close else ""
        raise InputError(f"{file} defines no class or function {name}.{hint}")
    _found[names[name]] = path, name
    return names[name]


def find_among(files: Iterable[str | Path], stored: str, model: object, hashes: set[str]) -> Any:
    """What a stored `FILE.py:Name` stands for, in the files given. They may have been renamed."""
    file, _, name = stored.rpartition(":")

    def doubt(path: Path) -> tuple[bool, bool]:
        return not path.is_file() or meaning_of(path.read_bytes()) not in hashes, path.name != file

    paths = sorted((Path(each).expanduser().resolve() for each in files), key=doubt)
    for path in paths:
        if path.name == file or hasattr(_run(path), name):
            return find(f"{path}:{name}")
    copies = sorted(Path(str(model)).glob(f"code/*/{file}"), key=lambda copy: copy.stat().st_mtime)
    raise InputError(
        f"{model} needs {name} from {file}, and loading never runs stored code unasked. Give that "
        f"file with --code={file} (from Python, code=)."
        + (f" If you trust it, there is a copy in {copies[-1]}." if copies else "")
    )


def name_of(thing: Any) -> str | None:
    """What is stored in place of a class: no folder, since a model may move to another machine."""
    return f"{_found[thing][0].name}:{_found[thing][1]}" if thing in _found else None


def files_behind(things: Iterable[Any]) -> dict[str, bytes]:
    """The user's files that these classes and functions come from, by name."""
    files: dict[Path, bytes] = {}
    for thing in things:
        if thing in _found:
            files |= _files[_found[thing][0]]
            continue
        with contextlib.suppress(TypeError, OSError):  # A notebook's class has no file.
            if _is_users(path := Path(inspect.getfile(thing)).resolve()):
                files[path] = path.read_bytes()
    shared = {path.name for path in files if sum(path.name == p.name for p in files) > 1}
    return {
        f"{path.parent.name}/" * (path.name in shared) + path.name: source
        for path, source in files.items()
    }


def meaning_of(source: bytes) -> str:
    """A hash that comments, docstrings, blank lines and line endings do not change."""
    code = _REMARKS.sub(lambda found: found["text"] or b"", source.replace(b"\r\n", b"\n"))
    lines = _DOCSTRINGS.sub(rb"\1", code).splitlines()
    return digest([line.rstrip() for line in lines if line.strip()])[:16]


@contextlib.contextmanager
def blamed() -> Iterator[None]:
    """An error that passed through a file of the user's is bad input, and shows their line."""
    try:
        yield
    except (InputError, RunError, MemoryError):
        raise
    except Exception as error:
        theirs = {str(file) for files in _files.values() for file in files}
        frames = traceback.extract_tb(error.__traceback__)
        places = [(f.filename, f.lineno or 0) for f in frames if f.filename in theirs]
        if isinstance(error, SyntaxError) and error.filename:
            places.append((error.filename, error.lineno or 0))
        if not places:
            raise
        file, line = places[-1]
        linecache.checkcache(file)
        cause = error.msg if isinstance(error, SyntaxError) else str(error).partition("\n")[0]
        raise InputError(
            f"Fix {file}, line {line}:\n    {linecache.getline(file, line).strip()}\n"
            f"{type(error).__name__}: {cause}"
        ) from error


def _run(path: Path) -> types.ModuleType:
    """Once for each version of the file. As in a script, it may import the files beside it."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if path in _modules and _modules[path][0] == source:
        return _modules[path][1]
    module = types.ModuleType(f"own_{digest(str(path))[:8]}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    _files[path], before = {path: source}, set(sys.modules)
    sys.path.append(str(path.parent))
    try:
        with blamed():
            exec(compile(source, str(path), "exec"), vars(module))
    finally:
        sys.path.remove(str(path.parent))
    used = [sys.modules[name] for name in set(sys.modules) - before]
    for other in [*used, *map(inspect.getmodule, vars(module).values())]:
        file = Path(str(getattr(other, "__file__", None) or PACKAGE)).resolve()
        if file.suffix == ".py" and file.is_relative_to(path.parent) and _is_users(file):
            _files[path].setdefault(file, file.read_bytes())
    _modules[path] = source, module
    return module


def _is_users(file: Path) -> bool:
    installed = [Path(sysconfig.get_path(kind)) for kind in ("stdlib", "purelib", "platlib")]
    return not any(file.is_relative_to(folder.resolve()) for folder in (PACKAGE, *installed))
