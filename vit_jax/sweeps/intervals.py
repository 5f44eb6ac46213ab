"""How far apart two scores are, given how much each one's seeds differ."""

import statistics
import warnings
from collections.abc import Sequence

import numpy as np
from scipy import stats

Seeds = Sequence[float]  # One setting's score under each seed.
ALPHA = 0.05  # How often an interval may miss the truth.
POWER = 0.8  # How often a difference should be found, once there are enough seeds.
MAX_SEEDS = 1000


def welch_interval(values: Seeds, baseline: Seeds, alpha: float = ALPHA) -> list[float] | None:
    """Returns Welch's interval for mean(values) - mean(baseline).

    Returns None for one seed, or for seeds that all agree, since they show no variance.
    """
    if min(len(values), len(baseline)) < 2 or not (np.ptp(values) or np.ptp(baseline)):
        return None
    with warnings.catch_warnings(action="ignore"):  # SciPy warns where one group's seeds all agree.
        test = stats.ttest_ind(values, baseline, equal_var=False)
    return [float(end) for end in test.confidence_interval(1 - alpha)]


def best_of_interval(
    arm: Sequence[Seeds], baseline: Sequence[Seeds], maximize: bool
) -> list[float] | None:
    """Returns an interval for the true score of an arm's best setting, less the baseline's best.

    The best of many means is partly the luckiest. So an arm's lead is the margin by which one of
    its settings surely beats all of the other arm's. ALPHA is divided among the arm's settings
    (Bonferroni). With one setting in each arm, the result is Welch's interval.
    """
    best = max if maximize else min
    if not welch_interval(best(arm, key=np.mean), best(baseline, key=np.mean)):
        return None
    if min(map(len, (*arm, *baseline))) < 2:
        return None

    def sure_lead(leader: Sequence[Seeds], other: Sequence[Seeds]) -> float:
        def over(ours: Seeds, theirs: Seeds) -> float:
            exact = [statistics.fmean(ours) - statistics.fmean(theirs)] * 2
            low, high = welch_interval(ours, theirs, ALPHA / len(leader)) or exact
            return low if maximize else -high

        return max(min(over(ours, theirs) for theirs in other) for ours in leader)

    least = sure_lead(arm, baseline)
    most = -sure_lead(baseline, arm)
    return [least, most] if maximize else [-most, -least]


def verdict(interval: list[float] | None, maximize: bool) -> str:
    if interval is None or interval[0] <= 0 <= interval[1]:
        return "unclear"
    return "better" if (interval[0] > 0) == maximize else "worse"


def seeds_needed(values: Seeds, baseline: Seeds, alpha: float = ALPHA) -> int | None:
    """Returns how many seeds a side would show this difference, if it is real, with POWER.

    Returns None if more than MAX_SEEDS would be needed.
    """
    variances = np.array([np.var(values, ddof=1), np.var(baseline, ddof=1)])
    seeds = np.arange(2, MAX_SEEDS + 1)
    freedom = (seeds - 1) * variances.sum() ** 2 / (variances**2).sum()  # Welch and Satterthwaite.
    margin = stats.t.ppf(1 - alpha / 2, freedom) + stats.t.ppf(POWER, freedom)
    enough = margin * np.sqrt(variances.sum() / seeds) <= abs(np.mean(values) - np.mean(baseline))
    return int(seeds[enough][0]) if enough.any() else None
