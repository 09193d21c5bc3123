"""Cutting a batch's programs into launches of `kernel.cu`, and packing the argument of each.

Nothing here touches a GPU, so the tests hand the very same bytes to a build for the host.
"""

import ctypes
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from dali_pipes.graph.programs.steps import (
    FIRST_WITH_HISTOGRAM,
    FIRST_WITH_NEIGHBOURS,
    Code,
    Programs,
)

#: A block's threads, and the pixels of its tile. Eight pixels a thread spread the cost of a
#: block's table, and still leave a batch of 64 more blocks than an H100 holds.
THREADS, TILE_PIXELS = 256, 2048
_HISTOGRAM_BYTES = 3 * 256 * 4


class Images(ctypes.Structure):
    """The struct of this name in `kernel.cu`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("is_float", ctypes.c_int),
        ("channels", ctypes.c_int),
        ("pixel_stride", ctypes.c_int),
        ("channel_stride", ctypes.c_int),
    )


class Launch(ctypes.Structure):
    """The struct of this name in `kernel.cu`, which is the kernel's one argument."""

    _fields_ = (
        ("source", Images),
        ("target", Images),
        ("original", Images),
        ("blend", Images),
        ("programs", ctypes.c_void_p),
        ("noise", ctypes.c_void_p),
        ("source_histograms", ctypes.c_void_p),
        ("target_histograms", ctypes.c_void_p),
        ("samples", ctypes.c_int),
        ("height", ctypes.c_int),
        ("width", ctypes.c_int),
        ("tiles", ctypes.c_int),
        ("tile_pixels", ctypes.c_int),
        ("steps", ctypes.c_int),
        ("step_size", ctypes.c_int),
        ("first_step", ctypes.c_int),
        ("stop_step", ctypes.c_int),
        ("partner_offset", ctypes.c_int),
    )

    @property
    def blocks(self) -> int:
        return int(self.samples * self.tiles)


class ProgramForm(NamedTuple):
    """What the programs of one output take and give. It is the same for every batch."""

    #: How many channels the images have where they have the most, and at the end.
    most_channels: int
    output_channels: int
    gives_floats: bool
    channels_last: bool


class Memory(NamedTuple):
    """Addresses on the device. `allocate` gives that of so many new bytes, zeroed if asked."""

    images: int
    output: int
    programs: int
    noise: int
    allocate: Callable[[int, bool], int]


def launches_for(
    programs: Programs, shape: tuple[int, ...], form: ProgramForm, memory: Memory
) -> Iterator[Launch]:
    """The launches for contiguous uint8 images of this `N×H×W×C` shape, in their order."""
    samples, height, width, channels = shape
    pixels = height * width
    _, steps, step_size = programs.table.shape
    highest_codes = programs.codes.max(0)
    starts = np.flatnonzero(highest_codes >= FIRST_WITH_NEIGHBOURS).tolist()
    counted_steps = np.flatnonzero(highest_codes >= FIRST_WITH_HISTOGRAM).tolist()

    def scratch(is_float: bool) -> Images:
        size = samples * pixels * form.most_channels * (4 if is_float else 1)
        return _interleaved(memory.allocate(size, False), is_float, form.most_channels)

    launch = Launch(
        source=_interleaved(memory.images, False, channels),
        programs=memory.programs,
        noise=memory.noise,
        samples=samples,
        height=height,
        width=width,
        tiles=math.ceil(pixels / TILE_PIXELS),
        tile_pixels=TILE_PIXELS,
        steps=steps,
        step_size=step_size,
        partner_offset=programs.partner_offset,
    )
    if (programs.codes == Code.BEGIN_BLEND).any():
        launch.original, launch.blend = scratch(is_float=False), scratch(is_float=True)
    histograms = _histograms(counted_steps, samples, memory)
    # Launches take turns at two buffers of each type, since none may write what it reads.
    buffers: dict[tuple[int, bool], Images] = {}
    for number, (first, stop) in enumerate(itertools.pairwise([0, *starts, steps])):
        if stop == steps:
            launch.target = _output(memory.output, form, pixels)
        elif first < stop:
            is_float = stop > programs.steps_on_levels
            if (number % 2, is_float) not in buffers:
                buffers[number % 2, is_float] = scratch(is_float)
            launch.target = buffers[number % 2, is_float]
        elif stop not in histograms:  # the first step can read the images as they came
            continue
        launch.first_step, launch.stop_step = first, stop
        launch.source_histograms = histograms.get(first)
        launch.target_histograms = histograms.get(stop)
        yield Launch.from_buffer_copy(launch)
        if launch.target.data:
            launch.source = launch.target


def _histograms(counted_steps: list[int], samples: int, memory: Memory) -> dict[int, int]:
    """The address of the batch's histograms, for each step that needs them."""
    if not counted_steps:
        return {}
    size = samples * _HISTOGRAM_BYTES
    address = memory.allocate(len(counted_steps) * size, True)
    return {step: address + number * size for number, step in enumerate(counted_steps)}


def _interleaved(address: int, is_float: bool, channels: int) -> Images:
    return Images(address, is_float, channels, pixel_stride=channels, channel_stride=1)


def _output(address: int, form: ProgramForm, pixels: int) -> Images:
    if form.channels_last:
        return _interleaved(address, form.gives_floats, form.output_channels)
    channels = form.output_channels
    return Images(address, form.gives_floats, channels, pixel_stride=1, channel_stride=pixels)
