"""Objects in the form that a model takes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from dali_pipes.errors import OptionError, one_of, warn, whole_number
from dali_pipes.fields import oriented
from dali_pipes.fields.base import Refit, SampleObjects
from dali_pipes.fields.boxes import BOX_FORMATS, ORIENTED_FORMAT, from_corners
from dali_pipes.fields.coordinates import PointSet

#: The keys that have one value for the image, and not one for each object.
_OF_THE_IMAGE = ("image_id", "original_size")


@dataclass(frozen=True)
class BoxStyle:
    """`Loader`'s `box_format`, `normalize_boxes`, `max_objects` and `keep_crowd`.

    The rest is set by transforms, through `ops.TargetStyle`.
    """

    format: str | None = None
    normalize: bool = False
    max_objects: int | None = None
    keep_crowd: bool = True
    normalizes_keypoints: bool = False
    #: Masks keep one of so many rows and columns.
    mask_stride: int = 1
    refit: Refit | None = None

    @classmethod
    def checked(
        cls, box_format: str | None, normalize: bool, max_objects: int | None, keep_crowd: bool
    ) -> "BoxStyle":
        if box_format:
            box_format = one_of(
                "box_format", str(box_format).lower(), [*BOX_FORMATS, ORIENTED_FORMAT]
            )
        if max_objects is not None:
            max_objects = whole_number("max_objects", max_objects)
        return cls(box_format or None, bool(normalize), max_objects, bool(keep_crowd))

    def boxes(self, boxes: PointSet, sizes: np.ndarray) -> np.ndarray:
        """Upright or oriented ones. As in Ultralytics, an oriented box's width goes with x."""
        units = sizes[boxes.samples, ::-1] if self.normalize else np.ones((1, 2))
        if self.format == ORIENTED_FORMAT:
            rows = oriented.to_xywhr(
                boxes.xy if boxes.is_oriented else oriented.four_corners(boxes.xy)
            )
            rows[:, :4] /= np.tile(units, 2)
        else:
            rows = from_corners((boxes.xy / units[:, None]).reshape(-1, 4), self.format or "xyxy")
        return rows.astype(np.float32)

    def points(self, points: PointSet, sizes: np.ndarray) -> np.ndarray:
        normalizes = self.normalize if points.is_oriented else self.normalizes_keypoints
        return points.xy / sizes[points.samples, None, ::-1] if normalizes else points.xy

    def padded(
        self, samples: Sequence[SampleObjects], labels: Sequence[str]
    ) -> dict[str, torch.Tensor]:
        """One dict of `B×max_objects×...` tensors. `labels` are padded with -1, other keys 0."""
        assert self.max_objects
        counts = torch.tensor([len(objects["boxes"]) for objects in samples])
        if counts.max() > self.max_objects:
            warn(
                f"Some samples have more than max_objects={self.max_objects}; their last are "
                "left out."
            )
        batch = {"count": counts.clamp(max=self.max_objects)}
        for key in samples[0]:
            values = [objects[key] for objects in samples]
            if key in _OF_THE_IMAGE:
                batch[key] = torch.stack(list(map(torch.as_tensor, values)))
                continue
            if len({value.shape[1:] for value in values}) > 1:
                raise OptionError(
                    f"max_objects needs {key} of one size; crop, resize or PadToBatch."
                )
            shape = len(values), self.max_objects, *values[0].shape[1:]
            batch[key] = values[0].new_full(shape, -1 if key in labels else 0)
            for rows, value in zip(batch[key], values, strict=True):
                rows[: len(value)] = value[: self.max_objects]
        return batch
