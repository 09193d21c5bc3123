"""Boxes and points, which the host moves as the DALI graph moves the pixels."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from dali_pipes.fields import oriented


@dataclass
class PointSet:
    """The (x, y) of a whole batch as `N×K×2`, and the sample that each of the N belongs to."""

    xy: np.ndarray
    samples: np.ndarray
    #: Whether each row is two corners of a box, and whether the rows are those of the objects.
    is_boxes: bool = False
    of_objects: bool = False
    #: Whether each row is the four corners of an object's oriented box.
    is_oriented: bool = False

    def __post_init__(self) -> None:
        #: For each point: whether it is annotated, and whether no crop has cut it off.
        self.labelled, self.inside = np.ones((2, *self.xy.shape[:2]), bool)
        #: For each point, its stored index among the K. Flips may swap left and right.
        self.order = np.broadcast_to(np.arange(self.xy.shape[1]), self.xy.shape[:2])

    @classmethod
    def of(cls, xy: np.ndarray, counts: np.ndarray, **traits: bool) -> "PointSet":
        return cls(xy.astype(np.float64), np.repeat(np.arange(len(counts)), counts), **traits)

    @property
    def names_pixels(self) -> bool:
        """Whether its points stand for pixels, as keypoints do, rather than for edges."""
        return not (self.is_boxes or self.is_oriented)

    def map(self, function: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> None:
        """`function` takes the samples and their points. A box becomes that around its corners."""
        if not self.is_boxes:
            self.xy = function(self.samples, self.xy)
            return
        self.xy = oriented.bounds(function(self.samples, oriented.four_corners(self.xy)))

    def extend(self, other: "PointSet") -> None:
        for name in ("xy", "samples", "labelled", "inside", "order"):
            setattr(self, name, np.concatenate([getattr(self, name), getattr(other, name)]))


@dataclass
class Coordinates:
    """`boxes` holds two corners for each object. An object that is not `kept` is not delivered.

    Every method changes the `active` samples only.
    """

    boxes: PointSet = field(
        default_factory=lambda: PointSet(np.zeros((0, 2, 2)), np.zeros(0, int), True)
    )
    points: dict[str, PointSet] = field(default_factory=dict)
    #: Where a field needs them: each sample's moves so far, as one `3×3` matrix.
    matrices: np.ndarray | None = None
    #: The store rows that the objects come from. A mosaic has several for each sample.
    rows: np.ndarray = field(default_factory=lambda: np.zeros(0, int))

    def __post_init__(self) -> None:
        self.kept = np.ones(len(self.boxes.samples), bool)
        #: For each object: the share of its box that no edge has cut off, the factor by which
        #: geometry has changed areas there, and whether something may have been pasted over it.
        self.visible, self.area_factors = np.ones((2, len(self.kept)))
        self.is_pasted_on = np.zeros(len(self.kept), bool)
        #: For each of `rows`: its sample, and how its mask's ids are now numbered, as
        #: `id * factor + offset`.
        self.owners = np.arange(len(self.rows))
        self.id_factors, self.id_offsets = np.ones_like(self.owners), np.zeros_like(self.owners)
        #: For each of `rows`: 1 if it was blended in, so that its ids lie in a second map.
        self.layers = np.zeros_like(self.owners)

    def __bool__(self) -> bool:
        return bool(len(self.kept) or self.points or self.matrices is not None)

    def move(self, matrices: np.ndarray, active: np.ndarray, mirrors: bool = False) -> None:
        """Apply each sample's `3×3` matrix, from old to new (x, y).

        As in torchvision, a point names a pixel, so a mirror maps `x` to `width - 1 - x`.
        """
        matrices = np.where(active[:, None, None], matrices, np.eye(3))
        if self.matrices is not None:
            self.matrices = matrices @ self.matrices
        if len(self.kept):
            of_boxes, centres = matrices[self.boxes.samples], self.boxes.xy.mean(1)
            depths = (of_boxes[:, 2, :2] * centres).sum(1) + of_boxes[:, 2, 2]
            scales = np.linalg.det(matrices)[self.boxes.samples] / np.maximum(depths, 1e-9) ** 3
            self.area_factors = self.area_factors * np.abs(scales)
        for points in (self.boxes, *self.points.values()):
            half = 0.5 if mirrors and points.names_pixels else 0.0
            points.xy = points.xy + half
            points.map(lambda samples, xy: _mapped(matrices[samples], xy))
            points.xy -= half

    def swap(self, order: np.ndarray, chosen: np.ndarray) -> None:
        """Give the `chosen` samples' keypoints this order, in every set that has that many."""
        for points in self.points.values():
            count = points.xy.shape[1]
            if not points.names_pixels or count < len(order):
                continue
            rows = chosen[points.samples]
            full_order = np.concatenate([order, np.arange(len(order), count)])
            for name in ("xy", "labelled", "inside", "order"):
                values = getattr(points, name).copy()
                values[rows] = values[rows][:, full_order]
                setattr(points, name, values)

    def shift(self, offsets: np.ndarray, active: np.ndarray) -> None:
        """`offsets` are (down, right)."""
        offsets = offsets * active[:, None]
        if self.matrices is not None:
            self.matrices = axis_maps(np.ones(offsets.shape), offsets) @ self.matrices
        for points in (self.boxes, *self.points.values()):
            points.xy = points.xy + offsets[points.samples, None, ::-1]

    def clip(self, sizes: np.ndarray, active: np.ndarray, points: bool = True) -> None:
        """Cut boxes to the image. An object is dropped if nothing is left of its box.

        `points` outside are marked as cut off.
        """
        limits = np.where(active[:, None], sizes[:, ::-1], np.inf)[:, None]
        floors = np.where(active, 0, -np.inf)[:, None, None]
        areas_before = self.extents.prod(1)
        for point_set in (self.boxes, *self.points.values()):
            low, high = floors[point_set.samples], limits[point_set.samples]
            if point_set.is_boxes:
                point_set.xy = point_set.xy.clip(low, high)
            elif points and point_set.names_pixels:
                point_set.inside &= ((point_set.xy >= low) & (point_set.xy <= high)).all(-1)
        if corners := self.oriented:
            self._clip_oriented(corners, sizes, active)
        else:
            self.visible = self.visible * self.extents.prod(1) / np.maximum(areas_before, 1e-9)
        self.kept &= (self.extents > 1e-3).all(1) | ~active[self.boxes.samples]

    def clamp_points(self, sizes: np.ndarray, active: np.ndarray) -> None:
        """Move points that lie outside to the nearest pixel."""
        for points in self.points.values():
            if points.names_pixels:
                clamped = points.xy.clip(0, sizes[points.samples, None, ::-1] - 1)
                points.xy = np.where(active[points.samples, None, None], clamped, points.xy)

    def number_ids(self, offset: int, count: int, active: np.ndarray) -> None:
        """Note that the masks' ids become `id * count + offset`, to share one map with others."""
        chosen = active[self.owners]
        self.id_offsets = np.where(chosen, self.id_offsets * count + offset, self.id_offsets)
        self.id_factors = np.where(chosen, self.id_factors * count, self.id_factors)

    def join(self, other: "Coordinates", active: np.ndarray) -> None:
        """Add the objects of each sample's partner."""
        self.kept = np.concatenate([self.kept, other.kept & active[other.boxes.samples]])
        self.boxes.extend(other.boxes)
        for name, points in self.points.items():
            points.extend(other.points[name])
        of_objects = ("visible", "area_factors", "is_pasted_on")
        for name in (*of_objects, "rows", "owners", "id_factors", "id_offsets", "layers"):
            setattr(self, name, np.concatenate([getattr(self, name), getattr(other, name)]))

    def drop(self, unwanted: np.ndarray, active: np.ndarray) -> None:
        self.kept &= ~(unwanted & active[self.boxes.samples])

    @property
    def extents(self) -> np.ndarray:
        """Each box's (width, height)."""
        return np.asarray(self.boxes.xy[:, 1] - self.boxes.xy[:, 0])

    @property
    def oriented(self) -> PointSet | None:
        """The objects' oriented boxes, if those are loaded."""
        return next((points for points in self.points.values() if points.is_oriented), None)

    def _clip_oriented(self, corners: PointSet, sizes: np.ndarray, active: np.ndarray) -> None:
        """A box that is cut keeps its angle. The upright one then fits what is left of it."""
        limits, is_active = sizes[corners.samples, ::-1], active[corners.samples]
        is_cut = ((corners.xy < -1e-6) | (corners.xy > limits[:, None] + 1e-6)).any((1, 2))
        cut = np.flatnonzero(is_cut & is_active & self.kept)
        whole, parts = corners.xy[cut], oriented.clipped(corners.xy[cut], limits[cut])
        upright = oriented.bounds(corners.xy)
        upright[cut] = oriented.bounds(parts)
        corners.xy[cut] = oriented.trimmed(whole, parts)
        self.visible[cut] *= oriented.areas(parts) / np.maximum(oriented.areas(whole), 1e-9)
        within = upright.clip(self.boxes.xy[:, :1], self.boxes.xy[:, 1:])
        self.boxes.xy = np.where(is_active[:, None, None], within, self.boxes.xy)


def axis_maps(scales: np.ndarray, offsets: np.ndarray | float = 0) -> np.ndarray:
    """Matrices that scale and then shift each axis, from (vertical, horizontal) pairs."""
    matrices = np.tile(np.eye(3), (len(scales), 1, 1))
    matrices[:, [1, 0], [1, 0]] = scales
    matrices[:, [1, 0], 2] = offsets
    return matrices


def _mapped(matrices: np.ndarray, xy: np.ndarray) -> np.ndarray:
    """`M×3×3` matrices on `M×K×2` points."""
    moved = xy @ matrices[:, :, :2].swapaxes(1, 2) + matrices[:, None, :, 2]
    return np.asarray(moved[..., :2] / np.maximum(moved[..., 2:], 1e-9))
