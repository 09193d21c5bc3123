"""CPU operators for uint8 images that DALI lacks, or that are slow there, compiled by numba.

DALI calls each public function for one sample, with the addresses of its tensors and their shapes.
The first inputs are the image and some floats. The output has the image's shape, or else that of a
third, empty input.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, njit, types
from numba.extending import intrinsic

from dali_pipes.graph.backends.resize_kernel import at_address

_compiled = njit(error_model="numpy", fastmath=True)
_inlined = njit(error_model="numpy", fastmath=True, inline="always")
#: How many pixels `recolour` holds as floats at a time.
_CHUNK = 1024
_f, _u = np.float32, np.uint64


def same_shape(
    outputs: Any, _ranks: Any, _count: int, inputs: Any, _r: Any, _c: int, samples: int
) -> None:
    for sample in range(samples):
        for axis in range(3):
            shape = carray(at_address(outputs[sample]), 3, np.int64)
            shape[axis] = carray(at_address(inputs[sample]), 3, np.int64)[axis]


@_compiled
def _images(outputs: Any, inputs: Any, shapes: Any) -> tuple[np.ndarray, np.ndarray]:
    height, width, channels = carray(at_address(shapes[0]), 3, np.int64)
    shape = height, width, channels
    return carray(at_address(outputs[0]), shape, np.uint8), carray(
        at_address(inputs[0]), shape, np.uint8
    )


@_compiled
def _remap(outputs: Any, inputs: Any, shapes: Any, nearest: bool) -> None:
    """The output's border is left unwritten."""
    out, image = _images(outputs, inputs, shapes)
    height, width = image.shape[0] - 2, image.shape[1] - 2
    places = carray(at_address(inputs[1]), (2, height, width), np.float32)
    for row in range(height):
        for column in range(width):
            x, y = places[0, row, column], places[1, row, column]
            x, y = (np.rint(x), np.rint(y)) if nearest else (x, y)
            left, top = min(int(x), width), min(int(y), height)
            a, b = x - np.float32(left), y - np.float32(top)
            for c in range(image.shape[2]):
                upper = image[top, left, c] * (1 - a) + image[top, left + 1, c] * a
                lower = image[top + 1, left, c] * (1 - a) + image[top + 1, left + 1, c] * a
                out[row + 1, column + 1, c] = np.int32(upper * (1 - b) + lower * b + 0.5)


def remap_nearest(
    outputs: Any, _shapes: Any, _ranks: Any, _count: int, inputs: Any, shapes: Any, _r: Any, _c: int
) -> None:
    _remap(outputs, inputs, shapes, True)


def remap_bilinear(
    outputs: Any, _shapes: Any, _ranks: Any, _count: int, inputs: Any, shapes: Any, _r: Any, _c: int
) -> None:
    _remap(outputs, inputs, shapes, False)


@_compiled
def _shape(shapes: Any, number: int) -> tuple[int, int, int]:
    height, width, channels = carray(at_address(shapes[number]), 3, np.int64)
    return height, width, channels


@_compiled
def _copy(out: np.ndarray, values: np.ndarray) -> None:
    for i in range(len(out)):  # numba's assignment to a slice is many times slower
        out[i] = values[i]


@_inlined
def _level(value: np.float32) -> np.float32:
    return np.floor(min(max(value, _f(0)), _f(255)))


@_inlined
def _gray(red: np.float32, green: np.float32, blue: np.float32) -> np.float32:
    return np.floor(_f(0.299) * red + _f(0.587) * green + _f(0.114) * blue + _f(0.5))


@_compiled
def _linear(values: np.ndarray, factor: np.float32, offset: np.float32) -> None:
    for i in range(len(values)):
        values[i] = _level(values[i] * factor + offset)


@_compiled
def _saturate(red: np.ndarray, green: np.ndarray, blue: np.ndarray, factor: np.float32) -> None:
    for i in range(len(red)):
        r, g, b = red[i], green[i], blue[i]
        rest = _gray(r, g, b) * (_f(1) - factor) + _f(0.5)
        red[i], green[i] = _level(r * factor + rest), _level(g * factor + rest)
        blue[i] = _level(b * factor + rest)


@_inlined
def _dip(place: np.float32) -> np.float32:
    """How far below the brightest a channel lies at this place on the hue circle, from 0 to 1."""
    place -= _f(6) * np.floor(place * _f(1 / 6))
    return min(max(min(place, _f(4) - place), _f(0)), _f(1))


@_compiled
def _turn_hue(red: np.ndarray, green: np.ndarray, blue: np.ndarray, turn: np.float32) -> None:
    for i in range(len(red)):
        r, g, b = red[i], green[i], blue[i]
        top = max(r, max(g, b))
        chroma = top - min(r, min(g, b))
        arc = _f(2) * chroma + b - r if g == top else _f(4) * chroma + r - g
        hue = (g - b if r == top else arc) / max(chroma, _f(1)) + turn * _f(6)
        top += _f(0.5)
        red[i] = np.floor(top - chroma * _dip(hue + _f(5)))
        green[i] = np.floor(top - chroma * _dip(hue + _f(3)))
        blue[i] = np.floor(top - chroma * _dip(hue + _f(1)))


@_compiled
def _split(red: np.ndarray, green: np.ndarray, blue: np.ndarray, pixels: np.ndarray) -> None:
    for i in range(len(red)):
        red[i], green[i], blue[i] = pixels[3 * i], pixels[3 * i + 1], pixels[3 * i + 2]


@_compiled
def _merge(pixels: np.ndarray, red: np.ndarray, green: np.ndarray, blue: np.ndarray) -> None:
    for i in range(len(red)):
        pixels[3 * i], pixels[3 * i + 1] = np.int32(red[i]), np.int32(green[i])
        pixels[3 * i + 2] = np.int32(blue[i])


@_compiled
def _gray_sum(red: np.ndarray, green: np.ndarray, blue: np.ndarray) -> np.float32:
    total = _f(0)
    for i in range(len(red)):
        total += _gray(red[i], green[i], blue[i])
    return total


@_compiled
def _recolour(out: np.ndarray, image: np.ndarray, steps: np.ndarray, mean: float) -> float:
    """One pass of steps, of which only the first may be a contrast. Gives the new mean gray."""
    planes, total = np.empty((3, _CHUNK), np.float32), 0.0
    for start in range(0, len(image), 3 * _CHUNK):
        count = min(_CHUNK, (len(image) - start) // 3)
        red, green, blue = planes[0, :count], planes[1, :count], planes[2, :count]
        _split(red, green, blue, image[start:])
        for step in range(len(steps)):
            code, value = steps[step, 0], steps[step, 1]
            if code == 1 or code == 2:  # Pillow truncates a brightness
                offset = _f(0 if code == 1 else mean * (1 - value) + 0.5)
                for plane in (red, green, blue):
                    _linear(plane, value, offset)
            elif code == 3:
                _saturate(red, green, blue, value)
            elif code == 4:
                _turn_hue(red, green, blue, value)
            elif code == 5:
                own, order = (red, green, blue), int(value)
                red, green, blue = own[order // 9], own[order // 3 % 3], own[order % 3]
        total += _gray_sum(red, green, blue)
        _merge(out[start:], red, green, blue)
    return np.rint(3 * total / len(image))


def recolour(
    outputs: Any, _shapes: Any, _ranks: Any, _count: int, inputs: Any, shapes: Any, _r: Any, _c: int
) -> None:
    """The floats are rows of a place in `in_numba.RECOLOURINGS` and a value. Images are RGB."""
    out, image = _images(outputs, inputs, shapes)
    count = carray(at_address(shapes[1]), 1, np.int64)[0]
    steps, first, mean = carray(at_address(inputs[1]), (count, 2), np.float32), 0, 0.0
    for stop in range(count + 1):
        if stop == count or steps[stop, 0] == 2:  # a contrast needs the mean of all before it
            mean = _recolour(out.reshape(-1), image.reshape(-1), steps[first:stop], mean)
            image, first = out, stop


@intrinsic
def _load(typing: Any, address: Any) -> Any:
    """The eight bytes at any address."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(builder.inttoptr(values[0], ir.IntType(64).as_pointer()), align=1)

    return types.uint64(types.int64), emit


@_inlined
def _between(one: np.uint64, other: np.uint64, weight: np.uint64) -> np.uint64:
    """Blend four bytes at once, each in 16 bits of its own. `weight` is out of 256."""
    total = one * (_u(256) - weight) + other * weight + _u(0x0080008000800080)
    return (total >> _u(8)) & _u(0x00FF00FF00FF00FF)


@_inlined
def _blend_pixels(upper: np.uint64, lower: np.uint64, x: int, y: int) -> np.uint64:
    """From two rows of two RGB pixels to one pixel. The places have 24 bits after the point."""
    lanes, down = _u(0x00FF00FF00FF00FF), _u((y >> 16) & 255)
    even = _between(upper & lanes, lower & lanes, down)  # red, blue, the next green
    odd = _between((upper >> _u(8)) & lanes, (lower >> _u(8)) & lanes, down)
    low = _u(0xFFFFFFFF)
    left = (even & low) | (odd << _u(32))
    right = ((odd >> _u(16)) & low) | (even & ~low)
    return _between(left, right, _u((x >> 16) & 255))


@_compiled
def _two_pixels(image: np.ndarray, fill: np.ndarray, row: int, column: int) -> np.uint64:
    pair = _u(0)
    for byte in range(6):
        at = column + byte // 3
        inside = 0 <= row < image.shape[0] and 0 <= at < image.shape[1]
        pair |= _u(image[row, at, byte % 3] if inside else fill[byte % 3]) << _u(8 * byte)
    return pair


def warp_bilinear(
    outputs: Any, _shapes: Any, _ranks: Any, _count: int, inputs: Any, shapes: Any, _r: Any, _c: int
) -> None:
    """The floats are the top two rows of an affine matrix, and an RGB fill."""
    image = carray(at_address(inputs[0]), _shape(shapes, 0), np.uint8)
    out = carray(at_address(outputs[0]), _shape(shapes, 2), np.uint8)
    settings = carray(at_address(inputs[1]), 9, np.float32)
    a, b, c, d, e, f = settings[:6]
    fill, (height, width, _), unit = settings[6:].astype(np.uint8), image.shape, float(1 << 24)
    across, down, start, pitch = int(a * unit), int(d * unit), inputs[0], 3 * width
    background = _u(fill[0]) | _u(fill[2]) << _u(16) | _u(fill[1]) << _u(32)
    for row in range(out.shape[0]):
        x = int((a * 0.5 + b * (row + 0.5) + c - 0.5) * unit) + (1 << 15)
        y = int((d * 0.5 + e * (row + 0.5) + f - 0.5) * unit) + (1 << 15)
        line = out[row].reshape(-1)
        for column in range(out.shape[1]):
            left, top = x >> 24, y >> 24
            if _u(left) < _u(max(width - 2, 0)) and _u(top) < _u(height - 1):
                at = start + top * pitch + 3 * left
                pixel = _blend_pixels(_load(at), _load(at + pitch), x, y)
            elif -1 <= left < width and -1 <= top < height:
                upper = _two_pixels(image, fill, top, left)
                pixel = _blend_pixels(upper, _two_pixels(image, fill, top + 1, left), x, y)
            else:
                pixel = background
            line[3 * column], line[3 * column + 1] = pixel, pixel >> _u(32)
            line[3 * column + 2] = pixel >> _u(16)
            x, y = x + across, y + down


def paste_four(
    outputs: Any, _shapes: Any, _ranks: Any, _count: int, inputs: Any, shapes: Any, _r: Any, _c: int
) -> None:
    """Three more images follow the empty input. The floats are each (top, left), and a fill."""
    height, width, channels = _shape(shapes, 2)
    out = carray(at_address(outputs[0]), (height, width * channels), np.uint8)
    settings = carray(at_address(inputs[1]), 8 + channels, np.float32)
    for i in range(width * channels):
        out[0, i] = settings[8 + i % channels]
    for row in range(1, height):
        _copy(out[row], out[0])
    for number, place in enumerate((0, 3, 4, 5)):
        rows, columns, _ = _shape(shapes, place)
        image = carray(at_address(inputs[place]), (rows, columns * channels), np.uint8)
        top, left = int(settings[2 * number]), int(settings[2 * number + 1]) * channels
        for row in range(rows):
            _copy(out[top + row, left : left + columns * channels], image[row])
