"""The command line. Results go to standard output, and everything else to standard error."""

import _thread
import atexit
import contextlib
import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, 2 for bad input, 1 for another failure, or 128 + the signal that stopped it."""
    # Importing and tracing make millions of objects that last. At its default rate, the garbage
    # collector spends much of the start-up looking them over.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)  # The collector need not run once more at exit, either.
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale's encoding may lack a name's letters.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        with insistent():
            return _run(list(sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "Stopped.", file=sys.stderr)
        return getattr(interrupt, "exit_status", 130)


def _run(argv: list[str]) -> int:
    from vit_jax.cli.train import parse
    from vit_jax.messages import InputError, RunError, cause_of, say

    try:
        arguments = parse(argv)
        status = arguments.run(arguments) or 0
        sys.stdout.flush()
        return status
    except (InputError, RunError) as error:
        say(f"Error: {error}")
        return 2 if isinstance(error, InputError) else 1
    except OSError as error:
        if not isinstance(error, BrokenPipeError):  # A closed pipe, as after `| head`, is normal.
            say(f"Error: {cause_of(error)}.")
        try:
            sys.stdout.flush()
        except OSError:  # Python would fail again, flushing at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


@contextlib.contextmanager
def insistent() -> Iterator[None]:
    """Repeats a Ctrl-C until the program has stopped.

    Python raises KeyboardInterrupt wherever the program happens to be. That is often a callback of
    the garbage collector, which drops the exception, or an extension's start-up, which crashes.
    """
    in_main = threading.current_thread() is threading.main_thread()
    if not in_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    pressed = threading.Event()
    done = threading.Event()
    hook = sys.unraisablehook

    # A real signal also ends a blocking call. Windows can only imitate one.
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
        if _is_importing(frame):  # An import cannot be unwound safely, and no work is lost yet.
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
        if not pressed.is_set():  # A library may turn a Ctrl-C into an error of its own.
            raise
    finally:
        done.set()
        if repeater.is_alive():
            repeater.join()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if sys.unraisablehook is quiet:  # A failed save installs a hook that must stay.
            sys.unraisablehook = hook
    if pressed.is_set():
        raise KeyboardInterrupt


def _is_importing(frame: Any) -> bool:
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None
