"""The callback that every run has: it writes `metrics.jsonl`, the headlines and the curves."""

import io
from typing import Any

from vit_jax.files import write_whole
from vit_jax.messages import as_text, say
from vit_jax.runtime import hosts
from vit_jax.training.callbacks import Callback, Outcome
from vit_jax.training.objective import NORMS
from vit_jax.training.state import TrainState
from vit_jax.workdir import runs
from vit_jax.workdir.curves import draw_curves, metric_names


class Logs(Callback):
    def on_log(self, line: dict[str, Any]) -> None:
        if hosts.is_primary():
            runs.append_metrics(self.run.workdir, line)

    def on_evaluation(self, step: int, state: TrainState, scores: dict[str, float]) -> None:
        if not hosts.is_primary() or self.run.brief:
            return
        keys = self.experiment.config.train
        if keys.steps or keys.tflop:
            when = f"Step {step}/{self.experiment.total_steps}"
        else:
            when = f"Epoch {step // self.experiment.loader.sampler.steps_per_epoch}/{keys.epochs}"
        metrics = [name for name in metric_names([scores]) if name not in NORMS]
        names = [name for name in scores if name.partition("_")[2] in metrics]
        texts = [f"{name.replace('_', ' ')} {as_text(name, scores[name])}" for name in names]
        say(f"{when}: {', '.join(texts)}")
        if step < self.experiment.total_steps:  # The last curves are drawn at the end.
            self._draw_curves()

    def on_end(self, outcome: Outcome) -> Outcome:
        if hosts.is_primary():
            self._draw_curves()
        return outcome

    def _draw_curves(self) -> None:
        if lines := runs.read_metrics(self.run.workdir):
            png = io.BytesIO()
            draw_curves({"": lines}).savefig(png, format="png")
            write_whole(self.run.workdir / runs.CURVES_FILE, png.getvalue())
