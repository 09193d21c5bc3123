"""The GPU's operators.

Arithmetic is cheap here, but DALI spends about a microsecond a sample on launching each operator.
So these kernels have few operators, and those with a `neutral` number run on the whole batch
instead of splitting it.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from nvidia.dali import fn, math, types
from nvidia.dali.data_node import DataNode

from dali_pipes.fields import Size
from dali_pipes.graph.backends import kernels
from dali_pipes.graph.backends.base import Backend
from dali_pipes.graph.backends.cpu import CpuBackend
from dali_pipes.graph.backends.kernels import SECTOR, SHARED, Kernel, KernelInputs
from dali_pipes.graph.builder import Inputs

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def _saturation_inputs(values: np.ndarray, sizes: np.ndarray) -> KernelInputs:
    """The colour matrices that blend each pixel with its gray."""
    towards_colour = np.eye(3, dtype=np.float32) - _LUMA
    return {"matrix": _LUMA + values.astype(np.float32)[:, None, None] * towards_colour}


def _saturation(images: DataNode, inputs: Inputs) -> DataNode:
    return fn.coord_transform(images, M=inputs["matrix"], dtype=types.UINT8)


def _contrast(images: DataNode, inputs: Inputs) -> DataNode:
    mean = fn.reductions.mean(kernels.gray(images, inputs.channels), dtype=types.FLOAT)
    level = fn.cast(mean, dtype=types.INT16)
    return fn.cast((images - level) * inputs.on_device("value") + level, dtype=types.UINT8)


def _hue_inputs(values: np.ndarray, sizes: np.ndarray) -> KernelInputs:
    """From a hue in sectors to each channel's place in the table of dips."""
    return {"offsets": kernels.hue_offsets(values).astype(np.float32)}


def _hue(images: DataNode, inputs: Inputs) -> DataNode:
    """A pixel's hue is its distance from red along the edges of the colour cube, with a sign."""
    top = fn.reductions.max(images, axes=[2], keep_dims=True)
    low = fn.reductions.min(images, axes=[2], keep_dims=True)
    chroma = top - low
    distance = fn.coord_transform(images, M=[-1.0, 1.0, 1.0]) + chroma - low
    sign = math.clamp(fn.coord_transform(images, M=[0.0, 2.0, -2.0], T=[1.0]), -1.0, 1.0)
    hue = sign * distance / math.max(chroma, 1)
    places = fn.coord_transform(hue, M=[float(SECTOR)] * 3, T=inputs["offsets"])
    dips = kernels.hue_dips(fn.cast(places, dtype=types.INT16))
    return fn.cast(top - chroma * dips, dtype=types.UINT8)


@dataclass(frozen=True)
class GpuBackend(Backend):
    """With `device="cpu"` the same operators run on the CPU, where tests check their arithmetic."""

    hw_decoder_load: float | None = None
    device: str = "gpu"

    # Each input costs the Python thread the same time whatever it holds, and that thread can be
    # what limits a GPU.
    stacks_inputs, uses_numba = True, False
    kernels = SHARED | {
        "brightness": SHARED["brightness"]._replace(neutral=1),
        "posterize": SHARED["posterize"]._replace(neutral=8),
        "solarize": Kernel(kernels.value_as(np.float32), SHARED["solarize"].emit, neutral=256),
        "solarize_add": SHARED["solarize_add"]._replace(neutral=0),
        "saturation": Kernel(_saturation_inputs, _saturation, neutral=1),
        "contrast": Kernel(kernels.value_as(np.float32), _contrast),
        "hue": Kernel(_hue_inputs, _hue),
    }

    def decoder_options(self, region: bool) -> dict[str, Any]:
        if self.device == "cpu":
            return {"device": "cpu"}
        # Fancy upsampling interpolates chroma as the CPU does. Before nvJPEG 13.2, asking for it
        # together with a region sends every 4:2:0 and 4:2:2 file to the CPU's decoder.
        options = {"device": "mixed", "jpeg_fancy_upsampling": not region}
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

    def remap(self, images: DataNode, inputs: Inputs, nearest: bool) -> DataNode:
        if self.device == "cpu":
            return CpuBackend().remap(images, inputs, nearest)
        # NPP wants maps of the image's own size, so they get a border too, which is cut off again.
        places = fn.slice(
            inputs.on_device("places"),
            start=[-1, -1],
            shape=inputs["padded"],
            axes=[1, 2],
            out_of_bounds_policy="pad",
        )
        interp = types.INTERP_NN if nearest else types.INTERP_LINEAR
        options = {"interp": interp, "pixel_origin": "center"}
        return fn.experimental.remap(images, places[0], places[1], **options)[1:-1, 1:-1]
