"""The batch from which each kind of field reads its targets, as torch tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from dali_pipes.fields import ColumnReader, Coordinates, each
from dali_pipes.fields.base import Tensors
from dali_pipes.fields.coordinates import PointSet
from dali_pipes.wrappers.runtime.boxes import BoxStyle
from dali_pipes.wrappers.runtime.transfer import to_device


@dataclass
class TargetReader:
    """Implements `fields.base.Batch`. `outputs` holds what the DALI graph made of each field."""

    source: ColumnReader
    rows: np.ndarray
    coordinates: Coordinates
    outputs: Mapping[str, Tensors]
    sizes: np.ndarray
    frames: np.ndarray | None = None
    style: BoxStyle = field(default_factory=BoxStyle)

    @property
    def matrices(self) -> np.ndarray:
        of_frames = self.coordinates.matrices  # of a clip, every frame has one
        assert of_frames is not None
        return of_frames[:: len(of_frames) // len(self.rows)]

    def tensor(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values)

    def styled(self, boxes: PointSet) -> np.ndarray:
        return self.style.boxes(boxes, self.sizes)

    def pixels(self, name: str) -> Tensors:
        return self.outputs[name]

    def vectors(self, name: str) -> Tensors:
        fields = self.outputs[name]
        turns = to_device(torch.from_numpy(self.matrices[:, :2, :2]).float(), fields[0].device)
        if not isinstance(fields, list):
            return _turned(fields, turns)
        return list(map(_turned, fields, turns))

    def ids(self, name: str) -> Tensors:
        return each(lambda stored: _ids(stored, torch.int64), self.outputs[name])

    def planes(self, name: str, tables: Sequence[np.ndarray]) -> Tensors:
        planes = self._look_up(name, tables)
        return planes if isinstance(self.outputs[name], list) else torch.stack(planes)

    def binary_planes(self, name: str, tables: Sequence[np.ndarray]) -> list[torch.Tensor]:
        """One lookup serves eight planes, a bit each."""
        packed = self._look_up(name, [np.packbits(table, 0, bitorder="little") for table in tables])
        return [_unpacked(bits, len(table)) for bits, table in zip(packed, tables, strict=True)]

    def _look_up(self, name: str, tables: Sequence[np.ndarray]) -> list[torch.Tensor]:
        masks = self.outputs[name]
        on_device = to_device([torch.tensor(table) for table in tables], masks[0].device)
        return [_looked_up(table, ids) for table, ids in zip(on_device, masks, strict=True)]


def _turned(values: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
    """In place, and without a matrix product, which a GPU may round to TF32."""
    x, y = values[..., :1, :, :], values[..., 1:2, :, :]
    values[..., :2, :, :] = x * turns[..., 0, None, None] + y * turns[..., 1, None, None]
    return values


def _ids(stored: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """16-bit ids pass through DALI as signed numbers."""
    return stored.to(dtype) & 0xFFFF if stored.dtype == torch.int16 else stored.to(dtype)


def _looked_up(rows: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """`rows[:, ids]`, a row at a time, which torch does much faster."""
    index = _ids(ids, torch.int32).flatten()
    planes = torch.empty(len(rows), len(index), dtype=torch.uint8, device=ids.device)
    for row, plane in zip(rows, planes, strict=True):
        torch.index_select(row, 0, index, out=plane)
    return planes.view(len(rows), *ids.shape)


def _unpacked(planes: torch.Tensor, count: int) -> torch.Tensor:
    """`count` binary masks from planes that hold eight each, a bit for a mask."""
    masks = planes.new_empty(count, *planes.shape[1:])
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=planes.device)[:, None, None]
    for plane, eight_masks in zip(planes, masks.split(8), strict=False):
        torch.bitwise_and(plane, bits[: len(eight_masks)], out=eight_masks).clamp_(max=1)
    return masks
