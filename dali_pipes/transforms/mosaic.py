"""The mosaic and the letterbox of YOLO's recipes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dali_pipes.errors import OptionError
from dali_pipes.ir import ImageSpec, ops
from dali_pipes.sampling import BatchRng
from dali_pipes.transforms import arguments
from dali_pipes.transforms.arguments import Fill, Interpolation
from dali_pipes.transforms.base import Transform


@dataclass(frozen=True)
class Mosaic(Transform):
    """Put the image and three others around a random point, with all their objects and masks.

    The others are drawn from the whole epoch by the sample's position, and pass through the
    transforms before this one with draws of their own.

    Args:
        size: The output's (height, width), or one number for a square.
        image_size: Each image is resized to fit into this. By default it is half of `size`.
        center: The range of the point where the four meet, as shares of `size`.
        fill: The colour of new area: one level from 0 to 255, or one for each channel. Floats that
            all lie in [0, 1] are shares of white. After `Normalize` it is in normalized units.
        interpolation: `"bilinear"`, `"bicubic"`, `"lanczos"` or `"nearest"`, or the constant of
            torchvision or Pillow. A tuple gives each sample one of its filters at random.
        antialias: Smooth when shrinking, as Pillow always does.

    Examples:
        >>> affine = T.RandomAffine(0, (0.05, 0.05), (0.5, 1.5), None, "bilinear", 114)
        >>> yolo = [T.Mosaic(1280), affine, T.CenterCrop(640)]
    """

    size: int | Sequence[int]
    image_size: int | Sequence[int] | None = None
    center: tuple[float, float] = (0.25, 0.75)
    fill: Fill = 114
    interpolation: Interpolation = "bilinear"
    antialias: bool = True

    def __post_init__(self) -> None:
        arguments.whole_numbers(self, "size", (1, 2), 2)
        height, width = arguments.size(self)
        if self.image_size is None:
            self._set(image_size=(height // 2, width // 2))
        self._set(
            size=(height, width),
            image_size=arguments.size(self, "image_size"),
            center=arguments.interval(self, "center", 0, 1),
            fill=arguments.fill(self),
            interpolation=arguments.filters(self),
        )

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        resize = ops.Resize(self._sizes, arguments.filters(self), bool(self.antialias))
        return [ops.Mosaic(self._centres, resize, arguments.size(self), _fill(self, spec))]

    def _sizes(self, random: BatchRng, sizes: np.ndarray) -> np.ndarray:
        return _fitted(sizes, np.array(self.image_size))

    def _centres(self, random: BatchRng) -> np.ndarray:
        size = np.array(self.size)
        return np.asarray(
            (random.uniform(*self.center, (2,)) * size).astype(np.int64).clip(1, size - 1)
        )


@dataclass(frozen=True)
class LetterBox(Transform):
    """Resize the image to fit into a size, and pad it equally on both sides.

    Args:
        size: The output's (height, width), or one number for a square.
        fill: The colour of new area: one level from 0 to 255, or one for each channel. Floats that
            all lie in [0, 1] are shares of white. After `Normalize` it is in normalized units.
        interpolation: `"bilinear"`, `"bicubic"`, `"lanczos"` or `"nearest"`, or the constant of
            torchvision or Pillow. A tuple gives each sample one of its filters at random.
        antialias: Smooth when shrinking, as Pillow always does. OpenCV does not.
    """

    size: int | Sequence[int]
    fill: Fill = 114
    interpolation: Interpolation = "bilinear"
    antialias: bool = True

    def __post_init__(self) -> None:
        filters = arguments.filters(self)
        self._set(size=arguments.size(self), fill=arguments.fill(self), interpolation=filters)

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        size, filters = arguments.size(self), arguments.filters(self)

        def margins(random: BatchRng, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            lack = size - sizes
            return lack // 2, lack - lack // 2

        return [
            ops.Resize(lambda _, sizes: _fitted(sizes, np.array(size)), filters, self.antialias),
            ops.Pad(margins, _fill(self, spec), "constant", size),
        ]


def _fitted(sizes: np.ndarray, room: np.ndarray) -> np.ndarray:
    """The largest sizes of the same shapes that fit."""
    factors = (room / sizes).min(1, keepdims=True)
    return np.asarray(np.rint(sizes * factors).astype(np.int64).clip(1))


def _fill(transform: Mosaic | LetterBox, spec: ImageSpec) -> Sequence[float]:
    if spec.normalized and not spec.dense and transform.fill == (114,):
        name = type(transform).__name__
        raise OptionError(f"Put {name} before Normalize, or give its fill in normalized units.")
    return arguments.fill_for(transform, spec)
