"""Tells the user when the devices often have nothing to do while a batch is being read."""

import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator
from typing import ClassVar

from vit_jax.data.loader import Batch
from vit_jax.data.threads import cores
from vit_jax.messages import say


def noting_waits(
    batches: Iterable[Batch], is_idle: Callable[[], bool], rows: int
) -> Iterator[Batch]:
    """Yields the batches, each of so many rows, and says once if the devices wait for them."""
    waits = Waits()
    has_told = False
    asked = time.perf_counter()
    for number, batch in enumerate(batches):
        if number > 0 and not has_told:  # The first batch is always waited for.
            note = waits.add(time.perf_counter() - asked, is_idle(), rows)
            if note:
                say(note)
                has_told = True
        yield batch
        asked = time.perf_counter()


@dataclasses.dataclass
class Waits:
    """Judges one stretch of steps after another, each with at least `seconds_judged` of waiting."""

    steps: int = 0
    idle_steps: int = 0
    seconds: float = 0.0
    seconds_judged: ClassVar = 5.0

    def add(self, seconds: float, is_idle: bool, rows: int) -> str:
        """Takes the wait for one batch, and returns a note if a stretch has ended badly."""
        self.steps += 1
        self.seconds += seconds
        if is_idle and seconds > 1e-3:
            self.idle_steps += 1
        if self.steps < 10 or self.seconds < self.seconds_judged:
            return ""
        fraction = self.idle_steps / self.steps
        mean_wait = self.seconds / self.steps
        self.steps = 0
        self.idle_steps = 0
        self.seconds = 0.0
        if fraction <= 0.5:
            return ""
        return (
            f"Note: the devices wait for data in {fraction:.0%} of the steps. A batch of {rows:,} "
            f"images comes {mean_wait:.2g} s late, on {cores()} core(s). Use more cores, a process "
            "for each device, a faster disk or smaller files."
        )
