"""The training loop. For each batch it takes a step, and then evaluates, logs and saves if due.

`build.py` makes the data, the model and the optimiser from a config, and `step.py` is one update.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
from ml_collections import ConfigDict

from vit_jax.training.build import prepare
from vit_jax.training.callbacks import Callback, Run, opened
from vit_jax.training.experiment import Permissions, Solved
from vit_jax.training.monitor import monitored
from vit_jax.training.prepared import PreparedExperiment
from vit_jax.training.run import Request, begin, claimed, finish, restore, results_if_finished
from vit_jax.training.saving import saving
from vit_jax.training.state import TrainState
from vit_jax.workdir.runs import as_workdir


def train(
    config: ConfigDict | str | Path,
    workdir: str | Path,
    *,
    data: Any = None,
    module: nn.Module | None = None,
    code: str | Path | Sequence[str | Path] = (),
    allow_changed_code: bool = False,
    extend: bool = False,
) -> dict[str, Any]:
    """Trains, resumes, or finds the run finished, and returns the content of `results.json`.

    `config` may also be a packaged config's name or a file's path. `data` replaces the config's
    source, and may be `(images, labels)`. `module` replaces its model with any Flax module. `code`,
    `allow_changed_code` and `extend` are the command's flags of those names.
    """
    request = Request(as_workdir(workdir), extend)  # Where to train.
    permissions = Permissions.of(code, allow_changed_code)  # Which of the user's files may run.
    experiment = prepare(config, module, permissions, request.workdir, given_data=data)
    return fit(experiment, request)


def fit(experiment: PreparedExperiment | Solved, request: Request) -> dict[str, Any]:
    """Trains the experiment in a workdir, from its newest checkpoint if it has one."""
    if isinstance(experiment, Solved):  # Such a model takes no steps.
        return experiment.fit(request)
    with claimed(experiment, request):  # No other process may write to the workdir meanwhile.
        record, stored_state = restore(experiment, request.workdir)
        if results := results_if_finished(experiment, request.workdir, record):
            return results

        run = begin(experiment, request, record)
        with opened(experiment, run) as callbacks:
            state = experiment.step.initial_state(stored_state)
            del stored_state  # The devices have a copy now.
            return loop(experiment, run, state, callbacks)


def loop(
    experiment: PreparedExperiment, run: Run, state: TrainState, callbacks: list[Callback]
) -> dict[str, Any]:
    """Takes the remaining steps, and returns the results. The callbacks write the logs."""
    experiment.compile(state, run)
    for callback in callbacks:
        callback.on_start(state)

    # The monitor counts the steps, adds up their metrics, and says what is due after each.
    with monitored(experiment, run, callbacks) as monitor, saving(experiment, run) as saver:
        batches = experiment.batches(run.steps, run.planned_steps)
        for batch in monitor.timed(batches):
            state, metrics = experiment.step(state, batch)  # This is `train_step`, compiled.
            monitor.add_step(metrics)

            if monitor.evaluation_is_due:
                scores = experiment.evaluate(state, last=monitor.is_last_step)
                monitor.add_scores(scores)

            if monitor.log_is_due:
                saver.poll()  # A checkpoint that could not be written stops the run here.
                line = monitor.take_line()
                for callback in callbacks:
                    callback.on_log(line)

            if monitor.evaluation_is_due:
                for callback in callbacks:
                    callback.on_evaluation(monitor.step, state, monitor.latest_scores)

            must_stop = monitor.must_stop()  # After the last step, or after a Ctrl-C.
            if must_stop or monitor.checkpoint_is_due:
                saver.save(state, monitor.record(), callbacks, wait=must_stop)
            if must_stop:
                break

    return finish(experiment, run, state, monitor, callbacks)
