"""A Ctrl-C that cannot get lost.

Python raises it wherever the program happens to be. While libraries are imported, that is often a
callback of the garbage collector, which drops it, or an extension's start-up, which crashes.
"""

import _thread
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def insistent() -> Iterator[None]:
    in_main = threading.current_thread() is threading.main_thread()
    if not in_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    pressed, done, hook = threading.Event(), threading.Event(), sys.unraisablehook

    # A real signal also ends a wait. Windows has only the imitation.
    send: Any = getattr(signal, "pthread_kill", lambda *_: _thread.interrupt_main())

    def repeat() -> None:
        while not done.wait(0.1):
            if signal.getsignal(signal.SIGINT) is handle:
                send(threading.main_thread().ident, signal.SIGINT)

    repeater = threading.Thread(target=repeat, daemon=True)

    def handle(_: int, frame: Any) -> None:
        if not pressed.is_set():
            pressed.set()
            repeater.start()
        if _is_importing(frame):  # It cannot be unwound safely, and a kill loses nothing.
            os.write(2, b"Stopped.\n")
            os._exit(130)
        if not done.is_set() and not isinstance(sys.exception(), KeyboardInterrupt):
            raise KeyboardInterrupt

    def quiet(unraisable: Any) -> None:
        if unraisable.exc_type is not KeyboardInterrupt:
            hook(unraisable)

    signal.signal(signal.SIGINT, handle)
    sys.unraisablehook = quiet
    try:
        yield
    except Exception:
        if not pressed.is_set():  # Otherwise a library turned it into an error of its own.
            raise
    finally:
        done.set()
        if repeater.is_alive():
            repeater.join()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if sys.unraisablehook is quiet:  # After a failed save, another must stay.
            sys.unraisablehook = hook
    if pressed.is_set():
        raise KeyboardInterrupt


def _is_importing(frame: Any) -> bool:
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None
