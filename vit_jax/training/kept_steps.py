"""`train.keep_every`: keeps the model of every so many steps, each laid out as an export is."""

import dataclasses
import functools

from vit_jax.files import remove, write_whole
from vit_jax.training.callbacks import Callback, Checkpoint
from vit_jax.training.experiment import Experiment
from vit_jax.training.saving import host_copies
from vit_jax.workdir.metadata import METADATA_FILE, WEIGHTS_FILE, Metadata, Weights, write_arrays
from vit_jax.workdir.runs import KEPT_FOLDER
from vit_jax.workdir.splits import SEEN_FILE, SPLITS_FILE


class KeptSteps(Callback):
    def on_checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        if checkpoint.step % self.experiment.config.train.keep_every:
            return checkpoint
        # The checkpoint's own model may be an earlier, better one.
        (weights,) = host_copies(checkpoint.state.weights())
        write = functools.partial(self._write, checkpoint.step, weights)
        return dataclasses.replace(checkpoint, write_first=(*checkpoint.write_first, write))

    def _write(self, step: int, weights: Weights) -> None:
        """Writes a step's model, beside its run's lists of images.

        Only a folder with metadata is taken for a model, so the metadata is written last.
        """
        workdir = self.run.workdir
        folder = workdir / KEPT_FOLDER / str(step)
        remove(folder / METADATA_FILE)  # A run that was killed may have come this far.
        folder.mkdir(parents=True, exist_ok=True)
        write_arrays(folder / WEIGHTS_FILE, weights)
        for name in (SEEN_FILE, SPLITS_FILE):
            if (workdir / name).exists():
                write_whole(folder / name, (workdir / name).read_bytes())
        reference = self.experiment.reference.of(weights)
        dataclasses.replace(Metadata.read(workdir), witness=reference).write(folder)


def with_kept_steps(experiment: Experiment) -> Experiment:
    return experiment.with_callback(KeptSteps)
