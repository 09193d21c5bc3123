"""The stage that moves each pixel by an offset of its own, for `ElasticTransform`."""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from nvidia.dali import fn, newaxis
from nvidia.dali.data_node import DataNode

from dali_pipes.graph.builder import Inputs
from dali_pipes.graph.stage import BatchParams, Plan, Stage
from dali_pipes.ir import ops


class DisplaceStage(Stage[ops.Displace]):
    """The image gets a border of the fill, which also stands for all that lies further out.

    The host only draws where each sample's two windows of the field lie. DALI cuts them out and
    adds them to the pixels' coordinates.
    """

    def plan(self, batch: BatchParams) -> Plan:
        windows = self.op.draw(batch.random_for(self.node), batch.sizes)
        if batch.coordinates:
            move = functools.partial(self._moved_points, batch, windows)
            for points in (batch.coordinates.boxes, *batch.coordinates.points.values()):
                points.map(move)
            batch.coordinates.clip(batch.sizes, batch.active)
        largest = batch.sizes.max(0)
        repeats = np.ceil(largest / self.op.field().shape).astype(int) + 1
        field = _tiled(self.op.field, *repeats.tolist())
        ramp = np.arange(1, largest.max() + 1, dtype=np.float32)
        return {
            **_window_inputs(windows, batch.sizes),
            "field": np.broadcast_to(field, (len(batch.rows), *field.shape)),
            "ramp": np.broadcast_to(ramp, (len(batch.rows), len(ramp))),
        }

    def emit(self, images: DataNode, inputs: Inputs) -> DataNode:
        return self._remap(images, inputs, self.op.fill, self.op.interpolation == "nearest")

    def emit_mask(self, ids: DataNode, inputs: Inputs, fill: int) -> DataNode:
        return self._remap(ids, inputs, [fill], True)

    def stackable(self) -> Mapping[str, np.ndarray]:
        batch = self.example_batch()
        return _window_inputs(self.op.draw(batch.random, batch.sizes), batch.sizes)

    def _moved_points(
        self, batch: BatchParams, windows: ops.Windows, samples: np.ndarray, xy: np.ndarray
    ) -> np.ndarray:
        """As in torchvision, the displacement at a point stands for its inverse."""
        field, moved = self.op.field(), xy.copy()
        pixels = np.ceil(xy).astype(int)[..., ::-1].clip(0, batch.sizes[samples, None] - 1)
        for axis in range(2):
            in_field = (pixels + windows.corners[samples, None, axis]) % field.shape
            factors = (windows.factors[:, axis] * batch.active)[samples, None]
            moved[..., axis] -= field[in_field[..., 0], in_field[..., 1]] * factors
        return moved

    def _remap(
        self, node: DataNode, inputs: Inputs, fill: Sequence[float], nearest: bool
    ) -> DataNode:
        border = {"out_of_bounds_policy": "pad", "fill_values": fill}
        padded = fn.slice(node, start=[-1, -1], shape=inputs["padded"], axes=[0, 1], **border)
        xs, ys = _source_coordinates(inputs, "x"), _source_coordinates(inputs, "y")
        return self.backend.remap(padded, xs, ys, inputs, nearest)


def _window_inputs(windows: ops.Windows, sizes: np.ndarray) -> dict[str, np.ndarray]:
    inputs = {"padded": sizes + 2, "last": sizes + 1.0}
    for number, axis in enumerate("xy"):
        top, left = windows.corners[:, number].T
        inputs |= {
            f"{axis}.top": top,
            f"{axis}.bottom": top + sizes[:, 0],
            f"{axis}.left": left,
            f"{axis}.right": left + sizes[:, 1],
            f"{axis}.factor": windows.factors[:, number],
            f"{axis}.length": sizes[:, 1 - number],
        }
    return inputs


def _source_coordinates(inputs: Inputs, axis: str) -> DataNode:
    """The x or y from which each pixel is taken, in the image with its border."""
    window, to_device = inputs.within(axis), inputs.builder.to_device
    rows, columns = slice(window["top"], window["bottom"]), slice(window["left"], window["right"])
    offsets = to_device(inputs["field"][rows, columns]) * window.on_device("factor")
    unmoved = to_device(inputs["ramp"][: window["length"]])
    if axis == "y":
        unmoved = unmoved[:, newaxis]
    return offsets + unmoved


@functools.lru_cache(maxsize=4)
def _tiled(field: Callable[[], np.ndarray], down: int, across: int) -> np.ndarray:
    """The field repeated, so that a window need not wrap around."""
    return np.tile(field(), (down, across))
