"""The CPU's passes, stages and operators. What DALI does slowly here, numba does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from nvidia.dali import fn, types
from nvidia.dali.data_node import DataNode
from nvidia.dali.ops import Reshape

from dali_pipes.aliases import Keywords
from dali_pipes.fields import Size
from dali_pipes.graph.backends import cpu_stages, in_numba, kernels
from dali_pipes.graph.backends.base import Backend
from dali_pipes.graph.backends.kernels import KernelInputs
from dali_pipes.graph.builder import Inputs
from dali_pipes.graph.programs.stages import InterpreterStage
from dali_pipes.graph.stage import Stage
from dali_pipes.graph.stages import DALI_STAGES
from dali_pipes.ir import (
    FusedGeometry,
    Joined,
    Node,
    OpGraph,
    PixelProgram,
    fits_program,
    fuse,
    ops,
    with_programs,
)

_STAGES = DALI_STAGES | {PixelProgram: InterpreterStage}
#: These take the place of DALI's stage for the nodes that they accept.
_NUMBA_STAGES: dict[type[ops.Op], Any] = {
    FusedGeometry: cpu_stages.NumbaGeometryStage,
    Joined: cpu_stages.NumbaJoinStage,
    ops.Warp: cpu_stages.NumbaWarpStage,
}


def _fits_interpreter(node: Node[ops.Op]) -> bool:
    """It writes levels as uint8 and floats as float32. DALI makes any other output from those."""
    if not isinstance(node.op, ops.Normalize) or node.op.dtype == "float32":
        return fits_program(node)
    return node.op.dtype == "uint8" and not node.input.is_float


def _blend(batches: Sequence[DataNode], inputs: Inputs) -> DataNode:
    """Each image becomes one long row, and a filter runs down those rows.

    That stays in uint8, and takes a fifth of the time of arithmetic on floats.
    """
    rows = fn.reshape(fn.cat(*batches, axis=0), shape=[len(batches), -1], layout="HW")
    row = fn.filter(rows, inputs["weights"], mode="valid")
    return fn.reshape(row, shape=inputs["shape"], layout="HWC")


def _blend_inputs(weights: np.ndarray, sizes: np.ndarray) -> KernelInputs:
    return {"weights": weights[:, :, None], "shape": np.insert(sizes, 2, -1, axis=1)}


@dataclass(frozen=True)
class CpuBackend(Backend):
    decodes_regions: bool = True

    device, stacks_inputs = "cpu", False
    kernels = {"jpeg": kernels.SHARED["jpeg"]}  # noqa: RUF012 (the base declares it a ClassVar)
    blend, blend_inputs = staticmethod(_blend), staticmethod(_blend_inputs)

    def optimize(self, graph: OpGraph, decode_regions: bool) -> OpGraph:
        return fuse(with_programs(graph, _fits_interpreter), decode_regions)

    def stage_type(self, node: Node[ops.Op], packed: bool) -> type[Stage]:
        numba_stage = _NUMBA_STAGES.get(type(node.op))
        if numba_stage and not packed and numba_stage.takes(node):
            return numba_stage
        return _STAGES[type(node.op)]

    def decoder_options(self, region: bool, largest: Size) -> Keywords:
        return {"device": "cpu"}

    def shift_frames(
        self, frames: DataNode, inputs: Inputs, size: Size, fill: float | None
    ) -> DataNode:
        """`warp_affine` copies the same pixels, but is slower here."""
        return fn.experimental.warp_perspective(
            frames,
            matrix=fn.per_frame(inputs["matrix"]),
            size=size,
            interp_type=types.INTERP_NN,
            fill_value=fill,
            border_mode="replicate" if fill is None else "constant",
        )

    def shift_inputs(self, matrices: np.ndarray) -> KernelInputs:
        return {"matrix": matrices}

    def same_shape(self, images: DataNode, changed: DataNode, name: Mapping[str, str]) -> DataNode:
        """A side that differs is asked to grow, which no reshape can do."""
        shape = changed.shape()
        return Reshape(layout="HWC", **name)(changed, shape=shape + (shape != images.shape()))

    def remap(
        self, images: DataNode, xs: DataNode, ys: DataNode, inputs: Inputs, nearest: bool
    ) -> DataNode:
        """DALI has this operator for the GPU only. Ids of 16 bits pass as two channels."""
        wide = bool(inputs.mask and inputs.mask.is_int16)
        images = fn.reinterpret(images, dtype=types.UINT8, layout="HWC") if wide else images
        kernel = "remap_nearest" if nearest else "remap_bilinear"
        images = in_numba.same_shape(kernel, images, fn.stack(xs, ys), 3)[1:-1, 1:-1]
        return fn.reinterpret(images, dtype=types.INT16, layout="HWC") if wide else images
