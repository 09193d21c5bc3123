"""Resizing, cropping, padding, flipping and transposing, with torchvision's rounding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dali_pipes.draws import Draws
from dali_pipes.transforms import arguments
from dali_pipes.transforms.base import (
    Cropping,
    Flipping,
    Form,
    Geometry,
    Move,
    Padding,
    Resizing,
    Size,
    Transform,
)

ATTEMPTS = 10
_PADDING_MODES = ("constant", "edge", "reflect", "symmetric")


@dataclass(frozen=True)
class Resize(Geometry):
    """Resize to `(height, width)`, or so that the shorter side is `size`.

    `max_size` caps the longer side, and with `size=None` it is the longer side.
    """

    size: int | Sequence[int] | None
    interpolation: Any = "bilinear"
    max_size: int | None = None
    antialias: bool | None = True

    def __post_init__(self) -> None:
        self._set(interpolation=arguments.filters(self))
        if self.size is not None or self.max_size is None:
            sides = arguments.whole_numbers(self, "size", (1, 2), 1)
            self._set(size=sides[0] if len(sides) == 1 else tuple(sides))
        if self.max_size is not None:
            if isinstance(self.size, Sequence):
                raise self._refuse("max_size", "None where size is (height, width)")
            arguments.whole_numbers(self, "max_size", (1,), (self.size or 0) + 1)

    def _moves(self, form: Form) -> Sequence[Move]:
        if isinstance(self.size, Sequence):
            return [_resize_to(arguments.size(self), self.interpolation, self.antialias)]
        least = self.size if self.size and self.max_size is None else 1
        known = None
        if form.size:
            height, width = self._sizes(None, np.array([form.size]))[0].tolist()
            known = (height, width)
        antialias = self.antialias is not False
        return [Resizing(self._sizes, self.interpolation, antialias, known, (least, least))]

    def _sizes(self, random: Draws | None, sizes: np.ndarray) -> np.ndarray:
        short, long = sizes.min(1, keepdims=True), sizes.max(1, keepdims=True)
        if self.size is None:
            return np.maximum(sizes * self.max_size // long, 1)
        new: np.ndarray = sizes * self.size // short
        if self.max_size is not None:
            long = new.max(1, keepdims=True)
            new = np.where(long > self.max_size, new * self.max_size // long, new)
        return np.maximum(new, 1)


@dataclass(frozen=True)
class CenterCrop(Geometry):
    """Cut out the middle. An image that is too small is first padded with zeros."""

    size: int | Sequence[int]

    def __post_init__(self) -> None:
        self._set(size=arguments.size(self))

    def _moves(self, form: Form) -> Sequence[Move]:
        return centred(arguments.size(self), form, [0.0] * form.channels, "constant")


@dataclass(frozen=True)
class Pad(Geometry):
    """Pad all sides, or (left and right, top and bottom), or (left, top, right, bottom).

    A negative amount crops.
    """

    padding: int | Sequence[int]
    fill: Any = 0
    padding_mode: str = "constant"

    def __post_init__(self) -> None:
        amounts = arguments.whole_numbers(self, "padding", (1, 2, 4), -math.inf)
        self._set(padding=tuple(amounts), fill=arguments.fill(self))
        arguments.choice(self, "padding_mode", _PADDING_MODES)

    def _moves(self, form: Form) -> Sequence[Move]:
        sides = np.array(_sides(self.padding))
        cut, added = np.maximum(-sides, 0), np.maximum(sides, 0)

        def grown(change: np.ndarray) -> Size | None:
            return form.size and (int(form.size[0] + change[0]), int(form.size[1] + change[1]))

        moves: list[Move] = []
        if cut.any():
            moves.append(
                Cropping(
                    lambda _, sizes: (cut[0], sizes - cut.sum(0)), grown(-cut.sum(0)), "crop less"
                )
            )
        if added.any():
            fill = arguments.fill_for(self, form)
            moves.append(
                Padding(lambda _, sizes: added, fill, self.padding_mode, grown(sides.sum(0)))
            )
        return moves


@dataclass(frozen=True)
class RandomCrop(Geometry):
    """Cut out `size` at a random place, after padding by `padding`."""

    size: int | Sequence[int]
    padding: int | Sequence[int] | None = None
    pad_if_needed: bool = False
    fill: Any = 0
    padding_mode: str = "constant"

    def __post_init__(self) -> None:
        self._set(size=arguments.size(self), fill=arguments.fill(self))
        arguments.choice(self, "padding_mode", _PADDING_MODES)
        if self.padding is not None:
            self._set(padding=tuple(arguments.whole_numbers(self, "padding", (1, 2, 4), 0)))

    def _moves(self, form: Form) -> Sequence[Move]:
        size = arguments.size(self)
        before, after = _sides(self.padding or 0)

        def pad(random: Draws, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            lack = np.maximum(size - (sizes + before + after), 0) * bool(self.pad_if_needed)
            return before + lack, after + lack

        def crop(random: Draws, sizes: np.ndarray) -> tuple[np.ndarray, Size]:
            return random.integers(0, sizes - size + 1, (2,)), size

        cropping = Cropping(crop, size, "resize first, or pass pad_if_needed=True")
        if not (before + after).any() and (not self.pad_if_needed or _fits(size, form.smallest)):
            return [cropping]
        return [Padding(pad, arguments.fill_for(self, form), self.padding_mode), cropping]


@dataclass(frozen=True)
class RandomResizedCrop(Geometry):
    """Cut out a random share `scale` of the area, with a random aspect `ratio`, and resize it."""

    size: int | Sequence[int]
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    interpolation: Any = "bilinear"
    antialias: bool | None = True

    def __post_init__(self) -> None:
        self._set(
            size=arguments.size(self),
            scale=arguments.interval(self, "scale"),
            ratio=arguments.ratios(self),
            interpolation=arguments.filters(self),
        )

    def _moves(self, form: Form) -> Sequence[Move]:
        resize = _resize_to(arguments.size(self), self.interpolation, self.antialias)
        return [Cropping(self._boxes), resize]

    def _boxes(self, random: Draws, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        tried = random_extents(random, sizes.prod(1), self.scale, self.ratio)[..., ::-1]
        chosen, found = first_fit(tried, (tried > 0) & (tried <= sizes[:, None]))
        # Where no attempt fits, the largest centred box of an allowed ratio stands in.
        height, width = sizes.T
        widest = np.stack([width / self.ratio[0], height * self.ratio[1]], 1)
        fallback = np.clip(np.rint(widest).astype(np.int64), 1, sizes)
        extents = np.where(found[:, None], chosen, fallback)
        room = sizes - extents
        return np.where(found[:, None], random.integers(0, room + 1, (2,)), room // 2), extents


@dataclass(frozen=True)
class _RandomFlip(Geometry):
    p: float = 0.5

    def __post_init__(self) -> None:
        arguments.number(self, "p", 0, 1)

    def _flip(self, axis: int) -> Sequence[Move]:
        return [Flipping(lambda random, sizes: random.chance(self.p), axis)] if self.p else []


@dataclass(frozen=True)
class RandomHorizontalFlip(_RandomFlip):
    """Swap left and right with probability `p`."""

    def _moves(self, form: Form) -> Sequence[Move]:
        return self._flip(1)


@dataclass(frozen=True)
class RandomVerticalFlip(_RandomFlip):
    """Swap top and bottom with probability `p`."""

    def _moves(self, form: Form) -> Sequence[Move]:
        return self._flip(0)


@dataclass(frozen=True)
class Transpose(Transform):
    """Swap height and width. Sideways datasets such as EMNIST come upright without this."""


def centred(size: Size, form: Form, fill: Sequence[float], mode: str) -> list[Move]:
    """The middle `size` of each image, padded where the image is smaller."""

    def pad(random: Draws, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        lack = np.maximum(size - sizes, 0)
        return lack // 2, lack - lack // 2

    def crop(random: Draws, sizes: np.ndarray) -> tuple[np.ndarray, Size]:
        return np.rint((sizes - size) / 2).astype(np.int64), size

    padding = [] if _fits(size, form.smallest) else [Padding(pad, fill, mode)]
    return [*padding, Cropping(crop, size)]


def random_extents(
    random: Draws, areas: np.ndarray, scale: Sequence[float], ratio: Sequence[float]
) -> np.ndarray:
    """`B×ATTEMPTS×2` sides of boxes, with the first side `ratio` times the second."""
    area = areas[:, None] * random.uniform(scale[0], scale[1], (ATTEMPTS,))
    aspect = np.exp(random.uniform(math.log(ratio[0]), math.log(ratio[1]), (ATTEMPTS,)))
    return np.rint(np.sqrt(np.stack([area * aspect, area / aspect], 2))).astype(np.int64)


def first_fit(tried: np.ndarray, fits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's first attempt of which both sides fit, and whether there is one."""
    both = fits[..., 0] & fits[..., 1]  # several times as fast as `all` over so short an axis
    first = np.arange(len(tried)), both.argmax(1)
    return tried[first], both[first]


def _resize_to(size: Size, interpolation: tuple[str, ...], antialias: bool | None) -> Resizing:
    return Resizing(lambda random, sizes: size, interpolation, antialias is not False, size)


def _fits(size: Size, room: Size) -> bool:
    return size[0] <= room[0] and size[1] <= room[1]


def _sides(padding: int | Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """torchvision's one, two or four amounts, as (top, left) and (bottom, right)."""
    left, top, right, bottom = np.resize(padding, 4)
    return np.array([top, left]), np.array([bottom, right])
