"""Rotations, other affine maps, perspective and elastic distortion."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dali_pipes.ir import ImageSpec, ops
from dali_pipes.ir.matrices import around, projections, shears, shifts, turns
from dali_pipes.sampling import BatchRng
from dali_pipes.transforms import arguments
from dali_pipes.transforms.arguments import Fill, Interpolation
from dali_pipes.transforms.base import Transform

FILTERS = ("nearest", "bilinear", "bicubic")
#: The side of the smooth noise from which `ElasticTransform` takes its displacements.
_FIELD_SIDE = 1024


class _Warp(Transform):
    """A transform that moves each image by one matrix."""

    interpolation: Interpolation
    fill: Fill
    center: Sequence[float] | None = None

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        fill, keeps_size = arguments.fill_for(self, spec), not getattr(self, "expand", False)
        return [ops.Warp(self._matrices, arguments.one_filter(self), fill, keeps_size)]

    def _matrices(self, random: BatchRng, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The matrices and the new sizes."""
        raise NotImplementedError

    def _check(self) -> None:
        self._set(interpolation=arguments.one_filter(self, FILTERS), fill=arguments.fill(self))
        if self.center is not None:
            centre = arguments.numbers(self.center)
            if len(centre) != 2:
                raise arguments.refusal(self, "center", "(x, y)")
            self._set(center=centre)

    def _centres(self, sizes: np.ndarray) -> np.ndarray:
        return sizes[:, ::-1] / 2 if self.center is None else np.array([self.center], float)


@dataclass(frozen=True)
class RandomRotation(_Warp):
    """Turn anticlockwise by a random angle.

    Args:
        degrees: The range of angles, as (min, max) or as one number for plus or minus that much.
        interpolation: `"nearest"`, `"bilinear"` or `"bicubic"`, or the constant of torchvision or
            Pillow.
        expand: Grow the output so that it holds the whole image.
        center: The (x, y) to turn around. By default the middle.
        fill: The colour of new area: one level from 0 to 255, or one for each channel. Floats that
            all lie in [0, 1] are shares of white. After `Normalize` it is in normalized units.
    """

    degrees: float | Sequence[float]
    interpolation: Interpolation = "nearest"
    expand: bool = False
    center: Sequence[float] | None = None
    fill: Fill = 0

    def __post_init__(self) -> None:
        self._check()
        self._set(degrees=arguments.around(self, "degrees", 0))

    def _matrices(self, random: BatchRng, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        degrees = random.uniform(*arguments.around(self, "degrees", 0))
        matrices = around(self._centres(sizes), turns(degrees))
        if not self.expand:
            return matrices, sizes
        extents = sizes[:, ::-1]
        corners = extents[:, :, None] * np.array([[0, 1, 1, 0], [0, 0, 1, 1]])
        moved = matrices[:, :2, :2] @ corners + matrices[:, :2, 2:]
        grown = (np.ceil(moved.max(2)) - np.floor(moved.min(2))).astype(np.int64)
        if self.center is None:  # Pillow transposes for quarter turns
            grown = np.where((degrees % 180 == 90)[:, None], sizes, grown)
        return matrices @ shifts((extents - grown) / 2), grown[:, ::-1]


@dataclass(frozen=True)
class RandomAffine(_Warp):
    """Turn clockwise, shift, scale and shear, all at random.

    Args:
        degrees: The range of angles, as (min, max) or as one number for plus or minus that much.
        translate: The largest (horizontal, vertical) shift, as shares of the image's size.
        scale: The range of scale factors.
        shear: The range of the horizontal shear in degrees, as for `degrees`. Four numbers also
            give the range of the vertical one.
        interpolation: `"nearest"`, `"bilinear"` or `"bicubic"`, or the constant of torchvision or
            Pillow.
        fill: The colour of new area: one level from 0 to 255, or one for each channel. Floats that
            all lie in [0, 1] are shares of white. After `Normalize` it is in normalized units.
        center: The (x, y) to turn around. By default the middle.
    """

    degrees: float | Sequence[float]
    translate: Sequence[float] | None = None
    scale: Sequence[float] | None = None
    shear: float | Sequence[float] | None = None
    interpolation: Interpolation = "nearest"
    fill: Fill = 0
    center: Sequence[float] | None = None

    def __post_init__(self) -> None:
        self._check()
        self._set(degrees=arguments.around(self, "degrees", 0))
        if self.translate is not None:
            shares = arguments.numbers(self.translate)
            if len(shares) != 2 or not 0 <= min(shares) <= max(shares) <= 1:
                raise arguments.refusal(self, "translate", "two numbers from 0 to 1")
            self._set(translate=shares)
        if self.scale is not None:
            self._set(scale=arguments.interval(self, "scale", 1e-6, math.inf))
        if self.shear is not None:
            shear = arguments.numbers(self.shear)
            if len(shear) != 4:  # only the horizontal one is given
                shear = (*arguments.around(self, "shear", 0), 0, 0)
            self._set(shear=shear)

    def _matrices(self, random: BatchRng, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        degrees = random.uniform(*arguments.around(self, "degrees", 0))
        reach = sizes[:, ::-1] * np.array(self.translate or (0, 0))
        offsets = np.rint(random.uniform(-reach, reach, (2,)))
        low, high = self.scale or (1, 1)
        scales = random.uniform(low, high)
        limits = np.radians(np.array(self.shear or (0, 0, 0, 0)))
        slopes = np.tan(random.uniform(limits[::2], limits[1::2], (2,)))
        linear = shears(slopes[:, 0], 0) @ shears(slopes[:, 1], 1) @ turns(-degrees)
        linear[:, :2] /= scales[:, None, None]
        return around(self._centres(sizes), linear) @ shifts(-offsets), sizes


@dataclass(frozen=True)
class RandomPerspective(_Warp):
    """Move each corner inwards by a random amount.

    Args:
        distortion_scale: The most that a corner moves, as a share of half the image's size.
        p: The probability for each sample.
        interpolation: `"nearest"`, `"bilinear"` or `"bicubic"`, or the constant of torchvision or
            Pillow.
        fill: The colour of new area: one level from 0 to 255, or one for each channel. Floats that
            all lie in [0, 1] are shares of white. After `Normalize` it is in normalized units.
    """

    distortion_scale: float = 0.5
    p: float = 0.5
    interpolation: Interpolation = "bilinear"
    fill: Fill = 0

    def __post_init__(self) -> None:
        self._check()
        arguments.number(self, "distortion_scale", 0, 1)
        arguments.number(self, "p", 0, 1)

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        fill = arguments.fill_for(self, spec)
        return [ops.Warp(self._matrices, arguments.one_filter(self), fill, is_affine=False)]

    def _matrices(self, random: BatchRng, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sides, far = sizes[:, None, ::-1], np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
        reach = (self.distortion_scale * (sides // 2)).astype(np.int64)
        starts = far * (sides - 1)
        ends = starts + (1 - 2 * far) * random.integers(0, reach + 1, (4, 2))
        # Corners that form no convex shape would put the horizon inside the image.
        edges = np.roll(ends, -1, 1) - ends
        following = np.roll(edges, -1, 1)
        convex = (edges[..., 0] * following[..., 1] > edges[..., 1] * following[..., 0]).all(1)
        chosen, matrices = random.chance(self.p) & convex, shifts(np.zeros(sizes.shape))
        matrices[chosen] = np.linalg.inv(projections(starts[chosen], ends[chosen]))
        return matrices, sizes


@dataclass(frozen=True)
class ElasticTransform(Transform):
    """Displace the pixels by a smooth random field. On a GPU it needs the extra `elastic`.

    Args:
        alpha: The strength, or (across, down).
        sigma: The smoothness in pixels, up to 1,024, or (across, down).
        interpolation: `"bilinear"` or `"nearest"`, or the constant of torchvision or Pillow.
        fill: The colour of new area: one level from 0 to 255, or one for each channel. Floats that
            all lie in [0, 1] are shares of white. After `Normalize` it is in normalized units.
    """

    alpha: float | Sequence[float] = 50.0
    sigma: float | Sequence[float] = 5.0
    interpolation: Interpolation = "bilinear"
    fill: Fill = 0

    def __post_init__(self) -> None:
        for name in ("alpha", "sigma"):
            values = arguments.numbers(getattr(self, name))
            if len(values) not in (1, 2) or min(values) < 0:
                raise arguments.refusal(self, name, "one or two numbers, none negative")
            self._set(**{name: (values[0], values[-1])})
        if max(arguments.numbers(self.sigma)) > _FIELD_SIDE:
            raise arguments.refusal(self, "sigma", f"at most {_FIELD_SIDE:,} pixels")
        interpolation = arguments.one_filter(self, ("nearest", "bilinear"))
        self._set(interpolation=interpolation, fill=arguments.fill(self))

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        fill = arguments.fill_for(self, spec)
        return [ops.Displace(self._windows, self._field, arguments.one_filter(self), fill)]

    def _field(self) -> np.ndarray:
        return _smooth_noise(self.sigma)

    def _windows(self, random: BatchRng, sizes: np.ndarray) -> ops.Windows:
        """Windows of one large field, since smoothing noise anew would cost more than decoding."""
        corners = random.integers(0, _FIELD_SIDE, (2, 2))
        signs = random.chance(0.5, (2,)) - 0.5
        return ops.Windows(corners, signs * np.array(self.alpha))


@functools.lru_cache(maxsize=4)
def _smooth_noise(sigma: tuple[float, float]) -> np.ndarray:
    """Through the spectrum, which takes as long for any `sigma`."""
    from scipy.ndimage import gaussian_filter

    noise = np.random.RandomState(0).uniform(-1, 1, (_FIELD_SIDE, _FIELD_SIDE)).astype(np.float32)
    impulse = np.eye(1, _FIELD_SIDE)[0]
    across, down = (gaussian_filter(impulse, side, mode="wrap") for side in sigma)
    spectrum = np.fft.rfft2(noise) * np.outer(np.fft.fft(down), np.fft.rfft(across))
    return np.fft.irfft2(spectrum).astype(np.float32)
