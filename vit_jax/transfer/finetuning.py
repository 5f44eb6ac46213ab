"""Fine-tuning beside a probe. The probe says how to fine-tune, and is the model to beat.

The probe is a run of its own, in a folder of the workdir. If it wins, `results.json` says so, and
`load` opens that folder in place of the workdir's last checkpoint.
"""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import unflatten_dict

from vit_jax.data.sampling import sample
from vit_jax.files import remove
from vit_jax.inference.image_runner import pick_outputs
from vit_jax.inference.loader import LoadOptions, load_classifier
from vit_jax.messages import as_text, say
from vit_jax.runtime import hosts
from vit_jax.training.callbacks import Outcome, Run
from vit_jax.training.keep_best import val_rank
from vit_jax.training.run import Request
from vit_jax.training.state import TrainState
from vit_jax.transfer import solver
from vit_jax.transfer.calibration import Calibrate
from vit_jax.transfer.probe import kind_of
from vit_jax.transfer.probe_run import ProbeRun
from vit_jax.transfer.start_scores import as_start
from vit_jax.workdir import runs
from vit_jax.workdir.exported import PROBE_FOLDER
from vit_jax.workdir.metadata import read_json

# The less the images are like those of pretraining, the earlier the features that the probe picks.
BLOCKS_FOR_FEATURES = {
    "last": "last half",
    "last_third": "last half",
    "all": "first three quarters",
    "first_half": "first half",
    "grid": "first half",
}
IMAGES_TO_FLIP = 100
HARMFUL_LOSS = 1.0  # A flip harms an image whose loss it raises by so much.
MOST_HARMED = 0.05  # A flip is allowed if it harms at most this fraction of the images.


@dataclasses.dataclass(frozen=True)
class Findings:
    """What the probe has found. They are among its results, where a resumed run reads them."""

    flip: str = "none"  # The value for `augment.flip=auto`.
    blocks: str = "all"  # Those worth training.
    scores: dict[str, float] = dataclasses.field(default_factory=dict)  # On `train` and `val`.


def stored_findings(workdir: Path | None) -> Findings | None:
    def read() -> dict[str, Any] | None:
        if not (workdir and runs.stored_run(workdir)):
            return None
        file = workdir / PROBE_FOLDER / runs.RESULTS_FILE
        return read_json(file) if file.is_file() else None

    if not (results := hosts.on_primary(read)):
        return None
    scores = {name: x for name, x in results.items() if name.startswith(("train_", "val_"))}
    return Findings(results["flip"], results["blocks"], scores)


def find(run: ProbeRun, *, try_flips: bool) -> Findings:
    """Fits the probe, and reads off it what suits the data."""
    say(f"Fitting a probe first.\n{run.describe()}")
    probe = run.probe
    splits = {name: split for name, split in run.data.splits.items() if name != "test"}
    scores = probe.scores(run.task, splits)
    return Findings(_allowed_flip(run) if try_flips else "none", _blocks_to_train(run), scores)


def _blocks_to_train(run: ProbeRun) -> str:
    """Returns the blocks around those whose features suit the images best."""
    losses = run.probe.losses
    if len(losses) == 1:
        return "all"
    return BLOCKS_FOR_FEATURES[min(losses, key=losses.__getitem__)]


def _allowed_flip(run: ProbeRun) -> str:
    """Returns the flips that leave the labels as they are: a mirrored "keep left" is another sign.

    The probe is shown flipped training images. If its answers are no worse than its held-out
    answers for the images as they are, the flip does no harm.
    """
    probe = run.probe
    train = run.data.splits["train"]
    rows = sample(train.labels * run.task.categorical, IMAGES_TO_FLIP, seed=0)
    targets = np.asarray(run.task.targets([train.label(row) for row in rows]))
    pixels = train.pixels(rows)
    kind = kind_of(run.task)
    runner = probe.features.runner.with_model(probe.module, probe.weights)

    def losses(outputs: np.ndarray) -> np.ndarray:
        each = solver.losses(outputs, targets, kind)
        return each * targets.shape[1] if kind == "tags" else each  # One wrong tag is a harm.

    def is_harmless(flipped: np.ndarray) -> bool:
        rise = losses(runner.run(pick_outputs, flipped)) - losses(probe.head.held_out[rows])
        return (rise > HARMFUL_LOSS).mean() <= MOST_HARMED

    # A probe that can hardly tell the labels apart cannot tell whether a flip changes them.
    is_informed = probe.head.loss < solver.loss_of_guessing(targets, kind) / 2
    if not (is_informed and is_harmless(pixels[:, :, ::-1])):
        return "none"
    is_square = pixels.shape[1] == pixels.shape[2]
    if not is_square:
        return "random"
    rotated = np.stack([np.rot90(image, 1 + row % 3) for row, image in enumerate(pixels)])
    return "dihedral" if is_harmless(rotated) else "random"


class BesideProbe(Calibrate):
    """Stores the probe at the start, and compares the fine-tuned model with it at the end."""

    def __init__(self, probe_run: ProbeRun, findings: Findings, experiment: Any, run: Run) -> None:
        super().__init__(experiment, run)
        self.probe_run = probe_run
        self.findings = findings

    def on_start(self, state: TrainState) -> None:
        if self.run.record.get("step") and stored_findings(self.run.workdir):
            return
        folder = self.run.workdir / PROBE_FOLDER
        hosts.on_primary(lambda: remove(folder))  # A run that was killed early may have left one.
        hosts.on_primary(folder.mkdir)
        found = {"flip": self.findings.flip, "blocks": self.findings.blocks}
        request = Request(folder, brief=True, started=self.run.started)
        self.probe_run.write(request, self.findings.scores | found)

    def on_end(self, outcome: Outcome) -> Outcome:
        experiment = self.experiment
        splits = experiment.data.splits
        outcome = super().on_end(outcome)
        results = outcome.results | {"flip": experiment.augment.augmentation.flip}
        results |= as_start(self.findings.scores)
        probe_wins = "val" in splits and self._probe_wins(results)
        if "val" in splits:
            results |= {"chosen_by_val": True, "best_step": results.get("best_step", outcome.step)}
        if probe_wins:
            results = {name: x for name, x in results.items() if not name.endswith("_raw")}
            results |= self._probe_results() | {"model": PROBE_FOLDER, "best_step": 0}
        elif "test" in splits:
            variables = unflatten_dict(outcome.model, sep="/")
            results |= experiment.score(variables, {"test": splits["test"]}, last=True)
        return dataclasses.replace(outcome, results=results)

    def _probe_wins(self, results: dict[str, Any]) -> bool:
        """Compares the main scores on `val`, and then the losses. It tells the user who won."""
        score, maximize = self.experiment.metadata.main_score
        name = f"val_{score}"
        of_probe = self.findings.scores
        probe_wins = not val_rank(results, score, maximize) > val_rank(of_probe, score, maximize)
        if hosts.is_primary():
            say(
                f"The val {score.replace('_', ' ')} is {as_text(name, results[name])} after "
                f"fine-tuning, and {as_text(name, of_probe[name])} for the probe. So the model is "
                f"{'the probe' if probe_wins else 'the fine-tuned one'}. That score was used for "
                "choosing, and so is a little high."
            )
        return probe_wins

    def _probe_results(self) -> dict[str, Any]:
        """Returns the stored probe's own results, with its scores on `test`."""
        run = self.probe_run
        folder = self.run.workdir / PROBE_FOLDER
        stored = hosts.on_primary(lambda: read_json(folder / runs.RESULTS_FILE))
        results = {name: stored[name] for name in ("parameters", "features", "precision")}
        results |= self.findings.scores
        if "test" not in run.data.splits:
            return results
        permissions = self.experiment.permissions
        options = LoadOptions(
            permissions.files, permissions.allow_changed_code, stored["precision"]
        )
        model = load_classifier(folder, options, "The probe")
        predict = functools.partial(model.runner.batches, pick_outputs)
        return results | run.task.evaluate(predict, {"test": run.data.splits["test"]})
