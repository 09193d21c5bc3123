"""The batch from which each kind of field reads its targets, as torch tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dali_pipes.fields import ColumnReader, Coordinates, each
from dali_pipes.wrappers.runtime.transfer import to_device


@dataclass
class TargetReader:
    """Implements `fields.base.Batch`. `masks` holds each field's transformed ids."""

    source: ColumnReader
    rows: np.ndarray
    coordinates: Coordinates
    masks: Mapping[str, Any]
    frames: np.ndarray | None = None

    def tensor(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values)

    def ids(self, name: str) -> Any:
        return each(lambda stored: _ids(stored, torch.int64), self.masks[name])

    def planes(self, name: str, tables: Sequence[np.ndarray]) -> Any:
        planes = self._look_up(name, tables)
        return planes if isinstance(self.masks[name], list) else torch.stack(planes)

    def binary_planes(self, name: str, tables: Sequence[np.ndarray]) -> list[Any]:
        """One lookup serves eight planes, a bit each."""
        packed = self._look_up(name, [np.packbits(table, 0, bitorder="little") for table in tables])
        return [_unpacked(bits, len(table)) for bits, table in zip(packed, tables, strict=True)]

    def _look_up(self, name: str, tables: Sequence[np.ndarray]) -> list[torch.Tensor]:
        masks = self.masks[name]
        return list(
            map(_looked_up, to_device(list(map(torch.tensor, tables)), masks[0].device), masks)
        )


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
    masks = planes.new_empty(count, *planes.shape[1:])
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=planes.device)[:, None, None]
    for plane, eight in zip(planes, masks.split(8), strict=False):
        torch.bitwise_and(plane, bits[: len(eight)], out=eight).clamp_(max=1)
    return masks
