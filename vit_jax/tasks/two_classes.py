"""With two classes, a model is a detector, and its user chooses the threshold at which it fires."""

from typing import Any

import numpy as np

from vit_jax.tasks.mistakes import accuracy_interval

# The thresholds do not depend on the data, so each one's interval holds.
THRESHOLDS = (0.001, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.7, 0.9, 0.99)


def auroc(logits: np.ndarray, labels: np.ndarray) -> float:
    """Returns the probability that a random image of each class is ranked in the right order.

    That is the area under the ROC curve. It is NaN if a class has no image, or a logit is NaN.
    """
    from sklearn.metrics import roc_auc_score

    # The probabilities would tie wherever the softmax rounds to 1, and the log-odds do not.
    log_odds = logits[:, 1].astype(float) - logits[:, 0].astype(float)
    if len(np.unique(labels)) < 2 or not np.isfinite(log_odds).all():
        return np.nan
    return float(roc_auc_score(labels, log_odds))


def flagged_at_thresholds(probabilities: np.ndarray, independent: float) -> list[dict[str, Any]]:
    """Returns how many of the probabilities reach each threshold, with a 95% interval.

    `independent` is the number of independent images that they are worth, since some are related.
    """
    rows = []
    for threshold in THRESHOLDS:
        flagged = int((probabilities >= threshold).sum())
        fraction = flagged / len(probabilities)
        rows.append(
            {
                "threshold": threshold,
                "flagged": flagged,
                "examples": len(probabilities),
                "fraction": fraction,
                "interval": accuracy_interval(fraction, independent),
            }
        )
    return rows
