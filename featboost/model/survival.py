"""From a survival model's risks to survival probabilities at stated times."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from featboost.errors import FeatboostError, Option
from featboost.heads.cox import RiskSets
from featboost.heads.ridge import FloatArray

# One number, a list, or a string with commas.
type Times = float | Sequence[float] | str

_SLOPE_BOUNDS = (0.0, 4.0)
_MAX_LOG_HAZARD = 50


class BaselineHazard(Struct, frozen=True):
    """S(t) = exp(-H(t) exp(slope × risk)), where H is a step function.

    Parameters
    ----------
    event_times, cumulative_hazards : tuple of float
        H steps up to each of `cumulative_hazards` at the corresponding time.
    slope : float
        The calibration slope of the risks.
    max_time : float
        The longest follow-up, beyond which nothing is known.
    """

    event_times: tuple[float, ...]
    cumulative_hazards: tuple[float, ...]
    slope: float
    max_time: float

    @classmethod
    def fit(cls, risks: FloatArray, times: FloatArray, events: FloatArray) -> Self:
        """Fit Cox's model with held-out `risks` as its one covariate, and Breslow's baseline."""
        from scipy.optimize import minimize_scalar

        risk_sets = RiskSets.from_outcomes(times, events)

        def compute_loss(slope: float) -> float:
            return float(risk_sets.compute_likelihood(slope * risks[:, None])[0][0])

        slope = float(minimize_scalar(compute_loss, bounds=_SLOPE_BOUNDS, method="bounded").x)
        _, expected_events = risk_sets.compute_likelihood(slope * risks[:, None])
        hazards = expected_events[:, 0] / _compute_relative_hazards(slope, risks)
        event_times, first_rows = np.unique(times[events > 0], return_index=True)
        steps = hazards[events > 0][first_rows]
        return cls(tuple(event_times.tolist()), tuple(steps.tolist()), slope, float(times.max()))

    def predict_survival(self, risks: FloatArray, times: Sequence[float]) -> NDArray[np.float64]:
        """Return the probability that each row has no event up to and including each of `times`."""
        steps = np.searchsorted(self.event_times, times, side="right")
        hazards = np.r_[0, self.cumulative_hazards][steps]
        return np.exp(-np.outer(_compute_relative_hazards(self.slope, risks), hazards))


def resolve_times(
    times: Times | None, target: str, baseline_hazard: BaselineHazard | None
) -> list[float]:
    """Return the distinct numbers of `times`, if a model of `target` can predict at them."""
    if times is None:
        return []
    if target != "survival":
        raise FeatboostError(
            f"{Option('times')} is for a survival model, and this one has {Option('target', target)}."
        )
    if baseline_hazard is None:
        raise FeatboostError(
            f"{Option('times')} needs a baseline hazard, which models of format version 2 lack.\n"
            "Fit the model again with `featboost classify`."
        )
    items = times.split(",") if isinstance(times, str) else np.ravel(times).tolist()
    try:
        values = list(dict.fromkeys(map(float, items)))
    except TypeError, ValueError:
        raise FeatboostError(
            f"{Option('times')} must be numbers, such as 12,60; got {times!r}."
        ) from None
    for time in values:
        if not 0 <= time <= baseline_hazard.max_time:
            raise FeatboostError(
                f"{Option('times')}: {time:g} is outside the model's follow-up, which is 0 to "
                f"{baseline_hazard.max_time:g}.\nGive times in the unit of the training labels."
            )
    return values


def _compute_relative_hazards(slope: float, risks: FloatArray) -> NDArray[np.float64]:
    return np.exp((slope * risks.astype(float)).clip(-_MAX_LOG_HAZARD, _MAX_LOG_HAZARD))
