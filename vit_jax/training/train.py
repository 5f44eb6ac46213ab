"""From a config to a finished run: data, model, optimiser, restore, the loop, evaluation, save."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
from ml_collections import ConfigDict

from vit_jax import own_code
from vit_jax.config.builders import build_task, resolved_for_run
from vit_jax.config.combinations import check_combinations
from vit_jax.inference.loader import LoadOptions
from vit_jax.runtime import startup
from vit_jax.runtime.placement import explain_out_of_memory
from vit_jax.tasks.hard_examples import HardExamples, views_of_hardest
from vit_jax.training.compiled import CompiledStep
from vit_jax.training.dataset import build_loader, load_dataset
from vit_jax.training.experiment import Experiment
from vit_jax.training.model import build_model, load_init_from, load_teacher, needs_of, with_teacher
from vit_jax.training.optimizer import build_optimizer
from vit_jax.training.run import Run
from vit_jax.training.step import train_step
from vit_jax.workdir import runs
from vit_jax.workdir.seen import Seen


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

    `config` may be a packaged config's name or a file's path. `data` takes the place of its source:
    `(images, labels)`, any dataset, or a dict with one for each split. `module` takes the place of
    its model: any Flax module whose `__call__(images, *, train)` gives a logit for each class.
    `code` are the files that `init_from` or `teacher` needs, as for `load`. `extend` lets the run
    be longer than the stored one.
    """
    run = Run(runs.as_workdir(workdir), extend=extend)
    options = LoadOptions.of(code, allow_changed_code)
    return fit(prepare(config, module, options, run.workdir, given_data=data), run)


@explain_out_of_memory()
@own_code.blamed()
def prepare(
    config: ConfigDict | str | Path,
    module: nn.Module | None = None,
    options: LoadOptions | None = None,
    workdir: Path | None = None,
    *,
    given_data: Any = None,
    dry_run: bool = False,
) -> Experiment:
    """Builds and checks everything that a run needs. It writes nothing, and compiles no step."""
    config, options = resolved_for_run(config, module, given_data), options or LoadOptions()
    check_combinations(config, own_module=module is not None)
    startup.start(config.runtime)
    task = build_task(config)  # Its targets, loss and metrics. See `tasks/task.py`.
    pretrained = load_init_from(config, options, given_data)  # It decides the images' size.
    teacher = load_teacher(config, options)

    # 1. The data. A run that has begun in the workdir keeps the splits that it began with.
    needs = needs_of(config, task, pretrained, teacher, dry_run=dry_run)
    data = load_dataset(config, task, pretrained, needs, workdir, given_data)

    # 2. The model, and the batches in the form that it takes.
    model = build_model(config, task, data, module, pretrained)
    # The objective is the task itself, or with a teacher the task plus distillation.
    objective, teacher_variables = with_teacher(config, task, data, teacher)
    loader, views = build_loader(config, task, data, model), model.views
    if views and loader.candidates > 1:
        objective = HardExamples(**vars(task), examples=len(loader.split))
        views = functools.partial(views_of_hardest, views)

    # 3. The optimiser, and the step that joins all of these. See `step.py`.
    optimizer = build_optimizer(config, loader.sampler.steps_per_epoch, model.learning_rate_scales)
    step = functools.partial(
        train_step,
        model=model.in_step,
        task=objective,
        augment=views,
        helper=model.helper,
        precision=config.train.precision,
        ema_decay=config.train.ema_decay,
    )
    compiled = CompiledStep(step, config, objective, model, optimizer, loader, teacher_variables)
    teacher_seen = teacher.seen if teacher else Seen()
    experiment = Experiment(config, options, task, data, model, loader, compiled, teacher_seen)
    return experiment.checked().within_budget(workdir)


def fit(experiment: Experiment, run: Run) -> dict[str, Any]:
    """Trains the experiment in the run's workdir, from where it got to, and gives the results."""
    with run.claimed(experiment):
        # 4. Restore the newest checkpoint, or make the first state.
        stored = run.restore()
        if results := run.results_if_finished():
            return results
        run.begin()  # Records the code and the splits, and sets up `run.selection`.
        state = experiment.initial_state(stored)
        del stored  # The devices have it now.
        if experiment.model.is_usable and run.progress.step == 0:
            run.selection.consider_start(state, experiment.evaluate_start(state))

        # 5. The loop. The monitor counts the steps, and says what is due after each.
        with run.monitored(state) as monitor:
            for batch in monitor.watch(experiment.batches(run.remaining_steps, run.planned_steps)):
                state, metrics = experiment.step(state, batch)
                monitor.count(metrics)

                # 6. Evaluate on the held-out splits.
                if monitor.evaluation_is_due:
                    scores = experiment.evaluate_state(state, last=monitor.is_last_step)
                    monitor.add_scores(scores)
                    run.selection.consider(state, scores)  # For keep_best and patience.

                # 7. Log and save.
                if monitor.log_is_due:
                    run.log(monitor.take_line(), evaluated=monitor.evaluation_is_due)
                if monitor.checkpoint_is_due:
                    run.save(state, wait=monitor.is_ending)  # Otherwise in the background.

        return run.finish(state)
