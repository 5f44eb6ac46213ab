"""Holds back the signals that would stop the training loop, so that it can save first.

Ctrl-C and SIGTERM ask the loop to save and stop. A second one stops it at once.

SIGUSR2 warns a Slurm job of its time limit. The loop saves, and only then is the signal passed on
to the handler that was there before, which queues the job again.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from vit_jax.runtime import hosts

_STOPS = (signal.SIGINT, signal.SIGTERM)
_WARNINGS = (signal.SIGUSR2,) if hasattr(signal, "SIGUSR2") else ()
GRACE_SECONDS = 60  # The warning comes 90 s ahead. A long evaluation must not cost the requeue.


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, after it had saved."""

    def __init__(self, message: str, number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + number


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields a list to which each signal adds its number.

    No signal is dropped: if the block ends without having acted on one, this raises `Interrupted`.
    """
    received: list[int] = []
    handlers_before: dict[int, Any] = {}
    if threading.current_thread() is threading.main_thread():  # No other thread may set handlers.
        handlers_before = {number: signal.getsignal(number) for number in (*_STOPS, *_WARNINGS)}
    deadlines: dict[int, threading.Timer] = {}  # Each passes a warning on if the loop is too slow.

    def restore(numbers: Iterable[int]) -> None:
        for number in numbers:
            signal.signal(number, handlers_before[number] or signal.SIG_DFL)

    def defer(number: int, _: object) -> None:
        received.append(number)
        restore(_STOPS if number in _STOPS else _WARNINGS)
        if number in _WARNINGS and callable(handlers_before[number]):
            deadlines[number] = threading.Timer(GRACE_SECONDS, os.kill, (os.getpid(), number))
            deadlines[number].start()

    for number in handlers_before:
        signal.signal(number, defer)
    try:
        yield received
    finally:
        restore(handlers_before)
        for number, timer in deadlines.items():
            if not timer.finished.is_set():
                timer.cancel()
                signal.raise_signal(number)
    (late_signal,) = hosts.largest(max(received, default=0))  # All hosts must stop together.
    if late_signal:
        message = "Stopped, and saved the last step. Run the same command to resume."
        raise Interrupted(message, late_signal)
