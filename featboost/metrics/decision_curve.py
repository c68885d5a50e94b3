"""Decision curve analysis (Vickers and Elkin 2006)."""

import numpy as np
from numpy.typing import NDArray

from featboost.metrics.classification import FloatArray


def compute_net_benefit(
    is_positive: NDArray[np.bool_], probabilities: FloatArray, thresholds: FloatArray
) -> FloatArray:
    """Return the net benefit of acting on the rows whose probability reaches each threshold.

    That is true positives minus false positives weighted by the threshold's odds, per row.
    """
    true_positives, false_positives = (
        mask.sum() - np.searchsorted(np.sort(probabilities[mask]), thresholds)
        for mask in (is_positive, ~is_positive)
    )
    odds = thresholds / (1 - thresholds)
    net_benefit: FloatArray = (true_positives - odds * false_positives) / len(is_positive)
    return net_benefit
