"""One reader for each kind of field: from a planned batch to its tensors."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dali_pipes.graph.marks import Marks
from dali_pipes.store.manifest import Field
from dali_pipes.store.reader import Store
from dali_pipes.wrappers.transfer import to_device

#: A field's transformed map of ids: `B×H×W`, or a list of `H×W`.
Maps = Mapping[str, Any]


@dataclass(frozen=True)
class Records:
    """`keys` are the further keys that each objects dict gets."""

    store: Store
    rows: np.ndarray
    marks: Marks | None
    maps: Maps
    keys: Sequence[str]
    frames: np.ndarray | None = None

    def read(self, name: str) -> Any:
        if name == "index":
            return torch.from_numpy(self.rows.copy())
        field = self.store._manifest.fields[name]
        if not field.annotated:
            return [None] * len(self.rows)
        return getattr(self, f"_{field.kind}")(name, field)

    def _label(self, name: str, field: Field) -> Any:
        return torch.from_numpy(self.store._column(name)[self.rows])

    _array = _label

    def _texts(self, name: str, field: Field) -> Any:
        column = self.store._ragged(name)
        return [json.loads(column[row].tobytes()) for row in self.rows]

    def _audio(self, name: str, field: Field) -> Any:
        """From the start of each clip's first frame to the end of its last."""
        assert self.frames is not None
        store, sounds = self.store, []
        for row, frames in zip(self.rows, self.frames, strict=True):
            channels = max(int(store._column("audio.channels")[row]), 1)
            shard, offset, length = store._column("audio.place")[row]
            times = store._ragged("video.times")[row][[frames[0], frames[-1] + 1]]
            samples = np.rint(times * store._column("sample_rate")[row]).astype(np.int64)
            start, stop = np.minimum(samples * channels * 2, length)
            (data,) = store._shards.members(np.array([[shard, offset + start, stop - start]]))
            planes = data.view("<i2").reshape(-1, channels).T
            sounds.append(torch.from_numpy(np.ascontiguousarray(planes, np.float32) / 32768))
        return sounds

    def _points(self, name: str, field: Field) -> Any:
        assert self.marks
        points = self.marks.points[name]
        xy = torch.from_numpy(points.xy[:, 0].astype(np.float32))
        return xy.view(-1, *field.shape) if field.shape else self._split(xy, points.owners)

    def _polygons(self, name: str, field: Field) -> Any:
        found = []
        for xy, parts in zip(
            self._points(name, field), self._texts(f"{name}.parts", field), strict=True
        ):
            pieces = zip(parts, xy.split([count for _, count in parts]), strict=False)
            found.append([{"label": label, "polygon": piece} for (label, _), piece in pieces])
        return found

    def _mask(self, name: str, field: Field) -> Any:
        maps = self.maps[name]
        return (
            [_ids(one, torch.int64) for one in maps]
            if isinstance(maps, list)
            else _ids(maps, torch.int64)
        )

    def _planes(self, name: str, field: Field) -> Any:
        tables = self.store._ragged(f"{name}.table")
        rows = [torch.tensor(tables[row].reshape(field.shape[0], -1)) for row in self.rows]
        maps = self.maps[name]
        planes = list(map(_looked_up, to_device(rows, maps[0].device), maps))
        return planes if isinstance(self.maps[name], list) else torch.stack(planes)

    def _objects(self, name: str, field: Field) -> Any:
        assert self.marks
        alive, owners = self.marks.alive, self.marks.boxes.owners
        columns = {"boxes": self.marks.boxes.xy.reshape(-1, 4).astype(np.float32)}
        for key in dict.fromkeys(["labels", *self.keys]):
            if key in field.keys and field.keys[key].kind != "planes":
                columns[key] = self.store._ragged(f"{name}.{key}").gather(self.rows)[0]
        if "keypoints" in columns:
            columns["keypoints"] = self._keypoints(columns["keypoints"])
        split = {
            key: self._split(torch.from_numpy(rows[alive]), owners[alive])
            for key, rows in columns.items()
        }
        ids = self.store._column(f"{name}.image_id")[self.rows]
        split["image_id"] = np.where(ids < 0, self.rows, ids).tolist()
        if "original_size" in self.keys:
            split["original_size"] = list(self._label(f"{name}.original_size", field))
        if "masks" in self.keys:
            split["masks"] = self._masks(name, [alive[owners == i] for i in range(len(self.rows))])
        return [
            dict(zip(split, values, strict=True)) for values in zip(*split.values(), strict=True)
        ]

    def _masks(self, name: str, alive: list[np.ndarray]) -> list[torch.Tensor]:
        """The living objects' masks. One lookup serves eight of them, a bit each."""
        tables, maps = self.store._ragged(f"{name}.table"), self.maps[name]
        packed = [_packed(tables[row], kept) for row, kept in zip(self.rows, alive, strict=True)]
        return [
            _unpacked(_looked_up(table, ids), int(kept.sum()))
            for table, ids, kept in zip(to_device(packed, maps[0].device), maps, alive, strict=True)
        ]

    def _keypoints(self, stored: np.ndarray) -> np.ndarray:
        """With a visibility column, a point that is unlabelled or cut off is all zeros."""
        assert self.marks
        stored[..., :2] = self.marks.points["keypoints"].xy
        if stored.shape[-1] > 2:
            stored[(stored[..., 2] == 0) | ~self.marks.inside["keypoints"]] = 0
        return stored

    def _split(self, values: torch.Tensor, owners: np.ndarray) -> list[Any]:
        return list(values.split(np.bincount(owners, minlength=len(self.rows)).tolist()))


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


def _packed(table: np.ndarray, alive: np.ndarray) -> torch.Tensor:
    rows = table.reshape(len(alive), -1)[alive] if len(alive) else np.zeros((0, 1), np.uint8)
    return torch.from_numpy(np.packbits(rows, 0, bitorder="little"))


def _unpacked(planes: torch.Tensor, count: int) -> torch.Tensor:
    masks = planes.new_empty(count, *planes.shape[1:])
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=planes.device)[:, None, None]
    for plane, eight in zip(planes, masks.split(8), strict=False):
        torch.bitwise_and(plane, bits[: len(eight)], out=eight).clamp_(max=1)
    return masks
