"""Runs the lessons, and writes each as a page and as a notebook: build.py [FOLDER [LESSON...]].

The build fails if a lesson's assertion does, or if a solution does not pass its exercise's check.

The lessons run in an empty folder, after a notebook's first cell. With `python -P`, which keeps
this folder off the import path, they thus have only what the installed package gives a notebook.
"""

import base64
import contextlib
import importlib
import io
import mimetypes
import re
import runpy
import sys
import tempfile
import time
from pathlib import Path

import jupytext
import matplotlib.pyplot as plt
import nbformat

from vit_jax.config import default_config
from vit_jax.runtime import startup

HERE = Path(__file__).resolve().parent
INSTALL = "%pip install -q annotated_vit-*.whl"
FIRST_CELL = f"""\
# This cell installs annotated-vit if it is missing, as on Colab. The package is not on PyPI, so
# first put its wheel beside this notebook: `pip wheel --no-deps .` makes one in a clone. Or, in
# place of the wheel below, write the clone's path, or git+URL with the URL that you cloned from.
import sys

try:
    import vit_jax
except ImportError:
    {INSTALL}
    import vit_jax

sys.path.append(vit_jax.__path__[0] + "/lessons")  # Has the exercises' checks."""
IMAGE_PATH = re.compile(r"(?<=\]\()[\w./]+\.(?:svg|png)(?=\))")


def as_data_url(path: re.Match[str]) -> str:
    media_type, _ = mimetypes.guess_type(path[0])
    return f"data:{media_type};base64,{base64.b64encode((HERE / path[0]).read_bytes()).decode()}"


def write_notebook(lesson: Path, out: Path) -> None:
    """Writes a notebook that needs no other file: it has an install cell, and its own diagrams."""
    notebook = jupytext.read(lesson, fmt="py:percent")
    notebook.cells.insert(0, nbformat.v4.new_code_cell(FIRST_CELL))
    for index, cell in enumerate(notebook.cells):
        # The ids and the metadata would otherwise differ in every build.
        cell.id = f"cell-{index}"
        cell.metadata = {}
        if cell.cell_type == "markdown":
            cell.source = IMAGE_PATH.sub(as_data_url, cell.source)
    notebook.metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    jupytext.write(notebook, out / f"{lesson.stem}.ipynb")


def write_page(lesson: Path, out: Path) -> None:
    """Runs a lesson, and writes it as a page with what its code prints and draws."""
    names: dict[str, object] = {"__name__": "__main__"}
    page = []
    drawn = 0
    for cell in jupytext.read(lesson, fmt="py:percent").cells:
        if cell.cell_type == "markdown":
            page.append(cell.source)
            continue
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(cell.source, lesson.name, "exec"), names)
        page.append(f"```python\n{cell.source}\n```")
        if "checks(" in cell.source:
            assert "not done yet" in printed.getvalue(), f"{lesson.name}: {printed.getvalue()}"
        elif printed.getvalue():
            page.append(f"```text\n{printed.getvalue()}```")
        for number in plt.get_fignums():
            drawn += 1
            image = f"figures/{lesson.stem}_{drawn}.png"
            plt.figure(number).savefig(out / image, dpi=90)
            page.append(f"![What the code above draws]({image})")
        plt.close("all")
    page.append(f"<!-- Written by build.py from {lesson.name}. Edit that file. -->")
    (out / f"{lesson.stem}.md").write_text("\n\n".join(page) + "\n", encoding="utf-8")


def build(lessons: list[Path], out: Path) -> None:
    exec(FIRST_CELL.replace(INSTALL, "raise"), {})
    course = importlib.import_module("course")
    plt.switch_backend("agg")
    plt.show = lambda: None
    startup.start(default_config().runtime)
    solutions = runpy.run_path(str(HERE / "solutions.py"))
    (out / "figures").mkdir(parents=True, exist_ok=True)
    for lesson in lessons:
        started = time.perf_counter()
        write_page(lesson, out)
        write_notebook(lesson, out)
        while course.CHECKS:
            name, check = course.CHECKS.popitem()
            check(solutions[name])
        print(f"{lesson.name}: {time.perf_counter() - started:.0f} s", flush=True)


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve() if sys.argv[1:] else HERE
    named = [Path(name).resolve() for name in sys.argv[2:]]
    with tempfile.TemporaryDirectory() as empty, contextlib.chdir(empty):
        build(named or [*sorted(HERE.glob("[0-9]*.py")), HERE / "solutions.py"], folder)
