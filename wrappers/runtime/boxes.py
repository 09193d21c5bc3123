"""Objects in the form that a model takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dali_pipes.errors import OptionError, warn
from dali_pipes.fields.boxes import from_corners
from dali_pipes.fields.coordinates import PointSet

_OF_THE_IMAGE = ("image_id", "original_size")


@dataclass(frozen=True)
class BoxStyle:
    """`Loader`'s `box_format`, `normalize_boxes`, `max_objects` and `keep_crowd`."""

    format: str | None = None
    normalize: bool = False
    most: int | None = None
    keep_crowd: bool = True

    def boxes(self, boxes: PointSet, sizes: np.ndarray) -> np.ndarray:
        corners = boxes.xy / sizes[boxes.samples, None, ::-1] if self.normalize else boxes.xy
        return from_corners(corners.reshape(-1, 4), self.format or "xyxy").astype(np.float32)

    def padded(self, samples: Sequence[dict[str, Any]], labels: Sequence[str]) -> dict[str, Any]:
        """One dict of `B×most×...` tensors. The keys in `labels` are padded with -1, others 0."""
        assert self.most
        counts = torch.tensor([len(objects["boxes"]) for objects in samples])
        if counts.max() > self.most:
            warn(f"Some samples have more than max_objects={self.most}; their last are left out.")
        batch = {"count": counts.clamp(max=self.most)}
        for key in samples[0]:
            values = [objects[key] for objects in samples]
            if key in _OF_THE_IMAGE:
                batch[key] = torch.stack(list(map(torch.as_tensor, values)))
                continue
            if len({value.shape[1:] for value in values}) > 1:
                raise OptionError(
                    f"max_objects needs {key} of one size; crop, resize or PadToBatch."
                )
            shape = len(values), self.most, *values[0].shape[1:]
            batch[key] = values[0].new_full(shape, -1 if key in labels else 0)
            for rows, value in zip(batch[key], values, strict=True):
                rows[: len(value)] = value[: self.most]
        return batch
