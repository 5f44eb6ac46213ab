"""What the lessons share: exercises that check themselves, and a table of numbers as a figure."""

from collections.abc import Callable
from typing import Any

import numpy as np

CHECKS: dict[str, Callable[[Any], None]] = {}  # By exercise. build.py gives them the solutions.


def checks(answer: Callable[..., Any]) -> Callable[[Callable[[Any], None]], None]:
    """Runs the function below it on your `answer`, and says how that went."""

    def run(check: Callable[[Any], None]) -> None:
        CHECKS[answer.__name__] = check
        try:
            check(answer)
        except NotImplementedError:
            print(f"{answer.__name__}: not done yet.")
        except AssertionError as error:
            print(f"{answer.__name__}: not right yet. {error}")
        else:
            print(f"{answer.__name__}: right.")

    return run


def same(actual: Any, expected: Any, tolerance: float = 1e-4) -> None:
    """Fails unless the two have one shape, and the same numbers but for rounding."""
    shapes = np.shape(actual), np.shape(expected)
    assert shapes[0] == shapes[1], "The shape is {}, and should be {}.".format(*shapes)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def draw_table(axes: Any, table: Any, title: str, rows: str = "", columns: str = "") -> None:
    table = np.asarray(table)
    axes.imshow(table, cmap="Blues", vmin=min(table.min(), 0), vmax=1.6 * table.max())
    axes.set(title=title, ylabel=rows, xlabel=columns)
    axes.set(xticks=range(table.shape[1]), yticks=range(len(table)))
    for (row, column), value in np.ndenumerate(table):
        axes.text(column, row, f"{round(float(value), 2):g}", ha="center", va="center")
