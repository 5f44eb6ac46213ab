"""What the program tells its user: progress, and the errors that need no traceback."""

import errno
import functools
import os
import re
import sys
import unicodedata
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

MODEL_KINDS = (
    "a workdir, an exported folder, hf:OWNER/NAME, a Hugging Face or timm folder, or a Google .npz"
)
DISK_FULL = "the disk is full"


class InputError(ValueError):
    """Bad input. The message names the cause and the fix. The command exits with status 2."""


class UnreadableImage(InputError):
    """An image cannot be decoded. The message is the cause, without the file's name."""


class RunError(RuntimeError):
    """A failure that is understood, such as a full disk. The command exits with status 1."""


class Diverged(RunError):
    """The loss or the weights are no longer finite."""


def cause_of(error: BaseException) -> str:
    """Returns an error's cause in one line. Libraries wrap the system's error in pages of text."""
    text = str(error)
    if code := re.search(r"os_error_code='(\d+)'", text):  # TensorStore puts the code last.
        text = os.strerror(int(code[1]))
    return DISK_FULL if "No space left" in text else text.partition("\n")[0][:300]


# The errors that mean a path cannot be used. Any other is a failure of the write, not bad input.
_BAD_PATH = (
    errno.EACCES,
    errno.EEXIST,
    errno.EINVAL,
    errno.EISDIR,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EPERM,
    errno.EROFS,
)


def cannot_write(path: object, error: Exception, flag: str) -> InputError | RunError:
    """Returns the error for a failed write to a path that the user chose with `flag`."""
    cause = cause_of(error)
    if cause == DISK_FULL:
        return RunError(f"Cannot write {path}: {cause}. Make room, or choose another {flag}.")
    cause = getattr(error, "strerror", None) or cause
    if getattr(error, "errno", None) in _BAD_PATH:
        return InputError(f"Cannot write {path}: {cause}. Choose another {flag}.")
    return RunError(f"Cannot write {path}: {cause}. Fix that, or choose another {flag}.")


def say(message: str) -> None:
    """Writes a line to standard error, above any progress bar."""
    tqdm.write(message, file=sys.stderr)


@functools.cache
def say_once(message: str) -> None:
    """Says a message only the first time, for code that is traced or run several times."""
    say(message)


def progress_bar(iterable: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """Returns a progress bar, which is redrawn rarely when standard error is a log file."""
    interval = 0.2 if sys.stderr.isatty() else 30.0
    return tqdm(iterable, mininterval=interval, maxinterval=60, smoothing=0.05, **options)


def listed(items: Iterable[object], most: int = 20) -> str:
    """Puts each item on an indented line, and cuts a long list short with a count."""
    lines = [f"\n  {printable(str(item))}" for item in items]
    rest = f"\n  ... and {len(lines) - most:,} more" if len(lines) > most else ""
    return "".join(lines[:most]) + rest


def printable(text: str) -> str:
    """Escapes control characters, and the bytes of a file name that are not valid text."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") else c for c in text)


# The scores that are stored as fractions and shown as percentages. Others are shown as they are.
FRACTIONS = (
    "accuracy",
    "average_precision",
    "balanced_accuracy",
    "exact_match",
    "iou",
    "knn_accuracy",
    "match_accuracy",
    "mean_average_precision",
    "miou",
    "pixel_accuracy",
    "sure_share",
    "top_k_accuracy",
)


def is_fraction(score: str) -> bool:
    """Says whether a score is one of `FRACTIONS`, as it is or as a log names it: val_miou_raw."""
    return re.sub(r"^(start_)?(train_|val_|test_)?|_raw$", "", score) in FRACTIONS


def as_text(score: str, value: float) -> str:
    """Formats a score's value for people to read."""
    return f"{value:.2%}" if is_fraction(score) else f"{value:.4g}"


def note_on_accuracy(scores: dict[str, Any], prefix: str = "") -> str:
    """Returns a note if the accuracy is 5 points or more above the balanced accuracy."""
    balanced = scores.get(f"{prefix}balanced_accuracy", 1.0)
    if scores.get(f"{prefix}accuracy", 0.0) - balanced < 0.05:
        return ""
    return f"The accuracy hides mistakes on rare classes: balanced accuracy is {balanced:.1%}."
