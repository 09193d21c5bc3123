"""Boxes and polygons as annotation files write them."""

import math
from collections.abc import Iterable, Sequence
from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike

from dali_pipes.errors import DaliPipesError, SourceError
from dali_pipes.fields import Size


def around(points: ArrayLike) -> list[float]:
    """The XYXY box around (x, y) points."""
    xy = np.reshape(points, (-1, 2))
    return [*xy.min(0).tolist(), *xy.max(0).tolist()]


def around_rotated(box: Sequence[float], radians: float) -> list[float]:
    """The upright box around an XYXY box that is turned about its centre."""
    cos, sin = abs(math.cos(radians)), abs(math.sin(radians))
    centre, half = np.add(box[:2], box[2:]) / 2, np.subtract(box[2:], box[:2]) / 2
    reach = np.array([[cos, sin], [sin, cos]]) @ half
    return [*(centre - reach).tolist(), *(centre + reach).tolist()]


def outline(box: Sequence[float]) -> list[float]:
    left, top, right, bottom = box
    return [left, top, right, top, right, bottom, left, bottom]


def rasterizer() -> ModuleType:
    try:
        from pycocotools import mask
    except ModuleNotFoundError:
        raise DaliPipesError(
            "Instance masks need pycocotools: install the extra 'coco', or pass masks=False."
        ) from None
    return mask


def filled(polygons: Iterable[Sequence[float]], size: Size, where: str) -> np.ndarray:
    """One mask from polygons of x, y, x, y, ... They are checked, as pycocotools can crash."""
    outlines = [list(polygon) for polygon in polygons if len(polygon) >= 6]
    if not outlines:
        return np.zeros(size, bool)
    if max(abs(value) for polygon in outlines for value in polygon) > 100 * max(size):
        raise SourceError(f"{where} reaches far outside the image")
    tools = rasterizer()
    return np.asarray(tools.decode(tools.merge(tools.frPyObjects(outlines, *size))))
