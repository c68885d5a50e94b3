"""Fixed images on which networks are compared. Stores and models depend on every pixel."""

import numpy as np
from numpy.typing import NDArray


def make_probe_images(size: int) -> NDArray[np.uint8]:
    """Return four images that resemble stained tissue, a CT slice, near-black and near-white.

    Integer arithmetic and NumPy's legacy generator make them identical on every machine.
    """
    random_state = np.random.RandomState(0)
    nuclei, stroma, gray = (_make_texture(random_state, size) for _ in range(3))
    stain = nuclei[..., None] * [6, 7, 3] + stroma[..., None] * [1, 4, 2]
    y, x = np.ogrid[:size, :size]
    body_mask = (2 * y - size) ** 2 + (2 * x - size) ** 2 < size**2 * 3 // 4
    images = [
        255 - stain // 10,
        np.repeat((gray * body_mask)[..., None], 3, axis=2),
        stain // 200,
        255 - stain // 200,
    ]
    return np.clip(images, 0, 255).astype(np.uint8)


def _make_texture(random_state: np.random.RandomState, size: int) -> NDArray[np.int64]:
    """Return value noise from 0 to 255, with octaves from 1 to 32 px."""
    total = np.zeros((size, size), np.int64)
    for period in (1, 2, 4, 8, 16, 32):
        lattice_size = size // period + 2
        lattice = random_state.randint(-60, 61, (lattice_size, lattice_size), dtype=np.int64)
        index, offset = np.divmod(np.arange(size), period)
        rows = lattice[index] * (period - offset)[:, None] + lattice[index + 1] * offset[:, None]
        total += (rows[:, index] * (period - offset) + rows[:, index + 1] * offset) // period**2
    return np.clip(128 + total, 0, 255)
