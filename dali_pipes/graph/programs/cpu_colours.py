"""The CPU's steps that change colours, with Pillow's formulas and rounding.

Each takes a contiguous `H×W×C` uint8 image and gives a new one. The loops are kept so simple that
LLVM vectorizes them. Nothing uses `fastmath`, which would round differently from Pillow.
"""

import numpy as np
from numba import njit

compiled = njit(error_model="numpy")
inlined = njit(error_model="numpy", inline="always")
f32 = np.float32


@inlined
def clamp(value: np.float32, low: float, high: float) -> np.float32:
    value = value if value > f32(low) else f32(low)
    return value if value < f32(high) else f32(high)


@inlined
def round_level(value: np.float32) -> np.int32:
    return np.int32(clamp(value + f32(0.5), 0, 255))


@inlined
def enhance_level(base: np.float32, level: np.float32, factor: np.float32) -> np.int32:
    """A factor of 0 gives the base, and one of 1 the level itself."""
    return np.int32(clamp(base + factor * (level - base), 0, 255))


@inlined
def _gray_level(values: np.ndarray, pixel: int) -> np.int32:
    red, green, blue = values[3 * pixel], values[3 * pixel + 1], values[3 * pixel + 2]
    return np.int32(red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16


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
def mean_gray(image: np.ndarray) -> np.float32:
    """Rounded to a whole level."""
    height, width, channels = image.shape
    total = 0
    for y in range(height):
        row, row_total = image[y].ravel(), np.int32(0)
        if channels == 3:
            for x in range(width):
                row_total = np.int32(row_total + _gray_level(row, x))
        else:
            for x in range(width):
                row_total = np.int32(row_total + row[x])
        total += int(row_total)
    return f32(np.floor(total / (height * width) + 0.5))


@compiled
def saturate(image: np.ndarray, factor: np.float32) -> np.ndarray:
    """A factor of 0 makes the image gray."""
    result, values, out = blank_like(image)
    for pixel in range(len(values) // 3):
        gray = f32(_gray_level(values, pixel))
        red, green, blue = values[3 * pixel], values[3 * pixel + 1], values[3 * pixel + 2]
        out[3 * pixel] = enhance_level(gray, f32(red), factor)
        out[3 * pixel + 1] = enhance_level(gray, f32(green), factor)
        out[3 * pixel + 2] = enhance_level(gray, f32(blue), factor)
    return result


@inlined
def _larger(one: np.float32, other: np.float32) -> np.float32:
    return one if one > other else other


@inlined
def _smaller(one: np.float32, other: np.float32) -> np.float32:
    return one if one < other else other


@compiled
def turn_hue(image: np.ndarray, turn: np.float32) -> np.ndarray:
    result, values, out = blank_like(image)
    for pixel in range(len(values) // 3):
        red, green = f32(values[3 * pixel]), f32(values[3 * pixel + 1])
        blue = f32(values[3 * pixel + 2])
        top = _larger(red, _larger(green, blue))
        chroma = top - _smaller(red, _smaller(green, blue))
        arc = f32(2) * chroma + blue - red if green == top else f32(4) * chroma + red - green
        arc = green - blue if red == top else arc
        hue = arc / _larger(chroma, f32(1)) + turn * f32(6)  # in sixths of the circle
        hue -= f32(6) * np.floor(hue * f32(1 / 6))
        # Each channel lies below the brightest by a share that depends on the hue.
        red = top - chroma * clamp(f32(2) - abs(hue - f32(3)), 0, 1)
        green = top - chroma * clamp(abs(hue - f32(2)) - f32(1), 0, 1)
        blue = top - chroma * clamp(abs(hue - f32(4)) - f32(1), 0, 1)
        out[3 * pixel] = np.int32(red + f32(0.5))
        out[3 * pixel + 1] = np.int32(green + f32(0.5))
        out[3 * pixel + 2] = np.int32(blue + f32(0.5))
    return result


@compiled
def permute_channels(image: np.ndarray, order: int) -> np.ndarray:
    result, values, out = blank_like(image)
    for channel, source in enumerate((order // 9 % 3, order // 3 % 3, order % 3)):
        from_channel, to_channel = values[source:], out[channel:]
        for pixel in range(len(values) // 3):
            to_channel[3 * pixel] = from_channel[3 * pixel]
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
        added = np.uint8(np.int32(clamp(f32(values[i]) + amount, 0, 255)))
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
