"""Planning and emitting the CPU's `pixel_kernels`, which take uint8 images."""

from collections.abc import Sequence

import numpy as np
from nvidia.dali import fn, types
from nvidia.dali.data_node import DataNode

from dali_pipes.graph.backends.fused_resize import empty_arrays
from dali_pipes.graph.builder import Inputs
from dali_pipes.graph.dali_internals import numba_function
from dali_pipes.graph.stage import Plan


def same_shape(kernel: str, images: DataNode, settings: DataNode, rank: int) -> DataNode:
    """`settings` are floats of this rank."""
    return _emit(kernel, [(images, types.UINT8, 3), (settings, types.FLOAT, rank)])


def plan_sized(numbers: np.ndarray, fill: Sequence[float], sizes: np.ndarray) -> Plan:
    """For `sized`: each sample's numbers and then the fill, which has one for each channel."""
    settings = np.hstack([numbers.reshape(len(sizes), -1), np.tile(fill, (len(sizes), 1))])
    shapes = np.insert(sizes, 2, len(fill), 1)
    return {"settings": settings.astype(np.float32), "shape": empty_arrays(shapes)}


def sized(kernel: str, images: Sequence[DataNode], inputs: Inputs) -> DataNode:
    """For the kernels whose output has a size of its own."""
    first, *rest = ((node, types.UINT8, 3) for node in images)
    planned = (inputs["settings"], types.FLOAT, 1), (inputs["shape"], types.UINT8, 4)
    return _emit(kernel, [first, *planned, *rest])


def _emit(kernel: str, tensors: list[tuple[DataNode, types.DALIDataType, int]]) -> DataNode:
    # These import numba, which takes a while.
    from dali_pipes.graph.backends import c_functions, pixel_kernels

    set_up = c_functions.third_shape if len(tensors) > 2 else c_functions.same_shape
    functions = c_functions.c_functions(getattr(pixel_kernels, kernel), set_up)
    addresses = (function.address for function in functions)
    return fn.reshape(numba_function(tensors, (types.UINT8, 3), *addresses), layout="HWC")
