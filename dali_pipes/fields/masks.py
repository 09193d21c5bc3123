"""Masks, which are stored as PNG files of ids and pass through the DALI graph with the image."""

import io
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from dali_pipes.errors import SourceError
from dali_pipes.fields.base import (
    Batch,
    Canvas,
    EncodedSample,
    FileReader,
    Kind,
    MaskPart,
    Size,
    as_array,
    each,
)

MAX_ID = 65535


class Regions(NamedTuple):
    """A stack of uint8 planes as one `H×W` map: plane `k` is `table[k][ids]`.

    Pixels that agree in all planes share an id, so overlapping instance masks cost one small PNG,
    and one pass through the geometric transforms. Id 0 is empty in every plane.
    """

    ids: np.ndarray
    table: np.ndarray

    @classmethod
    def of_masks(cls, masks: "Iterable[np.ndarray] | Regions", size: Size) -> "Regions":
        if isinstance(masks, Regions):
            return masks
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


class Mask(Kind):
    """A class id for each pixel."""

    default_name, is_spatial = "mask", True

    def parse(self, value: Any) -> Any:
        if isinstance(value, str | bytes | os.PathLike):
            return value
        ids = as_array(value)
        return ids[0] if ids.shape[:-2] == (1,) else ids

    def load(self, value: Any, files: FileReader, sample: EncodedSample) -> Any:
        return files.ids(value)

    def write(self, value: Any, sample: EncodedSample) -> None:
        ids, name = np.asarray(value), self.name
        if ids.shape != sample.original:
            raise SourceError(
                f"its {name} has shape {ids.shape}, but the image is {sample.original}; a mask "
                "needs one id for each pixel, and fields= can name another kind"
            )
        if ids.dtype.kind not in "biu" or ids.min() < 0 or ids.max() > MAX_ID:
            raise SourceError(f"its {name} must hold whole numbers from 0 to {MAX_ID:,}")
        if ids.any() and self.field.kind == "mask":
            sample.remarks += ["mask with ids", *["0/255 mask"] * bool(ids[ids > 0].min() == 255)]
        wide, file = bool(ids.max() > 255), io.BytesIO()
        image = Image.fromarray(ids.astype(np.uint16 if wide else np.uint8))
        image.resize(sample.stored[::-1], Image.Resampling.NEAREST).save(file, "PNG")
        sample.files[self.stem] = "png", file.getvalue()
        sample.fixed[f"{self.stem}.bits"] = np.asarray(16 if wide else 8, np.uint8)
        sample.wide |= {name} if wide else set()

    def masks(self, ignore_index: int) -> list[MaskPart]:
        return [MaskPart(self.name, self.stem, ignore_index)]

    def can_join(self, blends: bool) -> bool:
        return not blends

    def read(self, batch: Batch) -> Any:
        return batch.ids(self.name)

    def to_tv_tensors(self, value: Any, sizes: Sequence[Size], tv_tensors: Any) -> Any:
        return each(tv_tensors.Mask, value)

    def draw(self, value: Any, canvas: Canvas) -> None:
        ids = as_array(value)
        for number in np.unique(ids[ids > 0]).tolist():
            canvas.tint(ids == number, None if number == 255 else number)


class Planes(Mask):
    """`K×H×W` uint8, stored as `Regions`: a binary plane for each of `classes`, or else RGB."""

    def write(self, value: Any, sample: EncodedSample) -> None:
        regions = Regions.of_masks(value, sample.original)
        super().write(regions.ids, sample)
        sample.ragged[f"{self.stem}.table"] = regions.table.astype(np.uint8).ravel()

    def masks(self, ignore_index: int) -> list[MaskPart]:
        return [MaskPart(self.name, self.stem, 0, is_regions=True)]

    def can_join(self, blends: bool) -> bool:
        return False

    def read(self, batch: Batch) -> Any:
        tables = (batch.source.read_row(f"{self.stem}.table", row) for row in batch.rows)
        return batch.planes(self.name, [table.reshape(self.field.shape[0], -1) for table in tables])

    def draw(self, value: Any, canvas: Canvas) -> None:
        if not self.field.classes:
            return canvas.blend(as_array(value).transpose(1, 2, 0))
        for number, plane in enumerate(as_array(value)):
            canvas.tint(plane > 0, number)
