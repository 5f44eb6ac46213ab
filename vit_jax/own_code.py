"""The user's own files, named as `FILE.py:Name`. They run only when the user names them."""

import ast
import builtins
import contextlib
import difflib
import functools
import importlib.machinery
import importlib.util
import inspect
import itertools
import linecache
import os
import re
import sys
import sysconfig
import traceback
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import psutil

from vit_jax.cache import digest
from vit_jax.messages import InputError, RunError

PACKAGE = Path(__file__).resolve().parent

_scripts: dict[Path, "_Script"] = {}  # The latest version of each file that was named.
_found: dict[Any, tuple["_Script", str]] = {}


def is_reference(value: object) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"(?s).+\.py:\w+", value))


def find(reference: str, *, any_value: bool = False) -> Any:
    """Runs the file, and gives its class or function of that name."""
    file, _, name = reference.rpartition(":")
    path = Path(file).expanduser().resolve()
    names = vars((script := _run(path)).module)
    if any_value and name in names:
        return names[name]
    if not callable(names.get(name)):
        own = [n for n, x in names.items() if getattr(x, "__module__", "") == names["__name__"]]
        close = difflib.get_close_matches(name, own) or own
        hint = f" It has {', '.join(close)}." if close else ""
        raise InputError(
            f"{file} defines no {'' if any_value else 'class or function '}{name}.{hint}"
        )
    _found[names[name]] = script, name
    return names[name]


def find_among(files: Iterable[str | Path], stored: str, model: object, hashes: set[str]) -> Any:
    """Finds a stored `FILE.py:Name` in the user's files, which may have been renamed."""
    file, _, name = stored.rpartition(":")

    def doubt(path: Path) -> tuple[bool, bool]:
        return not path.is_file() or meaning_of(path.read_bytes()) not in hashes, path.name != file

    paths = sorted((Path(each).expanduser().resolve() for each in files), key=doubt)
    for path in paths:
        if path.name == file or hasattr(_run(path).module, name):
            return find(f"{path}:{name}")
    copies = sorted(Path(str(model)).glob(f"code/*/{file}"), key=lambda copy: copy.stat().st_mtime)
    raise InputError(
        f"{model} needs {name} from {file}, and loading never runs stored code unasked. Give that "
        f"file with --code={file} (from Python, code=)."
        + (f" If you trust it, there is a copy in {copies[-1]}." if copies else "")
    )


def name_of(thing: Any) -> str | None:
    """Gives a user's class as `FILE.py:Name`, with no folder, so that a model can be moved."""
    return f"{_found[thing][0].path.name}:{_found[thing][1]}" if thing in _found else None


def files_behind(things: Iterable[Any]) -> dict[str, bytes]:
    """The user's files that these classes and functions come from or import, by name."""
    files: dict[Path, bytes] = {}
    for thing in things:
        if thing in _found:
            files |= _found[thing][0].sources
            continue
        for part in getattr(thing, "__mro__", [thing]):
            with contextlib.suppress(TypeError, OSError):  # A notebook's class has no file.
                files |= _with_imports([Path(inspect.getfile(part))])
    named: dict[str, bytes] = {}
    for path, source in files.items():
        # The name includes the file's package, and as many folders as set it apart.
        start = next(folder for folder in path.parents if not (folder / "__init__.py").is_file())
        names = (path.relative_to(folder).as_posix() for folder in (start, *start.parents))
        named[next(name for name in names if name not in named)] = source
    return named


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
        theirs = {str(file) for script in _scripts.values() for file in script.sources}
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


def _run(path: Path) -> "_Script":
    """Runs the file once for each version of it and of the user's files that it imports."""
    if path not in _scripts or not _scripts[path].is_current():
        _scripts[path] = _Script(path)
        with blamed():
            _scripts[path].run()
    return _scripts[path]


class _Script:
    """A file of the user's, with its own copies of the user's modules that it imports.

    Python keeps one module of each name. Two files with a `helper.py` beside each would share the
    first, and an edited helper would never be read again. So a script's modules are in
    `sys.modules` only while it, or one of them, is importing something.
    """

    def __init__(self, path: Path) -> None:
        try:
            self.sources = {path: path.read_bytes()}
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        self.path, self.module = path, types.ModuleType(f"own_{digest(str(path))[:8]}")
        self.builtins = vars(builtins) | {"__import__": self._import}
        self.modules: dict[str, types.ModuleType] = {}
        self.folders = [str(path.parent)]  # It may add others, through `sys.path`.
        self.has_run = False

    def run(self) -> None:
        vars(self.module).update(__file__=str(self.path), __builtins__=self.builtins)
        sys.modules[self.module.__name__] = self.module
        with self._importing():
            exec(compile(self.sources[self.path], str(self.path), "exec"), vars(self.module))
            self.sources = _with_imports(self.sources) | self.sources
        self.has_run = True

    def is_current(self) -> bool:
        files = self.sources.items()
        return self.has_run and all(x.is_file() and x.read_bytes() == text for x, text in files)

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        """As the first of Python's finders, it has the user's modules loaded by `_Loader`."""
        others = (x for x in sys.meta_path if not isinstance(x, _Script))
        spec = next(filter(None, (x.find_spec(name, path, target) for x in others)), None)
        if spec and spec.origin and _is_users(Path(spec.origin)):
            spec.loader = _Loader(name, spec.origin, self)
        return spec

    def _import(self, *args: Any, **kwargs: Any) -> types.ModuleType:
        """An `import` within a function runs long after the file did."""
        with self._importing():
            return builtins.__import__(*args, **kwargs)

    @contextlib.contextmanager
    def _importing(self) -> Iterator[None]:
        if self in sys.meta_path:
            yield
            return
        importlib.invalidate_caches()  # The user's files may be newer than Python's listings.
        path, meta_path = sys.path, sys.meta_path
        stale = {name.partition(".")[0] for name in self.modules} | self._unfit_to_share()
        hidden = {n: sys.modules.pop(n) for n in list(sys.modules) if n.partition(".")[0] in stale}
        sys.modules.update(self.modules)
        sys.path, sys.meta_path = [*self.folders, *path], [self, *meta_path]
        before = set(sys.modules)
        try:
            yield
        finally:
            new = {name: sys.modules.get(name) for name in set(sys.modules) - before}
            shared = before - self.modules.keys()  # A shared package keeps its submodules.
            self.modules |= {
                n: x
                for n, x in new.items()
                if x and _files_of(x) and n.partition(".")[0] not in shared
            }
            self.folders = [x for x in sys.path if x not in path or x == str(self.path.parent)]
            sys.path, sys.meta_path = path, meta_path
            for name in self.modules:
                sys.modules.pop(name, None)
            sys.modules.update(hidden)

    def _unfit_to_share(self) -> set[str]:
        """The caller's modules that may have been edited since, or that a neighbour shadows."""
        started, unfit = psutil.Process().create_time(), set()
        for name, module in list(sys.modules.items()):
            if name != "__main__" and not name.startswith("own_") and (files := _files_of(module)):
                top = name.partition(".")[0]
                beside = importlib.machinery.PathFinder.find_spec(top, self.folders)
                shadowed = beside and beside.origin and name == top and beside.origin != files[0]
                if shadowed or any(
                    os.path.exists(x) and os.stat(x).st_ctime > started for x in files
                ):
                    unfit.add(top)
        return unfit


class _Loader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, path: str, script: _Script) -> None:
        super().__init__(name, path)
        self.script = script

    def exec_module(self, module: types.ModuleType) -> None:
        """Skips the bytecode cache, which misses an edit of the same size within a second."""
        source = self.script.sources[Path(self.path).resolve()] = Path(self.path).read_bytes()
        vars(module)["__builtins__"] = self.script.builtins
        exec(compile(source, str(Path(self.path).resolve()), "exec"), vars(module))


def _files_of(module: Any) -> list[str]:
    """The file of a module of the user's, or the folders of a package with no `__init__.py`."""
    spec = vars(module).get("__spec__") if isinstance(module, types.ModuleType) else None
    if spec is None:
        return []
    places = [spec.origin] if spec.origin else getattr(spec.submodule_search_locations, "_path", [])
    return [place for place in places if _is_users_place(place)]


def _with_imports(paths: Iterable[Path]) -> dict[Path, bytes]:
    """The user's files among these, and all those that their `import` statements lead to."""
    sources: dict[Path, bytes] = {}
    waiting = [path.resolve() for path in paths]
    while waiting:
        if (path := waiting.pop(0)) not in sources and _is_users(path) and path.is_file():
            sources[path] = path.read_bytes()
            with contextlib.suppress(SyntaxError, ValueError):  # Importing it will report that.
                waiting += [file.resolve() for file in _imported_by(path, sources[path])]
    return sources


def _imported_by(path: Path, source: bytes) -> Iterator[Path]:
    """The files that it may import, found without running any. Not all of them exist."""
    for node in ast.walk(ast.parse(source)):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        for alias in node.names:
            parts = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
            if level := getattr(node, "level", 0):
                folders = list(path.parents[level - 1 : level])
            elif parts[0] != "__main__" and (top := importlib.util.find_spec(parts.pop(0))):
                yield Path(top.origin or "")
                folders = list(map(Path, top.submodule_search_locations or ()))
            else:
                continue
            for folder, count in itertools.product(folders, range(1, len(parts) + 1)):
                inner = folder.joinpath(*parts[:count])
                yield from (inner / "__init__.py", inner.with_name(f"{inner.name}.py"))


def _is_users(file: Path) -> bool:
    return file.suffix == ".py" and _is_users_place(str(file))


@functools.cache
def _is_users_place(place: str) -> bool:
    """Whatever is not part of Python, of an installed package, or of this one."""
    if not os.path.isabs(place) or re.search(r"(site|dist)-packages", place):
        return False
    path = Path(place).resolve()
    others = (PACKAGE, Path(sysconfig.get_path("stdlib")).resolve())
    return path.suffix not in (".so", ".pyd") and not any(map(path.is_relative_to, others))
