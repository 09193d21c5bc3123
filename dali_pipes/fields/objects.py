"""Objects: a box for each, and further values such as its label, keypoints or mask."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from dali_pipes.errors import SourceError
from dali_pipes.fields.base import (
    Batch,
    Canvas,
    ColumnReader,
    EncodedSample,
    Field,
    Kind,
    Size,
    as_array,
    renumbered,
)
from dali_pipes.fields.boxes import to_corners
from dali_pipes.fields.coordinates import PointSet
from dali_pipes.fields.masks import Planes, Regions

_MOST_NAMED_BOXES = 25


class _Values(Kind):
    """One key of the objects: an array of one shape for each. `name` is the objects' field."""

    def __init__(self, name: str, field: Field, key: str) -> None:
        super().__init__(name, field)
        self.key, self.key_column = key, f"{self.stem}.{key}"

    def write_kept(self, value: Any, kept: np.ndarray, sample: EncodedSample) -> None:
        rows = np.array(value, self.field.dtype).reshape(-1, *self.field.shape)
        sample.ragged[self.key_column] = self._kept(rows, kept)

    def read(self, batch: Batch) -> Any:
        return _by_sample(batch.source.read_ragged(self.key_column, batch.rows)[0], batch)

    def draw(self, value: Any, canvas: Canvas) -> None:
        pass

    def _kept(self, rows: np.ndarray, kept: np.ndarray) -> np.ndarray:
        if len(rows) != len(kept):
            raise SourceError(f"it has {len(kept)} boxes but {len(rows)} {self.key}")
        return np.asarray(rows[kept])


class _Keypoints(_Values):
    """With a visibility column, a point that is unlabelled or cut off becomes all zeros."""

    def write_kept(self, value: Any, kept: np.ndarray, sample: EncodedSample) -> None:
        super().write_kept(value, kept, sample)
        sample.ragged[self.key_column][..., :2] *= sample.scale

    def load_points(self, source: ColumnReader, rows: np.ndarray) -> dict[str, PointSet]:
        values, counts = source.read_ragged(self.key_column, rows)
        return {self.key_column: PointSet.of(values[..., :2], counts)}

    def read(self, batch: Batch) -> Any:
        values, _ = batch.source.read_ragged(self.key_column, batch.rows)
        values[..., :2] = batch.coordinates.points[self.key_column].xy
        if values.shape[-1] > 2:
            values[(values[..., 2] == 0) | ~batch.coordinates.inside[self.key_column]] = 0
        return _by_sample(values, batch)

    def draw(self, value: Any, canvas: Canvas) -> None:
        canvas.dots([point[:2] for points in value.tolist() for point in points if any(point)])


class _InstanceMasks(_Values):
    """A binary mask for each object, stored as the planes of the objects' field."""

    def write_kept(self, value: Any, kept: np.ndarray, sample: EncodedSample) -> None:
        ids, table = Regions.of_masks(value, sample.original)
        Planes(self.name, self.field).write(Regions(ids, self._kept(table, kept)), sample)

    def mask_fill(self, ignore_index: int) -> int | None:
        return 0

    def read(self, batch: Batch) -> Any:
        coordinates, tables = batch.coordinates, []
        for sample, row in enumerate(batch.rows):
            kept = coordinates.kept[coordinates.boxes.samples == sample]
            table = batch.source.read_row(f"{self.stem}.table", row)
            tables.append(table.reshape(len(kept), -1 if len(kept) else 1)[kept])
        return batch.binary_planes(self.name, tables)

    def to_tv_tensors(self, value: Any, sizes: Sequence[Size], tv_tensors: Any) -> Any:
        return tv_tensors.Mask(value)

    def draw(self, value: Any, canvas: Canvas) -> None:
        for number, mask in enumerate(as_array(value)):
            canvas.tint(mask > 0, number)


_KEY_KINDS = {"array": _Values, "points": _Keypoints, "planes": _InstanceMasks}


class Objects(Kind):
    """A batch is a list with one dict a sample, as torchvision's detection models take it."""

    default_name, is_spatial, has_boxes = "objects", True, True

    @property
    def known_keys(self) -> list[str]:
        return list(
            dict.fromkeys(["boxes", "labels", "image_id", *self.field.keys, "original_size"])
        )

    @cached_property
    def _stored(self) -> dict[str, _Values]:
        keys = self.field.keys.items()
        return {key: _KEY_KINDS[field.kind](self.name, field, key) for key, field in keys}

    @cached_property
    def _wanted(self) -> dict[str, _Values]:
        return {key: self._stored[key] for key in ("labels", *self.keys) if key in self._stored}

    def parse(self, value: Mapping[str, Any]) -> dict[str, Any]:
        found = {key: as_array(value[key]) for key in ("boxes", *self.field.keys) if key in value}
        boxes = found.get("boxes", np.zeros(0)).reshape(-1, 4).astype(float)
        form = getattr(getattr(value.get("boxes"), "format", None), "value", "XYXY")
        if form not in ("XYXY", "XYWH", "CXCYWH"):
            raise SourceError(
                f"its boxes have the format {form}, but only upright boxes are stored"
            )
        return {
            "labels": np.ones(len(boxes)),
            **found,
            "boxes": to_corners(boxes, form.lower()),
            "image_id": as_array(value.get("image_id", -1)).item(),
        }

    def write(self, value: Mapping[str, Any], sample: EncodedSample) -> None:
        boxes = np.asarray(value.get("boxes", ()), float).reshape(-1, 4)
        if not np.isfinite(boxes).all():
            raise SourceError(f"its box {np.isfinite(boxes).all(1).argmin()} is not finite")
        scaled = (boxes * np.tile(sample.scale, 2)).astype(np.float32)
        kept = (scaled[:, 2:] > scaled[:, :2]).all(1)  # detection models refuse empty boxes
        sample.notes += ["empty_boxes_dropped"] * int((~kept).sum())
        sample.remarks += _remarks(boxes, kept, sample.original)
        sample.ragged[f"{self.stem}.boxes"] = scaled[kept]
        sample.fixed[f"{self.stem}.image_id"] = np.asarray(value.get("image_id", -1), np.int64)
        sample.fixed[f"{self.stem}.original_size"] = np.asarray(sample.original, np.int64)
        for key, part in self._stored.items():
            if key not in value and len(boxes):
                raise SourceError(f"its objects lack {key!r}, which the other samples have")
            part.write_kept(value.get(key, ()), kept, sample)

    def renumbering(self, labels: np.ndarray, count: int) -> dict[str, Callable[[Any], Any]]:
        return {f"{self.stem}.labels": partial(renumbered, labels)}

    def mask_fill(self, ignore_index: int) -> int | None:
        fills = (part.mask_fill(ignore_index) for part in self._wanted.values())
        return next((fill for fill in fills if fill is not None), None)

    def load_boxes(self, source: ColumnReader, rows: np.ndarray) -> PointSet:
        boxes, counts = source.read_ragged(f"{self.stem}.boxes", rows)
        return PointSet.of(boxes.reshape(-1, 2, 2), counts)

    def load_points(self, source: ColumnReader, rows: np.ndarray) -> dict[str, PointSet]:
        loaded = (part.load_points(source, rows) for part in self._wanted.values())
        return {name: points for found in loaded for name, points in found.items()}

    def read(self, batch: Batch) -> Any:
        boxes = batch.coordinates.boxes.xy.reshape(-1, 4).astype(np.float32)
        ids = batch.source.read_column(f"{self.stem}.image_id", batch.rows)
        columns = {"boxes": _by_sample(boxes, batch)}
        columns |= {key: part.read(batch) for key, part in self._wanted.items()}
        columns["image_id"] = np.where(ids < 0, batch.rows, ids).tolist()
        if "original_size" in self.keys:
            sizes = batch.source.read_column(f"{self.stem}.original_size", batch.rows)
            columns["original_size"] = list(batch.tensor(sizes))
        return [dict(zip(columns, own, strict=True)) for own in zip(*columns.values(), strict=True)]

    def to_tv_tensors(self, value: Any, sizes: Sequence[Size], tv_tensors: Any) -> Any:
        for objects, size in zip(value, sizes, strict=True):
            boxes = objects["boxes"]
            objects["boxes"] = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=size)
            for key, part in self._wanted.items():
                objects[key] = part.to_tv_tensors(objects[key], sizes, tv_tensors)
        return value

    def draw(self, value: Any, canvas: Canvas) -> None:
        boxes, labels = value["boxes"].tolist(), value["labels"].tolist()
        for number, (box, label) in enumerate(zip(boxes, labels, strict=True)):
            canvas.box(box, number, self.class_name(label) * (len(boxes) <= _MOST_NAMED_BOXES))
        for key, part in self._wanted.items():
            part.draw(value[key], canvas)


def _remarks(boxes: np.ndarray, kept: np.ndarray, size: Size) -> list[str]:
    sides = np.tile(size[::-1], 2)
    slack = np.maximum(0.05 * sides, 2)
    found = {
        "box": len(boxes),
        "dropped box": (~kept).sum(),
        "outside box": ((boxes < -slack) | (boxes > sides + slack)).any(1).sum(),
        "normalized box": ((np.abs(boxes) < 1.5).all(1) & (boxes % 1 > 0).any(1)).sum(),
    }
    return [remark for remark, count in found.items() for _ in range(count)]


def _by_sample(rows: np.ndarray, batch: Batch) -> list[Any]:
    """From a row for each stored object to a tensor for each sample, without dropped objects."""
    kept, samples = batch.coordinates.kept, batch.coordinates.boxes.samples
    counts = np.bincount(samples[kept], minlength=len(batch.rows))
    return list(batch.tensor(rows[kept]).split(counts.tolist()))
