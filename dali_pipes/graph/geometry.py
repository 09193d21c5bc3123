"""The stage that pads, crops, resizes, flips and normalizes in as few operators as it can."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from nvidia.dali import fn, types
from nvidia.dali.data_node import DataNode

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
        # With the nearest filter, a flipped box would break ties on the other side.
        smooth = bool(self._resize and "nearest" not in self._resize.interpolation)
        self._flips = {step.op.axis for step in op.steps if isinstance(step.op, ops.Flip)}
        self._mirrors = bool(self._normalize) and 1 in self._flips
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
            if isinstance(step.op, ops.Pad) and step.op.is_margin and batch.unpadded is None:
                batch.unpadded = state.size
            state.apply(step, batch.random_for(step))
        batch.sizes = state.size
        state.check_limit(self.node.title)
        if self.packed:
            return self.backend.shift_inputs(state.matrices())
        inputs: dict[str, Any] = {f"flip{i}": state.flipped[:, i].astype("i4") for i in self._flips}
        inputs |= {"corner": state.corner, "extent": state.extent}
        return inputs | self._plan_resize(state)

    def emit(self, images: DataNode, inputs: Inputs) -> DataNode:
        if self.packed:
            fill = self._pad.fill[0] if self._pad and self._pad.mode == "constant" else None
            assert self.node.output.size
            images = self.backend.shift_frames(images, inputs, self.node.output.size, fill)
        else:
            images = self._emit_crop(images, inputs, self._pad.fill if self._pad else ())
            if self._resize:
                images = self._emit_resize(images, inputs, self._resize)
            images = _flip(images, inputs, self._own_flips)
        if not self._normalize:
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
        """The crop, the flip and the filter stay apart: usual recipes have nothing to stack on."""
        box = np.zeros((1, 2))
        return {"roi_start": box, "roi_end": box}

    def _plan_resize(self, state: CropState) -> dict[str, Any]:
        if not self._resize:
            return {}
        inputs = self._plan_source_box(state, self._resize)
        start, end = self._flipped_box(state, inputs, self._resize_flips)
        kinds = np.array([int(FILTERS[name][0]) for name in self._resize.interpolation])
        return inputs | {"roi_start": start, "roi_end": end, "filter": kinds[state.filters]}

    def _plan_source_box(self, state: CropState, resize: ops.Resize) -> dict[str, Any]:
        """The `start` and `end` of what is resized, and the `size` that it gets."""
        scale, inputs = state.extent / (state.extent if state.scaled is None else state.scaled), {}
        start, end = state.offset * scale, (state.offset + state.size) * scale
        if self.op.decodes_region and self._crops_resized:  # also decode what the filter reaches
            radius = max(FILTERS[name][1] for name in resize.interpolation)
            rim = radius * (np.maximum(scale, 1) if resize.antialias else 1) + 1
            low = np.maximum(np.floor(start - rim), 0).astype(np.int64)
            high = np.minimum(np.ceil(end + rim), state.extent).astype(np.int64)
            inputs = {"corner": state.corner + low, "extent": high - low}
            start, end = start - low, end - low
        return inputs | {"start": start, "end": end, "size": state.size.astype(np.float32)}

    @staticmethod
    def _flipped_box(
        state: CropState, box: Mapping[str, np.ndarray], axes: set[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The box's start and end, swapped where the sample is flipped along one of these axes."""
        start, end = box["start"], box["end"]
        if not axes:
            return start, end
        swapped = state.flipped & [axis in axes for axis in (0, 1)]
        return np.where(swapped, end, start), np.where(swapped, start, end)

    def _emit_crop(self, images: DataNode, inputs: Inputs, fill: Sequence[float]) -> DataNode:
        if self.op.decodes_region or not (self._pad or self._crops_input):
            return images
        border: dict[str, Any] = {}
        if self._pad:
            mode = "constant" if inputs.mask and not inputs.mask.repeats else self._pad.mode
            border["out_of_bounds_policy"] = _BORDERS[mode]
            if mode == "constant":
                border["fill_values"] = fill
        return fn.slice(
            images, start=inputs["corner"], shape=inputs["extent"], axes=[0, 1], **border
        )

    def _emit_resize(self, images: DataNode, inputs: Inputs, resize: ops.Resize) -> DataNode:
        kind, _ = FILTERS[resize.interpolation[0]]
        if len(resize.interpolation) > 1:
            kind = fn.reinterpret(inputs["filter"], dtype=types.DALIDataType.INTERP_TYPE)
        boxed = self._crops_resized or self._resize_flips
        box = {bound: inputs[bound] for bound in ("roi_start", "roi_end") if boxed}
        size = self.node.output.size or inputs["size"]
        return fn.resize(images, size=size, interp_type=kind, antialias=resize.antialias, **box)


def _flip(images: DataNode, inputs: Inputs, axes: set[int]) -> DataNode:
    down, across = (inputs[f"flip{axis}"] if axis in axes else 0 for axis in (0, 1))
    return fn.flip(images, vertical=down, horizontal=across) if axes else images
