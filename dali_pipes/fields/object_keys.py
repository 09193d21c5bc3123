"""The values that each object has beside its box: numbers, keypoints and further boxes."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from dali_pipes.aliases import Tensor
from dali_pipes.errors import SourceError
from dali_pipes.fields import doubts, oriented
from dali_pipes.fields.base import (
    Batch,
    Canvas,
    ColumnReader,
    EncodedSample,
    Field,
    Kind,
    Size,
    as_array,
)
from dali_pipes.fields.boxes import corners_of, four_corners_of
from dali_pipes.fields.coordinates import PointSet

#: The coordinates with which a keypoint without a visibility is stored where it is missing.
MISSING_POINT = -np.inf


class Values(Kind):
    """One key of the objects: an array of one shape for each. `name` is the objects' field."""

    def __init__(self, name: str, field: Field, key: str) -> None:
        super().__init__(name, field)
        self.key, self.key_column = key, f"{self.stem}.{key}"

    def write_kept(self, value: Any, kept: np.ndarray, sample: EncodedSample) -> None:
        with np.errstate(over="ignore"):
            rows = np.array(value, self.field.dtype).reshape(-1, *self.field.shape)
        if self.field.kind == "array":
            sample.remarks += doubts.of_floats(self.key, value, rows)
        sample.ragged[self.key_column] = self._kept(rows, kept)

    def values(self, batch: Batch) -> np.ndarray:
        """A row for each stored object, dropped ones included."""
        return batch.source.read_ragged(self.key_column, batch.coordinates.rows)[0]

    def read(self, batch: Batch) -> list[Tensor]:
        return by_sample(self.values(batch), batch)

    def can_join(self, blends: bool) -> bool:
        return True

    def draw(self, value: Tensor, canvas: Canvas) -> None:
        pass

    def _kept(self, rows: Any, kept: np.ndarray) -> Any:
        if rows.shape[0] != len(kept):
            raise SourceError(f"it has {len(kept)} boxes but {rows.shape[0]} {self.key}")
        return rows[kept]


class Keypoints(Values):
    """With a visibility column, a point that is unlabelled or cut off becomes all zeros.

    Without one, a missing point is delivered as (-1, -1).
    """

    def write_kept(self, value: Any, kept: np.ndarray, sample: EncodedSample) -> None:
        super().write_kept(value, kept, sample)
        sample.ragged[self.key_column][..., :2] *= sample.scale
        points = self._flat(sample.ragged[self.key_column])
        sample.remarks += doubts.of_points(points[_are_labelled(points), :2], sample.stored)

    def load_points(self, source: ColumnReader, rows: np.ndarray) -> dict[str, PointSet]:
        values, counts = source.read_ragged(self.key_column, rows)
        values = self._flat(values)
        points = PointSet.of(values[..., :2], counts, of_objects=True)
        points.labelled = _are_labelled(values)
        points.xy[points.xy == MISSING_POINT] = 0
        return {self.key_column: points}

    def values(self, batch: Batch) -> np.ndarray:
        points = batch.coordinates.points[self.key_column]
        values = np.take_along_axis(self._flat(super().values(batch)), points.order[..., None], 1)
        values[..., :2] = batch.styled_points(points)
        if values.shape[-1] > 2:
            values[~(points.labelled & points.inside)] = 0
        else:
            values[~points.labelled] = -1
        return values.reshape(-1, *self.field.shape)

    def counts(self, batch: Batch) -> list[Tensor]:
        """How many of each object's points are annotated, and still in the image."""
        points = batch.coordinates.points[self.key_column]
        return by_sample((points.labelled & points.inside).sum(1), batch)

    def to_tv_tensors(self, value: Tensor, sizes: Sequence[Size], tv_tensors: ModuleType) -> Tensor:
        """torchvision's type has no place for a visibility."""
        has_two = value.shape[-1] == 2
        return tv_tensors.KeyPoints(value, canvas_size=sizes[0]) if has_two else value

    def draw(self, value: Tensor, canvas: Canvas) -> None:
        points = as_array(value).reshape(-1, value.shape[-1])
        canvas.dots(points[points.any(1), :2].tolist())

    def _flat(self, values: np.ndarray) -> np.ndarray:
        *counts, width = self.field.shape
        return values.reshape(len(values), int(np.prod(counts)), width)


class FurtherBoxes(Values):
    """A second box for each object, such as that of its visible part."""

    version = 2

    def parse(self, value: object) -> np.ndarray:
        return corners_of(value)

    def write_kept(self, value: Any, kept: np.ndarray, sample: EncodedSample) -> None:
        super().write_kept(value, kept, sample)
        sample.ragged[self.key_column] *= np.tile(sample.scale, 2)

    def load_points(self, source: ColumnReader, rows: np.ndarray) -> dict[str, PointSet]:
        boxes, counts = source.read_ragged(self.key_column, rows)
        points = PointSet.of(boxes.reshape(-1, 2, 2), counts, is_boxes=True, of_objects=True)
        return {self.key_column: points}

    def values(self, batch: Batch) -> np.ndarray:
        return batch.styled(batch.coordinates.points[self.key_column])

    def to_tv_tensors(self, value: Tensor, sizes: Sequence[Size], tv_tensors: ModuleType) -> Tensor:
        return tv_tensors.BoundingBoxes(value, format="XYXY", canvas_size=sizes[0])


class Corners(Values):
    """The four corners of each object's oriented box."""

    version = 3

    def parse(self, value: object) -> np.ndarray:
        return four_corners_of(value)

    def write_kept(self, value: Any, kept: np.ndarray, sample: EncodedSample) -> None:
        super().write_kept(value, kept, sample)
        sample.ragged[self.key_column] *= sample.scale

    def load_points(self, source: ColumnReader, rows: np.ndarray) -> dict[str, PointSet]:
        corners, counts = self._stored(source, rows)
        return {self.key_column: PointSet.of(corners, counts, of_objects=True, is_oriented=True)}

    def values(self, batch: Batch) -> np.ndarray:
        return batch.styled_points(batch.coordinates.points[self.key_column]).astype(np.float32)

    def draw(self, value: Tensor, canvas: Canvas) -> None:
        for number, corners in enumerate(value.tolist()):
            canvas.polygon(corners, number)

    def _stored(self, source: ColumnReader, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return source.read_ragged(self.key_column, rows)


class UprightCorners(Corners):
    """Those of upright boxes, for a store that has no others. They then turn with the image."""

    def _stored(self, source: ColumnReader, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        boxes, counts = source.read_ragged(f"{self.stem}.boxes", rows)
        return oriented.four_corners(boxes.reshape(-1, 2, 2)), counts


def _are_labelled(points: np.ndarray) -> np.ndarray:
    has_visibility = points.shape[-1] > 2
    return np.asarray(points[..., 2] != 0 if has_visibility else points[..., 0] != MISSING_POINT)


def by_sample(rows: np.ndarray, batch: Batch) -> list[Tensor]:
    """From a row for each stored object to a tensor for each sample, without dropped objects."""
    kept, samples = np.flatnonzero(batch.coordinates.kept), batch.coordinates.boxes.samples
    counts = np.bincount(samples[kept], minlength=len(batch.rows))
    order = kept[np.argsort(samples[kept], kind="stable")]
    return list(batch.tensor(rows[order]).split(counts.tolist()))
