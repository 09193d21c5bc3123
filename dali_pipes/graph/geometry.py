"""The stage that pads, crops, resizes, flips and normalizes in as few operators as it can."""

from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
from nvidia.dali import fn, types
from nvidia.dali.data_node import DataNode

from dali_pipes.aliases import Keywords
from dali_pipes.graph.backends.base import Backend
from dali_pipes.graph.builder import Inputs
from dali_pipes.graph.crop_state import CropState
from dali_pipes.graph.pixel_stages import FILTERS, NormalizeStage
from dali_pipes.graph.stage import BatchParams, Plan, Stage
from dali_pipes.ir import FusedGeometry, Node, ops

_VERTICAL, _HORIZONTAL = 0, 1
#: The input that says which samples are flipped along each axis.
_FLIP_INPUTS = {_VERTICAL: "flip0", _HORIZONTAL: "flip1"}
#: DALI's name for each padding mode.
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
        self._pad, self._resize = self.op.find(ops.Pad), self.op.find(ops.Resize)
        #: The steps that move pixels. A `Normalize` can only come after them.
        self._steps = self.op.steps
        self._normalize: NormalizeStage | None = None
        if self.op.find(ops.Normalize):
            self._steps = self.op.steps[:-1]
            last_step = cast(Node[ops.Normalize], self.op.steps[-1])
            self._normalize = NormalizeStage(last_step, backend, packed)

        # Each axis along which samples may be flipped goes to the first operator that can do it.
        self._flip_axes = {step.op.axis for step in self._steps if isinstance(step.op, ops.Flip)}
        remaining = set(self._flip_axes)
        self._normalize_mirrors = self._normalize is not None and _HORIZONTAL in remaining
        if self._normalize_mirrors:
            remaining.remove(_HORIZONTAL)
        self._axes_flipped_by_resize: set[int] = set()
        # With the nearest filter, a flipped box would break ties on the other side.
        if self._resize and "nearest" not in self._resize.interpolation:
            self._axes_flipped_by_resize, remaining = remaining, set()
        self._axes_left_to_flip = remaining

    @classmethod
    def can_pack(cls, node: Node) -> bool:
        """A packed stage is one shift by whole pixels, which pads with one value or the edge."""
        op = node.op
        assert isinstance(op, FusedGeometry)
        if op.find(ops.Resize) or not node.output.size:
            return False
        pad = op.find(ops.Pad)
        if pad is None or pad.mode == "edge":
            return True
        return pad.mode == "constant" and len(set(pad.fill)) == 1

    def plan(self, batch: BatchParams) -> Plan:
        state = CropState(batch)
        for step in self._steps:
            if isinstance(step.op, ops.Pad) and step.op.is_margin and batch.unpadded is None:
                batch.unpadded = state.size
            state.apply(step, batch.random_for(step))
        batch.sizes = state.size
        state.check_limit(self.node.title)
        if self.packed:
            return self.backend.shift_inputs(state.matrices())
        inputs: Plan = {"corner": state.corner, "extent": state.extent}
        for axis in self._flip_axes:
            inputs[_FLIP_INPUTS[axis]] = state.flipped[:, axis].astype(np.int32)
        return inputs | self._plan_resize(state)

    def emit(self, images: DataNode, inputs: Inputs) -> DataNode:
        if self.packed:
            images = self._emit_shift(images, inputs)
        else:
            images = self._emit_crop(images, inputs, self._pad.fill if self._pad else ())
            if self._resize:
                images = self._emit_resize(images, inputs, self._resize)
            images = _flip(images, inputs, self._axes_left_to_flip)
        if not self._normalize:
            return images
        if self._normalize_mirrors and not self.packed:  # a shift has made its own flips
            return self._normalize.emit(images, inputs, mirror=inputs[_FLIP_INPUTS[_HORIZONTAL]])
        return self._normalize.emit(images, inputs)

    def emit_mask(self, ids: DataNode, inputs: Inputs, fill: int) -> DataNode:
        ids = self._emit_crop(ids, inputs, [fill])
        if self._resize:
            box = {"roi_start": inputs["start"], "roi_end": inputs["end"], "size": inputs["size"]}
            ids = fn.resize(ids, interp_type=types.INTERP_NN, antialias=False, **box)
        return _flip(ids, inputs, self._flip_axes)

    def stackable(self) -> Mapping[str, np.ndarray]:
        """The crop, the flip and the filter stay apart: usual recipes have nothing to stack on."""
        box = np.zeros((1, 2))
        return {"roi_start": box, "roi_end": box}

    def _plan_resize(self, state: CropState) -> Plan:
        if not self._resize:
            return {}
        inputs = self._plan_source_box(state, self._resize)
        start, end = self._flipped_box(state, inputs, self._axes_flipped_by_resize)
        filter_codes = np.array(
            [int(FILTERS[name].dali_type) for name in self._resize.interpolation]
        )
        return inputs | {"roi_start": start, "roi_end": end, "filter": filter_codes[state.filters]}

    def _plan_source_box(self, state: CropState, resize: ops.Resize) -> Plan:
        """The `start` and `end` of what is resized, and the `size` that it gets."""
        scaled = state.extent if state.scaled is None else state.scaled
        source_pixels_per_pixel = state.extent / scaled
        start = state.offset * source_pixels_per_pixel
        end = (state.offset + state.size) * source_pixels_per_pixel
        inputs: Plan = {"size": state.size.astype(np.float32)}

        if self.op.decodes_region and self.op.crops_resized:
            # Decode only what the last crop keeps, with the margin that the filter reads around it.
            radius = max(FILTERS[name].radius for name in resize.interpolation)
            stretch = np.maximum(source_pixels_per_pixel, 1) if resize.antialias else 1
            margin = radius * stretch + 1
            decoded_start = np.maximum(np.floor(start - margin), 0).astype(np.int64)
            decoded_end = np.minimum(np.ceil(end + margin), state.extent).astype(np.int64)
            inputs["corner"] = state.corner + decoded_start
            inputs["extent"] = decoded_end - decoded_start
            start, end = start - decoded_start, end - decoded_start
        return inputs | {"start": start, "end": end}

    @staticmethod
    def _flipped_box(
        state: CropState, box: Mapping[str, np.ndarray], axes: set[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The box's start and end, swapped where the sample is flipped along one of these axes."""
        start, end = box["start"], box["end"]
        if not axes:
            return start, end
        swapped = state.flipped & [_VERTICAL in axes, _HORIZONTAL in axes]
        return np.where(swapped, end, start), np.where(swapped, start, end)

    def _emit_shift(self, frames: DataNode, inputs: Inputs) -> DataNode:
        """All padding, cropping and flipping of packed images."""
        fill = self._pad.fill[0] if self._pad and self._pad.mode == "constant" else None
        assert self.node.output.size
        return self.backend.shift_frames(frames, inputs, self.node.output.size, fill)

    def _emit_crop(self, images: DataNode, inputs: Inputs, fill: Sequence[float]) -> DataNode:
        """One slice pads and crops the input, unless the decoder has cut out that box."""
        if self.op.decodes_region:
            return images
        if not self._pad and not self.op.crops_input:
            return images
        options: Keywords = {"start": inputs["corner"], "shape": inputs["extent"], "axes": [0, 1]}
        if self._pad:
            mode = self._pad.mode
            if inputs.mask and not inputs.mask.repeats:
                mode = "constant"
            options["out_of_bounds_policy"] = _BORDERS[mode]
            if mode == "constant":
                options["fill_values"] = fill
        return fn.slice(images, **options)

    def _emit_resize(self, images: DataNode, inputs: Inputs, resize: ops.Resize) -> DataNode:
        if len(resize.interpolation) > 1:
            interp_type = fn.reinterpret(inputs["filter"], dtype=types.DALIDataType.INTERP_TYPE)
        else:
            interp_type = FILTERS[resize.interpolation[0]].dali_type
        box = {}
        if self.op.crops_resized or self._axes_flipped_by_resize:
            box = {"roi_start": inputs["roi_start"], "roi_end": inputs["roi_end"]}
        size = self.node.output.size or inputs["size"]
        return fn.resize(
            images, size=size, interp_type=interp_type, antialias=resize.antialias, **box
        )


def _flip(images: DataNode, inputs: Inputs, axes: set[int]) -> DataNode:
    if not axes:
        return images
    flips = {axis: inputs[_FLIP_INPUTS[axis]] for axis in sorted(axes)}
    return fn.flip(images, vertical=flips.get(_VERTICAL, 0), horizontal=flips.get(_HORIZONTAL, 0))
