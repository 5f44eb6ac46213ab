"""The scores for an export's card, which must be those of the exported model."""

import dataclasses
from pathlib import Path
from typing import Any

from vit_jax.inference.classifier import task_of
from vit_jax.inference.evaluation import Subject
from vit_jax.inference.image_runner import ImageRunner
from vit_jax.inference.witness import Trust, Witness
from vit_jax.messages import InputError, RunError, say
from vit_jax.workdir.metadata import read_json
from vit_jax.workdir.runs import RESULTS_FILE

_SPLITS = ("val", "test")


@dataclasses.dataclass(frozen=True)
class Scores:
    values: dict[str, float] = dataclasses.field(default_factory=dict)  # Named SPLIT_SCORE.
    remark: str = "None were recorded with this model."


def scores_of(model: Any, workdir: Path, precision: str) -> Scores:
    """The run's own if nothing can have moved them. Otherwise new ones, or else none."""
    results = read_json(file) if (file := workdir / RESULTS_FILE).is_file() else {}
    recorded = {
        name: value
        for name, value in results.items()
        if name.partition("_")[0] in _SPLITS and not name.endswith("_raw")
    }
    if not recorded:
        return Scores()
    if not (reason := _difference(model, workdir, results, precision)):
        return Scores(recorded, "The run recorded these with the same weights and code.")
    say(f"Scoring the model again for its card, since {reason}.")
    try:
        found = {
            f"{split}_{name}": value
            for split in _SPLITS
            if any(name.startswith(f"{split}_") for name in recorded)
            for name, value in _evaluate(model, split, precision).items()
        }
    except (InputError, RunError) as error:
        say(f"Note: the card has no scores, since that failed: {error}")
        return Scores(
            remark=f"The run's scores are left out, since {reason}, and the model could not be "
            "scored again on the run's held-out data."
        )
    values = {name: found[name] for name in recorded if name in found}
    return Scores(values, f"These were measured at export, since {reason}.")


def _difference(model: Any, workdir: Path, results: dict[str, Any], precision: str) -> str:
    """How the export differs from the model that the run scored, if it may."""
    from vit_jax.workdir.checkpoints import Checkpoints

    metadata = model.metadata
    if precision != "float32":
        return f"this file is in {precision}"
    if (scored_in := metadata.config.get("transfer.precision", "float32")) != "float32":
        return f"the run was scored in {scored_in}"
    if [results.get("step")] != Checkpoints(workdir).steps()[-1:]:
        return "the run's last checkpoint is not the one that it scored"
    if not (stored := metadata.witness):
        return "the run has no record of its code"
    witness = Witness(model.module, metadata, None if metadata.reads_text else task_of(model))
    try:
        witness.require(stored, model.weights, workdir, Trust())
    except InputError:
        return "the model's code has changed"
    # The same outputs do not vouch for the reading of the data, or for a score's definition.
    if not witness.of(model.weights)["files"].items() <= stored["files"].items():
        return "the code is not the run's"
    return ""


def _evaluate(model: Any, split: str, precision: str) -> dict[str, Any]:
    if precision == "float32":
        return model.evaluate(split=split)
    # It builds the graph that was exported, and takes one image at a time, as the snippet does.
    runner = ImageRunner(model.module, model.weights, model.preprocessing, precision=precision)
    return Subject(runner, task_of(model), model.metadata).evaluate("", split, 1, skip=False)
