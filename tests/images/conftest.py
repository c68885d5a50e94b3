import numpy as np
import pytest


@pytest.fixture(scope="session")
def compute_pixel_error():
    """The mean difference between two images, in grey levels."""
    return lambda one, other: np.abs(np.asarray(one, float) - np.asarray(other, float)).mean()
