"""The usual ways to write a box. Stores and transforms use XYXY."""

from typing import Any

import numpy as np

from dali_pipes.errors import SourceError
from dali_pipes.fields.base import as_array

BOX_FORMATS = ("xyxy", "xywh", "cxcywh")


def to_corners(boxes: Any, box_format: str = "xywh") -> np.ndarray:
    """`N×4` (x1, y1, x2, y2)."""
    first, second = np.hsplit(np.asarray(boxes, float).reshape(-1, 4), 2)
    first = first - second / 2 if box_format == "cxcywh" else first
    return np.hstack([first, second if box_format == "xyxy" else first + second])


def from_corners(boxes: np.ndarray, box_format: str) -> np.ndarray:
    low, high = np.hsplit(boxes, 2)
    first = (low + high) / 2 if box_format == "cxcywh" else low
    return np.hstack([first, high if box_format == "xyxy" else high - low])


def corners_of(value: Any) -> np.ndarray:
    """From a user's XYXY boxes, or torchvision's `BoundingBoxes` in any upright format."""
    form = getattr(getattr(value, "format", None), "value", "XYXY")
    if form.lower() not in BOX_FORMATS:
        raise SourceError(f"its boxes have the format {form}, but only upright boxes are stored")
    return to_corners(as_array(value), form.lower())
