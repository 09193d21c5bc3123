"""The batch from which each kind of field reads its targets, as torch tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from dali_pipes.fields import ColumnReader, Coordinates, each
from dali_pipes.fields.base import Runs, Tensors
from dali_pipes.fields.boxes import ORIENTED_FORMAT
from dali_pipes.fields.coordinates import PointSet
from dali_pipes.fields.masks import layer_name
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
    ignore_index: int = 255

    @property
    def matrices(self) -> np.ndarray:
        of_frames = self.coordinates.matrices  # of a clip, every frame has one
        assert of_frames is not None
        return of_frames[:: len(of_frames) // len(self.rows)]

    def tensor(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values)

    def styled(self, boxes: PointSet) -> np.ndarray:
        if self.style.format == ORIENTED_FORMAT and boxes is self.coordinates.boxes:
            boxes = self.coordinates.oriented or boxes
        return self.style.boxes(boxes, self.sizes)

    def styled_points(self, points: PointSet) -> np.ndarray:
        return self.style.points(points, self.sizes)

    def runs(self, name: str, sample: int, layer: int) -> Runs:
        """The ids stay on their device, and only the runs are fetched."""
        ids = self.outputs[layer_name(name, layer)][sample]
        starts = _run_starts(ids)
        values = _ids(ids.flatten()[starts], torch.int64).cpu().numpy()
        firsts = starts.cpu().numpy()
        ys, xs = np.divmod(firsts, ids.shape[1])
        return Runs(values, ys, xs, xs + np.diff(firsts, append=ids.numel()))

    def pixels(self, name: str) -> Tensors:
        return self.outputs[name]

    def vectors(self, name: str) -> Tensors:
        fields = self.outputs[name]
        turns = to_device(torch.from_numpy(self.matrices[:, :2, :2]).float(), fields[0].device)
        if not isinstance(fields, list):
            return _turned(fields, turns)
        return list(map(_turned, fields, turns))

    def ids(self, name: str) -> Tensors:
        return each(lambda stored: _ids(stored, torch.int64), self._masks(name))

    def planes(self, name: str, tables: Sequence[np.ndarray]) -> Tensors:
        planes = self._look_up(name, tables)
        return planes if isinstance(self.outputs[name], list) else torch.stack(planes)

    def binary_planes(
        self, name: str, tables: Sequence[np.ndarray], layers: Sequence[np.ndarray]
    ) -> list[torch.Tensor]:
        if not any(rows.any() for rows in layers):
            return self._binary_planes(name, tables)
        by_layer = [
            self._binary_planes(
                layer_name(name, layer),
                [table[rows == layer] for table, rows in zip(tables, layers, strict=True)],
            )
            for layer in range(2)
        ]
        samples = []
        for planes, blended, rows in zip(*by_layer, layers, strict=True):
            if len(blended):
                object_order = rows.argsort(kind="stable").argsort()
                planes = torch.cat([planes, blended])[object_order]
            samples.append(planes)
        return samples

    def painted(self, name: str, values: Sequence[np.ndarray], image_mask: str) -> Tensors:
        masks = self._masks(name)
        on_device = to_device(list(map(torch.from_numpy, values)), masks[0].device)
        painted = [
            row[_ids(ids, torch.int64)].masked_fill_(is_image == 0, self.ignore_index)
            for row, ids, is_image in zip(on_device, masks, self._masks(image_mask), strict=True)
        ]
        return painted if isinstance(masks, list) else torch.stack(painted)

    def _masks(self, name: str) -> Tensors:
        """At the size in which they are delivered. Each pixel is the one at its cell's centre."""
        stride = self.style.mask_stride
        cells = slice(stride // 2, None, stride)
        return each(lambda ids: ids[..., cells, cells], self.outputs[name])

    def _binary_planes(self, name: str, tables: Sequence[np.ndarray]) -> list[torch.Tensor]:
        """One lookup serves eight planes, a bit each."""
        packed = self._look_up(name, [np.packbits(table, 0, bitorder="little") for table in tables])
        return [_unpacked(bits, len(table)) for bits, table in zip(packed, tables, strict=True)]

    def _look_up(self, name: str, tables: Sequence[np.ndarray]) -> list[torch.Tensor]:
        masks = self._masks(name)
        on_device = to_device([torch.tensor(table) for table in tables], masks[0].device)
        return [_looked_up(table, ids) for table, ids in zip(on_device, masks, strict=True)]


def _run_starts(ids: torch.Tensor) -> torch.Tensor:
    """The flat index of each pixel that begins a row, or differs from the one to its left."""
    if ids.is_cpu:  # where NumPy is many times faster
        stored, differs = ids.numpy(), np.ones(ids.shape, bool)
        np.not_equal(stored[:, 1:], stored[:, :-1], out=differs[:, 1:])
        return torch.from_numpy(np.flatnonzero(differs))
    is_start = torch.ones_like(ids, dtype=torch.bool)
    torch.ne(ids[:, 1:], ids[:, :-1], out=is_start[:, 1:])
    return is_start.flatten().nonzero().flatten()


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
