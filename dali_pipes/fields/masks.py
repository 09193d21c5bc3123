"""Masks, which are stored as PNG files of ids and pass through the DALI graph with the image."""

import os
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from dali_pipes.aliases import Tensor
from dali_pipes.errors import SourceError
from dali_pipes.fields import doubts
from dali_pipes.fields.base import (
    Batch,
    Canvas,
    ColumnReader,
    EncodedSample,
    FileReader,
    GivenAs,
    Kind,
    MaskPart,
    Size,
    Tensors,
    as_array,
    each,
)
from dali_pipes.fields.regions import SPARSE_TABLES, Regions, flat_table

MAX_ID = 65535


def layer_name(name: str, layer: int) -> str:
    """That of a map of ids, or for the layer 1 that of the images blended into it."""
    return f"{name}:blended" if layer else name


class Mask(Kind):
    """A class id for each pixel."""

    default_name, is_spatial, can_pass_python = "mask", True, True
    given_as: ClassVar[GivenAs | None] = "file"

    def parse(self, value: object) -> object:
        if isinstance(value, str | bytes | os.PathLike):
            return value
        ids = as_array(value)
        return ids[0] if ids.shape[:-2] == (1,) else ids

    def load(self, value: object, files: FileReader, sample: EncodedSample) -> ArrayLike:
        return files.ids(value, self.name)

    def write(self, value: Any, sample: EncodedSample) -> None:
        ids, name = np.asarray(value), self.name
        if ids.shape != sample.original:
            raise SourceError(
                f"its {name} has shape {ids.shape}, but the image is {sample.original}; a mask "
                "needs one id for each pixel, and fields= can name another kind"
            )
        if ids.dtype.kind not in "biu" or ids.min() < 0 or ids.max() > MAX_ID:
            raise SourceError(f"its {name} must hold whole numbers from 0 to {MAX_ID:,}")
        if self.field.kind == "mask":
            sample.remarks += doubts.of_mask(ids, self.field.classes)
        wide = bool(ids.max() > 255)
        sample.add_mask(self.stem, ids.astype(np.uint16 if wide else np.uint8))
        sample.fixed[f"{self.stem}.bits"] = np.asarray(16 if wide else 8, np.uint8)
        if wide:
            sample.wide.add(name)

    def masks(self, ignore_index: int) -> list[MaskPart]:
        return [MaskPart(self.name, self.stem, ignore_index)]

    def can_join(self, blends: bool) -> bool:
        return not blends

    def read(self, batch: Batch) -> Tensors:
        return batch.ids(self.name)

    def to_tv_tensors(
        self, value: Tensors, sizes: Sequence[Size], tv_tensors: ModuleType
    ) -> Tensors:
        return each(tv_tensors.Mask, value)

    def draw(self, value: Tensor, canvas: Canvas) -> None:
        ids = as_array(value)
        for number in np.unique(ids[ids > 0]).tolist():
            canvas.tint(ids == number, None if number == 255 else number)


class Planes(Mask):
    """`K×H×W` uint8, stored as `Regions`: a binary plane for each of `classes`, or else RGB."""

    given_as = None

    def write(self, value: Iterable[np.ndarray] | Regions, sample: EncodedSample) -> None:
        regions = Regions.of_masks(value, sample.original)
        super().write(regions.ids, sample)
        sample.ragged[f"{self.stem}.table"] = regions.stored_table()
        if regions.is_sparse:
            sample.notes.append(SPARSE_TABLES)

    def table(self, source: ColumnReader, row: int, planes: int) -> np.ndarray:
        """A sample's `Regions.table`."""
        values = flat_table(source.read_row(f"{self.stem}.table", row))
        return values.reshape(planes, -1 if planes else 1)

    def masks(self, ignore_index: int) -> list[MaskPart]:
        return [MaskPart(self.name, self.stem, 0, is_regions=True)]

    def can_join(self, blends: bool) -> bool:
        return False

    def read(self, batch: Batch) -> Tensors:
        tables = [self.table(batch.source, row, self.field.shape[0]) for row in batch.rows]
        return batch.planes(self.name, tables)

    def draw(self, value: Tensor, canvas: Canvas) -> None:
        if not self.field.classes:
            return canvas.blend(as_array(value).transpose(1, 2, 0))
        for number, plane in enumerate(as_array(value)):
            canvas.tint(plane > 0, number)
