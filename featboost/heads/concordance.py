"""Harrell's concordance per row, so that a jackknife can subtract any group's pairs."""

import numpy as np
from numpy.typing import NDArray

from featboost.heads.ridge import FloatArray
from featboost.samples.table import IndexArray


def count_concordant_pairs(
    times: FloatArray, events: FloatArray, risks: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return each row's concordant and comparable pair counts. A tie in `risks` counts 0.5.

    A pair is comparable if one row has an event and the other has a later time, or is censored at
    the same time.
    """
    is_event = events > 0
    time_ranks = 2 * np.unique(times, return_inverse=True)[1] + ~is_event
    risk_ranks = np.unique(risks, return_inverse=True)[1]
    as_earlier = (
        _count_later_and_lower(time_ranks, risk_ranks, np.ones(len(times), bool)) * is_event
    )
    as_later = _count_later_and_lower(
        time_ranks.max() - time_ranks, risk_ranks.max() - risk_ranks, is_event
    )
    concordant_counts, comparable_counts = as_earlier + as_later
    return concordant_counts, comparable_counts


def _count_later_and_lower(
    time_ranks: IndexArray, risk_ranks: IndexArray, is_candidate: NDArray[np.bool_]
) -> FloatArray:
    """Return, per row, the counts of candidates with a later time and a lower risk, and of all later ones."""
    stride = time_ranks.max() + 1

    def count_later(buckets: IndexArray, mask: NDArray[np.bool_]) -> IndexArray:
        """Count the rows of `mask` that share a row's bucket and have a later time."""
        keys = buckets * stride + time_ranks
        sorted_keys = np.sort(keys[mask])
        bucket_ends = np.searchsorted(sorted_keys, (buckets + 1) * stride)
        return bucket_ends - np.searchsorted(sorted_keys, keys, "right")

    lower_counts = count_later(risk_ranks, is_candidate) / 2
    # A lower rank has the same bits above some bit, and 0 where this rank has 1.
    for bit in range(int(risk_ranks.max()).bit_length()):
        is_set = (risk_ranks >> bit) & 1 == 1
        lower_counts += is_set * count_later(risk_ranks >> (bit + 1), is_candidate & ~is_set)
    return np.array([lower_counts, count_later(np.zeros_like(risk_ranks), is_candidate)])
