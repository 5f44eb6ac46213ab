"""Ctrl-C and SIGTERM ask the loop to save and stop. A second one stops it at once.

SIGUSR2 warns a Slurm job of its time limit. The loop saves, and only then is the signal
passed on to the handler that was there before, which queues the job again.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from typing import Any

_STOPS = (signal.SIGINT, signal.SIGTERM)
_WARNINGS = (signal.SIGUSR2,) if hasattr(signal, "SIGUSR2") else ()
GRACE_SECONDS = 60  # The warning comes 90 s ahead. A long evaluation must not cost the requeue.


class Interrupted(KeyboardInterrupt):
    def __init__(self, message: str, number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + number


@contextlib.contextmanager
def deferred() -> Iterator[list[int]]:
    """Yields a list to which a signal adds its number."""
    received: list[int] = []
    in_main = threading.current_thread() is threading.main_thread()  # No other may set handlers.
    before: dict[int, Any] = {
        number: signal.getsignal(number) for number in (*_STOPS, *_WARNINGS) if in_main
    }
    pending: dict[int, threading.Timer] = {}

    def restore(numbers: Iterable[int]) -> None:
        for number in numbers:
            signal.signal(number, before[number] or signal.SIG_DFL)

    def note(number: int, _: object) -> None:
        received.append(number)
        restore(_STOPS if number in _STOPS else _WARNINGS)
        if number in _WARNINGS and callable(before[number]):
            pending[number] = threading.Timer(GRACE_SECONDS, os.kill, (os.getpid(), number))
            pending[number].start()

    for number in before:
        signal.signal(number, note)
    try:
        yield received
    finally:
        restore(before)
        for number, timer in pending.items():
            if not timer.finished.is_set():
                timer.cancel()
                signal.raise_signal(number)
