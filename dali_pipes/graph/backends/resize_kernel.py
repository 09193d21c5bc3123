"""The CPU's resize, flip, normalization and transposition, compiled by numba into one pass.

The filters are Pillow's. Four output rows are made at a time: the vertical pass reads bytes and
writes rows of floats, the horizontal pass resamples those, and the result is rounded to whole
levels, scaled and written in the output's layout. So no image-sized temporary exists.
"""

import math
from typing import Protocol

import numpy as np
from numba import carray, njit
from numba.core.ccallback import CFunc

from dali_pipes.graph.backends import simd
from dali_pipes.graph.backends.c_functions import (
    Addresses,
    at_address,
    c_functions,
    clear_output,
    length_of,
    shape_of,
    third_shape,
)
from dali_pipes.graph.backends.fused_resize import SETTINGS

_compiled = njit(error_model="numpy", fastmath={"contract", "nnan", "ninf", "nsz"})
_inlined = njit(error_model="numpy", inline="always")
_ROWS = 4
_SETTINGS_BYTES = SETTINGS.itemsize


class _Settings(Protocol):
    """One record of `fused_resize.SETTINGS`."""

    top: float
    left: float
    bottom: float
    right: float
    filter_radius: int
    antialias: bool
    floats: bool
    channels_first: bool
    mean: np.ndarray
    scale: np.ndarray


@_compiled
def _filter(x: float, radius: int) -> float:
    """The bilinear, bicubic and Lanczos filters, whose radii are 1, 2 and 3."""
    if x >= radius:
        return 0.0
    if radius == 1:
        return 1 - x
    if radius == 2:
        return (1.5 * x - 2.5) * x * x + 1 if x < 1 else ((2.5 - 0.5 * x) * x - 4) * x + 2
    x *= math.pi
    return 3 * math.sin(x) * math.sin(x / 3) / (x * x) if x > 1e-6 else 1.0


@_compiled
def _taps(
    length: int, start: float, end: float, size: int, radius: int, antialias: bool
) -> tuple[np.ndarray, np.ndarray]:
    """For each of `size` output pixels on an axis, its first input pixel and its weights."""
    step = (end - start) / size
    stretch = max(abs(step), 1.0) if antialias else 1.0
    count = min(math.ceil(2 * radius * stretch), length)
    firsts, weights = np.empty(size, np.int64), np.empty((size, count), np.float32)
    for i in range(size):
        centre = start + (i + 0.5) * step
        firsts[i] = first = min(max(int(centre - radius * stretch + 0.5), 0), length - count)
        total = np.float32(0)
        for k in range(count):
            weights[i, k] = _filter(abs(first + k + 0.5 - centre) * (1 / stretch), radius)
            total += weights[i, k]
        for k in range(count):
            weights[i, k] *= 1 / total
    return firsts, weights


@_compiled
def _vertical(row: np.ndarray, image: np.ndarray, top: int, left: int, weights: np.ndarray) -> None:
    """The weighted sum of the image's rows from `top` on, two rows a pass."""
    count, right = len(weights), left + len(row)
    if count % 2:
        line, weight = image[top + count - 1, left:right], weights[count - 1]
        for i in range(len(row)):
            row[i] = weight * np.float32(line[i])
    else:
        for i in range(len(row)):
            row[i] = 0
    for k in range(0, count - 1, 2):
        upper, lower = image[top + k, left:right], image[top + k + 1, left:right]
        above, below = weights[k], weights[k + 1]
        for i in range(len(row)):
            row[i] = row[i] + above * np.float32(upper[i]) + below * np.float32(lower[i])


@_compiled
def _horizontal(
    out: np.ndarray, rows: np.ndarray, firsts: np.ndarray, weights: np.ndarray, channels: int
) -> None:
    """Resample four rows at once. Each store's spare lanes are overwritten by the next."""
    pitch, out_pitch = rows.shape[1], out.shape[1]
    for x in range(len(firsts)):
        a = b = c = d = simd.black()
        for k in range(weights.shape[1]):
            weight, start = weights[x, k], (firsts[x] + k) * channels
            a = simd.plus(a, weight, rows, start)
            b = simd.plus(b, weight, rows, start + pitch)
            c = simd.plus(c, weight, rows, start + 2 * pitch)
            d = simd.plus(d, weight, rows, start + 3 * pitch)
        simd.store(a, out, x * channels)
        simd.store(b, out, x * channels + out_pitch)
        simd.store(c, out, x * channels + 2 * out_pitch)
        simd.store(d, out, x * channels + 3 * out_pitch)


@_inlined
def _level(value: np.float32) -> np.int32:
    return np.int32(min(max(value + np.float32(0.5), np.float32(0)), np.float32(255)))


@_compiled
def _write_bytes(out: np.ndarray, row: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = _level(row[i])


@_compiled
def _write_floats(out: np.ndarray, row: np.ndarray, scales: np.ndarray, means: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = (np.float32(_level(row[i])) - means[i]) * scales[i]


@_compiled
def _write_planes(
    out: np.ndarray, y: int, row: np.ndarray, scales: np.ndarray, means: np.ndarray
) -> None:
    red, green, blue = out[0, y], out[1, y], out[2, y]
    r, g, b, r0, g0, b0 = scales[0], scales[1], scales[2], means[0], means[1], means[2]
    for x in range(len(red)):
        red[x] = (np.float32(_level(row[3 * x])) - r0) * r
        green[x] = (np.float32(_level(row[3 * x + 1])) - g0) * g
        blue[x] = (np.float32(_level(row[3 * x + 2])) - b0) * b


@_compiled
def _copy_values(out: np.ndarray, row: np.ndarray, scale: np.float32, mean: np.float32) -> None:
    for i in range(len(out)):
        out[i] = (np.float32(row[i]) - mean) * scale


@_compiled
def _copy_bytes(out: np.ndarray, row: np.ndarray, mirrored: bool) -> None:
    if mirrored:
        for i in range(len(out)):
            out[i] = row[np.uint64(len(out) - 1 - i)]
    else:
        for i in range(len(out)):
            out[i] = row[i]


@_compiled
def _per_value(per_channel: np.ndarray, channels: int, width: int) -> np.ndarray:
    """A number for each channel, repeated for each pixel of a row."""
    repeated = np.empty(width * channels, np.float32)
    for x in range(width):
        for c in range(channels):
            repeated[x * channels + c] = per_channel[c]
    return repeated


@_inlined
def _source_row(image: np.ndarray, y: int, channels: int, settings: _Settings) -> np.ndarray:
    """The image's bytes for output row `y` of a copy, from the box's left edge on."""
    top, bottom = int(settings.top), int(settings.bottom)
    first_column = int(min(settings.left, settings.right))
    return image[top + y if top < bottom else top - 1 - y, first_column * channels :]


@_compiled
def _copy_to_planes(
    target: object, image: np.ndarray, channels: int, height: int, width: int, settings: _Settings
) -> None:
    """`_resize` to `C×H×W` where the box has the output's size, so that nothing is filtered."""
    mirrored, shape = settings.right < settings.left, (channels, height, width)
    planes, flipped = np.empty((3, width), np.uint8), np.empty(width, np.uint8)
    red, green, blue = planes[0], planes[1], planes[2]
    for y in range(height):
        row = _source_row(image, y, channels, settings)
        if channels == 3:
            for x in range(width):
                red[x], green[x], blue[x] = row[3 * x], row[3 * x + 1], row[3 * x + 2]
        for c in range(channels):
            plane = planes[c] if channels == 3 else row
            if settings.floats:
                _copy_bytes(flipped, plane, mirrored)
                out = carray(target, shape, np.float32)[c, y]
                _copy_values(out, flipped, settings.scale[c], settings.mean[c])
            else:
                _copy_bytes(carray(target, shape, np.uint8)[c, y], plane, mirrored)


@_compiled
def _copy_to_pixels(
    target: object, image: np.ndarray, height: int, width: int, settings: _Settings
) -> None:
    """The same to `H×W×3`."""
    length = 3 * width
    flipped = np.empty(length, np.uint8)
    scales, means = _per_value(settings.scale, 3, width), _per_value(settings.mean, 3, width)
    for y in range(height):
        row = _source_row(image, y, 3, settings)
        if settings.right < settings.left:
            for x in range(width):
                for c in range(3):
                    flipped[3 * x + c] = row[np.uint64(3 * (width - 1 - x) + c)]
            row = flipped
        if settings.floats:
            out = carray(target, (height, length), np.float32)[y]
            for i in range(length):
                out[i] = (np.float32(row[i]) - means[i]) * scales[i]
        else:
            _copy_bytes(carray(target, (height, length), np.uint8)[y], row, False)


@_compiled
def _is_plain_copy(start: float, end: float, length: int, size: int) -> bool:
    """Whether a span is `size` whole pixels of an axis of this length."""
    is_inside = min(start, end) >= 0 and max(start, end) <= length
    return is_inside and start % 1 == 0 and abs(end - start) == size


@_compiled
def _resize(
    target: object, image: np.ndarray, channels: int, height: int, width: int, settings: _Settings
) -> None:
    """`target` points to the output. `image` has one row of bytes for each row of pixels."""
    radius, antialias = int(settings.filter_radius), settings.antialias
    floats, planar = settings.floats, settings.channels_first and channels == 3
    old_height, old_width = image.shape[0], image.shape[1] // channels
    tops, down = _taps(old_height, settings.top, settings.bottom, height, radius, antialias)
    lefts, across = _taps(old_width, settings.left, settings.right, width, radius, antialias)

    # Only the columns that the horizontal pass reads go through the vertical one.
    skipped = min(lefts[0], lefts[-1])
    for x in range(width):
        lefts[x] -= skipped
    used, length = (max(lefts[0], lefts[-1]) + across.shape[1]) * channels, width * channels
    rows = np.zeros((_ROWS, used + 4), np.float32)
    resized = np.empty((_ROWS, length + 4), np.float32)
    scales = _per_value(settings.scale, channels, width)
    means = _per_value(settings.mean, channels, width)
    planes = (3, height, width)
    for block in range(0, height, _ROWS):
        stop = min(block + _ROWS, height)
        for y in range(block, stop):
            _vertical(rows[y - block, :used], image, tops[y], skipped * channels, down[y])
        _horizontal(resized, rows, lefts, across, channels)
        for y in range(block, stop):
            row = resized[y - block]
            if planar and floats:
                _write_planes(carray(target, planes, np.float32), y, row, scales, means)
            elif planar:
                _write_planes(carray(target, planes, np.uint8), y, row, scales, means)
            elif floats:
                _write_floats(carray(target, (height, length), np.float32)[y], row, scales, means)
            else:
                _write_bytes(carray(target, (height, length), np.uint8)[y], row)


def _run(
    outputs: Addresses,
    output_shapes: Addresses,
    _ranks: Addresses,
    _count: int,
    inputs: Addresses,
    shapes: Addresses,
    _input_ranks: Addresses,
    _input_count: int,
) -> None:
    """DALI calls this for each sample, with the addresses of its tensors and of their shapes."""
    if length_of(shapes, 1) != _SETTINGS_BYTES:
        clear_output(outputs, output_shapes, 1)
        return
    settings = carray(at_address(inputs[1]), 1, SETTINGS)[0]
    height, width, channels = shape_of(shapes, 0)
    if settings.channels_first:
        new_channels, new_height, new_width = shape_of(output_shapes, 0)
    else:
        new_height, new_width, new_channels = shape_of(output_shapes, 0)
    is_empty = min(height, width, new_height, new_width) < 1
    if is_empty or channels not in (1, 3) or channels != new_channels:
        clear_output(outputs, output_shapes, 4 if settings.floats else 1)
        return

    image = carray(at_address(inputs[0]), (height, width * channels), np.uint8)
    target = at_address(outputs[0])
    copies_rows = _is_plain_copy(settings.top, settings.bottom, height, new_height)
    copies_columns = _is_plain_copy(settings.left, settings.right, width, new_width)
    if not (copies_rows and copies_columns):
        _resize(target, image, channels, new_height, new_width, settings)
    elif settings.channels_first or channels == 1:
        _copy_to_planes(target, image, channels, new_height, new_width, settings)
    else:
        _copy_to_pixels(target, image, new_height, new_width, settings)


def callbacks() -> tuple[CFunc, CFunc]:
    return c_functions(_run, third_shape)
