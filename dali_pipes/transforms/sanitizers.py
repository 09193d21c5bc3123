"""Transforms that change only the boxes and the points."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np

from dali_pipes.errors import OptionError
from dali_pipes.fields import Coordinates
from dali_pipes.fields.base import Refit
from dali_pipes.fields.boxes import BOX_FORMATS
from dali_pipes.ir import ImageSpec, ops
from dali_pipes.sampling import BatchRng
from dali_pipes.transforms import arguments
from dali_pipes.transforms.base import Transform


@dataclass(frozen=True)
class SanitizeBoundingBoxes(Transform):
    """Drop objects whose box is too small, or reaches outside the image.

    Args:
        min_size: The least width and height, in pixels.
        min_area: The least area, in pixels.
        from_masks: First fit each box to what is left of its object's mask, and drop the objects
            with none left. This is done on the delivered masks, after all other transforms.
        min_visibility: The least share of an object that must be left: of its box, or with
            `from_masks` of its mask.
    """

    min_size: float = 1.0
    min_area: float = 1.0
    from_masks: bool = False
    min_visibility: float = 0.0

    def __post_init__(self) -> None:
        arguments.number(self, "min_size", 1)
        arguments.number(self, "min_area", 1)
        arguments.number(self, "min_visibility", 0, 1)

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        if self.from_masks:
            limits = Refit(self.min_size, self.min_area, self.min_visibility)
            return [ops.TargetStyle("refit", limits)]
        return [ops.FilterObjects(self._unwanted)]

    def _unwanted(
        self, random: BatchRng, sizes: np.ndarray, coordinates: Coordinates
    ) -> tuple[np.ndarray, None]:
        corners, limits = coordinates.boxes.xy, sizes[coordinates.boxes.samples, None, ::-1]
        outside = ((corners < -1e-3) | (corners > limits + 1e-3)).any((1, 2))
        extents = coordinates.extents
        small = (extents.min(1) < self.min_size) | (extents.prod(1) < self.min_area)
        return outside | small | (coordinates.visible < self.min_visibility - 1e-6), None


@dataclass(frozen=True)
class SanitizeKeyPoints(Transform):
    """Drop objects that have an annotated keypoint outside the image."""

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        return [ops.FilterObjects(self._unwanted)]

    def _unwanted(
        self, random: BatchRng, sizes: np.ndarray, coordinates: Coordinates
    ) -> tuple[np.ndarray, None]:
        keypoints = [
            candidate
            for candidate in coordinates.points.values()
            if candidate.of_objects and candidate.names_pixels
        ]
        if not keypoints:
            raise OptionError("SanitizeKeyPoints needs keypoints; ask for them in target_keys.")
        unwanted = np.zeros_like(coordinates.kept)
        for points in keypoints:
            within = ((points.xy >= 0) & (points.xy < sizes[points.samples, None, ::-1])).all(2)
            unwanted |= (points.labelled & ~(within & points.inside)).any(1)
        return unwanted, None


@dataclass(frozen=True)
class ClampBoundingBoxes(Transform):
    """Cut boxes to the image, as every crop and warp does. An object with no box left is dropped.

    Args:
        clamping_mode: None does nothing. `"auto"`, `"soft"` and `"hard"` agree on upright boxes.
    """

    clamping_mode: str | None = "auto"

    def __post_init__(self) -> None:
        arguments.choice(self, "clamping_mode", ("auto", "soft", "hard", None))

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        return [ops.Clamp(boxes=True)] if self.clamping_mode else []


@dataclass(frozen=True)
class ClampKeyPoints(Transform):
    """Move points outside the image to its nearest pixel. Cut-off keypoints stay invisible."""

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        return [ops.Clamp(boxes=False)]


@dataclass(frozen=True)
class ConvertBoundingBoxFormat(Transform):
    """Deliver boxes in this format, as the loader's `box_format` does.

    Args:
        format: `"xyxy"`, `"xywh"` or `"cxcywh"` in any letter case, or torchvision's constant.
    """

    format: str | Enum

    def __post_init__(self) -> None:
        self._set(format=str(getattr(self.format, "value", self.format)).lower())
        arguments.choice(self, "format", BOX_FORMATS)

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        return [ops.TargetStyle("format", str(self.format))]


@dataclass(frozen=True)
class NormalizeKeyPoints(Transform):
    """Deliver the objects' keypoints divided by the image's width and height.

    It does for them what the loader's `normalize_boxes` does for the boxes.
    """

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        return [ops.TargetStyle("normalizes_keypoints", True)]
