"""Transforms that give some images one of Pillow's adjustments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dali_pipes.ir import ImageSpec, ops
from dali_pipes.sampling import BatchRng
from dali_pipes.transforms import arguments
from dali_pipes.transforms.base import Transform


@dataclass(frozen=True)
class RandomGrayscale(Transform):
    """Convert some images to gray, and keep their number of channels.

    Args:
        p: The probability for each sample.
    """

    p: float = 0.1

    def __post_init__(self) -> None:
        arguments.number(self, "p", 0, 1)

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        return [_sometimes("gray", 0, self.p)]


@dataclass(frozen=True)
class RandomSolarize(Transform):
    """Invert the bright values of some images.

    Args:
        threshold: The lowest level that is inverted. A float up to 1 is a share of white.
        p: The probability for each sample.
    """

    threshold: float
    p: float = 0.5

    def __post_init__(self) -> None:
        arguments.number(self, "threshold", 0, 256)
        arguments.number(self, "p", 0, 1)

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        return [_sometimes("solarize", arguments.levels([self.threshold])[0], self.p)]


@dataclass(frozen=True)
class RandomInvert(Transform):
    """Invert some images.

    Args:
        p: The probability for each sample.
    """

    p: float = 0.5

    def __post_init__(self) -> None:
        arguments.number(self, "p", 0, 1)

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        return [_sometimes("solarize", 0, self.p)]


@dataclass(frozen=True)
class RandomPosterize(Transform):
    """Keep only the highest bits of some images.

    Args:
        bits: How many, from 0 to 8.
        p: The probability for each sample.
    """

    bits: int
    p: float = 0.5

    def __post_init__(self) -> None:
        arguments.count(self, "bits", 0, 8)
        arguments.number(self, "p", 0, 1)

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        return [_sometimes("posterize", self.bits, self.p)]


@dataclass(frozen=True)
class RandomAdjustSharpness(Transform):
    """Sharpen or blur some images.

    Args:
        sharpness_factor: 0 blurs, 1 changes nothing, and more sharpens.
        p: The probability for each sample.
    """

    sharpness_factor: float
    p: float = 0.5

    def __post_init__(self) -> None:
        arguments.number(self, "sharpness_factor")
        arguments.number(self, "p", 0, 1)

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        return [_sometimes("sharpness", self.sharpness_factor, self.p)]


@dataclass(frozen=True)
class RandomAutocontrast(Transform):
    """Stretch each channel of some images over the whole range.

    Args:
        p: The probability for each sample.
    """

    p: float = 0.5

    def __post_init__(self) -> None:
        arguments.number(self, "p", 0, 1)

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        return [_sometimes("autocontrast", 0, self.p)]


@dataclass(frozen=True)
class RandomEqualize(Transform):
    """Equalize the histograms of some images.

    Args:
        p: The probability for each sample.
    """

    p: float = 0.5

    def __post_init__(self) -> None:
        arguments.number(self, "p", 0, 1)

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        return [_sometimes("equalize", 0, self.p)]


@dataclass(frozen=True)
class RandomChannelPermutation(Transform):
    """Shuffle the channels."""

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        def orders(random: BatchRng) -> np.ndarray:
            return random.uniform(shape=(3,)).argsort(1) @ [9, 3, 1]  # three digits in base 3

        return [_always("permute_channels", orders)]


@dataclass(frozen=True)
class JPEG(Transform):
    """Compress as JPEG and decode again.

    Args:
        quality: From 1 to 100, or its (min, max).
    """

    quality: int | Sequence[int]

    def __post_init__(self) -> None:
        self._set(quality=arguments.size(self, "quality"))
        arguments.interval(self, "quality", 1, 100)

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        low, high = arguments.size(self, "quality")
        return [_always("jpeg", lambda random: random.integers(low, high + 1))]


def _always(name: str, values: Callable[[BatchRng], np.ndarray]) -> ops.Adjust:
    def draw(random: BatchRng, sizes: np.ndarray) -> ops.Adjustments:
        return ops.Adjustments(np.full((len(sizes), 1), ops.CODES[name]), values(random)[:, None])

    return ops.Adjust(draw, [(name,)])


def _sometimes(name: str, value: float, p: float) -> ops.Adjust:
    """One adjustment with a fixed value, with probability `p`."""

    def draw(random: BatchRng, sizes: np.ndarray) -> ops.Adjustments:
        codes = random.chance(p, (1,)) * ops.CODES[name]
        return ops.Adjustments(codes, np.full(codes.shape, float(value)))

    return ops.Adjust(draw, [(name,)])
