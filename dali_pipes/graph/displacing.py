"""The stage that takes each pixel from a place of its own."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from nvidia.dali import fn
from nvidia.dali.data_node import DataNode

from dali_pipes.graph.builder import Inputs
from dali_pipes.graph.stage import BatchParams, Stage
from dali_pipes.ir import ops


class DisplaceStage(Stage[ops.Displace]):
    """The image gets a border of the fill, and the places are held within that border."""

    def plan(self, batch: BatchParams) -> Mapping[str, Any]:
        fields = self.op.draw(batch.random_for(self.node), batch.sizes)

        def moved(samples: np.ndarray, xy: np.ndarray) -> np.ndarray:
            """As in torchvision, the displacement at a point stands for its inverse."""
            xy = xy.copy()
            for sample in np.flatnonzero(batch.active):
                own = xy[samples == sample]
                x, y = np.moveaxis(
                    np.ceil(own).astype(int).clip(0, batch.sizes[sample, ::-1] - 1), 2, 0
                )
                xy[samples == sample] = own - np.moveaxis(fields[sample][:, y, x], 0, 2)
            return xy

        if batch.coordinates:
            for points in (batch.coordinates.boxes, *batch.coordinates.points.values()):
                points.map(moved)
            batch.coordinates.clip(batch.sizes, batch.active)
        for places in fields:
            _, height, width = places.shape
            places[0] += np.arange(1, width + 1, dtype=np.float32)
            places[1] += np.arange(1, height + 1, dtype=np.float32)[:, None]
            places.clip(0, np.array([[[width + 1]], [[height + 1]]], np.float32), places)
        return {"places": fields, "padded": batch.sizes + 2}

    def emit(self, images: DataNode, inputs: Inputs) -> DataNode:
        return self._remap(images, inputs, self.op.fill, self.op.interpolation == "nearest")

    def emit_mask(self, ids: DataNode, inputs: Inputs, fill: int) -> DataNode:
        return self._remap(ids, inputs, [fill], True)

    def stackable(self) -> Mapping[str, np.ndarray]:
        return {}

    def _remap(
        self, node: DataNode, inputs: Inputs, fill: Sequence[float], nearest: bool
    ) -> DataNode:
        border = {"out_of_bounds_policy": "pad", "fill_values": fill}
        padded = fn.slice(node, start=[-1, -1], shape=inputs["padded"], axes=[0, 1], **border)
        return self.backend.remap(padded, inputs, nearest)
