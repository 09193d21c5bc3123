"""The image operations that a GPU builds from other operators than the CPU.

On a GPU, arithmetic is cheap and each operator is dear: DALI spends about a microsecond a sample
on launching one. So these kernels have few operators, and where a value exists that changes
nothing, they run on the whole batch instead of splitting it.
"""

import functools
import operator
from collections.abc import Sequence

import numpy as np
from nvidia.dali import fn, math, types
from nvidia.dali.data_node import DataNode

from dali_pipes.transforms import kernels
from dali_pipes.transforms.kernels import SECTOR, Feeds, Kernel
from dali_pipes.transforms.pixels import Inputs

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def blend(batches: Sequence[DataNode], inputs: Inputs) -> DataNode:
    """A weighted sum."""
    terms = (images * inputs.on_device(f"weight{i}") for i, images in enumerate(batches))
    return fn.cast(functools.reduce(operator.add, terms), dtype=types.UINT8)


def blend_feeds(weights: np.ndarray, sizes: np.ndarray) -> Feeds:
    return {f"weight{i}": column for i, column in enumerate(weights.T)}


def _saturation_feeds(values: np.ndarray, sizes: np.ndarray) -> Feeds:
    """The colour matrices that blend each pixel with its gray."""
    towards_colour = np.eye(3, dtype=np.float32) - _LUMA
    return {"matrix": _LUMA + values.astype(np.float32)[:, None, None] * towards_colour}


def _saturation(images: DataNode, inputs: Inputs) -> DataNode:
    return fn.coord_transform(images, M=inputs["matrix"], dtype=types.UINT8)


def _contrast(images: DataNode, inputs: Inputs) -> DataNode:
    mean = fn.reductions.mean(kernels.gray(images, inputs.channels), dtype=types.FLOAT)
    level = fn.cast(mean, dtype=types.INT16)
    return fn.cast((images - level) * inputs.on_device("value") + level, dtype=types.UINT8)


def _hue_feeds(values: np.ndarray, sizes: np.ndarray) -> Feeds:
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


KERNELS = {
    **kernels.KERNELS,
    "saturation": Kernel(_saturation_feeds, _saturation),
    "contrast": Kernel(kernels.value_as(np.float32), _contrast),
    "solarize": Kernel(kernels.value_as(np.float32), kernels.KERNELS["solarize"].define),
    "hue": Kernel(_hue_feeds, _hue),
}
#: The kernels that run on the whole batch, each with the value that leaves an image as it is.
NEUTRAL = {"brightness": 1, "saturation": 1, "posterize": 8, "solarize": 256, "solarize_add": 0}
