"""Planning and emitting the CPU's `pixel_kernels` and `id_kernels`, by their names."""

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
    return _emit(kernel, "same_shape", [(images, types.UINT8, 3), (settings, types.FLOAT, rank)])


def plan_sized(numbers: np.ndarray, fill: Sequence[float], sizes: np.ndarray) -> Plan:
    """For `sized`: each sample's numbers and then the fill, which has one for each channel."""
    settings = np.hstack([numbers.reshape(len(sizes), -1), np.tile(fill, (len(sizes), 1))])
    shapes = np.insert(sizes, 2, len(fill), 1)
    return {"settings": settings.astype(np.float32), "shape": empty_arrays(shapes)}


def sized(kernel: str, images: Sequence[DataNode], inputs: Inputs) -> DataNode:
    """For the kernels whose output has a size of its own. Maps of ids share the images' plan."""
    dtype, set_up = (types.INT16, "third_size") if inputs.mask else (types.UINT8, "third_shape")
    first, *rest = ((node, dtype, 3) for node in images)
    planned = (inputs["settings"], types.FLOAT, 1), (inputs["shape"], types.UINT8, 4)
    return _emit(kernel, set_up, [first, *planned, *rest])


def pasted(under: DataNode, over: DataNode, ids: DataNode, inputs: Inputs) -> DataNode:
    """Images or maps of ids, with `over` where the input `is_pasted` is set for the id."""
    kernel, dtype = "paste_chosen", types.UINT8
    if inputs.mask:
        kernel, dtype = "paste_chosen_ids", types.INT16
    table = (inputs["is_pasted"], types.UINT8, 1)
    tensors = [(under, dtype, 3), table, (over, dtype, 3), (ids, types.INT16, 3)]
    return _emit(kernel, "same_shape", tensors)


def _emit(
    kernel: str, set_up: str, tensors: list[tuple[DataNode, types.DALIDataType, int]]
) -> DataNode:
    """The output has the type of the first tensor."""
    # These import numba, which takes a while.
    from dali_pipes.graph.backends import c_functions, id_kernels, pixel_kernels

    run = (vars(pixel_kernels) | vars(id_kernels))[kernel]
    functions = c_functions.c_functions(run, getattr(c_functions, set_up))
    addresses = (function.address for function in functions)
    _, dtype, _ = tensors[0]
    return fn.reshape(numba_function(tensors, (dtype, 3), *addresses), layout="HWC")
