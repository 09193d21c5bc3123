"""Boxes and points, which follow the pixels on the host."""

from dataclasses import dataclass, field

import numpy as np


@dataclass
class Points:
    """(x, y) rows of a whole batch, and the sample that each belongs to."""

    xy: np.ndarray
    owners: np.ndarray

    @classmethod
    def of(cls, xy: np.ndarray, counts: np.ndarray) -> "Points":
        return cls(xy.astype(np.float64), np.repeat(np.arange(len(counts)), counts))


@dataclass
class Marks:
    """`boxes` holds two corners for each object. An object that is not `alive` is not delivered.

    Every method changes the `active` samples only.
    """

    boxes: Points
    points: dict[str, Points] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.alive = np.ones(len(self.boxes.owners), bool)
        #: For each set of points, those that no crop has cut off.
        self.inside = {name: np.ones(p.xy.shape[:-1], bool) for name, p in self.points.items()}

    def move(self, matrices: np.ndarray, active: np.ndarray, mirrors: bool = False) -> None:
        """Apply each sample's `3×3` matrix, from old to new (x, y).

        As in torchvision, a point names a pixel, so a mirror maps `x` to `width - 1 - x`.
        """
        matrices = np.where(active[:, None, None], matrices, np.eye(3))
        corners = self.boxes.xy[:, [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1]]
        corners = _mapped(matrices[self.boxes.owners], corners)
        self.boxes.xy = np.stack([corners.min(1), corners.max(1)], 1)
        half = 0.5 * mirrors
        for points in self.points.values():
            points.xy = _mapped(matrices[points.owners], points.xy + half) - half

    def shift(self, offsets: np.ndarray, active: np.ndarray) -> None:
        """`offsets` are (down, right)."""
        self.move(axis_maps(np.ones(offsets.shape), offsets), active)

    def clip(self, sizes: np.ndarray, active: np.ndarray) -> None:
        """Cut boxes to the image. One with nothing left takes its object along."""
        limits = np.where(active[:, None], sizes[:, ::-1], np.inf)[:, None]
        floors = np.where(active, 0, -np.inf)[:, None, None]
        owners = self.boxes.owners
        self.boxes.xy = self.boxes.xy.clip(floors[owners], limits[owners])
        self.alive &= (self.extents > 1e-3).all(1) | ~active[owners]
        for name, points in self.points.items():
            within = (points.xy >= floors[points.owners]) & (points.xy <= limits[points.owners])
            self.inside[name] &= within.all(-1)

    def drop(self, unwanted: np.ndarray, active: np.ndarray) -> None:
        self.alive &= ~(unwanted & active[self.boxes.owners])

    @property
    def extents(self) -> np.ndarray:
        """Each box's (width, height)."""
        return np.asarray(self.boxes.xy[:, 1] - self.boxes.xy[:, 0])


def axis_maps(scales: np.ndarray, offsets: np.ndarray | float = 0) -> np.ndarray:
    """Matrices that scale and then shift each axis, from (vertical, horizontal) pairs."""
    matrices = np.tile(np.eye(3), (len(scales), 1, 1))
    matrices[:, [1, 0], [1, 0]] = scales
    matrices[:, [1, 0], 2] = offsets
    return matrices


def _mapped(matrices: np.ndarray, xy: np.ndarray) -> np.ndarray:
    """`M×3×3` matrices on `M×K×2` points."""
    return np.asarray(xy @ matrices[:, :2, :2].swapaxes(1, 2) + matrices[:, None, :2, 2])
