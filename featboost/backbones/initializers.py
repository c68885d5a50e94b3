"""Analytic and seeded kernels, and the fixed-point grid of the integer networks."""

import numpy as np
from numpy.typing import NDArray

type Kernel = NDArray[np.float32]

# With 7-bit weights, two products with 8-bit inputs fit the 16-bit sum of a CPU without VNNI.
WEIGHT_LIMIT = 63
# Activation levels per unit of a bias or a feature. It keeps both in the range that optimizers expect.
UNIT = 32

_Y, _X = np.mgrid[-5:6, -5:6].astype(float)
_LUMINANCE = np.array([1, 1, 1]) / 3**0.5
_RED_GREEN = np.array([1, -1, 0]) / 2**0.5
_YELLOW_BLUE = np.array([1, 1, -2]) / 6**0.5


def sample_he_normal(random_state: np.random.RandomState, shape: tuple[int, ...]) -> Kernel:
    """Sample from NumPy's legacy generator, since Keras's initializers differ between backends."""
    fan_in = np.prod(shape[:-1])
    return (random_state.standard_normal(shape) * np.sqrt(2 / fan_in)).astype(np.float32)


def compute_weight_scales(kernel: Kernel, axis: tuple[int, ...]) -> Kernel:
    """Return each filter's smallest power-of-two scale that maps its weights into ±WEIGHT_LIMIT."""
    max_weights = np.maximum(np.abs(kernel).max(axis=axis, keepdims=True), 1e-20)
    return np.exp2(np.ceil(np.log2(max_weights.astype(float) / WEIGHT_LIMIT))).astype(np.float32)


def quantize_kernel(kernel: Kernel) -> Kernel:
    """Round a Keras convolution kernel so that int8 represents it exactly."""
    scales = compute_weight_scales(kernel, axis=(0, 1, 2))
    return np.round(kernel / scales) * scales


def build_filter_bank() -> Kernel:
    """Return an 11×11×3×32 kernel: 20 Gabor filters on luminance, and 12 blob filters on colour."""
    filters = [
        (_LUMINANCE, _build_gabor(wavelength, phase, angle), 1.0)
        for wavelength, phase in ((3, 0), (4.5, np.pi / 2), (6, 0), (9, np.pi / 2), (11, 0))
        for angle in np.arange(4) * np.pi / 4
    ]
    # The gains compensate: colour varies less than luminance, and blobs respond more than edges.
    blob_gains = ((_build_gaussian(1.2) - _build_gaussian(2.6), 1), (_build_gaussian(2), 0.3))
    filters += [
        (color, sign * profile, color_gain * profile_gain)
        for color, color_gain in ((_LUMINANCE, 1), (_RED_GREEN, 2), (_YELLOW_BLUE, 2))
        for profile, profile_gain in blob_gains
        for sign in (1, -1)
    ]
    kernels = [
        gain * profile[..., None] / np.linalg.norm(profile) * color
        for color, profile, gain in filters
    ]
    return np.stack(kernels, axis=-1).astype(np.float32)


def _build_gaussian(sigma: float) -> NDArray[np.float64]:
    gaussian = np.exp(-(_X**2 + _Y**2) / (2 * sigma**2))
    return gaussian / gaussian.sum()


def _build_gabor(wavelength: float, phase: float, angle: float) -> NDArray[np.float64]:
    envelope = _build_gaussian(min(0.45 * wavelength, 2.8))
    rotated_x = _X * np.cos(angle) + _Y * np.sin(angle)
    gabor = envelope * np.cos(2 * np.pi * rotated_x / wavelength + phase)
    return gabor - envelope * gabor.sum()
