"""Points and polygons, which the host moves along with the image."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, ClassVar

import numpy as np

from dali_pipes.aliases import Tensor
from dali_pipes.fields.base import Batch, Canvas, ColumnReader, EncodedSample, Kind, Size, Target
from dali_pipes.fields.boxes import corners_of
from dali_pipes.fields.coordinates import PointSet
from dali_pipes.fields.values import Texts


class Points(Kind):
    """(x, y) rows. With a fixed `shape` a batch is one tensor, and otherwise a list."""

    is_spatial, given_as = True, None
    can_pass_python: ClassVar[bool] = True

    def write(self, value: Any, sample: EncodedSample) -> None:
        points = np.asarray(value, float).reshape(-1, 2) * sample.scale
        sample.ragged[self.stem] = points.astype(np.float32)

    def load_points(self, source: ColumnReader, rows: np.ndarray) -> dict[str, PointSet]:
        xy, counts = source.read_ragged(self.stem, rows)
        count = self.field.shape[0] if self.field.shape else 1
        return {self.name: PointSet.of(xy.reshape(-1, count, 2), counts // count)}

    def read(self, batch: Batch) -> Target:
        points = batch.coordinates.points[self.name]
        xy = batch.tensor(points.xy.reshape(-1, 2).astype(np.float32))
        if self.field.shape:
            return xy.view(-1, *self.field.shape)
        return list(xy.split(np.bincount(points.samples, minlength=len(batch.rows)).tolist()))

    def to_tv_tensors(self, value: Target, sizes: Sequence[Size], tv_tensors: ModuleType) -> Target:
        pairs = zip(value, sizes, strict=True)
        return [tv_tensors.KeyPoints(xy, canvas_size=size) for xy, size in pairs]

    def draw(self, value: Target, canvas: Canvas) -> None:
        canvas.dots(value.tolist())


class Boxes(Kind):
    """Any number of boxes beside the objects, such as regions to ignore. A batch is a list."""

    default_name, is_spatial, version = "boxes", True, 2
    given_as, can_pass_python = None, True

    def parse(self, value: object) -> np.ndarray:
        return corners_of(value)

    def write(self, value: np.ndarray, sample: EncodedSample) -> None:
        sample.ragged[self.stem] = (value * np.tile(sample.scale, 2)).astype(np.float32)

    def load_points(self, source: ColumnReader, rows: np.ndarray) -> dict[str, PointSet]:
        boxes, counts = source.read_ragged(self.stem, rows)
        return {self.name: PointSet.of(boxes.reshape(-1, 2, 2), counts, is_boxes=True)}

    def read(self, batch: Batch) -> list[Tensor]:
        boxes = batch.coordinates.points[self.name]
        counts = np.bincount(boxes.samples, minlength=len(batch.rows)).tolist()
        return list(batch.tensor(batch.styled(boxes)).split(counts))

    def to_tv_tensors(
        self, value: list[Tensor], sizes: Sequence[Size], tv_tensors: ModuleType
    ) -> list[Tensor]:
        pairs = zip(value, sizes, strict=True)
        return [
            tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=size)
            for boxes, size in pairs
        ]

    def draw(self, value: Tensor, canvas: Canvas) -> None:
        for box in value.tolist():
            canvas.box(box, 0, self.name)


class Polygons(Points):
    """A list of (label, `P×2` points). The points are stored joined, with a list of lengths."""

    can_pass_python = False

    def write(
        self, value: Sequence[tuple[str, Sequence[Sequence[float]]]], sample: EncodedSample
    ) -> None:
        super().write([point for _, points in value for point in points], sample)
        self._labels_and_lengths.write([(label, len(points)) for label, points in value], sample)

    def read(self, batch: Batch) -> Target:
        found = []
        for xy, listed in zip(
            super().read(batch), self._labels_and_lengths.read(batch), strict=True
        ):
            polygons = zip(listed, xy.split([count for _, count in listed]), strict=False)
            found.append([{"label": label, "polygon": points} for (label, _), points in polygons])
        return found

    def to_tv_tensors(self, value: Target, sizes: Sequence[Size], tv_tensors: ModuleType) -> Target:
        return value

    def draw(self, value: Target, canvas: Canvas) -> None:
        for number, polygon in enumerate(value):
            canvas.polygon(polygon["polygon"].tolist(), number)

    @property
    def _labels_and_lengths(self) -> Texts:
        texts = Texts(self.name, self.field)
        texts.stem = f"{self.stem}.parts"
        return texts
