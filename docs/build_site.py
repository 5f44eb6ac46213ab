"""Builds the docs as a site with search, using Zensical: python docs/build_site.py [FOLDER]

The pages are written to be read in the repository. So a file outside `docs/` that a page links to
becomes a page too. Equations become MathML, which browsers draw with no script and no network.
"""

import html
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from latex2mathml.converter import convert

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
TOP_PAGES = {ROOT / "README.md": "index.md"}
TOP_PAGES |= {ROOT / name: name.lower() for name in ("CONTRIBUTING.md", "CHANGELOG.md")}
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")
EQUATION = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)
# A search should find the page that explains a term, and not each source file that uses the term.
NOT_SEARCHED = "---\nsearch:\n  exclude: true\n---\n\n"
UNSEARCHED_PAGES = (DOCS / "lessons" / "solutions.md", ROOT / "CHANGELOG.md")
DISPLAYED = "overflow: auto hidden; padding: 0.4em 0; font-size: 1.15em"


def path_on_site(file: Path) -> Path:
    if file in TOP_PAGES:
        return Path(TOP_PAGES[file])
    if DOCS in file.parents and file.suffix != ".py":
        return file.relative_to(DOCS)
    return Path("source", f"{file.relative_to(ROOT)}.md")


def collect(file: Path, pages: Path) -> None:
    """Copies a file to its path among the site's pages, with every file that it links to."""
    if (target := pages / path_on_site(file)).exists():
        return
    target.parent.mkdir(parents=True, exist_ok=True)

    def relinked(link: re.Match[str]) -> str:
        if not (linked := (file.parent / link[0]).resolve()).exists():
            sys.exit(f"{file} links to {link[0]}, which does not exist.")
        collect(linked, pages)
        return Path(os.path.relpath(pages / path_on_site(linked), target.parent)).as_posix()

    if path_on_site(file).parts[0] == "source":
        names = sorted(f"{each.name}\n" for each in file.glob("[!._]*"))
        text = file.read_text("utf-8") if file.is_file() else "".join(names)
        listing = f"{NOT_SEARCHED}# {file.relative_to(ROOT)}\n\n````{file.suffix[1:]}\n{text}````\n"
        target.write_text(listing, "utf-8")
        return
    shutil.copy(file, target)
    if file.suffix == ".md":
        text = LINK.sub(relinked, file.read_text("utf-8"))
        target.write_text(NOT_SEARCHED + text if file in UNSEARCHED_PAGES else text, "utf-8")


def as_mathml(found: re.Match[str]) -> str:
    if found[1] == "span":
        return convert(html.unescape(found[2]))
    return f'<div style="{DISPLAYED}">{convert(html.unescape(found[2]), display="block")}</div>'


def build(out: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for file in (*TOP_PAGES, *DOCS.rglob("*.md"), DOCS / "site.css"):
            collect(file, Path(scratch, "docs"))
        shutil.copy(DOCS / "zensical.toml", scratch)
        subprocess.run(
            [sys.executable, "-m", "zensical", "build", "--strict"], cwd=scratch, check=True
        )
        for page in Path(scratch, "site").rglob("*.html"):
            page.write_text(EQUATION.sub(as_mathml, page.read_text("utf-8")), "utf-8")
        shutil.copytree(Path(scratch, "site"), out, dirs_exist_ok=True)
    print(f"To read it, run: python -m http.server --bind=127.0.0.1 --directory={out}")


if __name__ == "__main__":
    build(Path(sys.argv[1] if sys.argv[1:] else "site"))
