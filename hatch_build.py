"""Gives the installed package the dependencies of requirements.txt, without the test tools."""

from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface

TESTS_HEADING = "\n# Tests"


class Dependencies(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        text = Path(self.root, "requirements.txt").read_text(encoding="utf-8")
        for_the_package = text[: text.index(TESTS_HEADING)]
        lines = (line.partition("#")[0].strip() for line in for_the_package.splitlines())
        metadata["dependencies"] = [line for line in lines if line]
