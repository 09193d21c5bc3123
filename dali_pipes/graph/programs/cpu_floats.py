"""The CPU's turn from levels to the output's type and order, and its steps after that.

Those steps work in place, on `H×W×C` views of the output, whichever order that has in memory.
"""

import numpy as np

from dali_pipes.graph.backends.c_functions import copy_values
from dali_pipes.graph.programs.cpu_colours import clamp, compiled, f32, split


@compiled
def write_levels(out: np.ndarray, image: np.ndarray, planar: bool) -> None:
    """`out` is flat. `planar` writes one channel after the other."""
    if planar and image.shape[2] == 3:
        split(out.reshape(3, len(out) // 3), image.ravel())
    else:
        copy_values(out, image.ravel())


@compiled
def write_normalized(out: np.ndarray, image: np.ndarray, planar: bool, numbers: np.ndarray) -> None:
    """Like `write_levels`, with the numbers of a `NORMALIZE`."""
    height, width, channels = image.shape
    values, pixels = image.ravel(), height * width
    if planar and channels == 3:
        reds, greens, blues = out, out[pixels:], out[2 * pixels :]
        red_mean, green_mean, blue_mean, red_scale, green_scale, blue_scale = numbers[:6]
        for i in range(pixels):
            reds[i] = (f32(values[3 * i]) - red_mean) * red_scale
            greens[i] = (f32(values[3 * i + 1]) - green_mean) * green_scale
            blues[i] = (f32(values[3 * i + 2]) - blue_mean) * blue_scale
        return
    length = width * channels
    means, scales = np.empty(length, np.float32), np.empty(length, np.float32)
    for i in range(length):
        means[i], scales[i] = numbers[i % channels], numbers[3 + i % channels]
    for y in range(height):
        row, out_row = values[y * length :], out[y * length :]
        for i in range(length):
            out_row[i] = (f32(row[i]) - means[i]) * scales[i]


@compiled
def as_image(values: np.ndarray, shape: tuple[int, int, int], planar: bool) -> np.ndarray:
    """An `H×W×C` view of flat values."""
    height, width, channels = shape
    size = values.itemsize
    if planar:
        strides = width * size, size, height * width * size
    else:
        strides = width * channels * size, channels * size, size
    return np.lib.stride_tricks.as_strided(values, shape, strides)


@compiled
def normalize(image: np.ndarray, numbers: np.ndarray) -> None:
    height, width, channels = image.shape
    for channel in range(channels):
        mean, scale = numbers[channel], numbers[3 + channel]
        for y in range(height):
            for x in range(width):
                image[y, x, channel] = (image[y, x, channel] - mean) * scale


@compiled
def _noise_value(noise: np.ndarray, numbers: np.ndarray, pixel: int, channel: int) -> np.float32:
    """A stretch of the noise holds its pixels in turn. `numbers` are its start and channels."""
    start, channels = int(numbers[0]), int(numbers[1])
    index = start + pixel * channels + min(channel, channels - 1)
    return noise[np.uint64(min(index, len(noise) - 1))]


@compiled
def add_noise(image: np.ndarray, noise: np.ndarray, numbers: np.ndarray, clips: bool) -> None:
    height, width, channels = image.shape
    sigma, mean = numbers[2], numbers[3]
    for y in range(height):
        for channel in range(channels):
            for x in range(width):
                drawn = _noise_value(noise, numbers, y * width + x, channel)
                value = image[y, x, channel] + (drawn * sigma + mean)
                image[y, x, channel] = clamp(value, 0, 1) if clips else value


@compiled
def _inside(image: np.ndarray, box: np.ndarray) -> np.ndarray:
    """The view of a box. Slicing keeps it within the image."""
    top, left, height, width = int(box[0]), int(box[1]), int(box[2]), int(box[3])
    return image[top : top + height, left : left + width]


@compiled
def erase(image: np.ndarray, numbers: np.ndarray) -> None:
    box = _inside(image, numbers)
    height, width, channels = box.shape
    for y in range(height):
        for channel in range(channels):
            for x in range(width):
                box[y, x, channel] = numbers[4 + channel]


@compiled
def erase_with_noise(image: np.ndarray, noise: np.ndarray, numbers: np.ndarray) -> None:
    box, stretch = _inside(image, numbers), numbers[4:]
    height, width, channels = box.shape
    for y in range(height):
        for channel in range(channels):
            for x in range(width):
                box[y, x, channel] = _noise_value(noise, stretch, y * width + x, channel)


@compiled
def cutmix(image: np.ndarray, partner: np.ndarray, numbers: np.ndarray) -> None:
    """For levels too."""
    box, partners_box = _inside(image, numbers), _inside(partner, numbers)
    height, width, channels = box.shape
    for y in range(height):
        for channel in range(channels):
            for x in range(width):
                box[y, x, channel] = partners_box[y, x, channel]


@compiled
def mixup(values: np.ndarray, partners_values: np.ndarray, share: np.float32) -> None:
    """Both are flat."""
    rest = f32(1) - share
    for i in range(len(values)):
        values[i] = share * values[i] + rest * partners_values[i]


@compiled
def _swap_rows(image: np.ndarray) -> None:
    """Turn the image upside down. On a transposed view, that swaps left and right."""
    height, width, channels = image.shape
    for y in range(height // 2):
        upper, lower = image[y], image[height - 1 - y]
        for channel in range(channels):
            for x in range(width):
                upper[x, channel], lower[x, channel] = lower[x, channel], upper[x, channel]


@compiled
def flip(image: np.ndarray, down: bool, across: bool) -> None:
    if down:
        _swap_rows(image)
    if across:
        _swap_rows(image.transpose(1, 0, 2))
