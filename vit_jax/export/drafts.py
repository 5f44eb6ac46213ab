"""A hidden folder in which an export is written, and which no polite signal leaves behind."""

import contextlib
import os
import secrets
import shutil
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# Ctrl-C, `kill`, a closed terminal, and the warnings of schedulers. Windows has only the first two.
_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU")


@contextlib.contextmanager
def drafts_for(folder: Path) -> Iterator[Path]:
    """What is in the yielded folder moves to `folder` at the end, unless the block fails."""
    scratch, complete = folder / f".export-{secrets.token_hex(8)}", False

    def finish() -> None:
        try:
            for draft in list(scratch.iterdir()) if complete and scratch.exists() else ():
                draft.rename(folder / draft.name)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def stop(number: int, frame: Any) -> None:
        """Cleans up here, since a library may swallow an exception that a signal raises."""
        finish()
        signal.signal(number, handler := before[number])
        if callable(handler):
            signal.raise_signal(number)
        else:
            os._exit(128 + number)

    before = _fatal_signals()
    try:
        for number in before:
            signal.signal(number, stop)
        scratch.mkdir()
        yield scratch
        complete = True
    finally:
        try:
            finish()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def _fatal_signals() -> dict[int, Any]:
    """Those that would end the program, with their handlers."""
    if threading.current_thread() is not threading.main_thread():  # No other may set handlers.
        return {}
    numbers = [getattr(signal, name) for name in _SIGNALS if hasattr(signal, name)]
    return {
        number: handler
        for number, handler in zip(numbers, map(signal.getsignal, numbers), strict=True)
        if handler == signal.SIG_DFL or (number == signal.SIGINT and callable(handler))
    }
