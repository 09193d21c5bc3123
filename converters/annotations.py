"""Turning one sample's targets into what the store holds, by the kind of each field."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from dali_pipes.converters.images import decode, encode
from dali_pipes.errors import SourceError
from dali_pipes.store.manifest import Field

Size = tuple[int, int]
MAX_ID = 65535


class Regions(NamedTuple):
    """A stack of uint8 planes as one `H×W` map: plane `k` is `table[k][ids]`.

    Pixels that agree in all planes share an id, so overlapping instance masks cost one small PNG,
    and one pass through the geometric transforms. Id 0 is empty in every plane.
    """

    ids: np.ndarray
    table: np.ndarray

    @classmethod
    def of_masks(cls, masks: Iterable[np.ndarray], size: Size) -> "Regions":
        ids, table = np.zeros(size, np.int32), np.zeros((0, 1), np.uint8)
        for mask in masks:
            if mask.shape != size:
                raise SourceError(f"an instance mask is {mask.shape}, but the image is {size}")
            inside = mask != 0
            covered, places = np.unique(ids[inside], return_inverse=True)
            ids[inside] = table.shape[1] + places
            own = np.repeat(np.arange(2, dtype=np.uint8), [table.shape[1], len(covered)])
            table = np.vstack([np.hstack([table, table[:, covered]]), own])
        used = np.bincount(ids.ravel(), minlength=table.shape[1]) > 0
        used[0] = True
        return cls((np.cumsum(used) - 1)[ids], table[:, used])

    @classmethod
    def of_values(cls, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Ids from 1 up for a map of non-negative integers, and the value of each."""
        present = np.bincount(values.ravel()) > 0
        return np.cumsum(present, dtype=np.int32)[values], np.flatnonzero(present)


@dataclass
class Encoded:
    """Tar members by field, and rows of fixed and of ragged columns by column name."""

    members: dict[str, bytes] = field(default_factory=dict)
    fixed: dict[str, np.ndarray] = field(default_factory=dict)
    ragged: dict[str, np.ndarray] = field(default_factory=dict)
    #: The fields whose map needed 16 bits.
    wide: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)


def read_mask(path: Path | str) -> np.ndarray:
    """The ids in a mask file: a palette image's indices, not its colours."""
    try:
        return np.asarray(decode(Path(path).read_bytes()))
    except (OSError, SourceError, SyntaxError) as error:
        raise SourceError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def encoded(
    targets: Mapping[str, Any], fields: Mapping[str, Field], original: Size, stored: Size
) -> Encoded:
    """`original` is the (height, width) that the targets describe, and `stored` the image's."""
    encoder = _Encoder(original, stored)
    for name, spec in fields.items():
        if spec.annotated:
            getattr(encoder, spec.kind)(name, spec, targets[name])
    return encoder.result


class _Encoder:
    """One method for each kind of field."""

    def __init__(self, original: Size, stored: Size) -> None:
        self.original, self.stored = original, stored
        self.scale = np.divide(stored, original)[::-1]
        self.result = Encoded()

    def label(self, name: str, spec: Field, value: Any) -> None:
        self.result.fixed[name] = np.asarray(value, np.int64)

    def array(self, name: str, spec: Field, value: Any) -> None:
        values = np.asarray(value, spec.dtype)
        if values.shape != spec.shape:
            raise SourceError(f"its {name} has shape {values.shape}, the others {spec.shape}")
        self.result.fixed[name] = values

    def texts(self, name: str, spec: Field, value: Any) -> None:
        self.result.ragged[name] = np.frombuffer(json.dumps(list(value)).encode(), np.uint8)

    def points(self, name: str, spec: Field, value: Any) -> None:
        points = np.asarray(value, float).reshape(-1, 2) * self.scale
        self.result.ragged[name] = points.astype(np.float32)

    def polygons(self, name: str, spec: Field, value: Any) -> None:
        """`value` lists (label, `P×2` points)."""
        self.points(name, spec, [point for _, points in value for point in points])
        self.texts(f"{name}.parts", spec, [(label, len(points)) for label, points in value])

    def mask(self, name: str, spec: Field, value: Any) -> None:
        ids = np.asarray(value)
        if ids.shape != self.original:
            raise SourceError(
                f"its {name} has shape {ids.shape}, but the image is {self.original}; a mask "
                "needs one id for each pixel"
            )
        if ids.dtype.kind not in "biu" or ids.min() < 0 or ids.max() > MAX_ID:
            raise SourceError(f"its {name} must hold whole numbers from 0 to {MAX_ID:,}")
        wide = bool(ids.max() > 255)
        image = Image.fromarray(ids.astype(np.uint16 if wide else np.uint8))
        image = image.resize(self.stored[::-1], Image.Resampling.NEAREST)
        self.result.members[name] = encode(image, "PNG")
        self.result.fixed[f"{name}.bits"] = np.asarray(16 if wide else 8, np.uint8)
        self.result.wide |= {name} if wide else set()

    def planes(self, name: str, spec: Field, value: Any) -> None:
        regions = value if isinstance(value, Regions) else Regions.of_masks(value, self.original)
        self.mask(name, spec, regions.ids)
        self.result.ragged[f"{name}.table"] = regions.table.astype(np.uint8).ravel()

    def objects(self, name: str, spec: Field, value: Mapping[str, Any]) -> None:
        boxes = np.asarray(value.get("boxes", ()), float).reshape(-1, 4)
        if not np.isfinite(boxes).all():
            raise SourceError(f"its box {np.isfinite(boxes).all(1).argmin()} is not finite")
        scaled = (boxes * np.tile(self.scale, 2)).astype(np.float32)
        kept = (scaled[:, 2:] > scaled[:, :2]).all(1)  # detection models refuse the others
        self.result.notes += ["empty_boxes_dropped"] * int((~kept).sum())
        self.result.ragged[f"{name}.boxes"] = scaled[kept]
        self.result.fixed[f"{name}.image_id"] = np.asarray(value.get("image_id", -1), np.int64)
        self.result.fixed[f"{name}.original_size"] = np.asarray(self.original, np.int64)
        for key, part in spec.keys.items():
            if key not in value and len(boxes):
                raise SourceError(f"its objects lack {key!r}, which the other samples have")
            given = value.get(key, ())
            if part.kind == "planes":
                ids, table = (
                    given if isinstance(given, Regions) else Regions.of_masks(given, self.original)
                )
                self.planes(name, part, Regions(ids, _rows(key, table, kept)))
                continue
            rows = _rows(key, np.array(given, part.dtype).reshape(-1, *part.shape), kept)
            if part.kind == "points":
                rows[..., :2] *= self.scale
            self.result.ragged[f"{name}.{key}"] = rows


def _rows(key: str, rows: np.ndarray, kept: np.ndarray) -> np.ndarray:
    if len(rows) != len(kept):
        raise SourceError(f"it has {len(kept)} boxes but {len(rows)} {key}")
    return np.asarray(rows[kept])


def objects_field(classes: Iterable[str], annotated: bool = True, /, **keys: Field) -> Field:
    """Boxes with labels, and these further values for each."""
    return Field("objects", tuple(classes), annotated, keys={"labels": integers(), **keys})


def integers(*shape: int) -> Field:
    return Field("array", dtype="int64", shape=shape)


def floats(*shape: int) -> Field:
    return Field("array", dtype="float32", shape=shape)


def corners(boxes: Any) -> np.ndarray:
    """From (x, y, width, height) to (x1, y1, x2, y2)."""
    rows = np.asarray(boxes, float).reshape(-1, 4)
    return np.hstack([rows[:, :2], rows[:, :2] + rows[:, 2:]])
