"""Affine maps, as a `3×3` matrix for each sample.

A matrix takes an output's (x, y) to the input's, and counts from the top-left corner of the first
pixel, as Pillow's do.
"""

import numpy as np

_IDENTITY = np.eye(3)[None]


def shifts(offsets: np.ndarray) -> np.ndarray:
    matrices = _IDENTITY.repeat(len(offsets), 0)
    matrices[:, :2, 2] = offsets
    return matrices


def shears(values: np.ndarray, axis: int) -> np.ndarray:
    """x grows with y for axis 0, and y with x for axis 1."""
    matrices = _IDENTITY.repeat(len(values), 0)
    matrices[:, axis, 1 - axis] = values
    return matrices


def turns(degrees: np.ndarray) -> np.ndarray:
    """The image turns anticlockwise around the origin."""
    angles = np.radians(degrees)
    matrices = _IDENTITY.repeat(len(angles), 0)
    matrices[:, 0, 0] = matrices[:, 1, 1] = np.cos(angles).round(15)
    matrices[:, 1, 0] = np.sin(angles).round(15)
    matrices[:, 0, 1] = -matrices[:, 1, 0]
    return matrices


def around(centres: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    moved: np.ndarray = shifts(centres) @ matrices @ shifts(-centres)
    return moved
