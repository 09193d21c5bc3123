"""CPU operators for the 16-bit maps of ids that joined images share, compiled by numba.

They are called as `pixel_kernels` are. A map has one channel, and its new area gets the id 0.
"""

import numpy as np
from numba import carray, njit

from dali_pipes.graph.backends.c_functions import (
    Addresses,
    at_address,
    clear_output,
    copy_values,
    length_of,
    shape_of,
)

_compiled = njit(error_model="numpy")
_u = np.uint64
#: The indices of a mosaic's maps among the inputs.
_FOUR_MAPS = (0, 3, 4, 5)
#: A warp's coordinates are integers with this many bits after the point.
_BITS = 32


@_compiled
def _map(tensors: Addresses, shapes: Addresses, number: int) -> np.ndarray:
    """One of the tensors as `H×W`. It is empty unless it has one channel."""
    height, width, channels = shape_of(shapes, number)
    return carray(at_address(tensors[number]), (height if channels == 1 else 0, width), np.int16)


@_compiled
def _warp_row(out: np.ndarray, ids: np.ndarray, x: int, y: int, across: int, down: int) -> None:
    height, width = _u(ids.shape[0]), _u(ids.shape[1])
    for column in range(len(out)):
        left, top = _u(x >> _BITS), _u(y >> _BITS)
        out[column] = ids[top, left] if left < width and top < height else 0
        x, y = x + across, y + down


def warp_ids(
    outputs: Addresses,
    output_shapes: Addresses,
    _ranks: Addresses,
    _count: int,
    inputs: Addresses,
    shapes: Addresses,
    _input_ranks: Addresses,
    _input_count: int,
) -> None:
    """The floats start with the top two rows of an affine matrix."""
    if length_of(shapes, 1) < 6:
        clear_output(outputs, output_shapes, 2)
        return
    out, ids = _map(outputs, output_shapes, 0), _map(inputs, shapes, 0)
    a, b, c, d, e, f = carray(at_address(inputs[1]), 6, np.float32)
    unit = float(1 << _BITS)
    for row in range(len(out)):
        x = int((a * 0.5 + b * (row + 0.5) + c) * unit)
        y = int((d * 0.5 + e * (row + 0.5) + f) * unit)
        _warp_row(out[row], ids, x, y, int(a * unit), int(d * unit))


@_compiled
def _numbered(out: np.ndarray, ids: np.ndarray, number: int, count: int) -> None:
    """As `joining.numbered` does it, for as many as both have."""
    for i in range(min(len(out), len(ids))):
        out[i] = ids[i] * np.int16(count) + np.int16(number)


def paste_four_ids(
    outputs: Addresses,
    output_shapes: Addresses,
    _ranks: Addresses,
    _count: int,
    inputs: Addresses,
    shapes: Addresses,
    _input_ranks: Addresses,
    _input_count: int,
) -> None:
    """Three more maps follow the empty input. The floats start with each one's (top, left)."""
    clear_output(outputs, output_shapes, 2)
    if length_of(shapes, 1) < 8:
        return
    out, corners = _map(outputs, output_shapes, 0), carray(at_address(inputs[1]), 8, np.float32)
    for number, tensor in enumerate(_FOUR_MAPS):
        ids = _map(inputs, shapes, tensor)
        top, left = int(corners[2 * number]), int(corners[2 * number + 1])
        for row in range(max(top, 0), min(top + len(ids), len(out))):
            _numbered(out[row, left:], ids[row - top], number, len(_FOUR_MAPS))


@_compiled
def _chosen_run(ids: np.ndarray, is_chosen: np.ndarray, start: int) -> tuple[int, int]:
    """The start and stop of the next run of one chosen id in a row. At the end, it is empty."""
    length = len(ids)
    while start < length:
        value, stop = ids[_u(start)], start + 1
        while stop < length and ids[_u(stop)] == value:
            stop += 1
        if 0 <= value < len(is_chosen) and is_chosen[value]:
            return start, stop
        start = stop
    return length, length


def paste_chosen(
    outputs: Addresses,
    _output_shapes: Addresses,
    _ranks: Addresses,
    _count: int,
    inputs: Addresses,
    shapes: Addresses,
    _input_ranks: Addresses,
    _input_count: int,
) -> None:
    """The inputs are an image, a byte for each id, the partner's image, and the partner's map."""
    height, width, channels = shape = shape_of(shapes, 0)
    if shape_of(shapes, 2) != shape or shape_of(shapes, 3) != (height, width, 1):
        clear_output(outputs, shapes, 1)
        return
    out = carray(at_address(outputs[0]), (height, width * channels), np.uint8)
    under = carray(at_address(inputs[0]), out.shape, np.uint8)
    is_chosen = carray(at_address(inputs[1]), length_of(shapes, 1), np.uint8)
    over, ids = carray(at_address(inputs[2]), out.shape, np.uint8), _map(inputs, shapes, 3)
    for row in range(height):
        copy_values(out[row], under[row])
        stop = 0
        while stop < width:
            start, stop = _chosen_run(ids[row], is_chosen, stop)
            copy_values(out[row, start * channels : stop * channels], over[row, start * channels :])


def paste_chosen_ids(
    outputs: Addresses,
    _output_shapes: Addresses,
    _ranks: Addresses,
    _count: int,
    inputs: Addresses,
    shapes: Addresses,
    _input_ranks: Addresses,
    _input_count: int,
) -> None:
    """`paste_chosen` for two maps, whose ids it numbers."""
    height, width, channels = shape = shape_of(shapes, 0)
    if channels != 1 or shape_of(shapes, 2) != shape or shape_of(shapes, 3) != shape:
        clear_output(outputs, shapes, 2)
        return
    out, under = _map(outputs, shapes, 0), _map(inputs, shapes, 0)
    is_chosen = carray(at_address(inputs[1]), length_of(shapes, 1), np.uint8)
    over, ids = _map(inputs, shapes, 2), _map(inputs, shapes, 3)
    for row in range(height):
        _numbered(out[row], under[row], 0, 2)
        stop = 0
        while stop < width:
            start, stop = _chosen_run(ids[row], is_chosen, stop)
            _numbered(out[row, start:stop], over[row, start:], 1, 2)
