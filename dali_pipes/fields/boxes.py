"""The usual ways to write a box. Stores and transforms use XYXY."""

import numpy as np
from numpy.typing import ArrayLike

from dali_pipes.errors import SourceError
from dali_pipes.fields.base import as_array

BOX_FORMATS = ("xyxy", "xywh", "cxcywh")


def to_corners(boxes: ArrayLike, box_format: str = "xywh") -> np.ndarray:
    """`N×4` (x1, y1, x2, y2)."""
    first, second = np.hsplit(np.asarray(boxes, float).reshape(-1, 4), 2)
    if box_format == "xyxy":
        return np.hstack([first, second])
    top_left = first - second / 2 if box_format == "cxcywh" else first
    return np.hstack([top_left, top_left + second])


def from_corners(boxes: np.ndarray, box_format: str) -> np.ndarray:
    top_left, bottom_right = np.hsplit(boxes, 2)
    if box_format == "xyxy":
        return np.hstack([top_left, bottom_right])
    anchor = (top_left + bottom_right) / 2 if box_format == "cxcywh" else top_left
    return np.hstack([anchor, bottom_right - top_left])


def corners_of(value: object) -> np.ndarray:
    """From a user's XYXY boxes, or torchvision's `BoundingBoxes` in any upright format."""
    box_format = getattr(getattr(value, "format", None), "value", "XYXY")
    if box_format.lower() not in BOX_FORMATS:
        raise SourceError(
            f"its boxes have the format {box_format}, but only upright boxes are stored"
        )
    return to_corners(as_array(value), box_format.lower())
