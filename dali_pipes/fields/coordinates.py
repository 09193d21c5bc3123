"""Boxes and points, which the host moves as the DALI graph moves the pixels."""

from dataclasses import dataclass, field

import numpy as np


@dataclass
class PointSet:
    """(x, y) rows of a whole batch, and the sample that each belongs to."""

    xy: np.ndarray
    samples: np.ndarray

    @classmethod
    def of(cls, xy: np.ndarray, counts: np.ndarray) -> "PointSet":
        return cls(xy.astype(np.float64), np.repeat(np.arange(len(counts)), counts))


@dataclass
class Coordinates:
    """`boxes` holds two corners for each object. An object that is not `kept` is not delivered.

    Every method changes the `active` samples only.
    """

    boxes: PointSet = field(default_factory=lambda: PointSet(np.zeros((0, 2, 2)), np.zeros(0, int)))
    points: dict[str, PointSet] = field(default_factory=dict)
    #: Where a field needs them: each sample's moves so far, as one `3×3` matrix.
    matrices: np.ndarray | None = None

    def __post_init__(self) -> None:
        self.kept = np.ones(len(self.boxes.samples), bool)
        #: For each set of points, those that no crop has cut off.
        self.inside = {name: np.ones(p.xy.shape[:-1], bool) for name, p in self.points.items()}

    def __bool__(self) -> bool:
        return bool(len(self.kept) or self.points or self.matrices is not None)

    def move(self, matrices: np.ndarray, active: np.ndarray, mirrors: bool = False) -> None:
        """Apply each sample's `3×3` matrix, from old to new (x, y).

        As in torchvision, a point names a pixel, so a mirror maps `x` to `width - 1 - x`.
        """
        matrices = np.where(active[:, None, None], matrices, np.eye(3))
        if self.matrices is not None:
            self.matrices = matrices @ self.matrices
        corners = self.boxes.xy[:, [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1]]
        corners = _mapped(matrices[self.boxes.samples], corners)
        self.boxes.xy = np.stack([corners.min(1), corners.max(1)], 1)
        half = 0.5 * mirrors
        for points in self.points.values():
            points.xy = _mapped(matrices[points.samples], points.xy + half) - half

    def shift(self, offsets: np.ndarray, active: np.ndarray) -> None:
        """`offsets` are (down, right)."""
        self.move(axis_maps(np.ones(offsets.shape), offsets), active)

    def clip(self, sizes: np.ndarray, active: np.ndarray) -> None:
        """Cut boxes to the image. An object is dropped if nothing is left of its box."""
        limits = np.where(active[:, None], sizes[:, ::-1], np.inf)[:, None]
        floors = np.where(active, 0, -np.inf)[:, None, None]
        samples = self.boxes.samples
        self.boxes.xy = self.boxes.xy.clip(floors[samples], limits[samples])
        self.kept &= (self.extents > 1e-3).all(1) | ~active[samples]
        for name, points in self.points.items():
            within = (points.xy >= floors[points.samples]) & (points.xy <= limits[points.samples])
            self.inside[name] &= within.all(-1)

    def drop(self, unwanted: np.ndarray, active: np.ndarray) -> None:
        self.kept &= ~(unwanted & active[self.boxes.samples])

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
