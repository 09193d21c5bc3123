"""The CPU's one operator for resizing, flipping, normalizing and transposing uint8 images."""

from typing import NamedTuple

import numpy as np
from nvidia.dali import fn, types
from nvidia.dali.data_node import DataNode

from dali_pipes.graph.builder import Inputs
from dali_pipes.graph.dali_internals import numba_function
from dali_pipes.graph.stage import Plan

#: What the operator is told of each sample. It travels as bytes, and numba reads it by name.
SETTINGS = np.dtype(
    [
        # The box to resize. One that ends before it starts is flipped.
        ("top", np.float32),
        ("left", np.float32),
        ("bottom", np.float32),
        ("right", np.float32),
        ("filter_radius", np.int32),
        ("antialias", np.bool_),
        # The fields of `Output`.
        ("floats", np.bool_),
        ("channels_first", np.bool_),
        ("mean", np.float32, 3),
        ("scale", np.float32, 3),
    ],
    align=True,
)


class Output(NamedTuple):
    """A level from 0 to 255 is written as `(level - mean) * scale`."""

    floats: bool = False
    channels_first: bool = False
    mean: np.ndarray | float = 0
    scale: np.ndarray | float = 1


def plan(
    boxes: np.ndarray, radii: np.ndarray, antialias: bool, shapes: np.ndarray, output: Output
) -> Plan:
    """The inputs to resize boxes (top, left, bottom, right) to `shapes` (H, W, C)."""
    settings = np.zeros(len(boxes), SETTINGS)
    settings["top"], settings["left"], settings["bottom"], settings["right"] = boxes.T
    settings["filter_radius"], settings["antialias"] = radii, antialias
    for name, value in output._asdict().items():
        settings[name] = value
    if output.channels_first:
        shapes = shapes[:, [2, 0, 1]]
    return {"settings": settings[:, None].view(np.uint8), "shape": empty_arrays(shapes)}


def empty_arrays(shapes: np.ndarray) -> np.ndarray | list[np.ndarray]:
    """A numba operator sizes its outputs by its inputs' shapes alone, so these carry them."""
    if (shapes == shapes[0]).all():
        return np.empty((len(shapes), *shapes[0], 0), np.uint8)
    return [np.empty((*shape, 0), np.uint8) for shape in shapes]


def emit(images: DataNode, inputs: Inputs, output: Output) -> DataNode:
    from dali_pipes.graph.backends import resize_kernel  # imports numba, which takes a while

    tensors = [
        (images, types.UINT8, 3),
        (inputs["settings"], types.UINT8, 1),
        (inputs["shape"], types.UINT8, 4),
    ]
    addresses = (function.address for function in resize_kernel.callbacks())
    images = numba_function(tensors, (types.FLOAT if output.floats else types.UINT8, 3), *addresses)
    return fn.reshape(images, layout="CHW" if output.channels_first else "HWC")
