"""The form of a pixel program, which the host writes and both devices read.

A step is a row of floats: a `Code`, and then its numbers. An image starts as whole levels from 0
to 255, and every step keeps it so until the first `NORMALIZE` turns it into floats.
"""

import functools
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Code(IntEnum):
    """What a step does, with the numbers that it takes. `kernel.cu` repeats this list.

    A colour is always three numbers. A box is top, left, height and width.
    """

    IDENTITY = 0
    BRIGHTNESS = 1  # factor
    SATURATION = 2  # factor
    HUE = 3  # turn, as a share of the colour circle
    GRAY = 4
    PERMUTE_CHANNELS = 5  # the new order, as three digits in base 3
    POSTERIZE = 6  # how many bits to keep
    SOLARIZE = 7  # the lowest level to invert
    SOLARIZE_ADD = 8  # what to add to levels below 128
    NOISE_ON_LEVELS = 9  # start in the noise, the image's channels, sigma, mean

    # AugMix keeps the original and a weighted sum. Each chain starts from the original again.
    BEGIN_BLEND = 10  # the original's weight
    END_CHAIN = 11  # the chain's weight
    END_BLEND = 12

    NORMALIZE = 13  # colour to subtract, colour to multiply by
    NOISE_ON_FLOATS = 14  # as NOISE_ON_LEVELS, and whether to clip to [0, 1]
    ERASE = 15  # box, colour
    ERASE_WITH_NOISE = 16  # box, start in the noise, the image's channels

    # From here on, a pixel depends on other pixels.
    FLIP = 17  # whether upside down, whether left to right
    SHARPNESS = 18  # factor
    WARP_NEAREST = 19  # the 2×3 matrix from output to input, colour of the fill
    WARP_BILINEAR = 20  # likewise
    WARP_BICUBIC = 21  # likewise
    BLUR_ACROSS = 22  # whether borders mirror or repeat, reach, weights from the centre outwards
    BLUR_DOWN = 23  # likewise
    MIXUP = 24  # the share of itself that the image keeps
    CUTMIX = 25  # box to take from the partner

    # From here on, a pixel depends on the whole image's histogram.
    CONTRAST = 26  # factor
    AUTOCONTRAST = 27
    EQUALIZE = 28


FIRST_WITH_NEIGHBOURS = Code.FLIP
FIRST_WITH_HISTOGRAM = Code.CONTRAST
#: The least length of a step's row. Only blurs make it longer.
STEP_SIZE = 10
#: `ops.NOISE_STARTS`. It is repeated, so that the kernel can be run where only torch is installed.
_NOISE_STARTS = 1 << 20


class Programs(NamedTuple):
    """One program for each sample of a batch. All have the same length, padded with identities."""

    #: Float32, of samples × steps × (code and numbers).
    table: np.ndarray
    #: How many steps come before the first `NORMALIZE`.
    steps_on_levels: int
    #: The steps that may be a `MIXUP` or a `CUTMIX` in some batch.
    mixing_steps: tuple[int, ...] = ()
    #: A sample is mixed with the one that stands this many places before it.
    partner_offset: int = 1
    has_noise: bool = False

    @property
    def codes(self) -> np.ndarray:
        return self.table[..., 0]


def step_rows(samples: int, codes: ArrayLike, *numbers: ArrayLike) -> np.ndarray:
    """One step of all samples. Each argument is a number, a column, or rows of several columns."""
    blocks = [np.asarray(part) for part in (codes, *numbers)]
    blocks = [block if block.ndim == 2 else block.reshape(-1, 1) for block in blocks]
    rows = np.empty((samples, sum(block.shape[1] for block in blocks)), np.float32)
    start = 0
    for block in blocks:
        rows[:, start : start + block.shape[1]] = block
        start += block.shape[1]
    return rows


def table_of(samples: int, steps: Sequence[np.ndarray]) -> np.ndarray:
    """`Programs.table` from each step's rows."""
    size = max([STEP_SIZE, *(rows.shape[1] for rows in steps)])
    table = np.zeros((samples, len(steps), size), np.float32)
    for number, rows in enumerate(steps):
        table[:, number, : rows.shape[1]] = rows
    return table


def noise_length(values: int) -> int:
    """How much of the noise an image of so many values can read, rounded up to be shared."""
    return (values // _NOISE_STARTS + 2) * _NOISE_STARTS


@functools.lru_cache(maxsize=4)
def noise(length: int) -> np.ndarray:
    """One fixed sequence of normal noise, since the host could not draw it fast enough.

    A longer sequence starts with the same numbers.
    """
    return np.random.RandomState(0).standard_normal(length).astype(np.float32)
