"""The GPU's passes, stages and operators.

The CUDA kernel takes the pixel work that ends a recipe. DALI's operators do the rest, and all of it
where the kernel cannot be used. Arithmetic is cheap here, but DALI spends about a microsecond a
sample on launching each operator. So each adjustment has few operators, and those with a `neutral`
number run on the whole batch instead of splitting it.
"""

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from nvidia.dali import Pipeline, fn, math, types
from nvidia.dali.data_node import DataNode
from nvidia.dali.ops import Stack

from dali_pipes.aliases import Keywords
from dali_pipes.fields import Size
from dali_pipes.graph.backends import kernels
from dali_pipes.graph.backends.base import Backend
from dali_pipes.graph.backends.cpu import CpuBackend
from dali_pipes.graph.backends.kernels import SHARED, TRUNCATE, Kernel, KernelInputs
from dali_pipes.graph.builder import Inputs
from dali_pipes.graph.programs.stages import KernelStage
from dali_pipes.graph.stage import Stage
from dali_pipes.graph.stages import DALI_STAGES
from dali_pipes.ir import Node, OpGraph, PixelProgram, fuse, ops, with_last_programs

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_STAGES = DALI_STAGES | {PixelProgram: KernelStage}
#: The hue circle has six sectors, each of this many steps.
_SECTOR = 255
#: The most bytes of decoded pixels for which a hardware decoder is asked to prepare.
_MOST_PREALLOCATED = 2**30


def _saturation_inputs(values: np.ndarray, sizes: np.ndarray) -> KernelInputs:
    """The colour matrices that blend each pixel with its gray."""
    towards_colour = np.eye(3, dtype=np.float32) - _LUMA
    return {"matrix": _LUMA + values.astype(np.float32)[:, None, None] * towards_colour}


def _saturation(images: DataNode, inputs: Inputs) -> DataNode:
    return fn.coord_transform(images, M=inputs["matrix"], T=[TRUNCATE] * 3, dtype=types.UINT8)


def _contrast(images: DataNode, inputs: Inputs) -> DataNode:
    mean = fn.reductions.mean(kernels.gray(images, inputs.channels), dtype=types.FLOAT)
    level = fn.cast(mean, dtype=types.INT16)
    spread = (images - level) * inputs.on_device("value")
    return fn.cast(spread + (level + TRUNCATE), dtype=types.UINT8)


def _hue_inputs(values: np.ndarray, sizes: np.ndarray) -> KernelInputs:
    """From a hue in sectors to each channel's index in the table of dips."""
    # The turn, plus where each channel's dip starts; one more lap keeps the sums positive.
    sectors = values[:, None] * 6 + np.array([5, 3, 1]) + 6
    return {"offsets": np.rint(sectors * _SECTOR).astype(np.float32)}


def _hue_dips(positions: DataNode) -> DataNode:
    """How far below the brightest a channel lies at these positions on the circle, from 0 to 1."""
    sectors = np.arange(20 * _SECTOR) / _SECTOR % 6
    dips = np.minimum(sectors, 4 - sectors).clip(0, 1).tolist()
    return fn.lookup_table(positions, keys=list(range(len(dips))), values=dips)


def _hue(images: DataNode, inputs: Inputs) -> DataNode:
    """A pixel's hue is its distance from red along the edges of the colour cube, with a sign."""
    top = fn.reductions.max(images, axes=[2], keep_dims=True)
    low = fn.reductions.min(images, axes=[2], keep_dims=True)
    chroma = top - low
    distance = fn.coord_transform(images, M=[-1.0, 1.0, 1.0]) + chroma - low
    sign = math.clamp(fn.coord_transform(images, M=[0.0, 2.0, -2.0], T=[1.0]), -1.0, 1.0)
    hue = sign * distance / math.max(chroma, 1)
    positions = fn.coord_transform(hue, M=[float(_SECTOR)] * 3, T=inputs["offsets"])
    dips = _hue_dips(fn.cast(positions, dtype=types.INT16))
    return fn.cast(top - chroma * dips, dtype=types.UINT8)


def _size_hints(largest: Size) -> dict[str, int]:
    """The size for which the hardware decoder allocates at the start, and not in mid-epoch.

    It does so for a whole batch, so one huge image must not set that size.
    """
    height, width = largest
    batch_bytes = Pipeline.current().max_batch_size * height * width * 3
    scale = min((_MOST_PREALLOCATED / max(batch_bytes, 1)) ** 0.5, 1)
    return {
        "preallocate_height_hint": int(height * scale),
        "preallocate_width_hint": int(width * scale),
    }


@dataclass(frozen=True)
class GpuBackend(Backend):
    """With `device="cpu"` the same operators run on the CPU, where tests check their arithmetic."""

    hw_decoder_load: float | None = None
    device: str = "gpu"
    uses_kernel: bool = False
    decodes_regions: bool = True
    uses_nvdec: bool = True

    # Each input costs the Python thread the same time whatever it holds, and that thread can be
    # what limits a GPU.
    stacks_inputs = True
    is_for_gpu = True
    kernels = SHARED | {
        "brightness": SHARED["brightness"]._replace(neutral=1),
        "posterize": SHARED["posterize"]._replace(neutral=8),
        "solarize": Kernel(kernels.value_as(np.float32), SHARED["solarize"].emit, neutral=256),
        "solarize_add": SHARED["solarize_add"]._replace(neutral=0),
        "saturation": Kernel(_saturation_inputs, _saturation, neutral=1),
        "contrast": Kernel(kernels.value_as(np.float32), _contrast),
        "hue": Kernel(_hue_inputs, _hue),
    }

    def optimize(self, graph: OpGraph, decode_regions: bool) -> OpGraph:
        if self.uses_kernel:
            graph = with_last_programs(graph)
        return fuse(graph, decode_regions)

    def before_python(self, decodes: bool) -> Backend:
        """Only decoding is worth the copy back."""
        return self.without_kernel() if decodes else CpuBackend(self.decodes_regions)

    def without_kernel(self) -> Backend:
        return replace(self, uses_kernel=False)

    def stage_type(self, node: Node[ops.Op], packed: bool) -> type[Stage]:
        return _STAGES[type(node.op)]

    def decoder_options(self, region: bool, largest: Size) -> Keywords:
        if self.device == "cpu":
            return {"device": "cpu"}
        # Fancy upsampling interpolates chroma as the CPU does. Before nvJPEG 13.2, asking for it
        # together with a region sends every 4:2:0 and 4:2:2 file to the CPU's decoder.
        options = {"device": "mixed", "jpeg_fancy_upsampling": not region, **_size_hints(largest)}
        share = self.hw_decoder_load
        return options if share is None else {**options, "hw_decoder_load": share}

    def shift_frames(
        self, frames: DataNode, inputs: Inputs, size: Size, fill: float | None
    ) -> DataNode:
        matrix = fn.per_frame(inputs["matrix"])
        return fn.warp_affine(
            frames, matrix=matrix, size=size, interp_type=types.INTERP_NN, fill_value=fill
        )

    def shift_inputs(self, matrices: np.ndarray) -> KernelInputs:
        return {"matrix": matrices[:, :2]}

    def blend(self, batches: Sequence[DataNode], inputs: Inputs) -> DataNode:
        terms = (images * inputs.on_device(f"weight{i}") for i, images in enumerate(batches))
        return fn.cast(functools.reduce(operator.add, terms), dtype=types.UINT8)

    def blend_inputs(self, weights: np.ndarray, sizes: np.ndarray) -> KernelInputs:
        return {f"weight{i}": column for i, column in enumerate(weights.T)}

    def same_shape(self, images: DataNode, changed: DataNode, name: Mapping[str, str]) -> DataNode:
        """Only equal shapes can be stacked. Its copies keep all work on the device."""
        both = Stack(device=changed.device, **name)(fn.reshape(images, layout="HWC"), changed)
        return fn.reshape(both[1], layout="HWC")

    def remap(
        self, images: DataNode, xs: DataNode, ys: DataNode, inputs: Inputs, nearest: bool
    ) -> DataNode:
        last = inputs.on_device("last")
        xs, ys = math.clamp(xs, 0.0, last[1]), math.clamp(ys, 0.0, last[0])
        if self.device == "cpu":
            return CpuBackend().remap(images, xs, ys, inputs, nearest)
        # NPP wants maps of the image's own size, so they get a border too, which is cut off again.
        border = {"start": [-1, -1], "shape": inputs["padded"], "out_of_bounds_policy": "pad"}
        maps = [fn.slice(coordinates, axes=[0, 1], **border) for coordinates in (xs, ys)]
        interp = types.INTERP_NN if nearest else types.INTERP_LINEAR
        options = {"interp": interp, "pixel_origin": "center"}
        return fn.experimental.remap(images, *maps, **options)[1:-1, 1:-1]
