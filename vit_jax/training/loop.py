"""The training loop. It knows no task and no metric by name, other than the loss."""

from typing import Any

import jax

from vit_jax.jobs.job import Metrics
from vit_jax.messages import as_text, progress_bar, say
from vit_jax.parallel import hosts
from vit_jax.training import interrupts
from vit_jax.training.optimizer import applied_rate
from vit_jax.training.progress import Progress, Stopwatch, take_means
from vit_jax.training.recorder import Recorder
from vit_jax.training.selection import Selection
from vit_jax.training.state import TrainState
from vit_jax.training.trainer import Trainer


def fit(
    trainer: Trainer,
    recorder: Recorder,
    state: TrainState,
    selection: Selection,
    wall: Stopwatch,
) -> TrainState:
    """Trains from `progress.step` to the end, and keeps `progress` up to date."""
    progress = selection.progress
    job, every, total = trainer.job, trainer.plan, trainer.total_steps
    steps = range(progress.step, total)
    trainer.compiled_step(state, next(trainer.batches(steps[:1])))
    trainer.take_compile_seconds()
    selection.score_the_start(state)
    recorder.wait_until_ready()

    quiet = not hosts.is_primary()
    bar = progress_bar(
        total=total, initial=steps.start, unit=" steps", disable=quiet, leave=not recorder.brief
    )
    running: list[Metrics] = []
    training = Stopwatch()
    progress.training_seconds += job.loading_seconds

    with bar, interrupts.deferred() as signals:
        for step, batch in enumerate(trainer.batches(steps), start=steps.start + 1):
            state, metrics = trainer.step(state, batch)
            running.append(metrics)

            epoch, within = divmod(step, trainer.steps_per_epoch)
            scores_due = step == total or (not within and _divides(every.eval_every_epochs, epoch))
            log_due = scores_due or _divides(every.log_every, step)
            # All hosts must stop at the same step, so they compare notes when they log.
            stop = (
                hosts.largest(max(signals, default=0)) if log_due or jax.process_count() == 1 else 0
            )
            save_due = step == total or stop or _divides(every.checkpoint_every, step)

            # One step stays in flight, so that the devices work while the next batch is read.
            while len(running) > (0 if log_due or save_due or not within else 1):
                progress.add(running.pop(0), len(job.rows(progress.step)))
                bar.update()
            stepping = training.lap() - trainer.take_compile_seconds()
            progress.training_seconds += stepping
            progress.step_seconds += stepping

            if not within:
                progress.scores |= take_means(progress.this_epoch)
            scores = _evaluate(trainer, state, last=step == total) if scores_due else {}
            progress.scores |= scores
            if scores_due:
                selection.consider(state, scores)
            training.lap()
            progress.seconds += wall.lap()
            if log_due:
                line = _line(trainer, progress) | scores
                recorder.log(line)
                bar.set_postfix_str(f"loss {line['train_loss']:.3f}", refresh=False)
            if save_due or selection.gave_up:
                recorder.save(state, progress, selection.best)
            if scores_due and not quiet and not recorder.brief:
                say(f"Epoch {epoch}/{every.epochs}: {_headline(progress.scores)}")
                recorder.draw()
            progress.training_seconds += training.lap()
            if selection.gave_up:
                break
            if stop and step < total:
                raise interrupts.Interrupted(
                    f"Stopped, and saved step {step} of {total}. Run the same command to resume.",
                    stop,
                )
    return state


def _divides(period: int, count: int) -> bool:
    return period > 0 and count % period == 0


def _evaluate(trainer: Trainer, state: TrainState, *, last: bool) -> dict[str, float]:
    scores = trainer.job.evaluate(state.variables(), last=last)
    if state.ema:
        raw = trainer.job.evaluate(state.variables(averaged=False), last=False)
        scores |= {f"{name}_raw": raw[name] for name in raw if not name.endswith("_examples")}
    return scores


def _line(trainer: Trainer, progress: Progress) -> dict[str, Any]:
    line = {
        "step": progress.step,
        "epoch": progress.step / trainer.steps_per_epoch,
        "seconds": round(progress.seconds, 3),
    }
    plan = trainer.plan
    if (
        rate := applied_rate(plan.optimizer, plan.settings, plan.schedule, progress.step - 1)
    ) is not None:
        line["learning_rate"] = rate
    return line | take_means(progress.since_log)


def _headline(scores: dict[str, float]) -> str:
    shown = [name for name in scores if not name.endswith(("_examples", "_raw"))]
    return ", ".join(f"{name.replace('_', ' ')} {as_text(name, scores[name])}" for name in shown)
