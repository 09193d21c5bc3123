"""Transforms of colours and sharpness."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from dali_pipes.ir import ImageSpec, ops
from dali_pipes.sampling import BatchRng
from dali_pipes.transforms import arguments
from dali_pipes.transforms.base import Transform

#: Each with the amount that changes nothing. Random numbers are drawn in this order.
_JITTERS = {"brightness": 1, "saturation": 1, "contrast": 1, "hue": 0}


@dataclass(frozen=True)
class ColorJitter(Transform):
    """Change brightness, contrast, saturation and hue by random amounts, in a random order.

    Args:
        brightness: The range of factors for the brightness, as (min, max) or as one number for 1
            plus or minus that much.
        contrast: The range of factors for the contrast, as (min, max) or as one number for 1 plus
            or minus that much.
        saturation: The range of factors for the saturation, as (min, max) or as one number for 1
            plus or minus that much.
        hue: The range of turns of the colour circle, within -0.5 to 0.5, as (min, max) or as one
            number for plus or minus that much.

    Examples:
        >>> T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8)
    """

    brightness: float | Sequence[float] | None = None
    contrast: float | Sequence[float] | None = None
    saturation: float | Sequence[float] | None = None
    hue: float | Sequence[float] | None = None

    def __post_init__(self) -> None:
        for name, neutral in _JITTERS.items():
            if getattr(self, name) is not None:
                low, high = (-0.5, 0.5) if name == "hue" else (0, math.inf)
                span = arguments.around(self, name, neutral, low, high)
                self._set(**{name: None if span == (neutral, neutral) else span})

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        """The steps hold every order, as `a b a c a b a` holds every order of three.

        Each adjustment stands between two copies of the steps before it. The cheap ones come
        first, so the most expensive one is in the graph only once.
        """
        idle = ops.COLOUR_ADJUSTMENTS if spec.channels == 1 else ()
        names = [name for name in _JITTERS if getattr(self, name) and name not in idle]
        steps: list[tuple[str, ...]] = []
        for name in names:
            steps = [*steps, (name,), *steps]
        return [ops.Adjust(partial(self._draw, names), steps)]

    def _draw(self, names: list[str], random: BatchRng, sizes: np.ndarray) -> ops.Adjustments:
        low, high = np.reshape([getattr(self, name) for name in names], (-1, 2)).T
        times = random.uniform(shape=(len(names),))  # sorted, they give a sample's order
        amounts = random.uniform(low, high, (len(names),))
        shape, rows = (len(sizes), 2 ** len(names) - 1), np.arange(len(sizes))
        codes, values = np.zeros(shape, np.int64), np.zeros(shape)
        for i, name in enumerate(names):
            # It takes the copy to the right of each more expensive adjustment that comes earlier.
            earlier = times[:, i + 1 :] < times[:, i : i + 1]
            step = 2**i - 1 + earlier @ 2 ** np.arange(i + 1, len(names))
            codes[rows, step], values[rows, step] = ops.CODES[name], amounts[:, i]
        return ops.Adjustments(codes, values)


@dataclass(frozen=True)
class Grayscale(Transform):
    """Convert to gray.

    Args:
        num_output_channels: 1, or 3 for three equal channels.
    """

    num_output_channels: int = 1

    def __post_init__(self) -> None:
        arguments.choice(self, "num_output_channels", (1, 3))

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        return [ops.Gray(self.num_output_channels)]


@dataclass(frozen=True)
class RGB(Transform):
    """Give gray images three channels."""

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        return [ops.Gray(3)] if spec.channels == 1 else []


@dataclass(frozen=True)
class GaussianBlur(Transform):
    """Blur with a Gaussian of random width.

    Args:
        kernel_size: One odd number, or (width, height).
        sigma: The standard deviation in pixels, or its (min, max).
    """

    kernel_size: int | Sequence[int]
    sigma: float | Sequence[float] = (0.1, 2.0)

    def __post_init__(self) -> None:
        self._set(kernel_size=arguments.size(self, "kernel_size"))
        if not all(side % 2 for side in arguments.size(self, "kernel_size")):
            raise arguments.refusal(self, "kernel_size", "odd numbers")
        sigmas = arguments.numbers(self.sigma)
        if len(sigmas) == 1:
            self._set(sigma=(sigmas[0], sigmas[0]))
        self._set(sigma=arguments.interval(self, "sigma", 1e-6))

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        return [ops.Blur(self._weights)]

    def _weights(self, random: BatchRng, sizes: np.ndarray) -> list[np.ndarray]:
        low, high = arguments.numbers(self.sigma)
        sigma = random.uniform(low, high, (1,))
        weights = []
        for side in arguments.size(self, "kernel_size"):
            reach = min(side // 2, math.ceil(4 * high))  # further out, the weights are below 1e-4
            bell = np.exp(-0.5 * (np.arange(-reach, reach + 1) / sigma) ** 2)
            weights.append(bell / bell.sum(1, keepdims=True))
        return weights


@dataclass(frozen=True)
class GaussianNoise(Transform):
    """Add normal noise to every value.

    Args:
        mean: The noise's mean, as a share of white.
        sigma: Its standard deviation, likewise.
        clip: Hold the result between black and white. Without that, the images become floats.
    """

    mean: float = 0.0
    sigma: float = 0.1
    clip: bool = True

    def __post_init__(self) -> None:
        arguments.number(self, "mean", -math.inf)
        arguments.number(self, "sigma")

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        floats = [] if self.clip or spec.is_float else [ops.Normalize()]
        noise = ops.Noise(self._starts, float(self.mean), float(self.sigma), bool(self.clip))
        return [*floats, noise]

    def _starts(self, random: BatchRng, sizes: np.ndarray) -> np.ndarray:
        return random.integers(0, ops.NOISE_STARTS)
