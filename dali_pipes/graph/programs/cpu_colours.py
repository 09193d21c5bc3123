"""The CPU's steps that change colours, with Pillow's formulas and rounding.

Each takes a contiguous `H×W×C` uint8 image and gives a new one. The loops are kept so simple that
LLVM vectorizes them. No multiply-add is fused, which would round differently from Pillow.
"""

import numpy as np
from numba import njit

compiled = njit(error_model="numpy")
inlined = njit(error_model="numpy", inline="always")
f32, i16 = np.float32, np.int16
#: Larger numbers give the same levels as this one, and might not fit an int.
_HUGE = 1e6


@inlined
def clamp(value: np.float32, low: float, high: float) -> np.float32:
    value = value if value > f32(low) else f32(low)
    return value if value < f32(high) else f32(high)


@inlined
def _truncated(value: np.float32) -> np.int32:
    """The level, for a value that fits an int. Clamping after the cast takes half the time."""
    return min(max(np.int32(value), np.int32(0)), np.int32(255))


@inlined
def round_level(value: np.float32) -> np.int32:
    return _truncated(clamp(value + f32(0.5), -_HUGE, _HUGE))


@inlined
def enhance_level(base: np.float32, level: np.float32, factor: np.float32) -> np.int32:
    """A factor of 0 gives the base, and one of 1 the level itself."""
    return _truncated(base + clamp(factor, -_HUGE, _HUGE) * (level - base))


@inlined
def _gray_level(red: np.float32, green: np.float32, blue: np.float32) -> np.float32:
    """Pillow's sum in fixed point, which float32 holds exactly."""
    total = red * f32(19595) + green * f32(38470) + blue * f32(7471) + f32(0x8000)
    return np.floor(total * f32(2**-16))


@compiled
def split(planes: np.ndarray, values: np.ndarray) -> None:
    """From RGB pixels to a row for each channel, on which arithmetic is much faster."""
    reds, greens, blues = planes[0], planes[1], planes[2]
    for x in range(len(reds)):
        reds[x], greens[x], blues[x] = values[3 * x], values[3 * x + 1], values[3 * x + 2]


@compiled
def _merge(values: np.ndarray, reds: np.ndarray, greens: np.ndarray, blues: np.ndarray) -> None:
    for x in range(len(reds)):
        values[3 * x], values[3 * x + 1], values[3 * x + 2] = reds[x], greens[x], blues[x]


@compiled
def blank_like(image: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A new image of the same shape, with flat views of the old one and of the new one."""
    result = np.empty(image.shape, np.uint8)
    return result, image.ravel(), result.ravel()


@compiled
def enhance(image: np.ndarray, base: np.float32, factor: np.float32) -> np.ndarray:
    result, values, out = blank_like(image)
    for i in range(len(values)):
        out[i] = enhance_level(base, f32(values[i]), factor)
    return result


@compiled
def _gray_row(grays: np.ndarray, planes: np.ndarray) -> None:
    reds, greens, blues = planes[0], planes[1], planes[2]
    for x in range(len(grays)):
        grays[x] = _gray_level(f32(reds[x]), f32(greens[x]), f32(blues[x]))


@compiled
def _sum(levels: np.ndarray) -> int:
    total = np.int32(0)
    for x in range(len(levels)):
        total = np.int32(total + np.int32(levels[x]))
    return int(total)


@compiled
def mean_gray(image: np.ndarray) -> np.float32:
    """Rounded to a whole level."""
    height, width, channels = image.shape
    planes, grays, total = np.empty((3, width), np.uint8), np.empty(width, np.float32), 0
    for y in range(height):
        if channels == 3:
            split(planes, image[y].ravel())
            _gray_row(grays, planes)
            total += _sum(grays)
        else:
            total += _sum(image[y].ravel())
    return f32(np.floor(total / (height * width) + 0.5))


@compiled
def saturate(image: np.ndarray, factor: np.float32) -> np.ndarray:
    """A factor of 0 makes the image gray."""
    result, width = np.empty(image.shape, np.uint8), image.shape[1]
    planes, changed = np.empty((3, width), np.uint8), np.empty((3, width), np.uint8)
    grays = np.empty(width, np.float32)
    for y in range(len(image)):
        split(planes, image[y].ravel())
        _gray_row(grays, planes)
        for channel in range(3):
            levels, out = planes[channel], changed[channel]
            for x in range(width):
                out[x] = enhance_level(grays[x], f32(levels[x]), factor)
        _merge(result[y].ravel(), changed[0], changed[1], changed[2])
    return result


@inlined
def _distance(one: np.int16, other: np.int16) -> np.int16:
    return i16(abs(i16(one - other)))


@inlined
def _below(top: np.int16, dip: np.int16, chroma: np.int16) -> np.int16:
    return i16(top - min(max(i16(dip), i16(0)), chroma))


@compiled
def _turn_row(changed: np.ndarray, planes: np.ndarray, sixths: np.float32) -> None:
    """A hue is a place on a circle that is six times as long as the pixel's chroma.

    So all numbers are whole, and the casts let 16 of them share a SIMD register.
    """
    for x in range(planes.shape[1]):
        red, green, blue = i16(planes[0, x]), i16(planes[1, x]), i16(planes[2, x])
        top = max(red, max(green, blue))
        chroma = i16(top - min(red, min(green, blue)))
        at_green, at_blue, circle = i16(2 * chroma), i16(4 * chroma), i16(6 * chroma)
        hue = i16(at_green + blue - red) if green == top else i16(at_blue + red - green)
        hue = i16(green - blue) if red == top else hue
        hue = i16(hue + np.int32(sixths * f32(chroma) + f32(0.5)))
        hue = i16(hue + circle) if hue < i16(0) else hue
        hue = i16(hue - circle) if hue >= circle else hue
        # Each channel lies below the brightest by an amount that depends on the hue.
        changed[0, x] = _below(top, at_green - _distance(hue, i16(3 * chroma)), chroma)
        changed[1, x] = _below(top, _distance(hue, at_green) - chroma, chroma)
        changed[2, x] = _below(top, _distance(hue, at_blue) - chroma, chroma)


@compiled
def turn_hue(image: np.ndarray, turn: np.float32) -> np.ndarray:
    result, width = np.empty(image.shape, np.uint8), image.shape[1]
    planes, changed = np.empty((3, width), np.uint8), np.empty((3, width), np.uint8)
    sixths = (turn - np.floor(turn)) * f32(6)
    for y in range(len(image)):
        split(planes, image[y].ravel())
        _turn_row(changed, planes, sixths)
        _merge(result[y].ravel(), changed[0], changed[1], changed[2])
    return result


@compiled
def permute_channels(image: np.ndarray, order: int) -> np.ndarray:
    result, values, out = blank_like(image)
    planes = np.empty((3, len(values) // 3), np.uint8)
    split(planes, values)
    _merge(out, planes[order // 9 % 3], planes[order // 3 % 3], planes[order % 3])
    return result


@compiled
def with_channels(image: np.ndarray, channels: int) -> np.ndarray:
    """A gray image with another number of equal channels."""
    height, width, present = image.shape
    if present == channels:
        return image
    result = np.empty((height, width, channels), np.uint8)
    for channel in range(channels):
        for y in range(height):
            for x in range(width):
                result[y, x, channel] = image[y, x, 0]
    return result


@compiled
def posterize(image: np.ndarray, bits: np.float32) -> np.ndarray:
    result, values, out = blank_like(image)
    mask = np.uint8(0xFF00 >> int(clamp(bits, 0, 8)))
    for i in range(len(values)):
        out[i] = values[i] & mask
    return result


@compiled
def solarize(image: np.ndarray, threshold: np.float32) -> np.ndarray:
    result, values, out = blank_like(image)
    for i in range(len(values)):
        out[i] = np.uint8(255 - values[i]) if f32(values[i]) >= threshold else values[i]
    return result


@compiled
def solarize_add(image: np.ndarray, amount: np.float32) -> np.ndarray:
    result, values, out = blank_like(image)
    for i in range(len(values)):
        added = np.uint8(_truncated(f32(values[i]) + amount))
        out[i] = added if values[i] < 128 else values[i]
    return result


@compiled
def _look_up(image: np.ndarray, tables: np.ndarray) -> np.ndarray:
    """`tables` has the new value of each level, for each channel."""
    result, values, out = blank_like(image)
    if image.shape[2] != 3:
        for i in range(len(values)):
            out[i] = tables[0, values[i]]
        return result
    reds, greens, blues = tables[0], tables[1], tables[2]
    for pixel in range(len(values) // 3):
        out[3 * pixel] = reds[values[3 * pixel]]
        out[3 * pixel + 1] = greens[values[3 * pixel + 1]]
        out[3 * pixel + 2] = blues[values[3 * pixel + 2]]
    return result


@compiled
def autocontrast(image: np.ndarray) -> np.ndarray:
    height, width, channels = image.shape
    # The extremes of each column first, since that vectorizes.
    lows, highs = np.full(width * channels, 255, np.uint8), np.zeros(width * channels, np.uint8)
    for y in range(height):
        row = image[y].ravel()
        for i in range(len(row)):
            lows[i], highs[i] = min(lows[i], row[i]), max(highs[i], row[i])
    tables = np.empty((channels, 256), np.uint8)
    for channel in range(channels):
        low, high = 255, 0
        for i in range(channel, len(lows), channels):
            low, high = min(low, int(lows[i])), max(high, int(highs[i]))
        if high == low:
            low, high = 0, 255
        scale = 255 / (high - low)
        for level in range(256):
            tables[channel, level] = min(max(int(level * scale - low * scale), 0), 255)
    return _look_up(image, tables)


@compiled
def _histograms(image: np.ndarray) -> np.ndarray:
    values, counts = image.ravel(), np.zeros((image.shape[2], 256), np.int32)
    if image.shape[2] != 3:
        for i in range(len(values)):
            counts[0, values[i]] += 1
        return counts
    reds, greens, blues = counts[0], counts[1], counts[2]
    for pixel in range(len(values) // 3):
        reds[values[3 * pixel]] += 1
        greens[values[3 * pixel + 1]] += 1
        blues[values[3 * pixel + 2]] += 1
    return counts


@compiled
def equalize(image: np.ndarray) -> np.ndarray:
    height, width, channels = image.shape
    counts, tables = _histograms(image), np.empty((channels, 256), np.uint8)
    for channel in range(channels):
        highest = 255
        while highest > 0 and counts[channel, highest] == 0:
            highest -= 1
        pixels_a_level = (height * width - counts[channel, highest]) // 255
        below = pixels_a_level // 2
        for level in range(256):
            tables[channel, level] = min(below // pixels_a_level, 255) if pixels_a_level else level
            below += counts[channel, level]
    return _look_up(image, tables)
