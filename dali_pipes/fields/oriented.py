"""The geometry of oriented boxes, each of which is `4×2` corners in order around it."""

import numpy as np

_TINY = 1e-9


def four_corners(boxes: np.ndarray) -> np.ndarray:
    """Clockwise from the top left, for upright boxes that are two corners each."""
    return np.asarray(boxes[:, [[0, 0], [1, 0], [1, 1], [0, 1]], [0, 1]])


def bounds(polygons: np.ndarray) -> np.ndarray:
    """Two corners of the upright box around each."""
    return np.stack([polygons.min(1), polygons.max(1)], 1)


def areas(polygons: np.ndarray) -> np.ndarray:
    x, y = polygons[..., 0], polygons[..., 1]
    return np.asarray(np.abs((x * np.roll(y, -1, 1) - y * np.roll(x, -1, 1)).sum(1)) / 2)


def to_xywhr(corners: np.ndarray) -> np.ndarray:
    """The smallest rectangle around each, as Ultralytics writes it.

    The width is the longer side. Its angle turns clockwise in the image, from -π/4 up to 3π/4.
    """
    # That rectangle has a side along a line between two corners.
    first, second = np.triu_indices(4, 1)
    lines = corners[:, second] - corners[:, first]
    angles = np.arctan2(lines[..., 1], lines[..., 0])
    cos, sin = np.cos(angles), np.sin(angles)
    turns = np.stack([cos, -sin, sin, cos], -1).reshape(*angles.shape, 2, 2)
    turned = corners[:, None] @ turns
    lows, sides = turned.min(2), np.ptp(turned, axis=2)
    best = np.arange(len(corners)), sides.prod(-1).round(6).argmin(1)
    centres = np.einsum("nij,nj->ni", turns[best], lows[best] + sides[best] / 2)
    is_higher = sides[best][:, 1] > sides[best][:, 0] + _TINY
    angle = (angles[best] + is_higher * np.pi / 2 + np.pi / 4) % np.pi - np.pi / 4
    return np.column_stack([centres, sides[best].max(1), sides[best].min(1), angle])


def clipped(polygons: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """What lies between 0 and each one's `limits` for (x, y), with many points repeated.

    Where nothing does, all points are one.
    """
    for axis in range(2):
        polygons = _on_one_side(polygons, polygons[..., axis])
        polygons = _on_one_side(polygons, limits[:, None, axis] - polygons[..., axis])
    return polygons


def trimmed(corners: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """Each box, shortened along its own sides until it just holds its part."""
    along = corners[:, 1] - corners[:, 0] + corners[:, 2] - corners[:, 3]
    across = corners[:, 3] - corners[:, 0] + corners[:, 2] - corners[:, 1]
    axes = np.stack([along, across], 1)
    return np.asarray(four_corners(bounds(parts @ np.linalg.pinv(axes))) @ axes)


def _on_one_side(polygons: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """One step of Sutherland and Hodgman's clipping, which keeps the positive `distances`."""
    following, next_distances = np.roll(polygons, -1, 1), np.roll(distances, -1, 1)
    is_inside, crosses = distances >= 0, (distances >= 0) != (next_distances >= 0)
    shares = distances / np.where(crosses, distances - next_distances, 1)
    crossings = polygons + shares[..., None] * (following - polygons)
    count, length = len(polygons), 2 * polygons.shape[1]
    points = np.stack([polygons, crossings], 2).reshape(count, length, 2)
    is_kept = np.stack([is_inside, crosses], 2).reshape(count, length)
    # A point that is not kept repeats the last one that is.
    sources = np.maximum.accumulate(np.where(is_kept, np.arange(length), -1), axis=1)
    sources = np.where(sources < 0, sources[:, -1:], sources)
    return np.take_along_axis(points, sources[..., None], 1)
