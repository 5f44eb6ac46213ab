"""A workdir while an experiment trains in it: the lock, restoring, logs, checkpoints and results.

On many hosts, the first one reads and writes it. The others add only their shards of a checkpoint.
"""

import contextlib
import dataclasses
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.config.keys import flatten, nest
from vit_jax.config.own_keys import REQUIRED, keys_for
from vit_jax.files import write_whole
from vit_jax.messages import Diverged, InputError, RunError, as_text, cause_of, progress_bar, say
from vit_jax.runtime import hosts
from vit_jax.runtime.placement import explain_out_of_memory
from vit_jax.runtime.signals import deferred_signals
from vit_jax.training.experiment import Experiment
from vit_jax.training.flops import training_flops
from vit_jax.training.monitor import Monitor, Progress, Stopwatch
from vit_jax.training.saving import Saver
from vit_jax.training.selection import Selection
from vit_jax.training.step import NORMS, TrainState
from vit_jax.training.streamed import StreamRecord
from vit_jax.training.writers import Writer, open_writers
from vit_jax.workdir import runs, upgrade
from vit_jax.workdir.checkpoints import Checkpoints, Record
from vit_jax.workdir.curves import draw_curves, metric_names
from vit_jax.workdir.kept import write_kept_step
from vit_jax.workdir.metadata import (
    FAMILIARITY_FILE,
    OUT_OF_FOLD_FILE,
    Metadata,
    Weights,
    length_key,
    read_json,
    write_arrays,
    write_json,
)
from vit_jax.workdir.modules import is_stored
from vit_jax.workdir.training_code import training_changes


class Run:
    """The loop's view of its workdir. A `brief` run, as in a sweep, prints and draws less."""

    experiment: Experiment
    progress: Progress
    selection: Selection
    streamed: StreamRecord | None

    def __init__(
        self, workdir: Path, *, extend: bool = False, brief: bool = False, started: float = 0.0
    ) -> None:
        self.workdir, self.checkpoints = workdir, Checkpoints(workdir)
        self.extend, self.brief, self.wall = extend, brief, Stopwatch(started)
        self._writers = contextlib.ExitStack()
        self.writers: list[Writer] = []
        self._drawn_at = 0

    def check(self, experiment: Experiment) -> None:
        """Refuses a workdir that holds another run, or this one from other code."""
        self.experiment, workdir = experiment, self.workdir
        if self.extend and not self.checkpoints.steps():
            raise InputError(f"{workdir} holds no run to extend. Leave out --extend.")
        runs.check_reusable(workdir, experiment.metadata, self._as_resumed)
        if saved := self.checkpoints.newest_intact_model():
            weights, outputs = saved
            allowed = experiment.options.allow_changed_code
            experiment.reference.require(
                outputs, weights, workdir, allow_changed_code=allowed, resuming=True
            )

    def may_have_been_fixed(self, experiment: Experiment) -> bool:
        """Whether the run here diverged, with other code, data or libraries than today's."""
        if not (self.workdir / runs.DIVERGED_FILE).is_file():
            return False
        stored, now = Metadata.read(self.workdir), experiment.metadata
        before = stored.code[-1]["files"] if stored.code else {}
        same_code = not training_changes(before, experiment.reference.training_code.files)
        return not same_code or (stored.inputs, stored.versions) != (now.inputs, now.versions)

    def _as_resumed(self, stored: Metadata, step: int = 0) -> Metadata:
        """The stored run with what may differ: where its inputs are, new fields, its length."""
        today = self.experiment.metadata
        keys = keys_for(today.config)  # A class of the user's own may have gained a field.
        config = {n: keys[n].default for n in today.config if keys[n].default is not REQUIRED}
        config |= stored.config | {n: x for n, x in today.config.items() if n in runs.MAY_CHANGE}
        if is_stored(self.experiment.model.module, stored):
            stored = dataclasses.replace(stored, model=today.model)
        if not (self.extend and runs.is_longer(today.config, config)):
            return dataclasses.replace(stored, config=config)
        key = length_key(config)
        unit, length = key.removeprefix("train."), today.config[key]
        note = {"at_step": step, f"from_{unit}": config[key], f"to_{unit}": length}
        return dataclasses.replace(
            stored, config=config | {key: length}, extensions=[*stored.extensions, note]
        )

    @contextlib.contextmanager
    def claimed(self, experiment: Experiment) -> Iterator[None]:
        """Holds the workdir for this process, and explains what goes wrong in it."""

        def claim() -> None:
            self.check(experiment)
            stack.enter_context(runs.claim(self.workdir, experiment.metadata, self._as_resumed))

        self.experiment = experiment
        try:
            with contextlib.ExitStack() as stack, explain_out_of_memory():
                hosts.on_primary(claim)
                stack.enter_context(self._writers)
                self.saver = stack.enter_context(contextlib.closing(Saver(self.checkpoints)))
                try:
                    yield
                except Diverged as error:
                    if hosts.is_primary():
                        write_json(self.workdir / runs.DIVERGED_FILE, {"error": str(error)})
                    raise
        except OSError as error:
            raise RunError(
                f"Could not write to {self.workdir}: {cause_of(error)}. Fix that, and run the same "
                "command to resume."
            ) from error

    def restore(self) -> Weights | None:
        """The state of the newest checkpoint, if any. What was logged after it is dropped."""
        stored: Weights = {}
        shapes = self.experiment.step.shapes

        def read() -> dict[str, Any]:
            state, progress = self.checkpoints.resume() or ({}, {})
            stored.update(state and upgrade.state(state, shapes.named_arrays()))
            # Work that a kill undid still took time.
            seconds = [line["seconds"] for line in runs.read_metrics(self.workdir)]
            runs.rewind_metrics(self.workdir, progress.get("step", 0))
            return progress | {"seconds": max([*seconds, progress.get("seconds", 0.0)])}

        self.progress = Progress(**hosts.on_primary(read))
        return _from_primary(stored, shapes.named_arrays()) if self.progress.step else None

    @property
    def remaining_steps(self) -> range:
        total, step = self.experiment.total_steps, self.progress.step
        return range(total if step and self.progress.gave_up_on == total else step, total)

    def results_if_finished(self) -> dict[str, Any] | None:
        file = self.workdir / runs.RESULTS_FILE
        if self.remaining_steps or not hosts.on_primary(file.exists):
            return None
        say(f"The run in {self.workdir} is finished. For a new one, choose another --workdir.")
        return hosts.on_primary(lambda: read_json(file))

    def begin(self) -> None:
        """Records the code and the splits that train from here on, and opens the logs."""
        experiment, progress, keys = self.experiment, self.progress, self.experiment.config
        large = experiment.data.large_split
        self.streamed = (
            StreamRecord(large, self.workdir, resuming=progress.step > 0) if large else None
        )

        def record() -> dict[str, int]:
            for outdated in (
                runs.RESULTS_FILE,
                runs.DIVERGED_FILE,
                FAMILIARITY_FILE,
                OUT_OF_FOLD_FILE,
            ):
                (self.workdir / outdated).unlink(missing_ok=True)
            if self.remaining_steps:
                experiment.data.stored_splits().write(self.workdir)
                experiment.seen.write(self.workdir)
                stored = self._as_resumed(Metadata.read(self.workdir), progress.step)
                runs.note_code(
                    self.workdir, stored, experiment.reference.training_code, progress.step
                )
            return Metadata.read(self.workdir).first_length

        self.first_length = hosts.on_primary(record)
        self.planned_steps = experiment.total_steps
        if self.first_length:
            self.planned_steps = experiment.steps_for(nest(flatten(keys) | self.first_length))
        if self.remaining_steps and progress.gave_up_on:  # It has been extended since.
            progress.gave_up_on = progress.waited = 0
        best = None
        if (keys.train.keep_best or progress.defends_start) and progress.best:
            model = self.checkpoints.newest_model()[0] if hosts.is_primary() else {}
            best = _from_primary(model, experiment.step.shapes.weights())
        self.selection = Selection(experiment, progress, best)

        if hosts.is_primary() and not self.brief:
            say(
                experiment.describe()
                + (f"\nResuming from step {progress.step:,}." if progress.step else "")
            )
        self.writers = open_writers(keys, self.workdir) if hosts.is_primary() else []
        for writer in self.writers:
            self._writers.callback(writer.close)

    @contextlib.contextmanager
    def monitored(self, state: TrainState) -> Iterator[Monitor]:
        """Compiles the step first, so that until the loop begins a Ctrl-C stops at once."""
        experiment, steps = self.experiment, self.remaining_steps
        if steps:  # There are none after a kill between the last checkpoint and the results.
            batch = next(experiment.batches(steps[:1], self.planned_steps))
            if hosts.largest(experiment.must_stop)[0]:
                raise InputError(experiment.unreadable())
            experiment.step.compiled(state, batch)
            experiment.step.compile_seconds = 0.0
            self.progress.training_seconds += experiment.loader.split.seconds
        for writer in self.writers:
            writer.wait()
        quiet = not (steps and hosts.is_primary())
        bar = progress_bar(
            total=steps.stop,
            initial=steps.start,
            unit=" steps",
            disable=quiet,
            leave=not self.brief,
        )
        with bar, deferred_signals() as signals:
            yield Monitor(experiment, self.progress, self.wall, bar, signals)

    def log(self, line: dict[str, Any], *, evaluated: bool) -> None:
        self.saver.poll()
        if not hosts.is_primary():
            return
        runs.append_metrics(self.workdir, line)
        for writer in self.writers:
            writer.write(line)
        if evaluated and not self.brief:
            scores = self.progress.scores
            metrics = [name for name in metric_names([scores]) if name not in NORMS]
            shown = [name for name in scores if name.partition("_")[2] in metrics]
            headline = ", ".join(
                f"{name.replace('_', ' ')} {as_text(name, scores[name])}" for name in shown
            )
            keys = self.experiment.config.train
            epochs = f"Epoch {int(line['epoch'])}/{keys.epochs}"
            steps = f"Step {self.progress.step}/{self.experiment.total_steps}"
            say(f"{steps if keys.steps or keys.tflop else epochs}: {headline}")
            self._draw_curves()

    def save(self, state: TrainState, *, wait: bool) -> None:
        """Begins a checkpoint. Unless it is to `wait`, the loop goes on while that is written."""
        experiment, step, progress = (
            self.experiment,
            self.progress.step,
            dataclasses.asdict(self.progress),
        )
        if self.streamed:
            self.streamed.agree()
        every, kept = experiment.config.train.keep_every, {}
        if every and step % every == 0:  # The checkpoint's own model may be an earlier, better one.
            kept = {n: np.array(hosts.to_host(x)) for n, x in experiment.weights_of(state).items()}

        def write(model: Weights, arrays: Weights, parts: list[Record]) -> None:
            if self.streamed:  # First, so that no checkpoint has seen more than is on record.
                self.streamed.write()
                experiment.seen.write(self.workdir)
            if kept:
                write_kept_step(self.workdir, step, kept, experiment.reference.of(kept))
            self.checkpoints.save(
                step, model, arrays, progress, experiment.reference.of(model), parts
            )

        model = self.selection.best or experiment.weights_of(state)
        self.saver.start(step, model, state.named_arrays(), write)
        if wait:
            self.saver.poll(wait=True)

    def finish(self, state: TrainState) -> dict[str, Any]:
        """Writes `results.json`, and gives its content."""
        experiment, progress = self.experiment, self.progress
        self._writers.close()
        results: dict[str, Any] = {"step": progress.step, "parameters": experiment.parameters}
        results |= self.selection.results(state) | experiment.data.left_out
        if self.streamed:
            results |= self.streamed.split.left_out()
        if self.streamed and hosts.is_primary():
            _tell_what_was_left_out(results, self.streamed)
        if out_of_fold := experiment.out_of_fold:
            results["folds"] = experiment.data.folds
        familiarity = experiment.familiarity(self.selection.model(state))
        results |= {
            key.replace("train.", "extended_from_"): n for key, n in self.first_length.items()
        }
        results |= {
            "tflop": training_flops(experiment, state, progress.step, self.planned_steps) / 1e12,
            "step_seconds": progress.step_seconds,
            "images_per_second": progress.examples / progress.training_seconds,
            "seconds": progress.seconds + self.wall.lap(),
        }
        if hosts.is_primary():
            if self._drawn_at != progress.step:
                self._draw_curves()
            if familiarity:
                write_arrays(self.workdir / FAMILIARITY_FILE, vars(familiarity))
            if out_of_fold:
                write_arrays(self.workdir / OUT_OF_FOLD_FILE, vars(out_of_fold))
            write_json(self.workdir / runs.RESULTS_FILE, results)
        return results

    def _draw_curves(self) -> None:
        self._drawn_at = self.progress.step
        if lines := runs.read_metrics(self.workdir):
            draw_curves({"": lines}).savefig(drawn := io.BytesIO(), format="png")
            write_whole(self.workdir / runs.CURVES_FILE, drawn.getvalue())


def _tell_what_was_left_out(results: dict[str, Any], streamed: StreamRecord) -> None:
    if count := results.get("copies_left_out"):
        say(f"Left {count:,} image(s) out of train, whose exact copies are held out.")
    if count := results.get("unreadable_left_out"):
        say(f"Warning: skipped {count:,} image(s) that cannot be read.{streamed.split.report()}")


def _from_primary(arrays: Weights, shapes: dict[str, Any]) -> Weights:
    """The first host's arrays, on every host. The others have none, and know only their shapes."""
    return hosts.from_primary(
        {n: arrays[n] if arrays else np.zeros(x.shape, x.dtype) for n, x in shapes.items()}
    )
