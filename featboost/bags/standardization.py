"""Standardizing features, of which some can be nearly constant."""

import numpy as np

from featboost.store import Features


def fit_standardization(features: Features) -> tuple[Features, Features]:
    """Return each column's mean, and the factor that scales it to unit variance."""
    std = features.std(axis=0)
    # Without the floor, a nearly constant column would dominate whenever it does vary.
    scale: Features = np.reciprocal(np.maximum(std, 0.1 * std.mean() + 1e-12))
    return features.mean(axis=0), scale
