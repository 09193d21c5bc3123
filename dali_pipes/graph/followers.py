"""The targets that geometric transforms move along with the image."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from nvidia.dali import fn, types
from nvidia.dali.data_node import DataNode

from dali_pipes.graph.backend import Backend
from dali_pipes.graph.marks import Marks, Points
from dali_pipes.graph.source import Region, decode
from dali_pipes.graph.stage import Graph, Plan
from dali_pipes.store.reader import Store

KEYPOINTS = "keypoints"


@dataclass(frozen=True)
class Map:
    """A field's stored PNG of ids. `fill` is the id of padding."""

    field: str
    fill: int
    wide: bool

    def define(self, graph: Graph, region: Region | None) -> DataNode:
        """PNG decodes on the CPU in any case, and a mixed decoder would reserve GPU memory."""
        files = graph.input(f"{self.field}:files")
        if not self.wide:
            return graph.to_device(decode(files, region, 1, Backend()))
        ids = graph.to_device(decode(files, region, 1, Backend(), dtype=types.UINT16))
        ids = ids // graph.to_device(graph.input(f"{self.field}:stretch"))
        return fn.reinterpret(ids, dtype=types.INT16)  # which every geometric operator takes

    def plan(self, store: Store, batch: Plan) -> None:
        batch.feeds[f"{self.field}:files"] = store._members(self.field, batch.rows)
        if self.wide:  # the decoder stretches an 8-bit file over 16 bits
            bits = store._column(f"{self.field}.bits")[batch.rows]
            batch.feeds[f"{self.field}:stretch"] = np.where(bits == 8, 257, 1).astype(np.uint16)


@dataclass(frozen=True)
class Followers:
    """`objects` and `points` name fields. What is not listed here is never read."""

    maps: Sequence[Map] = ()
    objects: str | None = None
    keypoints: bool = False
    points: Sequence[str] = ()

    def __bool__(self) -> bool:
        return bool(self.maps or self.objects or self.points)

    def marks(self, store: Store, rows: np.ndarray) -> Marks | None:
        if not (self.objects or self.points):
            return None
        boxes, counts = np.zeros((0, 4)), np.zeros(len(rows), np.int64)
        if self.objects:
            boxes, counts = store._ragged(f"{self.objects}.boxes").gather(rows)
        points = {}
        for name in self.points:
            xy, lengths = store._ragged(name).gather(rows)
            points[name] = Points.of(xy[:, None], lengths)
        if self.keypoints:
            values, _ = store._ragged(f"{self.objects}.{KEYPOINTS}").gather(rows)
            points[KEYPOINTS] = Points.of(values[..., :2], counts)
        return Marks(Points.of(boxes.reshape(-1, 2, 2), counts), points)
