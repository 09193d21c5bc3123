"""The CPU's steps in which a pixel depends on others: flips, sharpness, blurs and warps.

Each takes a contiguous `H×W×C` uint8 image and gives a new one.
"""

import numpy as np
from numba import njit

from dali_pipes.graph.backends import simd
from dali_pipes.graph.backends.c_functions import copy_values
from dali_pipes.graph.programs.cpu_colours import (
    clamp,
    compiled,
    enhance_level,
    f32,
    inlined,
    round_level,
)
from dali_pipes.graph.programs.steps import Code

#: For sums of many terms, which need not round as Pillow's do.
_fused = njit(error_model="numpy", fastmath={"contract"})
#: A warp reads no further outside the image than this, since beyond lies only more fill.
_BORDER = 5
u64 = np.uint64


@inlined
def _rows(image: np.ndarray) -> np.ndarray:
    """A view with all values of a row side by side."""
    return image.reshape(image.shape[0], image.shape[1] * image.shape[2])


@compiled
def round_values(out: np.ndarray, values: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = round_level(values[i])


@compiled
def flip(image: np.ndarray, down: bool, across: bool) -> np.ndarray:
    height, width, channels = image.shape
    result = np.empty(image.shape, np.uint8)
    for y in range(height):
        row, out = image[height - 1 - y if down else y].ravel(), result[y].ravel()
        if not across:
            copy_values(out, row)
        elif channels == 3:
            for x in range(width):
                source = u64(3 * (width - 1 - x))
                red, green, blue = row[source], row[source + u64(1)], row[source + u64(2)]
                out[3 * x], out[3 * x + 1], out[3 * x + 2] = red, green, blue
        else:
            for x in range(width):
                out[x] = row[u64(width - 1 - x)]
    return result


@compiled
def sharpen(image: np.ndarray, factor: np.float32) -> np.ndarray:
    """The outermost pixels stay as they are."""
    height, width, channels = image.shape
    result = np.empty(image.shape, np.uint8)
    copy_values(result.ravel(), image.ravel())
    rows, columns = _rows(image), np.empty(width * channels, np.float32)
    left, middle, right = columns, columns[channels:], columns[2 * channels :]
    for y in range(1, height - 1):
        above, row, below = rows[y - 1], rows[y], rows[y + 1]
        for i in range(len(columns)):
            columns[i] = np.int32(np.int32(above[i]) + row[i] + below[i])
        inner, out = row[channels:], _rows(result)[y, channels:]
        for i in range(len(right)):
            level = f32(inner[i])
            total = left[i] + middle[i] + right[i] + f32(4) * level
            out[i] = enhance_level(np.floor(total * f32(1 / 13) + f32(0.5)), level, factor)
    return result


@compiled
def _index_inside(index: int, length: int, mirrors: bool) -> int:
    """Beyond a border the image is mirrored at its last pixel, or else that pixel is repeated."""
    if not mirrors or length == 1:
        return min(max(index, 0), length - 1)
    period = 2 * (length - 1)
    phase = abs(index) % period
    return phase if phase < length else period - phase


@_fused
def _add_pair(sums: np.ndarray, weight: np.float32, one: np.ndarray, other: np.ndarray) -> None:
    for i in range(len(sums)):
        sums[i] += weight * (f32(one[i]) + f32(other[i]))


@compiled
def scale_values(sums: np.ndarray, weight: np.float32, values: np.ndarray) -> None:
    for i in range(len(sums)):
        sums[i] = weight * f32(values[i])


@compiled
def blur_down(image: np.ndarray, mirrors: bool, weights: np.ndarray) -> np.ndarray:
    """`weights` run from the centre outwards."""
    rows, result = _rows(image), np.empty(image.shape, np.uint8)
    height, sums = len(rows), np.empty(rows.shape[1], np.float32)
    for y in range(height):
        scale_values(sums, weights[0], rows[y])
        for offset in range(1, len(weights)):
            above = rows[_index_inside(y - offset, height, mirrors)]
            below = rows[_index_inside(y + offset, height, mirrors)]
            _add_pair(sums, weights[offset], above, below)
        round_values(_rows(result)[y], sums)
    return result


@compiled
def blur_across(image: np.ndarray, mirrors: bool, weights: np.ndarray) -> np.ndarray:
    """`weights` run from the centre outwards."""
    height, width, channels = image.shape
    reach, result = len(weights) - 1, np.empty(image.shape, np.uint8)
    padded = np.empty((width + 2 * reach, channels), np.float32)
    line, sums = padded.ravel(), np.empty(width * channels, np.float32)
    start = reach * channels
    for y in range(height):
        scale_values(line[start : start + len(sums)], f32(1), _rows(image)[y])
        for offset in range(1, reach + 1):
            for x in (-offset, width - 1 + offset):
                inside = _index_inside(x, width, mirrors)
                for channel in range(channels):
                    padded[reach + x, channel] = image[y, inside, channel]
        scale_values(sums, weights[0], _rows(image)[y])
        for offset in range(1, reach + 1):
            shift = offset * channels
            _add_pair(sums, weights[offset], line[start - shift :], line[start + shift :])
        round_values(_rows(result)[y], sums)
    return result


@compiled
def _surround(padded: np.ndarray, image: np.ndarray, fill: np.ndarray) -> None:
    """Write the image with a border of the fill, so that a warp need not test any coordinate."""
    height, _, channels = image.shape
    border_row = np.empty(padded.shape[1], padded.dtype)
    for i in range(len(border_row)):
        border_row[i] = fill[i % channels]
    for y in range(len(padded)):
        copy_values(padded[y], border_row)
        if _BORDER <= y < _BORDER + height:
            copy_values(padded[y, _BORDER * channels :], image[y - _BORDER].ravel())


@compiled
def _source_row(
    xs: np.ndarray, ys: np.ndarray, matrix: np.ndarray, y: int, height: int, width: int
) -> None:
    """Where the pixels of one output row come from."""
    across, down = matrix[0], matrix[3]
    x_start = matrix[1] * f32(y + 0.5) + matrix[2]
    y_start = matrix[4] * f32(y + 0.5) + matrix[5]
    for x in range(width):
        centre = f32(np.int32(x)) + f32(0.5)
        xs[x] = clamp(across * centre + x_start, -2, width + 2)
        ys[x] = clamp(down * centre + y_start, -2, height + 2)


@compiled
def _warp_nearest(image: np.ndarray, matrix: np.ndarray, fill: np.ndarray) -> np.ndarray:
    height, width, channels = image.shape
    pitch = (width + 2 * _BORDER) * channels
    padded, levels = np.empty((height + 2 * _BORDER, pitch), np.uint8), np.empty(3, np.uint8)
    round_values(levels, fill)
    _surround(padded, image, levels)
    values, result = padded.ravel(), np.empty(image.shape, np.uint8)
    xs, ys = np.empty(width, np.float32), np.empty(width, np.float32)
    sources, origin = np.empty(width, np.uint32), _BORDER * (pitch + channels)
    for y in range(height):
        _source_row(xs, ys, matrix, y, height, width)
        for x in range(width):
            row, column = np.int32(np.floor(ys[x])), np.int32(np.floor(xs[x]))
            sources[x] = origin + row * pitch + column * channels
        out = result[y].ravel()
        if channels == 3:
            for x in range(width):
                source = u64(sources[x])
                red, green, blue = values[source], values[source + u64(1)], values[source + u64(2)]
                out[3 * x], out[3 * x + 1], out[3 * x + 2] = red, green, blue
        else:
            for x in range(width):
                out[x] = values[sources[x]]
    return result


@_fused
def _taps(firsts: np.ndarray, weights: np.ndarray, coordinates: np.ndarray) -> None:
    """Along one axis: each coordinate's first pixel, and the two or four weights from there on.

    Two are the bilinear filter, and four the bicubic one with a = -0.75.
    """
    radius, fractions = len(weights) // 2, weights[1]
    for i in range(len(coordinates)):
        before = np.floor(coordinates[i] - f32(0.5))
        firsts[i] = np.int32(before) + 1 - radius + _BORDER
        fractions[i] = coordinates[i] - f32(0.5) - before
    if radius == 1:
        for i in range(len(coordinates)):
            weights[0, i] = f32(1) - fractions[i]
        return
    for i in range(len(coordinates)):
        near, far = fractions[i], f32(1) - fractions[i]
        weights[0, i] = f32(-0.75) * near * far * far
        weights[3, i] = f32(-0.75) * near * near * far
        weights[2, i] = (f32(1.25) * far - f32(2.25)) * far * far + f32(1)
    for i in range(len(coordinates)):
        fractions[i] = f32(1) - weights[0, i] - weights[2, i] - weights[3, i]


@inlined
def _filter_row(
    out: np.ndarray,
    padded: np.ndarray,
    channels: int,
    firsts: np.ndarray,
    weights: np.ndarray,
    taps: int,
) -> None:
    """It is inlined with a constant number of `taps`, so that its inner loops are unrolled."""
    pitch = padded.shape[1]
    for x in range(firsts.shape[1]):
        start, total = firsts[0, x] * pitch + firsts[1, x] * channels, simd.black()
        for row in range(taps):
            line = simd.black()
            for column in range(taps):
                source = start + row * pitch + column * channels
                line = simd.plus(line, weights[1, column, x], padded, source)
            total = simd.plus_pixel(total, weights[0, row, x], line)
        simd.store(total, out, x * channels)


@compiled
def _warp_smooth(image: np.ndarray, matrix: np.ndarray, fill: np.ndarray, taps: int) -> np.ndarray:
    height, width, channels = image.shape
    # A SIMD pixel reaches up to three floats past its own channels.
    padded = np.empty((height + 2 * _BORDER, (width + 2 * _BORDER) * channels + 3), np.float32)
    _surround(padded, image, fill)
    result, line = np.empty(image.shape, np.uint8), np.empty(width * channels + 3, np.float32)
    xs, ys = np.empty(width, np.float32), np.empty(width, np.float32)
    firsts, weights = np.empty((2, width), np.int32), np.empty((2, taps, width), np.float32)
    for y in range(height):
        _source_row(xs, ys, matrix, y, height, width)
        _taps(firsts[0], weights[0], ys)
        _taps(firsts[1], weights[1], xs)
        if taps == 2:
            _filter_row(line, padded, channels, firsts, weights, 2)
        else:
            _filter_row(line, padded, channels, firsts, weights, 4)
        round_values(result[y].ravel(), line)
    return result


@compiled
def warp(image: np.ndarray, code: int, numbers: np.ndarray) -> np.ndarray:
    matrix, fill = numbers[:6], numbers[6:9]
    if code == Code.WARP_NEAREST:
        return _warp_nearest(image, matrix, fill)
    return _warp_smooth(image, matrix, fill, 2 if code == Code.WARP_BILINEAR else 4)
