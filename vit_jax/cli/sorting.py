"""`predict --sort-into`: puts a copy of each image, or a link, in its class's folder."""

import argparse
import collections
import dataclasses
import filecmp
import itertools
import os
import re
import shutil
from pathlib import Path
from typing import Any, Self

from vit_jax.files import drafted, local_path
from vit_jax.inference.classifier import Classifier
from vit_jax.messages import InputError, cannot_write, listed
from vit_jax.tasks.multi_label import THRESHOLD

UNSURE = "_unsure"
UNFAMILIAR = "_unfamiliar"
SURE = 0.8  # The default of --min-probability, for a model without tags.


@dataclasses.dataclass
class Sorter:
    """Sorts images into a folder for each class, and never overwrites a file."""

    root: Path
    folders: dict[str, str]  # Each class's folder name.
    tagged: bool
    min_probability: float
    link: bool
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    @classmethod
    def of(cls, model: Classifier, arguments: argparse.Namespace) -> Self | None:
        min_probability = arguments.min_probability
        tagged = model.metadata.task == "multi_label"
        if not arguments.sort_into:
            if arguments.link or min_probability is not None:
                raise InputError(
                    "--link and --min-probability only work with --sort-into=DIR. Add that flag."
                )
            return None
        if model.is_segmenter or model.task.finished != "probabilities":
            raise InputError("--sort-into needs a model that gives each image a class, or tags.")
        if min_probability is None:
            min_probability = THRESHOLD if tagged else SURE
        if not 0 <= min_probability <= 1:
            raise InputError(f"--min-probability={min_probability} must be from 0 to 1.")
        root = local_path(arguments.sort_into, "--sort-into").resolve()
        if any(Path(x).expanduser().resolve().is_relative_to(root) for x in arguments.paths):
            raise InputError(f"{root} holds the images to sort. Sort them into another folder.")
        return cls(root, folder_names(model.class_names), tagged, min_probability, arguments.link)

    def holds(self, path: str) -> bool:
        """Says whether a file is one that an earlier run sorted."""
        return Path(path).parent.resolve().is_relative_to(self.root)

    def put(self, path: str, found: dict[str, Any]) -> list[str]:
        """Takes every class's probability, and returns the copies or links of this image."""
        labels = found["labels"]
        probabilities = found["probabilities"]
        if not self.tagged:  # SigLIP's probabilities are often all low, so they are normalised.
            labels = labels[:1]
            probabilities = [probabilities[0] / (sum(probabilities) or 1)]
        sure = [
            self.folders[x]
            for x, p in zip(labels, probabilities, strict=True)
            if p >= self.min_probability
        ]
        folders = sure or [UNSURE]
        if not found.get("familiar", True):
            folders = [UNFAMILIAR]
        self.counts.update(folders)
        try:
            return [str(self._placed(Path(path), self.root / folder)) for folder in folders]
        except OSError as error:
            raise cannot_write(self.root, error, "--sort-into") from error

    def _placed(self, image: Path, folder: Path) -> Path:
        """Puts an image in a folder, unless it is there already. A taken name gets a number."""
        folder.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            file = folder / (f"{image.stem} ({number}){image.suffix}" if number > 1 else image.name)
            if not os.path.lexists(file):
                break
            if file.is_file() and filecmp.cmp(image, file, shallow=False):
                return file
        if self.link:
            file.symlink_to(image.resolve())
            return file
        with drafted(file) as draft:  # A kill must not leave half an image.
            shutil.copy2(image, draft)
            return draft.rename(file)

    def summary(self) -> str:
        counts = (f"{folder}: {count:,}" for folder, count in sorted(self.counts.items()))
        return f"{'Linked' if self.link else 'Copied'} into {self.root}:{listed(counts, 50)}"


def folder_names(classes: list[str]) -> dict[str, str]:
    """Gives each class a name that is one visible folder on any system, and no other class's."""
    taken = {UNSURE, UNFAMILIAR}
    names = {}
    for name in dict.fromkeys(classes):
        safe = re.sub(r'[\x00-\x1f\x7f<>:"/\\|?*]|^\.|[. ]$', "_", name[:60]) or "_"
        if re.fullmatch(r"(?i)con|prn|aux|nul|(com|lpt)\d", safe):  # Windows reserves these.
            safe += "_"
        numbered = (f"{safe} ({n})" if n > 1 else safe for n in itertools.count(1))
        names[name] = next(x for x in numbered if x.casefold() not in taken)
        taken.add(names[name].casefold())
    return names
