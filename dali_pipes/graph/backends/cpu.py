"""The CPU's operators.

Arithmetic on floats is slow here, so blends are built from `fn.filter`, which stays in uint8 and
takes a fifth of the time.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from nvidia.dali import fn, math, types
from nvidia.dali.data_node import DataNode

from dali_pipes.fields import Size
from dali_pipes.graph.backends import in_numba, kernels
from dali_pipes.graph.backends.base import Backend
from dali_pipes.graph.backends.kernels import SECTOR, Kernel, KernelInputs, gray
from dali_pipes.graph.builder import Inputs


def _blend(batches: Sequence[DataNode], inputs: Inputs) -> DataNode:
    """Each image becomes one long row, and a filter runs down those rows."""
    rows = fn.reshape(fn.cat(*batches, axis=0), shape=[len(batches), -1], layout="HW")
    row = fn.filter(rows, inputs["weights"], mode="valid")
    return fn.reshape(row, shape=inputs["shape"], layout="HWC")


def _blend_inputs(weights: np.ndarray, sizes: np.ndarray) -> KernelInputs:
    return {"weights": weights[:, :, None], "shape": np.insert(sizes, 2, -1, axis=1)}


def _factor_inputs(values: np.ndarray, sizes: np.ndarray) -> KernelInputs:
    return _blend_inputs(np.stack([values, 1 - values], 1), sizes)


def _saturation(images: DataNode, inputs: Inputs) -> DataNode:
    return _blend([images, gray(images, 3, 3)], inputs)


def _contrast(images: DataNode, inputs: Inputs) -> DataNode:
    """A blend with the mean, which the filter finds as the border beyond the image's one row."""
    mean = fn.reductions.mean(gray(images, inputs.channels), dtype=types.FLOAT)
    row = fn.reshape(images, shape=[1, -1], layout="HW")
    level = fn.cast(mean, dtype=types.UINT8)
    row = fn.filter(row, inputs["weights"], level, border="constant", anchor=[0, 0])
    return fn.reshape(row, shape=inputs["shape"], layout="HWC")


def _hue_inputs(values: np.ndarray, sizes: np.ndarray) -> KernelInputs:
    return {"value": kernels.hue_offsets(values).astype(np.int16)}


def _hue(images: DataNode, inputs: Inputs) -> DataNode:
    """A turn in HSV. Each channel lies below the brightest by a share that depends on the hue."""
    red, green, blue = (
        fn.cast(images[:, :, channel : channel + 1], dtype=types.INT16) for channel in range(3)
    )
    top = math.max(red, math.max(green, blue))
    chroma = top - math.min(red, math.min(green, blue))
    by_red = red == top
    by_green = (green == top) > by_red
    arc = (
        by_red * (green - blue)
        + by_green * (2 * chroma + blue - red)
        + (by_red == by_green) * (4 * chroma + red - green)
    )
    hue = fn.cast(arc * SECTOR // math.max(chroma, 1), dtype=types.INT16)
    return kernels.to_bytes(top - chroma * kernels.hue_dips(hue + inputs.on_device("value")))


class CpuBackend(Backend):
    device, stacks_inputs, uses_numba = "cpu", False, True
    kernels = kernels.SHARED | {
        "saturation": Kernel(_factor_inputs, _saturation),
        "contrast": Kernel(_factor_inputs, _contrast),
        "hue": Kernel(_hue_inputs, _hue),
    }
    blend, blend_inputs = staticmethod(_blend), staticmethod(_blend_inputs)

    def decoder_options(self, region: bool) -> dict[str, Any]:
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

    def remap(self, images: DataNode, inputs: Inputs, nearest: bool) -> DataNode:
        """DALI has this operator for the GPU only. Ids of 16 bits pass as two channels."""
        wide = bool(inputs.mask and inputs.mask.is_int16)
        images = fn.reinterpret(images, dtype=types.UINT8, layout="HWC") if wide else images
        kernel = "remap_nearest" if nearest else "remap_bilinear"
        images = in_numba.same_shape(kernel, images, inputs["places"], 3)[1:-1, 1:-1]
        return fn.reinterpret(images, dtype=types.INT16, layout="HWC") if wide else images
