"""The CPU's own stages, which run uint8 images through numba's operators in place of DALI's."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from nvidia.dali.data_node import DataNode

from dali_pipes.graph import draws, joining
from dali_pipes.graph.backends import fused_resize, in_numba
from dali_pipes.graph.builder import Inputs
from dali_pipes.graph.crop_state import CropState
from dali_pipes.graph.geometry import GeometryStage
from dali_pipes.graph.pixel_stages import FILTERS, WarpStage
from dali_pipes.graph.stage import BatchParams, Plan
from dali_pipes.graph.stages import JoinStage
from dali_pipes.ir import FusedGeometry, Joined, Node, ops

_COPY = ops.Resize(lambda random, sizes: sizes, ("bilinear",), False)


class NumbaGeometryStage(GeometryStage):
    """After any slice, one operator resizes, flips, normalizes and transposes."""

    @staticmethod
    def takes(node: Node[FusedGeometry]) -> bool:
        """Without a resize, that operator is still the faster one to flip and normalize."""
        if node.input.is_float:
            return False
        if resize := node.op.find(ops.Resize):
            return "nearest" not in resize.interpolation
        return node.op.find(ops.Normalize) is not None

    def emit(self, images: DataNode, inputs: Inputs) -> DataNode:
        images = self._emit_crop(images, inputs, self._pad.fill if self._pad else ())
        images = fused_resize.emit(images, inputs, self._output)
        if self._normalize and self._normalize.op.dtype == "float16":
            return self._normalize.emit(images, inputs)
        return images

    @cached_property
    def _output(self) -> fused_resize.Output:
        """numba writes the final type and layout too, unless that type is float16."""
        if not self._normalize or self._normalize.op.dtype == "float16":
            return fused_resize.Output()
        op = self._normalize.op
        mean, std = draws.mean_and_std(self._normalize.node)
        return fused_resize.Output(op.dtype == "float32", not op.channels_last, mean, 1 / std)

    def _plan_resize(self, state: CropState) -> Plan:
        resize = self._resize or _COPY
        inputs = self._plan_source_box(state, resize)
        boxes = np.hstack(self._flipped_box(state, inputs, self._flip_axes))
        radii = np.array([FILTERS[name].radius for name in resize.interpolation])[state.filters]
        shapes = np.insert(state.size, 2, self.node.input.channels, 1)
        return inputs | fused_resize.plan(boxes, radii, resize.antialias, shapes, self._output)


class NumbaWarpStage(WarpStage):
    """The usual warp: affine and bilinear, on RGB."""

    @staticmethod
    def takes(node: Node[ops.Warp]) -> bool:
        op, spec = node.op, node.input
        is_rgb = spec.channels == len(op.fill) == 3 and not spec.is_float
        return is_rgb and op.is_affine and op.interpolation == "bilinear"

    def emit(self, images: DataNode, inputs: Inputs) -> DataNode:
        return in_numba.sized("warp_bilinear", [images], inputs)

    def emit_mask(self, ids: DataNode, inputs: Inputs, fill: int) -> DataNode:
        if not _is_shared_map(inputs):
            return super().emit_mask(ids, inputs, fill)
        return in_numba.sized("warp_ids", [ids], inputs)

    def _inputs(self, matrices: np.ndarray, sizes: np.ndarray) -> Plan:
        settings = in_numba.plan_sized(draws.warp_matrices(matrices)[:, :2], self.op.fill, sizes)
        return super()._inputs(matrices, sizes) | settings


class NumbaJoinStage(JoinStage):
    """One operator writes a mosaic's whole canvas, or pastes a partner's objects."""

    @staticmethod
    def takes(node: Node[Joined]) -> bool:
        return isinstance(node.op.op, ops.Mosaic | ops.Paste) and not node.input.is_float

    def _mosaic_inputs(
        self, layout: joining.MosaicLayout, op: ops.Mosaic, batch: BatchParams
    ) -> Plan:
        settings = in_numba.plan_sized(layout.corners, op.fill, batch.sizes)
        return {**super()._mosaic_inputs(layout, op, batch), **settings}

    def _emit_mosaic(self, images: Sequence[DataNode], inputs: Inputs, op: ops.Mosaic) -> DataNode:
        return in_numba.sized("paste_four", images, inputs)

    def _emit_mask_mosaic(self, masks: Sequence[DataNode], inputs: Inputs, fill: int) -> DataNode:
        if not _is_shared_map(inputs):
            return super()._emit_mask_mosaic(masks, inputs, fill)
        return in_numba.sized("paste_four_ids", masks, inputs)

    def _paste_inputs(self, pasted: Sequence[np.ndarray]) -> Plan:
        tables = [is_pasted.view(np.uint8) for is_pasted in pasted]
        return super()._paste_inputs(pasted) | {"is_pasted": tables}

    def _emit_paste(
        self, under: DataNode, over: DataNode, ids: DataNode, inputs: Inputs
    ) -> DataNode:
        if inputs.mask and not _is_shared_map(inputs):
            return super()._emit_paste(under, over, ids, inputs)
        return in_numba.pasted(under, over, ids, inputs)


def _is_shared_map(inputs: Inputs) -> bool:
    """Whether the mask that is passing through is one for `id_kernels`."""
    return bool(inputs.mask and inputs.mask.is_regions and inputs.mask.is_int16)
