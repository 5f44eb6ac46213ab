"""Writes the generated pages of docs/reference/ from the code: python docs/build_reference.py

Each page has a file in `docs/generate/`. A key, a flag or a public name that has no description is
an error. `tests/test_reference.py` fails if a committed page differs from what this script writes.
"""

import sys
from pathlib import Path

# Describe this checkout, even if another version of the package is installed.
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from docs.generate.commands import commands_page
from docs.generate.configs import configs_page
from docs.generate.keys import keys_page
from docs.generate.python import python_page

FOLDER = Path(__file__).resolve().parent / "reference"
NOTICE = "<!-- Written by docs/build_reference.py. Edit the code, and run that script. -->"
PAGES = {
    "commands.md": commands_page,
    "keys.md": keys_page,
    "configs.md": configs_page,
    "python.md": python_page,
}


def page(name: str) -> str:
    return "\n\n".join([*PAGES[name](), NOTICE]) + "\n"


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for page_name in PAGES:
        (FOLDER / page_name).write_text(page(page_name), encoding="utf-8", newline="\n")
