"""What the lessons share: exercises that check themselves, and a table of numbers as a figure."""

import inspect
import re
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).resolve().parent
CHECKS: dict[str, Callable[[Any], None]] = {}  # By exercise. build.py gives them the solutions.
_HINTS = {
    "TracerArrayConversion": "JAX cannot follow an array into np or scipy. Use jnp and jax.nn",
    "scalar-output": "jax.grad needs one number. Take the mean of the batch's losses",
    "string indexing": "Each entry of p is the matrix itself",
    "as an abstract array": "A compiled function takes only arrays, and no function",
    "current value of parameters": "Give optimizer.update the parameters too",
    "dot_general|matmul": "Print each array's shape. In a @ b, a's last axis meets b's rows",
    "shape|dimension|broadcast": "Print each array's shape. A mean may need keepdims=True",
}


def checks(answer: Callable[..., Any]) -> Callable[[Callable[[Any], None]], None]:
    """Runs the function below it on your `answer`, and says how that went."""

    def run(check: Callable[[Any], None]) -> None:
        CHECKS[answer.__name__] = check
        try:
            check(answer)
        except NotImplementedError:
            print(f"{answer.__name__}: not done yet.")
        except Exception as error:
            print(f"{answer.__name__}: not right yet. {_in_words(error, answer)}")
        else:
            print(f"{answer.__name__}: right.")

    return run


def _in_words(error: Exception, answer: Callable[..., Any]) -> str:
    if isinstance(error, AssertionError):
        return str(error)
    file = inspect.unwrap(answer).__code__.co_filename
    frames = traceback.extract_tb(error.__traceback__)
    lines = [x.line for x in frames if x.filename == file and x.name != "_"]
    cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}".rstrip(".")
    cause += next((f". {hint}" for words, hint in _HINTS.items() if re.search(words, cause)), "")
    return f"{cause}." + (f" It happened in: {lines[-1]}" if lines else "")


def same(
    actual: Any, expected: Any, tolerance: float = 1e-4, slips: dict[str, Any] | None = None
) -> None:
    """Fails unless the two have one shape, and the same numbers but for rounding.

    `slips` are the answers that the usual mistakes give, each under its hint.
    """
    assert actual is not None, "It returns nothing. End it with `return`."
    actual = np.asarray(actual, float)
    expected = np.asarray(expected, float)

    def equals(other: Any) -> bool:
        return np.shape(other) == actual.shape and np.allclose(actual, other, tolerance, tolerance)

    if equals(expected):
        return
    for hint, slip in ((slips or {}) | {"Its axes are the wrong way round.": expected.T}).items():
        assert not equals(slip), hint
    assert actual.shape == expected.shape, (
        f"Its shape is {actual.shape}, and should be {expected.shape}."
    )
    assert np.isfinite(actual).all(), "It has NaN or infinity. Look at each exp, log and division."
    factor = (actual * expected).sum() / (expected * expected).sum() if expected.any() else 0
    assert not (actual.size > 1 and factor and equals(factor * expected)), (
        f"Each number is {factor:.3g} times the right one. Look for a missing scale, sign or mean."
    )
    worst = np.unravel_index(np.abs(actual - expected).argmax(), actual.shape)
    place = f"At {list(map(int, worst))} it" if worst else "It"
    raise AssertionError(f"{place} is {actual[worst]:.4g}, and should be {expected[worst]:.4g}.")


def draw_table(axes: Any, table: Any, title: str, rows: str = "", columns: str = "") -> None:
    table = np.asarray(table)
    axes.imshow(table, cmap="Blues", vmin=min(table.min(), 0), vmax=1.6 * table.max())
    axes.set(title=title, ylabel=rows, xlabel=columns)
    axes.set(xticks=range(table.shape[1]), yticks=range(len(table)))
    for (row, column), value in np.ndenumerate(table):
        axes.text(column, row, f"{round(float(value), 2):g}", ha="center", va="center")
