"""XGBoost's Cox objective with scikit-survival's interface. Model files hold this import path."""

from typing import Self

import numpy as np
from numpy.typing import NDArray
from xgboost import XGBRegressor

from featboost.heads.ridge import FloatArray


class XGBCoxRegressor(XGBRegressor):
    """Fitted to a record array of `event` and `time`; predicts the log relative hazard."""

    def fit(self, X: FloatArray, y: NDArray[np.void]) -> Self:  # type: ignore[override]
        # XGBoost encodes censoring as a negative label, which a time of 0 cannot express. The
        # partial likelihood depends only on the order of the times, so ranks from 1 replace them.
        ranks = np.unique(y["time"], return_inverse=True)[1] + 1
        return super().fit(X, np.where(y["event"], ranks, -ranks))

    def predict(self, X: FloatArray) -> FloatArray:  # type: ignore[override]
        return super().predict(X, output_margin=True)
