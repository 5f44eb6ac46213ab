"""Reads docstrings, comments and signatures as they are written, alike in every Python."""

import ast
import dataclasses
import functools
import importlib
import inspect
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]


class Undescribed(Exception):
    """A key, a flag or a public name has no description in the code."""


def described(text: str | None, subject: str) -> str:
    if not text:
        raise Undescribed(f"{subject} has no description. Write one in the code.")
    return text


@dataclasses.dataclass(frozen=True)
class Source:
    module: str
    path: Path
    lines: list[str]
    tree: ast.Module

    def text_of(self, node: ast.expr) -> str:
        """Returns an expression on one line. Given the whole file, Python 3.11 would be slow."""
        lines = self.lines[node.lineno - 1 : node.end_lineno]
        padded = "\n" * (node.lineno - 1) + "\n".join(lines)
        return " ".join((ast.get_source_segment(padded, node) or "").split())

    def comment_at(self, line_number: int) -> str:
        """Returns the comment at the end of this line, or else the comment just above it."""
        lines = self.lines[:line_number]
        if beside := lines.pop().partition("  # ")[2]:
            return beside
        above: list[str] = []
        while lines and lines[-1].lstrip().startswith("# "):
            above.insert(0, lines.pop().lstrip().removeprefix("# "))
        return " ".join(above)

    def link(self) -> str:
        path = self.path.relative_to(ROOT).as_posix()
        return f"[`{path}`](../../{path})"


@functools.cache
def source_of(module: str) -> Source:
    path = Path(inspect.getfile(importlib.import_module(module))).resolve()
    text = path.read_text(encoding="utf-8")
    return Source(module, path, text.splitlines(), ast.parse(text))


def _name_defined_by(node: ast.AST) -> str | None:
    """Returns the name of a function, a class, a variable or an attribute of `self`."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return node.name
    if isinstance(node, ast.Assign | ast.AnnAssign):
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        return ast.unparse(target).removeprefix("self.")
    return None


def definition(name: str, statements: Iterable[ast.stmt]) -> Any:
    return next((node for node in statements if _name_defined_by(node) == name), None)


def definitions_of(cls: type, name: str) -> Iterator[tuple[Source, Any]]:
    """Yields each definition of a method or attribute, in a class of ours and then its parents."""
    for base in cls.__mro__:
        if not base.__module__.startswith("vit_jax."):
            continue
        source = source_of(base.__module__)
        if not (class_node := definition(base.__name__, source.tree.body)):
            continue
        statements = list(class_node.body)
        for constructor in ("__init__", "__post_init__"):
            statements += getattr(definition(constructor, class_node.body), "body", [])
        if node := definition(name, statements):
            yield source, node


def member_of(cls: type, name: str) -> tuple[Source, Any]:
    """Returns the definition of a method or attribute that is nearest to this class."""
    found = list(definitions_of(cls, name))
    if not found:
        raise LookupError(f"{cls.__name__} has no {name}. Update PUBLIC_NAMES.")
    # A property says more than a field or an assignment of the same name.
    methods = [each for each in found if isinstance(each[1], ast.FunctionDef)]
    return (methods or found)[0]
