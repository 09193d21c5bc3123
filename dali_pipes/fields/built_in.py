"""The targets that every store has. They are worked out, not stored as fields."""

import os
from collections.abc import Sequence
from types import ModuleType

import numpy as np

from dali_pipes.aliases import Tensor
from dali_pipes.fields.base import (
    Batch,
    Canvas,
    ColumnReader,
    EncodedSample,
    Field,
    Kind,
    MaskPart,
    Size,
    Tensors,
    as_array,
    each,
)
from dali_pipes.fields.coordinates import axis_maps
from dali_pipes.fields.values import Array, Text


class Index(Array):
    """Each sample's row number."""

    can_mix, is_metadata = False, True

    def column(self, source: ColumnReader, rows: np.ndarray) -> np.ndarray:
        return rows.copy()


class Filename(Text):
    is_metadata = True

    def decode(self, data: bytes) -> str:
        return os.fsdecode(data)


class OriginalSize(Array):
    """The upright source image's (height, width)."""

    can_mix, is_metadata = False, True

    def column(self, source: ColumnReader, rows: np.ndarray) -> np.ndarray:
        return source.read_original_sizes(rows)


class UnpaddedSize(Kind):
    """The transformed image's (height, width), before it was padded to the batch's."""

    is_metadata = True

    def read(self, batch: Batch) -> Tensor:
        return batch.tensor(batch.sizes.astype(np.int64, order="C"))

    def draw(self, value: Tensor, canvas: Canvas) -> None:
        canvas.caption("size {}×{}".format(*value.tolist()))


class FrameIndices(Kind):
    """Each frame's number in its stored video."""

    is_metadata = True

    def read(self, batch: Batch) -> Tensor:
        assert batch.frames is not None
        return batch.tensor(batch.frames.astype(np.int64))

    def draw(self, value: Tensor, canvas: Canvas) -> None:
        canvas.caption(f"frames {value[0]} to {value[-1]}")


class PixelMask(Kind):
    """True where a pixel comes from the image. It is a mask of ones, padded with zeros."""

    is_spatial = can_pass_python = True

    def write(self, value: np.ndarray, sample: EncodedSample) -> None:
        sample.add_mask(self.stem, value.astype(np.uint8))

    def masks(self, ignore_index: int) -> list[MaskPart]:
        return [MaskPart(self.name, self.stem, 0)]

    def can_join(self, blends: bool) -> bool:
        return not blends

    def read(self, batch: Batch) -> Tensors:
        return each(lambda ids: ids != 0, batch.pixels(self.name))

    def to_tv_tensors(
        self, value: Tensors, sizes: Sequence[Size], tv_tensors: ModuleType
    ) -> Tensors:
        return each(tv_tensors.Mask, value)

    def draw(self, value: Tensor, canvas: Canvas) -> None:
        canvas.tint(~as_array(value), None)


class Geometry(Kind):
    """The `3×3` matrix from (x, y, 1) in the upright source image to the output."""

    is_spatial = needs_matrices = True

    def can_join(self, blends: bool) -> bool:
        return True  # it is that of the sample's own image

    def read(self, batch: Batch) -> Tensor:
        source, rows = batch.source, batch.rows
        shrinking = axis_maps(source.read_sizes(rows) / source.read_original_sizes(rows))
        return batch.tensor((batch.matrices @ shrinking).astype(np.float32))

    def draw(self, value: Tensor, canvas: Canvas) -> None:
        canvas.caption(np.array2string(as_array(value)[:2], precision=2, suppress_small=True))


BUILT_IN: dict[str, Kind] = {
    kind.name: kind
    for kind in (
        Index("index", Field("array", dtype="int64")),
        Filename("filename", Field("text")),
        OriginalSize("original_size", Field("array", dtype="int64", shape=(2,))),
        UnpaddedSize("size", Field("size")),
        PixelMask("pixel_mask", Field("mask")),
        Geometry("geometry", Field("geometry")),
    )
}

#: Those that every store of videos has too.
OF_VIDEOS: dict[str, Kind] = {"frame_indices": FrameIndices("frame_indices", Field("frames"))}
