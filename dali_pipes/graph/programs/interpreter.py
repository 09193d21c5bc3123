"""Runs one sample's pixel program on the CPU, as a function that DALI's numba operator calls.

The inputs are the image, its partner for a mixing step, the steps and the noise. The steps' first
row is a header. All sizes come from the tensors that DALI really gives.
"""

import functools
from collections.abc import Callable

import numpy as np
from numba import carray

from dali_pipes.graph.backends.c_functions import (
    Addresses,
    at_address,
    clear_output,
    copy_values,
    length_of,
    shape_of,
)
from dali_pipes.graph.programs import cpu_colours as colours
from dali_pipes.graph.programs import cpu_filters as filters
from dali_pipes.graph.programs import cpu_floats as floats
from dali_pipes.graph.programs.cpu_colours import compiled, f32
from dali_pipes.graph.programs.steps import Code

_IMAGE, _PARTNER, _STEPS, _NOISE = range(4)


@compiled
def _changed_levels(image: np.ndarray, code: int, number: np.float32) -> np.ndarray:
    """The steps that treat each value by itself."""
    if code == Code.BRIGHTNESS:
        return colours.enhance(image, f32(0), number)
    if code == Code.POSTERIZE:
        return colours.posterize(image, number)
    if code == Code.SOLARIZE:
        return colours.solarize(image, number)
    if code == Code.SOLARIZE_ADD:
        return colours.solarize_add(image, number)
    return image


@compiled
def _changed_colours(image: np.ndarray, code: int, number: np.float32) -> np.ndarray:
    """The steps that mix a pixel's channels."""
    if image.shape[2] == 1:
        return image
    if code == Code.SATURATION:
        return colours.saturate(image, number)
    if code == Code.GRAY:
        return colours.saturate(image, f32(0))
    if code == Code.HUE:
        return colours.turn_hue(image, number)
    return colours.permute_channels(image, int(number))


@compiled
def _changed_by_histogram(image: np.ndarray, code: int, number: np.float32) -> np.ndarray:
    if code == Code.CONTRAST:
        return colours.enhance(image, colours.mean_gray(image), number)
    if code == Code.AUTOCONTRAST:
        return colours.autocontrast(image)
    return colours.equalize(image)


@compiled
def _filtered(image: np.ndarray, code: int, numbers: np.ndarray) -> np.ndarray:
    if code == Code.FLIP:
        return filters.flip(image, numbers[0] != 0, numbers[1] != 0)
    if code == Code.SHARPNESS:
        return filters.sharpen(image, numbers[0])
    if code == Code.BLUR_ACROSS:
        return filters.blur_across(image, numbers[0] != 0, numbers[2 : 3 + int(numbers[1])])
    if code == Code.BLUR_DOWN:
        return filters.blur_down(image, numbers[0] != 0, numbers[2 : 3 + int(numbers[1])])
    return filters.warp(image, code, numbers)


@compiled
def _with_noise(image: np.ndarray, noise: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    result, values, out = colours.blank_like(image)
    noisy = np.empty(len(values), np.float32)
    filters.scale_values(noisy, f32(1), values)
    floats.add_noise(floats.as_image(noisy, image.shape, False), noise, numbers, False)
    filters.round_values(out, noisy)
    return result


@compiled
def _add_weighted(sums: np.ndarray, weight: np.float32, values: np.ndarray) -> None:
    for i in range(len(sums)):
        sums[i] += weight * f32(values[i])


@compiled
def _run_on_levels(
    image: np.ndarray, partner: np.ndarray, steps: np.ndarray, noise: np.ndarray
) -> np.ndarray:
    """The input stays as it is, since DALI may give it to other operators too."""
    original, blend = image, np.empty(0, np.float32)
    for step in steps:
        code, numbers = int(step[0]), step[1:]
        if code == Code.BEGIN_BLEND:
            original, blend = image, np.empty(image.size, np.float32)
            filters.scale_values(blend, numbers[0], image.ravel())
        elif code == Code.END_CHAIN:
            _add_weighted(blend, numbers[0], image.ravel())
            image = original
        elif code == Code.END_BLEND:
            image = np.empty(image.shape, np.uint8)
            filters.round_values(image.ravel()[: len(blend)], blend)
        elif code == Code.NOISE_ON_LEVELS:
            image = _with_noise(image, noise, numbers)
        elif code == Code.CUTMIX:
            image = image.copy()
            floats.cutmix(image, colours.with_channels(partner, image.shape[2]), numbers)
        elif Code.FLIP.value <= code <= Code.BLUR_DOWN.value:
            image = _filtered(image, code, numbers)
        elif Code.SATURATION.value <= code <= Code.PERMUTE_CHANNELS.value:
            image = _changed_colours(image, code, numbers[0])
        elif code >= Code.CONTRAST.value:
            image = _changed_by_histogram(image, code, numbers[0])
        else:
            image = _changed_levels(image, code, numbers[0])
    return image


@compiled
def _run_on_floats(
    values: np.ndarray,
    partners_values: np.ndarray,
    shape: tuple[int, int, int],
    planar: bool,
    steps: np.ndarray,
    noise: np.ndarray,
) -> None:
    """In place, on the flat output."""
    image = floats.as_image(values, shape, planar)
    for step in steps:
        code, numbers = int(step[0]), step[1:]
        if code == Code.NORMALIZE:
            floats.normalize(image, numbers)
        elif code == Code.NOISE_ON_FLOATS:
            floats.add_noise(image, noise, numbers, numbers[4] != 0)
        elif code == Code.ERASE:
            floats.erase(image, numbers)
        elif code == Code.ERASE_WITH_NOISE:
            floats.erase_with_noise(image, noise, numbers)
        elif code == Code.MIXUP:
            floats.mixup(values, partners_values, numbers[0])
        elif code == Code.CUTMIX:
            floats.cutmix(image, floats.as_image(partners_values, shape, planar), numbers)
        elif code == Code.FLIP:
            floats.flip(image, numbers[0] != 0, numbers[1] != 0)


def run(
    outputs: Addresses,
    output_shapes: Addresses,
    _output_ranks: Addresses,
    _output_count: int,
    inputs: Addresses,
    shapes: Addresses,
    _ranks: Addresses,
    _count: int,
) -> None:
    rows, step_size = carray(at_address(shapes[_STEPS]), 2, np.int64)
    table = carray(at_address(inputs[_STEPS]), (rows, step_size), np.float32)
    header, steps = table[0], table[1:]
    takes_floats, planar = header[0] != 0, header[1] != 0
    most_channels, steps_on_levels = int(header[2]), int(header[3])
    noise = carray(at_address(inputs[_NOISE]), length_of(shapes, _NOISE), np.float32)
    first, second, third = shape_of(output_shapes, 0)
    shape = (second, third, first) if planar else (first, second, third)
    size = first * second * third
    channels = shape[2] if takes_floats else shape_of(shapes, _IMAGE)[2]
    partner_fits = shape_of(shapes, _PARTNER) == shape_of(shapes, _IMAGE)
    if size == 0 or channels not in (1, 3) or not partner_fits:
        gives_floats = takes_floats or steps_on_levels < len(steps)
        clear_output(outputs, output_shapes, 4 if gives_floats else 1)
        return

    if takes_floats:
        out = carray(at_address(outputs[0]), size, np.float32)
        copy_values(out, carray(at_address(inputs[_IMAGE]), size, np.float32))
        partners_values = carray(at_address(inputs[_PARTNER]), size, np.float32)
        _run_on_floats(out, partners_values, shape, planar, steps, noise)
        return
    image = carray(at_address(inputs[_IMAGE]), shape_of(shapes, _IMAGE), np.uint8)
    partners_image = carray(at_address(inputs[_PARTNER]), image.shape, np.uint8)
    image = colours.with_channels(image, most_channels)
    image = _run_on_levels(image, partners_image, steps[:steps_on_levels], noise)
    image = colours.with_channels(image, shape[2])
    if steps_on_levels == len(steps):
        floats.write_levels(carray(at_address(outputs[0]), size, np.uint8), image, planar)
        return
    out = carray(at_address(outputs[0]), size, np.float32)
    floats.write_normalized(out, image, planar, steps[steps_on_levels, 1:])
    _run_on_floats(out, out, shape, planar, steps[steps_on_levels + 1 :], noise)


@functools.cache
def output_shape(channels: int, planar: bool) -> Callable[..., None]:
    """The set-up function for an output of the input's height and width."""

    def set_up(
        outputs: Addresses,
        _ranks: Addresses,
        _count: int,
        inputs: Addresses,
        _input_ranks: Addresses,
        _input_count: int,
        samples: int,
    ) -> None:
        for sample in range(samples):
            height, width, _ = shape_of(inputs, sample)
            shape = carray(at_address(outputs[sample]), 3, np.int64)
            if planar:
                shape[0], shape[1], shape[2] = channels, height, width
            else:
                shape[0], shape[1], shape[2] = height, width, channels

    return set_up
