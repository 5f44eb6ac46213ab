"""Ctrl-C and SIGTERM ask the loop to save and stop. A second one stops it at once."""

import contextlib
import signal
import threading
from collections.abc import Iterator

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupted(KeyboardInterrupt):
    def __init__(self, message: str, number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + number


@contextlib.contextmanager
def deferred() -> Iterator[list[int]]:
    """Yields a list to which a signal adds its number."""
    received: list[int] = []
    in_main = threading.current_thread() is threading.main_thread()  # No other may set handlers.
    before = {number: signal.getsignal(number) for number in _SIGNALS if in_main}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def note(number: int, _: object) -> None:
        received.append(number)
        restore()

    for number in before:
        signal.signal(number, note)
    try:
        yield received
    finally:
        restore()
