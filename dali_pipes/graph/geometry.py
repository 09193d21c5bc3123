"""The stage that pads, crops, resizes, flips and normalizes in as few operators as it can."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from nvidia.dali import fn, types
from nvidia.dali.data_node import DataNode

from dali_pipes.graph.backends import fused_resize
from dali_pipes.graph.backends.base import Backend
from dali_pipes.graph.builder import Inputs
from dali_pipes.graph.crop_state import CropState
from dali_pipes.graph.pixel_stages import FILTERS, NormalizeStage
from dali_pipes.graph.stage import BatchParams, Stage
from dali_pipes.ir import FusedGeometry, Node, ops

_BORDERS = {
    "constant": "pad",
    "edge": "clamp",
    "reflect": "reflect_101",
    "symmetric": "reflect_1001",
}
_COPY = ops.Resize(lambda random, sizes: sizes, ("bilinear",), False)


class GeometryStage(Stage[FusedGeometry]):
    """At most a slice, a resize, a flip and `crop_mirror_normalize`, and usually two of them.

    Flips cost nothing where another operator can make them: a resize flips a box that ends before
    it starts, and `crop_mirror_normalize` swaps left and right.
    """

    def __init__(self, node: Node[FusedGeometry], backend: Backend, packed: bool) -> None:
        super().__init__(node, backend, packed)
        op = self.op
        self._pad, self._resize = op.find(ops.Pad), op.find(ops.Resize)
        self._crops_input, self._crops_resized = op.crops_input, op.crops_resized
        last: Any = op.steps[-1]
        self._normalize = NormalizeStage(last, backend, packed) if op.find(ops.Normalize) else None
        self._steps = op.steps[:-1] if self._normalize else op.steps
        self._filters = [FILTERS[name] for name in (self._resize or _COPY).interpolation]
        # With the nearest filter, a flipped box would break ties on the other side.
        smooth = bool(self._resize and "nearest" not in self._resize.interpolation)
        numba = backend.uses_numba and not node.input.is_float and not packed
        # Without a resize, numba's operator is still the faster one to flip and normalize.
        smooth = smooth or bool(numba and self._normalize and not self._resize)
        self._in_numba = smooth and numba
        # numba writes the final type and layout too, unless that type is float16.
        ends = self._in_numba and self._normalize and last.op.dtype != "float16"
        self._numba_normalize = self._normalize if ends else None
        self._flips = {step.op.axis for step in op.steps if isinstance(step.op, ops.Flip)}
        self._mirrors = bool(self._normalize) and 1 in self._flips and not self._in_numba
        rest = self._flips - {1} if self._mirrors else self._flips
        self._resize_flips, self._own_flips = (rest, set()) if smooth else (set(), rest)

    @classmethod
    def can_pack(cls, node: Node[Any]) -> bool:
        pad = node.op.find(ops.Pad)
        plain = (
            not pad or pad.mode == "edge" or (pad.mode == "constant" and len(set(pad.fill)) == 1)
        )
        return plain and bool(node.output.size) and not node.op.find(ops.Resize)

    def plan(self, batch: BatchParams) -> Mapping[str, Any]:
        state = CropState(batch)
        for step in self._steps:
            if isinstance(step.op, ops.Pad) and step.op.to_batch and batch.unpadded is None:
                batch.unpadded = state.size
            state.apply(step, batch.random_for(step))
        batch.sizes = state.size
        if self.packed:
            return self.backend.shift_inputs(state.matrices())
        inputs: dict[str, Any] = {f"flip{i}": state.flipped[:, i].astype("i4") for i in self._flips}
        inputs |= {"corner": state.corner, "extent": state.extent}
        if self._resize or self._in_numba:
            return inputs | self._plan_resize(state, self._resize or _COPY)
        return inputs

    def emit(self, images: DataNode, inputs: Inputs) -> DataNode:
        if self.packed:
            fill = self._pad.fill[0] if self._pad and self._pad.mode == "constant" else None
            assert self.node.output.size
            images = self.backend.shift_frames(images, inputs, self.node.output.size, fill)
        else:
            images = self._emit_crop(images, inputs, self._pad.fill if self._pad else ())
            if self._in_numba:
                images = fused_resize.emit(images, inputs, self._numba_output)
            elif self._resize:
                images = self._emit_resize(images, inputs, self._resize)
            images = _flip(images, inputs, self._own_flips)
        if not self._normalize or self._numba_normalize:
            return images
        mirror = inputs["flip1"] if self._mirrors and not self.packed else None
        return self._normalize.emit(images, inputs, mirror)

    def emit_mask(self, ids: DataNode, inputs: Inputs, fill: int) -> DataNode:
        ids = self._emit_crop(ids, inputs, [fill])
        if self._resize:
            box = {"roi_start": inputs["start"], "roi_end": inputs["end"], "size": inputs["size"]}
            ids = fn.resize(ids, interp_type=types.INTERP_NN, antialias=False, **box)
        return _flip(ids, inputs, self._flips)

    def stackable(self) -> Mapping[str, np.ndarray]:
        """The crop and the flip stay apart: the usual recipe has nothing to stack them with."""
        box = np.zeros((1, 2))
        return {"roi_start": box, "roi_end": box, "filter": np.zeros(1, np.int32)}

    @cached_property
    def _numba_output(self) -> fused_resize.Output:
        if not (normalize := self._numba_normalize):
            return fused_resize.Output()
        mean, std = normalize.mean_and_std
        floats, channels_first = normalize.op.dtype == "float32", not normalize.op.channels_last
        return fused_resize.Output(floats, channels_first, mean, 1 / std)

    def _plan_resize(self, state: CropState, resize: ops.Resize) -> dict[str, Any]:
        kinds, radii = np.array([(int(kind), radius) for kind, radius in self._filters]).T
        scale, inputs = state.extent / (state.extent if state.scaled is None else state.scaled), {}
        start, end = state.offset * scale, (state.offset + state.size) * scale
        if self.op.decodes_region and self._crops_resized:  # also decode what the filter reaches
            rim = radii.max() * (np.maximum(scale, 1) if resize.antialias else 1) + 1
            low = np.maximum(np.floor(start - rim), 0).astype(np.int64)
            high = np.minimum(np.ceil(end + rim), state.extent).astype(np.int64)
            inputs = {"corner": state.corner + low, "extent": high - low}
            start, end = start - low, end - low
        inputs |= {"start": start, "end": end, "size": state.size.astype(np.float32)}
        if self._resize_flips:
            swapped = state.flipped & [axis in self._resize_flips for axis in (0, 1)]
            start, end = np.where(swapped, end, start), np.where(swapped, start, end)
        if not self._in_numba:
            return inputs | {"roi_start": start, "roi_end": end, "filter": kinds[state.filters]}
        box, shapes = np.hstack([start, end]), np.insert(state.size, 2, self.node.input.channels, 1)
        filters = radii[state.filters], resize.antialias
        return inputs | fused_resize.plan(box, *filters, shapes, self._numba_output)

    def _emit_crop(self, images: DataNode, inputs: Inputs, fill: Sequence[float]) -> DataNode:
        if self.op.decodes_region or not (self._pad or self._crops_input):
            return images
        border: dict[str, Any] = {}
        if self._pad:
            border["out_of_bounds_policy"] = _BORDERS[self._pad.mode]
            if self._pad.mode == "constant":
                border["fill_values"] = fill
        return fn.slice(
            images, start=inputs["corner"], shape=inputs["extent"], axes=[0, 1], **border
        )

    def _emit_resize(self, images: DataNode, inputs: Inputs, resize: ops.Resize) -> DataNode:
        kind, _ = self._filters[0]
        if len(self._filters) > 1:
            kind = fn.reinterpret(inputs["filter"], dtype=types.DALIDataType.INTERP_TYPE)
        boxed = self._crops_resized or self._resize_flips
        box = {bound: inputs[bound] for bound in ("roi_start", "roi_end") if boxed}
        size = self.node.output.size or inputs["size"]
        return fn.resize(images, size=size, interp_type=kind, antialias=resize.antialias, **box)


def _flip(images: DataNode, inputs: Inputs, axes: set[int]) -> DataNode:
    down, across = (inputs[f"flip{axis}"] if axis in axes else 0 for axis in (0, 1))
    return fn.flip(images, vertical=down, horizontal=across) if axes else images
