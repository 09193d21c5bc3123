"""Transforms that make several windows of one image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dali_pipes.errors import OptionError
from dali_pipes.fields import Size
from dali_pipes.ir import ImageSpec, ops
from dali_pipes.sampling import BatchRng, Tiling
from dali_pipes.transforms import arguments
from dali_pipes.transforms.arguments import Fill
from dali_pipes.transforms.base import Transform
from dali_pipes.transforms.containers import Views
from dali_pipes.transforms.detection import (
    PadToBatch,
    RandomResize,
    RandomShortestSize,
    ScaleJitter,
)
from dali_pipes.transforms.geometry import (
    CenterCrop,
    RandomHorizontalFlip,
    RandomVerticalFlip,
    Resize,
)

_RANDOM_RESIZES = (Resize, RandomResize, RandomShortestSize, ScaleJitter)


@dataclass(frozen=True)
class Tiles(Transform):
    """Cover each image with overlapping windows, each of which is a sample.

    Only `Resize` may come before it, or with `random` any transform that only resizes.

    The targets `index` and `geometry` tell where a tile is from. An image that is smaller than a
    tile is padded, and the target `size` tells how much of it is image.

    Args:
        size: A tile's (height, width), or one number for a square.
        overlap: The least number of pixels that neighbours share, or (down, across).
        fill: The colour of new area: one level from 0 to 255, or one for each channel. Floats that
            all lie in [0, 1] are shares of white. After `Normalize` it is in normalized units.
        random: Place the windows anew in each epoch, for training. Each image has as many.

    Examples:
        >>> dp.Loader(store, 8, transforms=[T.Tiles(512, 64)], target=("index", "geometry"))
    """

    size: int | Sequence[int]
    overlap: int | Sequence[int] = 0
    fill: Fill = 0
    random: bool = False

    def __post_init__(self) -> None:
        overlap = arguments.whole_numbers(self, "overlap", (1, 2), 0)
        self._set(
            size=arguments.size(self), overlap=(overlap[0], overlap[-1]), fill=arguments.fill(self)
        )
        if min(np.subtract(self.size, self.overlap)) < 1:
            raise arguments.refusal(self, "overlap", "less than the size")

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        size = arguments.size(self)
        fits = min(np.subtract(spec.smallest, size)) >= 0

        def window(corners: Any, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return corners, np.minimum(sizes, size)

        def random_window(random: BatchRng, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return window(random.integers(0, np.maximum(sizes - size, 0) + 1, (2,)), sizes)

        crop = ops.Crop(window, size if fits else None, draws_from="tiles")
        if self.random:
            crop = ops.Crop(random_window, crop.size)
        return [crop] if fits else [crop, *PadToBatch(size=size, fill=self.fill).to_ops(spec)]


def tiling_of(recipe: Sequence[Transform]) -> Sequence[Transform]:
    """The start of a recipe up to its `Tiles`, which decides the samples. Empty without any."""
    stop = next((i + 1 for i, step in enumerate(recipe) if isinstance(step, Tiles)), 0)
    return list(recipe[:stop])


def tiles_over(tiling: Sequence[Transform], sizes: np.ndarray) -> Tiling:
    """The tiles that such a start makes of images with these sizes."""
    *resizes, tiles = tiling
    assert isinstance(tiles, Tiles)
    for resize in resizes:
        is_allowed = isinstance(resize, _RANDOM_RESIZES if tiles.random else Resize)
        if not is_allowed:
            raise OptionError(
                f"{type(resize).__name__} cannot come before Tiles. Only Resize can, or with "
                "random=True also RandomResize, RandomShortestSize and ScaleJitter."
            )
        # Where the size is random, one draw for each image decides how many tiles it has.
        (op,) = resize.to_ops(ImageSpec(3, None, (1, 1)))
        assert isinstance(op, ops.Resize)
        drawn = op.draw(BatchRng.at(0, 0, np.arange(len(sizes))), sizes.astype(np.int64))
        sizes = np.broadcast_to(drawn, sizes.shape)
    down, across = np.subtract(tiles.size, tiles.overlap).tolist()
    return Tiling(sizes, arguments.size(tiles), (down, across), tiles.random, bool(resizes))


@dataclass(frozen=True)
class _CornerCrop(Transform):
    size: Size
    #: Whether it lies at the bottom, and at the right.
    corner: tuple[bool, bool]

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        return [
            ops.Crop(lambda _, sizes: ((sizes - self.size) * self.corner, self.size), self.size)
        ]


@dataclass(frozen=True)
class _EndCrop(Transform):
    size: Size
    #: Whether it lies at the far end of the side with more room.
    far: bool

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        def window(random: BatchRng, sizes: np.ndarray) -> tuple[np.ndarray, Size]:
            room = sizes - self.size
            along = np.arange(2) == room.argmax(1)[:, None]
            return np.where(along, room * self.far, np.rint(room / 2).astype(int)), self.size

        return [ops.Crop(window, self.size)]


@dataclass(frozen=True, init=False)
class ThreeCrop(Views):
    """Give three `Views` along the longer side: its start, its middle and its end.

    Video models are usually evaluated so. Each clip is decoded once for all three.

    Args:
        size: Each crop's (height, width), or one number for a square.
    """

    size: int | Sequence[int]

    def __init__(self, size: int | Sequence[int]) -> None:
        self._set(size=size)
        sides = arguments.size(self)
        super().__init__([_EndCrop(sides, False)], [CenterCrop(sides)], [_EndCrop(sides, True)])


@dataclass(frozen=True, init=False)
class FiveCrop(Views):
    """Give five `Views`: top left, top right, bottom left, bottom right and the middle.

    Args:
        size: Each crop's (height, width), or one number for a square.
    """

    size: int | Sequence[int]

    def __init__(self, size: int | Sequence[int]) -> None:
        self._set(size=size)
        sides = arguments.size(self)
        corners = [
            [_CornerCrop(sides, (low, right))] for low in (False, True) for right in (False, True)
        ]
        super().__init__(*corners, [CenterCrop(sides)])


@dataclass(frozen=True, init=False)
class TenCrop(FiveCrop):
    """Give ten `Views`: those of `FiveCrop`, and then those of the flipped image.

    Args:
        size: Each crop's (height, width), or one number for a square.
        vertical_flip: Flip upside down, rather than left to right.
    """

    vertical_flip: bool

    def __init__(self, size: int | Sequence[int], vertical_flip: bool = False) -> None:
        super().__init__(size)
        flip = RandomVerticalFlip(1) if vertical_flip else RandomHorizontalFlip(1)
        self._set(
            vertical_flip=vertical_flip,
            views=(*self.views, *([flip, *view] for view in self.views)),
        )
