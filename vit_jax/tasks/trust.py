"""How far a classifier's score, and its own confidence, can be believed."""

from typing import Any

import numpy as np

BINS = 15  # As in Guo et al. 2017, arXiv:1706.04599.


def accuracy_interval(right: np.ndarray) -> list[float]:
    """Wilson's 95% interval, for pictures drawn as these were. It says nothing of other seeds."""
    from scipy.stats import binomtest

    return list(map(float, binomtest(int(right.sum()), len(right)).proportion_ci(method="wilson")))


def calibration(confidence: np.ndarray, right: np.ndarray) -> dict[str, Any]:
    """Of the answers given with a probability of 80%, 80% should be right."""
    bins = np.ceil(np.nan_to_num(confidence) * BINS)
    rows = [
        {
            "confidence": float(confidence[among].mean()),
            "accuracy": float(right[among].mean()),
            "examples": int(among.sum()),
        }
        for among in (bins == number for number in np.unique(bins))
    ]
    gaps = sum(row["examples"] * abs(row["confidence"] - row["accuracy"]) for row in rows)
    return {"calibration_error": gaps / len(right), "reliability": rows}
