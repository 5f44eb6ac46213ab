"""Runs a file of the user's, finds their other files that it imports, and explains its errors."""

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
from vit_jax.messages import InputError

_PREFIX = "own_"  # Of the module name under which a script runs.


def sources_of(thing: Any) -> dict[Path, bytes]:
    """Returns the user's files behind a function, or behind a class and its parents."""
    files: dict[Path, bytes] = {}
    for part in getattr(thing, "__mro__", [thing]):
        with contextlib.suppress(TypeError, OSError):  # A notebook's class has no file.
            files |= _with_imports([Path(inspect.getfile(part))])
    return files


def error_with_users_line(error: Exception, scripts: Iterable["Script"]) -> InputError | None:
    """Returns an error that shows the last line of the user's in a traceback, if there is one."""
    theirs = {str(file) for script in scripts for file in script.sources}
    frames = traceback.extract_tb(error.__traceback__)
    places = [(f.filename, f.lineno or 0) for f in frames if f.filename in theirs]
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno or 0))
    if not places:
        return None
    file, line = places[-1]
    linecache.checkcache(file)
    cause = error.msg if isinstance(error, SyntaxError) else str(error).partition("\n")[0]
    return InputError(
        f"Fix {file}, line {line}:\n    {linecache.getline(file, line).strip()}\n"
        f"{type(error).__name__}: {cause}"
    )


class Script:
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
        self.path = path
        self.module = types.ModuleType(f"{_PREFIX}{digest(str(path))[:8]}")
        self.builtins = vars(builtins) | {"__import__": self._import}
        self.modules: dict[str, types.ModuleType] = {}
        self.folders = [str(path.parent)]  # The file may add others, through `sys.path`.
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

    def lacks(self, file: str, name: str, *, any_value: bool) -> InputError:
        """Returns the error for a name that the file does not define, with the closest names."""
        names = vars(self.module)
        own = [n for n, x in names.items() if getattr(x, "__module__", "") == names["__name__"]]
        close = difflib.get_close_matches(name, own) or own
        hint = f" The file has {', '.join(close)}." if close else ""
        kind = "" if any_value else "class or function "
        return InputError(f"{file} defines no {kind}{name}.{hint}")

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        """Finds a module as Python would, and gives `_Loader` those that are the user's."""
        others = (x for x in sys.meta_path if not isinstance(x, Script))
        spec = next(filter(None, (x.find_spec(name, path, target) for x in others)), None)
        if spec and spec.origin and _is_users(Path(spec.origin)):
            spec.loader = _Loader(name, spec.origin, self)
        return spec

    def _import(self, *args: Any, **kwargs: Any) -> types.ModuleType:
        """Stands in for `__import__`, since an import within a function runs after the file has."""
        with self._importing():
            return builtins.__import__(*args, **kwargs)

    @contextlib.contextmanager
    def _importing(self) -> Iterator[None]:
        """Puts this script's modules and folders in Python's tables, and then takes them out."""
        if self in sys.meta_path:
            yield
            return
        importlib.invalidate_caches()  # The user's files may be newer than Python's listings.
        path = sys.path
        meta_path = sys.meta_path
        stale = {name.partition(".")[0] for name in self.modules} | self._unfit_to_share()
        hidden = {n: sys.modules.pop(n) for n in list(sys.modules) if n.partition(".")[0] in stale}
        sys.modules.update(self.modules)
        sys.path = [*self.folders, *path]
        sys.meta_path = [self, *meta_path]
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
            sys.path = path
            sys.meta_path = meta_path
            for name in self.modules:
                sys.modules.pop(name, None)
            sys.modules.update(hidden)

    def _unfit_to_share(self) -> set[str]:
        """Returns the imported modules that were edited since, or that a nearby file shadows."""
        started = psutil.Process().create_time()
        unfit = set()
        for name, module in list(sys.modules.items()):
            if name != "__main__" and not name.startswith(_PREFIX) and (files := _files_of(module)):
                top = name.partition(".")[0]
                beside = importlib.machinery.PathFinder.find_spec(top, self.folders)
                shadowed = beside and beside.origin and name == top and beside.origin != files[0]
                edited = any(os.path.exists(x) and os.stat(x).st_ctime > started for x in files)
                if shadowed or edited:
                    unfit.add(top)
        return unfit


class _Loader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, path: str, script: Script) -> None:
        super().__init__(name, path)
        self.script = script

    def exec_module(self, module: types.ModuleType) -> None:
        """Skips the bytecode cache, which misses an edit of the same size within a second."""
        source = self.script.sources[Path(self.path).resolve()] = Path(self.path).read_bytes()
        vars(module)["__builtins__"] = self.script.builtins
        exec(compile(source, str(Path(self.path).resolve()), "exec"), vars(module))


def _files_of(module: Any) -> list[str]:
    """Returns the file of a user's module, or the folders of a package with no `__init__.py`."""
    spec = vars(module).get("__spec__") if isinstance(module, types.ModuleType) else None
    if spec is None:
        return []
    places = [spec.origin] if spec.origin else getattr(spec.submodule_search_locations, "_path", [])
    return [place for place in places if _is_users_place(place)]


def _with_imports(paths: Iterable[Path]) -> dict[Path, bytes]:
    """Returns the user's files among these, and all that their `import` statements lead to."""
    sources: dict[Path, bytes] = {}
    waiting = [path.resolve() for path in paths]
    while waiting:
        if (path := waiting.pop(0)) not in sources and _is_users(path) and path.is_file():
            sources[path] = path.read_bytes()
            with contextlib.suppress(SyntaxError, ValueError):  # Importing it will report that.
                waiting += [file.resolve() for file in _imported_by(path, sources[path])]
    return sources


def _imported_by(path: Path, source: bytes) -> Iterator[Path]:
    """Yields the files that a file may import, without running any. Not all of them exist."""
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
    """Says whether a path lies outside Python, the installed packages and this package."""
    if not os.path.isabs(place) or re.search(r"(site|dist)-packages", place):
        return False
    path = Path(place).resolve()
    others = (Path(__file__).resolve().parent, Path(sysconfig.get_path("stdlib")).resolve())
    return path.suffix not in (".so", ".pyd") and not any(map(path.is_relative_to, others))
