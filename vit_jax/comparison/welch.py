"""How far apart two means are, given how much each one's seeds differ."""

from collections.abc import Sequence

import numpy as np
from scipy import stats


def welch_interval(values: Sequence[float], baseline: Sequence[float]) -> list[float] | None:
    """Of mean(values) - mean(baseline), at 95%. It does not take the two spreads to be equal.

    One seed shows no spread. Nor do seeds that all agree, as they can on a small split.
    """
    if min(len(values), len(baseline)) < 2 or not (np.ptp(values) or np.ptp(baseline)):
        return None
    counts = np.array([len(values), len(baseline)])
    variances = np.array([np.var(values, ddof=1), np.var(baseline, ddof=1)]) / counts
    freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
    middle = np.mean(values) - np.mean(baseline)
    return [float(end) for end in stats.t.interval(0.95, freedom, middle, variances.sum() ** 0.5)]


def verdict(interval: list[float] | None, maximize: bool) -> str:
    if interval is None or interval[0] <= 0 <= interval[1]:
        return "unclear"
    return "better" if (interval[0] > 0) == maximize else "worse"
