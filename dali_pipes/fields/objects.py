"""Objects: a box for each, and further values such as its label, keypoints or mask."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from types import ModuleType
from typing import Any

import numpy as np

from dali_pipes.errors import SourceError
from dali_pipes.fields import doubts, oriented
from dali_pipes.fields.base import (
    Batch,
    Canvas,
    ColumnReader,
    EncodedSample,
    Field,
    Kind,
    MaskPart,
    Refit,
    Renumbering,
    SampleObjects,
    Size,
    as_array,
    renumbered,
)
from dali_pipes.fields.boxes import corners_of, four_corners_of, is_rotated
from dali_pipes.fields.coordinates import PointSet
from dali_pipes.fields.instances import InstanceMasks
from dali_pipes.fields.object_keys import (
    Corners,
    FurtherBoxes,
    Keypoints,
    UprightCorners,
    Values,
    by_sample,
)

_MOST_NAMED_BOXES = 25
#: The key of the oriented boxes, and its field.
CORNERS, CORNERS_FIELD = "corners", Field("corners", dtype="float32", shape=(4, 2))
KEY_KINDS = {
    "array": Values,
    "points": Keypoints,
    "boxes": FurtherBoxes,
    "corners": Corners,
    "planes": InstanceMasks,
}


class Objects(Kind):
    """A batch is a list with one dict a sample, as torchvision's detection models take it."""

    default_name, is_spatial, has_boxes = "objects", True, True
    given_as, can_pass_python = None, True

    def __init__(self, name: str, field: Field, keys: Sequence[str] = ()) -> None:
        super().__init__(name, field, keys)
        self.version = max((handler.version for handler in self._stored.values()), default=1)
        for handler in self.mask_keys:
            handler.is_wide = field.wide

    @property
    def mask_keys(self) -> list[InstanceMasks]:
        """The handlers of all stored keys that are masks."""
        return [one for one in self._stored.values() if isinstance(one, InstanceMasks)]

    @property
    def instances(self) -> InstanceMasks | None:
        """The handler of the key `masks`, if that is loaded."""
        handler = self._wanted.get("masks")
        return handler if isinstance(handler, InstanceMasks) else None

    @property
    def known_keys(self) -> list[str]:
        keys = ["boxes", "labels", "image_id", *self.field.keys, "original_size"]
        return list(dict.fromkeys(keys))

    @cached_property
    def _stored(self) -> dict[str, Values]:
        keys = self.field.keys.items()
        return {key: KEY_KINDS[field.kind](self.name, field, key) for key, field in keys}

    @cached_property
    def _wanted(self) -> dict[str, Values]:
        wanted = {key: self._stored[key] for key in ("labels", *self.keys) if key in self._stored}
        if CORNERS in self.keys and CORNERS not in wanted:
            wanted[CORNERS] = UprightCorners(self.name, CORNERS_FIELD, CORNERS)
        return wanted

    @cached_property
    def _counted(self) -> Keypoints | None:
        """The keypoints, if their number is asked for. It is counted anew after geometry."""
        handler = self._stored.get("keypoints")
        return (
            handler if isinstance(handler, Keypoints) and "num_keypoints" in self._wanted else None
        )

    def parse(self, value: Mapping[str, Any]) -> dict[str, object]:
        if is_rotated(value.get("boxes")):
            corners = four_corners_of(value["boxes"])
            value = {**value, CORNERS: corners, "boxes": oriented.bounds(corners)}
        boxes = corners_of(value.get("boxes", ()))
        return {
            "labels": np.ones(len(boxes)),
            **{
                key: handler.parse(value[key])
                for key, handler in self._stored.items()
                if key in value
            },
            "boxes": boxes,
            "image_id": as_array(value.get("image_id", -1)).item(),
        }

    def write(self, value: Mapping[str, Any], sample: EncodedSample) -> None:
        boxes = np.asarray(value.get("boxes", ()), float).reshape(-1, 4)
        if not np.isfinite(boxes).all():
            raise SourceError(f"its box {np.isfinite(boxes).all(1).argmin()} is not finite")
        scaled = (boxes * np.tile(sample.scale, 2)).astype(np.float32)
        kept = (scaled[:, 2:] > scaled[:, :2]).all(1)  # detection models refuse empty boxes
        sample.notes += ["empty_boxes_dropped"] * int((~kept).sum())
        sample.remarks += doubts.of_boxes(boxes, kept, sample.original)
        sample.ragged[f"{self.stem}.boxes"] = scaled[kept]
        sample.fixed[f"{self.stem}.image_id"] = np.asarray(value.get("image_id", -1), np.int64)
        sample.fixed[f"{self.stem}.original_size"] = np.asarray(sample.original, np.int64)
        for key, handler in self._stored.items():
            if key not in value and len(boxes):
                raise SourceError(f"its objects lack {key!r}, which the other samples have")
            handler.write_kept(value.get(key, ()), kept, sample)

    def column(self, source: ColumnReader, rows: np.ndarray) -> np.ndarray:
        """A dict of arrays for each row, with all keys but the masks."""
        keys = ["boxes", *(key for key, field in self.field.keys.items() if field.kind != "planes")]
        ids = source.read_column(f"{self.stem}.image_id", rows)
        samples = np.array([{"image_id": one} for one in np.where(ids < 0, rows, ids).tolist()])
        for key in keys:
            values, counts = source.read_ragged(f"{self.stem}.{key}", rows)
            for objects, part in zip(samples, np.split(values, counts.cumsum()[:-1]), strict=True):
                objects[key] = part
        return samples

    def renumbering(self, labels: np.ndarray, count: int) -> Renumbering:
        return {f"{self.stem}.labels": partial(renumbered, labels)}

    def masks(self, ignore_index: int) -> list[MaskPart]:
        return [mask for handler in self._wanted.values() for mask in handler.masks(ignore_index)]

    def can_join(self, blends: bool) -> bool:
        return all(handler.can_join(blends) for handler in self._wanted.values())

    def load_boxes(self, source: ColumnReader, rows: np.ndarray) -> PointSet:
        boxes, counts = source.read_ragged(f"{self.stem}.boxes", rows)
        return PointSet.of(boxes.reshape(-1, 2, 2), counts, is_boxes=True)

    def load_points(self, source: ColumnReader, rows: np.ndarray) -> dict[str, PointSet]:
        handlers = list(self._wanted.values())
        if self._counted:
            handlers.append(self._counted)
        points: dict[str, PointSet] = {}
        for handler in handlers:
            points |= handler.load_points(source, rows)
        return points

    def settle(self, batch: Batch, refit: Refit | None) -> None:
        if self.instances:
            self.instances.refit(batch, refit)

    def read(self, batch: Batch) -> list[SampleObjects]:
        ids = batch.source.read_column(f"{self.stem}.image_id", batch.rows)
        columns = {"boxes": by_sample(batch.styled(batch.coordinates.boxes), batch)}
        columns |= {key: handler.read(batch) for key, handler in self._wanted.items()}
        if self._counted:
            columns["num_keypoints"] = self._counted.counts(batch)
        columns["image_id"] = np.where(ids < 0, batch.rows, ids).tolist()
        if "original_size" in self.keys:
            sizes = batch.source.read_column(f"{self.stem}.original_size", batch.rows)
            columns["original_size"] = list(batch.tensor(sizes))
        return [
            dict(zip(columns, values, strict=True))
            for values in zip(*columns.values(), strict=True)
        ]

    def to_tv_tensors(
        self, value: list[SampleObjects], sizes: Sequence[Size], tv_tensors: ModuleType
    ) -> list[SampleObjects]:
        for objects, size in zip(value, sizes, strict=True):
            boxes = objects["boxes"]
            objects["boxes"] = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=size)
            for key, handler in self._wanted.items():
                if key in objects:  # unless it was loaded only for a transform
                    objects[key] = handler.to_tv_tensors(objects[key], [size], tv_tensors)
        return value

    def draw(self, value: SampleObjects, canvas: Canvas) -> None:
        boxes, labels = value["boxes"].tolist(), value["labels"].tolist()
        for number, (box, label) in enumerate(zip(boxes, labels, strict=True)):
            name = self.class_name(label) if len(boxes) <= _MOST_NAMED_BOXES else ""
            if CORNERS in value:  # which draws the box itself, so only the name is left
                box = value[CORNERS][number, 0].tolist() * 2
            canvas.box(box, number, name)
        for key, handler in self._wanted.items():
            if key in value:
                handler.draw(value[key], canvas)
