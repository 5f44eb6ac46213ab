"""Runs each lesson, and writes it as a page with its output and pictures: build.py [FOLDER]."""

import contextlib
import io
import sys
from pathlib import Path

import jupytext
import matplotlib.pyplot as plt

from vit_jax.config import default_config
from vit_jax.runtime import startup

HERE = Path(__file__).resolve().parent


def build(lesson: Path, out: Path) -> None:
    names: dict[str, object] = {}
    page, drawn = [f"<!-- Written by build.py from {lesson.name}. Edit that file. -->"], 0
    for cell in jupytext.read(lesson, fmt="py:percent").cells:
        if cell.cell_type == "markdown":
            page.append(cell.source)
            continue
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(cell.source, lesson.name, "exec"), names)
        page.append(f"```python\n{cell.source}\n```")
        if printed.getvalue():
            page.append(f"```text\n{printed.getvalue()}```")
        for number in plt.get_fignums():
            drawn += 1
            picture = f"pictures/{lesson.stem}_{drawn}.png"
            plt.figure(number).savefig(out / picture, dpi=90)
            page.append(f"![What the code above draws]({picture})")
        plt.close("all")
    (out / f"{lesson.stem}.md").write_text("\n\n".join(page) + "\n", encoding="utf-8")


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else HERE
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    plt.switch_backend("agg")
    plt.show = lambda: None
    startup.start(default_config().runtime)
    for file in sorted(HERE.glob("[0-9]*.py")):
        print(file.name, flush=True)
        build(file, folder)
