"""The CPU's one operator for resizing, flipping, normalizing and transposing uint8 images."""

from typing import Any, NamedTuple

import numpy as np
from nvidia.dali import fn, types
from nvidia.dali.data_node import DataNode

from dali_pipes.graph.builder import Inputs
from dali_pipes.graph.dali_internals import numba_function

#: How many numbers the operator takes for each sample.
SETTINGS = 14


class Output(NamedTuple):
    """A level from 0 to 255 is written as `(level - mean) * scale`."""

    floats: bool = False
    channels_first: bool = False
    mean: Any = 0
    scale: Any = 1


def plan(
    boxes: np.ndarray, radii: np.ndarray, antialias: bool, shapes: np.ndarray, output: Output
) -> dict[str, Any]:
    """The inputs to resize boxes (top, left, bottom, right) to `shapes` (H, W, C)."""
    settings = np.empty((len(boxes), SETTINGS), np.float32)
    settings[:, :4], settings[:, 4] = boxes, radii
    settings[:, 5:8] = antialias, output.floats, output.channels_first
    settings[:, 8:11], settings[:, 11:] = output.scale, output.mean
    shapes = shapes[:, [2, 0, 1]] if output.channels_first else shapes
    return {"settings": settings, "shape": empty_arrays(shapes)}


def empty_arrays(shapes: np.ndarray) -> Any:
    """A numba operator sizes its outputs by its inputs' shapes alone, so these carry them."""
    if (shapes == shapes[0]).all():
        return np.empty((len(shapes), *shapes[0], 0), np.uint8)
    return [np.empty((*shape, 0), np.uint8) for shape in shapes]


def emit(images: DataNode, inputs: Inputs, output: Output) -> DataNode:
    from dali_pipes.graph.backends import resize_kernel  # imports numba, which takes a while

    tensors = [
        (images, types.UINT8, 3),
        (inputs["settings"], types.FLOAT, 1),
        (inputs["shape"], types.UINT8, 4),
    ]
    addresses = (function.address for function in resize_kernel.callbacks())
    images = numba_function(tensors, (types.FLOAT if output.floats else types.UINT8, 3), *addresses)
    return fn.reshape(images, layout="CHW" if output.channels_first else "HWC")
