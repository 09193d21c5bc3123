"""The usual ways to write a box. Stores and transforms use XYXY."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dali_pipes.errors import SourceError
from dali_pipes.fields.base import as_array

BOX_FORMATS = ("xyxy", "xywh", "cxcywh")
#: The format in which a loader delivers oriented boxes.
ORIENTED_FORMAT = "xywhr"
#: torchvision's names for its formats of rotated boxes.
_ROTATED_FORMATS = ("XYWHR", "CXCYWHR", "XYXYXYXY")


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
            f"its boxes have the format {box_format}, but only the objects' own may be rotated"
        )
    return to_corners(as_array(value), box_format.lower())


def is_rotated(boxes: object) -> bool:
    """Whether these are torchvision's `BoundingBoxes` in a rotated format."""
    return getattr(getattr(boxes, "format", None), "value", None) in _ROTATED_FORMATS


def four_corners_of(value: Any) -> np.ndarray:
    """`N×4×2`, from a user's rotated `BoundingBoxes` or from eight numbers for each box."""
    if is_rotated(value):
        from torchvision.transforms.v2.functional import convert_bounding_box_format

        value = convert_bounding_box_format(value.data.double(), value.format, "XYXYXYXY")
    numbers = as_array(value).astype(float)
    if numbers.size and numbers.shape[1:] not in ((8,), (4, 2)):
        raise SourceError(f"its corners have the shape {numbers.shape}, not N×4×2")
    return numbers.reshape(-1, 4, 2)
