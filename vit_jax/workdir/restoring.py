"""Chooses the checkpoint to load or to resume from, and falls back if the newest is damaged."""

import contextlib
import shutil
import tempfile

from vit_jax import registry
from vit_jax.messages import InputError, cause_of, say
from vit_jax.workdir.checkpoints import Checkpoints, Record, read_step
from vit_jax.workdir.metadata import Weights


class DamagedCheckpoint(InputError):
    """A step cannot be read, or its checksum is wrong."""


class StoredCheckpoints(Checkpoints):
    """The checkpoints of a run that is to be loaded or resumed."""

    def newest_intact_model(self) -> tuple[Weights, Record] | None:
        """Returns the weights and reference outputs that `resume` would go on from, if any."""
        for step in reversed(self.steps()):
            with contextlib.suppress(DamagedCheckpoint):
                return self._model(step)
        return None

    def newest_model(self) -> tuple[Weights, Record]:
        """Returns the newest weights and their reference outputs. Raises if they are damaged."""
        while steps := self.steps():
            try:
                return self._model(steps[-1])
            except DamagedCheckpoint as error:
                # A step that has gone was deleted by a live run while it was being read.
                if steps[-1] in self.steps():
                    raise DamagedCheckpoint(
                        f"{error} Restore it from a good copy, or run the training command again, "
                        "which goes back to the checkpoint before."
                    ) from error
        raise InputError(
            f"{self.folder.parent} has no checkpoint yet. Wait for the run's first one, or train."
        )

    def newest_state(self) -> Weights:
        items, _ = self._restore(self.steps()[-1], "state")
        return items["state"]

    def resume(self) -> tuple[Weights, Record] | None:
        """Returns the newest intact step's state and progress, and moves damaged steps aside."""
        damaged: dict[int, DamagedCheckpoint] = {}
        for step in reversed(self.steps()):
            try:
                items, record = self._restore(step, "model", "state")
            except DamagedCheckpoint as error:
                damaged[step] = error
                continue
            for damaged_step, cause in damaged.items():
                aside = tempfile.mkdtemp(prefix="damaged-", dir=self.folder)
                with self._unfinished(damaged_step) as step_folder:
                    shutil.move(step_folder, aside)
                say(
                    f"Warning: {cause} The damaged checkpoint is now in {aside}. Falling back to "
                    f"step {step}."
                )
            return items["state"], record["progress"]
        if damaged:
            raise DamagedCheckpoint(
                f"{' '.join(map(str, damaged.values()))} There is no earlier one to fall back to. "
                "Restore it from a good copy, or start again in another --workdir."
            )
        return None

    def _model(self, step: int) -> tuple[Weights, Record]:
        items, record = self._restore(step, "model")
        return items["model"], record["witness"]

    def _restore(self, step: int, *names: str) -> tuple[dict[str, Weights], Record]:
        try:
            items, record = read_step(self.folder, step, *names)
        except MemoryError:
            raise
        except Exception as error:  # A cut file raises one of many kinds of error.
            raise DamagedCheckpoint(
                f"The checkpoint {self.folder / str(step)} is damaged ({cause_of(error)[:120]})."
            ) from error
        if "format_version" not in record:
            record = registry.module(registry.UPGRADE).record(record, self.folder.parent)
        return items, record
