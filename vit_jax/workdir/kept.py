"""The models that `train.keep_every` keeps: for each step, a folder in the form of an export."""

import dataclasses
from pathlib import Path
from typing import Any

from vit_jax.files import remove, write_whole
from vit_jax.workdir.metadata import METADATA_FILE, WEIGHTS_FILE, Metadata, Weights, write_arrays
from vit_jax.workdir.runs import KEPT_FOLDER
from vit_jax.workdir.seen import SEEN_FILE
from vit_jax.workdir.splits import SPLITS_FILE


def write_kept_step(
    workdir: Path, step: int, weights: Weights, reference_outputs: dict[str, Any]
) -> None:
    """Writes a step's model, beside its run's lists of images.

    Only a folder with metadata is taken for a model, so the metadata is written last.
    """
    folder = workdir / KEPT_FOLDER / str(step)
    remove(folder / METADATA_FILE)  # A run that was killed may have come this far.
    folder.mkdir(parents=True, exist_ok=True)
    write_arrays(folder / WEIGHTS_FILE, weights)
    for name in (SEEN_FILE, SPLITS_FILE):
        if (workdir / name).exists():
            write_whole(folder / name, (workdir / name).read_bytes())
    dataclasses.replace(Metadata.read(workdir), witness=reference_outputs).write(folder)
