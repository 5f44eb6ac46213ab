"""Exports a model as files for other programs. No file gets its name until it has been checked."""

import contextlib
import copy
import os
import secrets
import shutil
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors

from vit_jax.cache import digest
from vit_jax.export.card import Scores, card_of, card_path, scores_of
from vit_jax.export.folder import write_folder
from vit_jax.export.onnx import write_onnx
from vit_jax.export.transformers import write_transformers
from vit_jax.inference.classifier import Classifier
from vit_jax.inference.onnx_graph import weights_path
from vit_jax.messages import InputError, cannot_write, say

FORMATS: dict[str, Any] = {
    "safetensors": write_folder,
    "onnx": write_onnx,
    "transformers": write_transformers,
}


def export(
    model: Any,
    form: str,
    out: Path,
    workdir: Path | None = None,
    precision: str = "float32",
    source: str = "",
    familiarity: bool = False,
) -> str:
    """Returns what the check found. `workdir` is the model's run, whose scores the card gives."""
    in_int8 = (form, precision) == ("onnx", "int8")
    if precision != "float32" and not in_int8:
        raise InputError("Exports are in float32, except for --format=onnx --precision=int8.")
    if source and not in_int8:
        raise InputError(
            "--data only works with --precision=int8, where it names the images to check the "
            "export on. Leave it out."
        )
    if familiarity and (form == "transformers" or not getattr(model, "familiarity", None)):
        raise InputError(
            "--familiarity needs --format=onnx, and a finished run that began from a pretrained "
            "model."
        )
    if form == "onnx" and not familiarity and getattr(model, "familiarity", None):
        say(
            "Note: with --familiarity, the file would also flag images that are unlike the "
            "training images."
        )
        model = copy.copy(model)
        model.familiarity = None  # Features of training images are given out only when asked for.
    _require_free([out, card_path(form, out), *([weights_path(out)] if form == "onnx" else [])])
    model = model.merged() if isinstance(model, Classifier) else model
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with drafts_for(out) as scratch:
            draft = scratch / out.name
            if in_int8:
                checked = write_onnx(model, draft, True, source)
            else:
                checked = FORMATS[form](model, draft)
            scores = scores_of(model, workdir, precision) if workdir else Scores()
            card = card_of(model, form, draft, scores, checked if in_int8 else "")
            card_path(form, draft).write_text(card, encoding="utf-8", errors="backslashreplace")
    except (OSError, safetensors.SafetensorError) as error:
        raise cannot_write(out, error, "--out") from error
    return checked


def _require_free(paths: list[Path]) -> None:
    """Checks that no path is taken. An export replaces nothing, not even an earlier export."""
    for path in paths:
        if os.path.lexists(path):
            raise InputError(f"{path} exists already. Delete it, or choose another --out.")


# A hidden folder in which an export is written, and which no polite signal leaves behind.


# Ctrl-C, `kill`, a closed terminal, and the warnings of schedulers. Windows has only the first two.
_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU")


@contextlib.contextmanager
def drafts_for(out: Path) -> Iterator[Path]:
    """Yields a folder whose files move to beside `out` at the end, unless the block fails."""
    folder = out.parent
    prefix = f".export-{digest(os.fsencode(out.name))[:8]}-"
    scratch = folder / f"{prefix}{secrets.token_hex(8)}"
    complete = False

    def finish() -> None:
        try:
            if complete and scratch.exists():
                names = [draft.name for draft in scratch.iterdir()]
                _require_free([folder / name for name in names])  # One may have appeared since.
                for name in names:
                    (scratch / name).rename(folder / name)
                for abandoned in folder.glob(f"{prefix}*"):  # Left by an export that was killed.
                    shutil.rmtree(abandoned, ignore_errors=True)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def stop(number: int, frame: Any) -> None:
        """Cleans up here, since a library may swallow an exception that a signal raises."""
        finish()
        handler = before[number]
        signal.signal(number, handler)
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
    """Returns the signals that would end the program, with their present handlers."""
    if threading.current_thread() is not threading.main_thread():  # No other may set handlers.
        return {}
    numbers = [getattr(signal, name) for name in _SIGNALS if hasattr(signal, name)]
    return {
        number: handler
        for number, handler in zip(numbers, map(signal.getsignal, numbers), strict=True)
        if handler == signal.SIG_DFL or (number == signal.SIGINT and callable(handler))
    }
