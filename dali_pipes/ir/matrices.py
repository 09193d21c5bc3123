"""Affine and perspective maps, as a `3×3` matrix for each sample.

A matrix takes an output's (x, y) to the input's, and counts from the top-left corner of the first
pixel, as Pillow's do.
"""

import numpy as np

from dali_pipes.ir.ops import CODES, WARP_ADJUSTMENTS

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


def projections(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The matrices that take each sample's four points to four others."""
    points = np.concatenate([starts, np.ones((len(starts), 4, 1))], 2)
    system = np.zeros((len(starts), 4, 2, 8))
    system[:, :, 0, :3] = system[:, :, 1, 3:6] = points
    system[..., 6:] = -ends[..., None] * starts[:, :, None]
    solved = np.linalg.solve(system.reshape(-1, 8, 8), ends.reshape(-1, 8, 1))
    return np.insert(solved[..., 0], 8, 1, 1).reshape(-1, 3, 3)


def of_policy(codes: np.ndarray, values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Each adjustment's warp. An image turns around its centre, and shears from its corner."""
    shear_x, shear_y, shift_x, shift_y, degrees = (
        np.where(codes == CODES[name], values, 0) for name in WARP_ADJUSTMENTS
    )
    maps, (y, x) = turns(degrees), sizes.T / 2
    cos, sin = maps[:, 0, 0], maps[:, 1, 0]
    maps[:, 0, 2] = x - (cos * x - sin * y) - shift_x
    maps[:, 1, 2] = y - (sin * x + cos * y) - shift_y
    maps[:, 0, 1] += shear_x
    maps[:, 1, 0] += shear_y
    return maps
