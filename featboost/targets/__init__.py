"""What is predicted: a class, a grade, a number or survival."""

from featboost.targets.classification import ClassTarget, OrdinalTarget
from featboost.targets.protocol import Target
from featboost.targets.regression import NumberTarget, SurvivalTarget

TARGETS: dict[str, Target] = {
    target.name: target
    for target in (ClassTarget(), OrdinalTarget(), NumberTarget(), SurvivalTarget())
}

__all__ = ["TARGETS", "Target"]
