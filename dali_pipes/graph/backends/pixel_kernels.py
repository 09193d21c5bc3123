"""CPU operators for uint8 images that DALI lacks, or that are slow there, compiled by numba.

DALI calls each public function for one sample, with the addresses of its tensors and their shapes.
The first inputs are the image and some floats. The output has the image's shape, or else that of a
third, empty input.
"""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir
from numba import carray, njit, types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from dali_pipes.graph.backends.c_functions import (
    Addresses,
    Intrinsic,
    at_address,
    clear_output,
    copy_values,
    length_of,
    shape_of,
)

_compiled = njit(error_model="numpy", fastmath=True)
_f, _u = np.float32, np.uint64
#: The indices of a mosaic's images among the inputs.
_FOUR_IMAGES = (0, 3, 4, 5)


@_compiled
def _images(
    outputs: Addresses, inputs: Addresses, shapes: Addresses
) -> tuple[np.ndarray, np.ndarray]:
    out = carray(at_address(outputs[0]), shape_of(shapes, 0), np.uint8)
    return out, carray(at_address(inputs[0]), out.shape, np.uint8)


@_compiled
def _between(one: np.float32, other: np.float32, share: np.float32) -> np.float32:
    return _f(one) + share * (_f(other) - _f(one))


@_compiled
def _remap(outputs: Addresses, inputs: Addresses, shapes: Addresses, nearest: bool) -> None:
    """The output's border is left unwritten."""
    out, image = _images(outputs, inputs, shapes)
    height, width = image.shape[0] - 2, image.shape[1] - 2
    if shape_of(shapes, 1) != (2, height, width):
        clear_output(outputs, shapes, 1)
        return
    sources = carray(at_address(inputs[1]), (2, height, width), np.float32)
    for row in range(height):
        for column in range(width):
            x = min(max(sources[0, row, column], _f(0)), _f(width + 1))
            y = min(max(sources[1, row, column], _f(0)), _f(height + 1))
            x, y = (np.rint(x), np.rint(y)) if nearest else (x, y)
            left, top = min(max(int(x), 0), width), min(max(int(y), 0), height)
            across, down = x - _f(left), y - _f(top)
            upper, lower = image[_u(top)], image[_u(top + 1)]
            for c in range(image.shape[2]):
                above = _between(upper[_u(left), c], upper[_u(left + 1), c], across)
                below = _between(lower[_u(left), c], lower[_u(left + 1), c], across)
                out[row + 1, column + 1, c] = np.int32(_between(above, below, down) + _f(0.5))


def remap_nearest(
    outputs: Addresses,
    _shapes: Addresses,
    _ranks: Addresses,
    _count: int,
    inputs: Addresses,
    shapes: Addresses,
    _input_ranks: Addresses,
    _input_count: int,
) -> None:
    _remap(outputs, inputs, shapes, True)


def remap_bilinear(
    outputs: Addresses,
    _shapes: Addresses,
    _ranks: Addresses,
    _count: int,
    inputs: Addresses,
    shapes: Addresses,
    _input_ranks: Addresses,
    _input_count: int,
) -> None:
    _remap(outputs, inputs, shapes, False)


@intrinsic
def _load(typing: Context, address: types.Type) -> Intrinsic:
    """The eight bytes at any address."""

    def emit(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        return builder.load(builder.inttoptr(values[0], ir.IntType(64).as_pointer()), align=1)

    return types.uint64(types.int64), emit


@intrinsic
def _store_blend(
    typing: Context,
    address: types.Type,
    upper: types.Type,
    lower: types.Type,
    x: types.Type,
    y: types.Type,
) -> Intrinsic:
    """Blend two rows of two RGB pixels in one SIMD register, and store the pixel and a spare byte.

    `x` and `y` have 24 bits after the point, of which the first 8 are used.
    """
    words = ir.VectorType(ir.IntType(16), 8)

    def emit(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        def spread(number: ir.Value) -> ir.Value:
            return builder.zext(builder.bitcast(number, ir.VectorType(ir.IntType(8), 8)), words)

        def picked(vector: ir.Value, lanes: list[int]) -> ir.Value:
            order = ir.VectorType(ir.IntType(32), len(lanes))(lanes)
            return builder.shuffle_vector(vector, vector, order)

        def between(one: ir.Value, other: ir.Value, coordinate: ir.Value) -> ir.Value:
            step = builder.mul(builder.sub(other, one), picked(spread(coordinate), [2] * 8))
            total = builder.add(builder.shl(one, words(8)), words(128))
            return builder.lshr(builder.add(total, step), words(8))

        address, upper, lower, x, y = values
        both = between(spread(upper), spread(lower), y)
        blend = between(both, picked(both, [3, 4, 5, 6, 7, 7, 7, 7]), x)
        pixel = builder.trunc(picked(blend, [0, 1, 2, 3]), ir.VectorType(ir.IntType(8), 4))
        builder.store(pixel, builder.inttoptr(address, pixel.type.as_pointer()), align=1)

    return types.void(types.int64, types.uint64, types.uint64, types.int64, types.int64), emit


@_compiled
def _two_pixels(image: np.ndarray, fill: np.ndarray, row: int, column: int) -> np.uint64:
    pair = _u(0)
    for byte in range(6):
        x = column + byte // 3
        inside = 0 <= row < image.shape[0] and 0 <= x < image.shape[1]
        pair |= _u(image[row, x, byte % 3] if inside else fill[byte % 3]) << _u(8 * byte)
    return pair


@_compiled
def _inner_pixels(
    out: int, stop: int, image: int, height: int, width: int, x: int, y: int, across: int, down: int
) -> int:
    """Write pixels from the address `out` on while they lie well inside. Gives their number."""
    first, columns, rows = out, _u(max(width - 2, 0)), _u(height - 1)
    while out < stop and _u(x >> 24) < columns and _u(y >> 24) < rows:
        address = image + 3 * ((y >> 24) * width + (x >> 24))
        _store_blend(out, _load(address), _load(address + 3 * width), x, y)
        out, x, y = out + 3, x + across, y + down
    return (out - first) // 3


@_compiled
def _unturned_pixels(
    out: int, stop: int, rows: np.ndarray, row: np.ndarray, x: int, y: int, across: int
) -> int:
    """`_inner_pixels` without a rotation. The first two `rows` are blended into `row` once."""
    upper, lower, weight = rows[0].reshape(-1), rows[1].reshape(-1), np.uint16((y >> 16) & 255)
    for i in range(len(row)):
        row[i] = np.uint16(upper[i] * (256 - weight) + lower[i] * weight + 128) >> 8
    first, start, columns = out, np.int64(row.ctypes.data), _u(rows.shape[1] - 2)
    while out < stop and _u(x >> 24) < columns:
        pair = _load(start + 3 * (x >> 24))
        _store_blend(out, pair, pair, x, 0)
        out, x = out + 3, x + across
    return (out - first) // 3


def warp_bilinear(
    outputs: Addresses,
    output_shapes: Addresses,
    _ranks: Addresses,
    _count: int,
    inputs: Addresses,
    shapes: Addresses,
    _input_ranks: Addresses,
    _input_count: int,
) -> None:
    """The floats are the top two rows of an affine matrix, and an RGB fill."""
    image = carray(at_address(inputs[0]), shape_of(shapes, 0), np.uint8)
    rows, columns, channels = shape_of(output_shapes, 0)
    if image.shape[2] != 3 or channels != 3 or length_of(shapes, 1) != 9:
        clear_output(outputs, output_shapes, 1)
        return
    out = carray(at_address(outputs[0]), (rows, 3 * columns), np.uint8)
    settings = carray(at_address(inputs[1]), 9, np.float32)
    a, b, c, d, e, f = settings[:6]
    fill, (height, width, _), unit = settings[6:].astype(np.uint8), image.shape, float(1 << 24)
    across, down, line = int(a * unit), int(d * unit), np.empty(3 * columns + 1, np.uint8)
    background, start = _two_pixels(image, fill, -1, 0), np.int64(line.ctypes.data)
    blended = np.empty(3 * width, np.uint8)
    for row in range(rows):
        x = int((a * 0.5 + b * (row + 0.5) + c - 0.5) * unit) + (1 << 15)
        y = int((d * 0.5 + e * (row + 0.5) + f - 0.5) * unit) + (1 << 15)
        address, stop = start, start + 3 * columns
        while address < stop:
            left, top, count = x >> 24, y >> 24, 1
            if not (-1 <= left < width and -1 <= top < height):
                _store_blend(address, background, background, 0, 0)
            elif 0 <= left < width - 2 and 0 <= top < height - 1 and down == 0:
                count = _unturned_pixels(address, stop, image[top:], blended, x, y, across)
            elif 0 <= left < width - 2 and 0 <= top < height - 1:
                count = _inner_pixels(address, stop, inputs[0], height, width, x, y, across, down)
            else:
                upper = _two_pixels(image, fill, top, left)
                _store_blend(address, upper, _two_pixels(image, fill, top + 1, left), x, y)
            address, x, y = address + 3 * count, x + count * across, y + count * down
        copy_values(out[row], line)


def paste_four(
    outputs: Addresses,
    output_shapes: Addresses,
    _ranks: Addresses,
    _count: int,
    inputs: Addresses,
    shapes: Addresses,
    _input_ranks: Addresses,
    _input_count: int,
) -> None:
    """Three more images follow the empty input. The floats are each (top, left), and a fill."""
    height, width, channels = shape_of(output_shapes, 0)
    fits = length_of(shapes, 1) == 8 + channels
    for tensor in _FOUR_IMAGES:
        fits &= shape_of(shapes, tensor)[2] == channels
    if not fits:
        clear_output(outputs, output_shapes, 1)
        return
    out = carray(at_address(outputs[0]), (height, width * channels), np.uint8)
    settings = carray(at_address(inputs[1]), 8 + channels, np.float32)
    fill = np.empty(width * channels, np.uint8)
    for i in range(len(fill)):
        fill[i] = settings[8 + i % channels]
    for row in range(height):  # row by row, so that each goes to memory once
        copy_values(out[row], fill)
        for number, tensor in enumerate(_FOUR_IMAGES):
            rows, columns, _ = shape_of(shapes, tensor)
            top, left = int(settings[2 * number]), int(settings[2 * number + 1]) * channels
            if top <= row < top + rows:
                image = carray(at_address(inputs[tensor]), (rows, columns * channels), np.uint8)
                copy_values(out[row, left : left + columns * channels], image[row - top])
