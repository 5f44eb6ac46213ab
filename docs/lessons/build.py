"""Runs the lessons, and writes each as a page and as a notebook: build.py [FOLDER [LESSON...]].

It fails if a lesson's assertion does, or if a solution does not pass its exercise's check.
"""

import contextlib
import io
import runpy
import sys
import time
from pathlib import Path

import course
import jupytext
import matplotlib.pyplot as plt

from vit_jax.config import default_config
from vit_jax.runtime import startup

HERE = Path(__file__).resolve().parent


def build(lesson: Path, out: Path) -> None:
    names: dict[str, object] = {"__name__": "__main__"}
    page = []
    drawn = 0
    notebook = jupytext.read(lesson, fmt="py:percent")
    for index, cell in enumerate(notebook.cells):
        # The ids and the metadata would otherwise differ in every build.
        cell.id = f"cell-{index}"
        cell.metadata = {}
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
    notebook.metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    jupytext.write(notebook, out / f"{lesson.stem}.ipynb")


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else HERE
    (folder / "figures").mkdir(parents=True, exist_ok=True)
    plt.switch_backend("agg")
    plt.show = lambda: None
    startup.start(default_config().runtime)
    solutions = runpy.run_path(str(HERE / "solutions.py"))
    for file in map(Path, sys.argv[2:] or [*sorted(HERE.glob("[0-9]*.py")), HERE / "solutions.py"]):
        started = time.perf_counter()
        build(file, folder)
        while course.CHECKS:
            name, check = course.CHECKS.popitem()
            check(solutions[name])
        print(f"{file.name}: {time.perf_counter() - started:.0f} s", flush=True)
