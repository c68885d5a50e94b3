"""The radiological orientation of a slice. Directions are in DICOM's LPS coordinate system."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

SAGITTAL, CORONAL, AXIAL = range(3)
# For each plane, the row direction and the column direction of the standard view.
_VIEWS = np.array([[[0, 1, 0], [0, 0, -1]], [[1, 0, 0], [0, 0, -1]], [[1, 0, 0], [0, 1, 0]]])


def compute_slice_normal(
    row_direction: ArrayLike, column_direction: ArrayLike
) -> NDArray[np.float64]:
    """Return the direction in which slices are ordered: left, posterior or superior."""
    normal = np.cross(np.asarray(row_direction, float), np.asarray(column_direction, float))
    return normal * np.sign(normal[np.abs(normal).argmax()])


def apply_radiological_view[T: np.generic](
    image: NDArray[T], row_direction: NDArray[np.float64], column_direction: NDArray[np.float64]
) -> NDArray[T]:
    """Transpose and flip `image`, which has the given directions, to the radiological view."""
    # The plane is normal to the axis with the smallest component in the image.
    plane = (np.square(row_direction) + np.square(column_direction)).argmin()
    target_row, target_column = _VIEWS[plane]
    if abs(target_row @ row_direction) < abs(target_row @ column_direction):
        image = image.swapaxes(0, 1)
        row_direction, column_direction = column_direction, row_direction
    y_step = -1 if target_column @ column_direction < 0 else 1
    x_step = -1 if target_row @ row_direction < 0 else 1
    return np.ascontiguousarray(image[::y_step, ::x_step])
