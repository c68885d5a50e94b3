"""Importing Keras, whose TensorFlow backend `make run` does not install."""

import importlib
from types import ModuleType

from featboost.errors import MissingTensorFlowError


def import_keras() -> ModuleType:
    """Import Keras. Call this before the first `import keras` of a command.

    Returns
    -------
    module
        The `keras` module.

    Raises
    ------
    MissingTensorFlowError
        If TensorFlow is not installed. The message names the install line.
    """
    try:
        return importlib.import_module("keras")
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "tensorflow":
            raise
        raise MissingTensorFlowError(
            "Keras networks and training need TensorFlow, which is not installed.\n"
            "In featboost's directory, run `make install`, or in its environment: "
            "pip install tensorflow"
        ) from error
