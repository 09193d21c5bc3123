"""Resizing, cropping, padding, flipping and transposing, with torchvision's rounding."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from dali_pipes.errors import OptionError
from dali_pipes.fields import Size
from dali_pipes.ir import ImageSpec, ops
from dali_pipes.sampling import BatchRng
from dali_pipes.transforms import arguments
from dali_pipes.transforms.arguments import Fill, Interpolation
from dali_pipes.transforms.base import Transform

ATTEMPTS = 10
_PADDING_MODES = ("constant", "edge", "reflect", "symmetric")


@dataclass(frozen=True)
class Resize(Transform):
    """Resize the image.

    Args:
        size: The output's (height, width), or one number for its shorter side. With None,
            `max_size` is its longer side.
        interpolation: `"bilinear"`, `"bicubic"`, `"lanczos"` or `"nearest"`, or the constant of
            torchvision or Pillow. A tuple gives each sample one of its filters at random.
        max_size: The most that the longer side may be, where `size` is one number.
        antialias: Smooth when shrinking, as Pillow always does.

    Examples:
        >>> evaluation = [T.Resize(256), T.CenterCrop(224)]
    """

    size: int | Sequence[int] | None
    interpolation: Interpolation = "bilinear"
    max_size: int | None = None
    antialias: bool | None = True

    def __post_init__(self) -> None:
        self._set(interpolation=arguments.filters(self))
        if self.size is not None or self.max_size is None:
            sides = arguments.whole_numbers(self, "size", (1, 2), 1)
            self._set(size=sides[0] if len(sides) == 1 else tuple(sides))
        if self.max_size is not None:
            if isinstance(self.size, Sequence):
                raise arguments.refusal(self, "max_size", "None where size is (height, width)")
            arguments.whole_numbers(self, "max_size", (1,), (self.size or 0) + 1, math.inf)

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        if isinstance(self.size, Sequence):
            return [_resize_to(arguments.size(self), arguments.filters(self), self.antialias)]
        least = self.size if self.size and self.max_size is None else 1
        known = None
        if spec.size:
            height, width = self._sizes(None, np.array([spec.size]))[0].tolist()
            known = (height, width)
        antialias = self.antialias is not False
        return [ops.Resize(self._sizes, arguments.filters(self), antialias, known, (least, least))]

    def _sizes(self, random: BatchRng | None, sizes: np.ndarray) -> np.ndarray:
        short, long = sizes.min(1, keepdims=True), sizes.max(1, keepdims=True)
        if self.size is None:
            return np.maximum(sizes * self.max_size // long, 1)
        new: np.ndarray = sizes * self.size // short
        if self.max_size is not None:
            long = new.max(1, keepdims=True)
            new = np.where(long > self.max_size, new * self.max_size // long, new)
        return np.maximum(new, 1)


@dataclass(frozen=True)
class CenterCrop(Transform):
    """Cut out the middle. An image that is too small is first padded with zeros.

    Args:
        size: The output's (height, width), or one number for a square.
    """

    size: int | Sequence[int]

    def __post_init__(self) -> None:
        self._set(size=arguments.size(self))

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        return centred(arguments.size(self), spec, [0.0] * spec.channels, "constant")


@dataclass(frozen=True)
class Pad(Transform):
    """Add a border.

    Args:
        padding: The pixels to add on all sides, or (left and right, top and bottom), or (left, top,
            right, bottom). A negative amount crops.
        fill: The colour of new area: one level from 0 to 255, or one for each channel. Floats that
            all lie in [0, 1] are shares of white. After `Normalize` it is in normalized units.
        padding_mode: `"constant"` for `fill`, `"edge"`, `"reflect"` or `"symmetric"`.
    """

    padding: int | Sequence[int]
    fill: Fill = 0
    padding_mode: str = "constant"

    def __post_init__(self) -> None:
        amounts = arguments.whole_numbers(self, "padding", (1, 2, 4), -math.inf)
        self._set(padding=tuple(amounts), fill=arguments.fill(self))
        arguments.choice(self, "padding_mode", _PADDING_MODES)

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        sides = np.array(_sides(self.padding))
        cut, added = np.maximum(-sides, 0), np.maximum(sides, 0)

        def grown(change: np.ndarray) -> Size | None:
            if spec.size is None:
                return None
            return int(spec.size[0] + change[0]), int(spec.size[1] + change[1])

        steps: list[ops.Op] = []
        if cut.any():
            steps.append(
                ops.Crop(
                    lambda _, sizes: (cut[0], sizes - cut.sum(0)), grown(-cut.sum(0)), "crop less"
                )
            )
        if added.any():
            fill = arguments.fill_for(self, spec)
            steps.append(
                ops.Pad(lambda _, sizes: added, fill, self.padding_mode, grown(sides.sum(0)))
            )
        return steps


@dataclass(frozen=True)
class RandomCrop(Transform):
    """Cut out a part at a random place.

    Args:
        size: The output's (height, width), or one number for a square.
        padding: The pixels to add on all sides, or (left and right, top and bottom), or (left, top,
            right, bottom). They are added before the crop.
        pad_if_needed: Also pad an image that is smaller than `size`, which is otherwise an error.
        fill: The colour of new area: one level from 0 to 255, or one for each channel. Floats that
            all lie in [0, 1] are shares of white. After `Normalize` it is in normalized units.
        padding_mode: `"constant"` for `fill`, `"edge"`, `"reflect"` or `"symmetric"`.

    Examples:
        >>> cifar = [T.RandomCrop(32, padding=4), T.RandomHorizontalFlip()]
    """

    size: int | Sequence[int]
    padding: int | Sequence[int] | None = None
    pad_if_needed: bool = False
    fill: Fill = 0
    padding_mode: str = "constant"

    def __post_init__(self) -> None:
        self._set(size=arguments.size(self), fill=arguments.fill(self))
        arguments.choice(self, "padding_mode", _PADDING_MODES)
        if self.padding is not None:
            self._set(padding=tuple(arguments.whole_numbers(self, "padding", (1, 2, 4), 0)))

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        size = arguments.size(self)
        before, after = _sides(self.padding or 0)

        def pad(random: BatchRng, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            lack = np.maximum(size - (sizes + before + after), 0)
            if not self.pad_if_needed:
                lack = np.zeros_like(lack)
            return before + lack, after + lack

        def crop(random: BatchRng, sizes: np.ndarray) -> tuple[np.ndarray, Size]:
            return random.integers(0, sizes - size + 1, (2,)), size

        cropping = ops.Crop(crop, size, "resize first, or pass pad_if_needed=True")
        if not (before + after).any() and (not self.pad_if_needed or _fits(size, spec.smallest)):
            return [cropping]
        return [ops.Pad(pad, arguments.fill_for(self, spec), self.padding_mode), cropping]


@dataclass(frozen=True)
class RandomResizedCrop(Transform):
    """Cut out a random part and resize it.

    Args:
        size: The output's (height, width), or one number for a square.
        scale: The range of the part's share of the image's area.
        ratio: The range of the part's width divided by its height.
        interpolation: `"bilinear"`, `"bicubic"`, `"lanczos"` or `"nearest"`, or the constant of
            torchvision or Pillow. A tuple gives each sample one of its filters at random.
        antialias: Smooth when shrinking, as Pillow always does.

    Examples:
        >>> training = [T.RandomResizedCrop(224), T.RandomHorizontalFlip()]
    """

    size: int | Sequence[int]
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    interpolation: Interpolation = "bilinear"
    antialias: bool | None = True

    def __post_init__(self) -> None:
        self._set(
            size=arguments.size(self),
            scale=arguments.interval(self, "scale"),
            ratio=arguments.ratios(self),
            interpolation=arguments.filters(self),
        )

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        resize = _resize_to(arguments.size(self), arguments.filters(self), self.antialias)
        return [ops.Crop(self._boxes), resize]

    def _boxes(self, random: BatchRng, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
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
class _RandomFlip(Transform):
    p: float = 0.5
    flip_pairs: str | Sequence[int] | Sequence[Sequence[int]] | None = None

    def __post_init__(self) -> None:
        arguments.number(self, "p", 0, 1)
        self._order(())

    def _flip(self, axis: int, spec: ImageSpec) -> Sequence[ops.Op]:
        order = self._order(spec.flip_order)
        flip = ops.Flip(lambda random, sizes: random.chance(self.p), axis, order)
        return [flip] if self.p else []

    def _order(self, datasets_own: tuple[int, ...] | None) -> tuple[int, ...] | None:
        """The order of the keypoints in a flipped image, if the user has given one."""
        if self.flip_pairs is None:
            return None
        name = self.flip_pairs.lower() if isinstance(self.flip_pairs, str) else None
        if name == "none":
            return ()
        if name == "auto" and datasets_own is None:
            raise OptionError(
                "flip_pairs='auto' needs a flip_idx, or keypoint names with left and right, and "
                "this store has neither. If its source has, convert it with overwrite=True; "
                "otherwise list the pairs."
            )
        if name == "auto":
            return datasets_own
        with suppress(IndexError, TypeError, ValueError):
            # COCO has the nose first, and then each left keypoint before its right one.
            given = np.arange(1, 17).reshape(8, 2) if name == "coco" else np.array(self.flip_pairs)
            order: np.ndarray = given
            if given.ndim != 1:  # pairs
                order = np.arange(given.max() + 1)
                order[given] = given.reshape(len(given), 2)[:, ::-1]
            undoes_itself = (order[order] == np.arange(len(order))).all()
            if given.min() >= 0 and undoes_itself:
                return tuple(order.tolist())
        raise arguments.refusal(
            self, "flip_pairs", "'auto', 'coco', 'none', pairs of keypoints, or YOLO's flip_idx"
        )


@dataclass(frozen=True)
class RandomHorizontalFlip(_RandomFlip):
    """Swap left and right.

    Args:
        p: The probability for each sample.
        flip_pairs: The keypoints that then change places: a list of (left, right) numbers, the
            whole new order as in YOLO's `flip_idx`, or `"coco"` for its 17 of a person. `"none"`
            says that none do. `"auto"` takes the dataset's own `flip_idx` or keypoint names.
    """

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        return self._flip(1, spec)


@dataclass(frozen=True)
class RandomVerticalFlip(_RandomFlip):
    """Swap top and bottom.

    Args:
        p: The probability for each sample.
        flip_pairs: The keypoints that then change places: a list of (left, right) numbers, the
            whole new order as in YOLO's `flip_idx`, or `"coco"` for its 17 of a person. `"none"`
            says that none do. `"auto"` takes the dataset's own `flip_idx` or keypoint names.
    """

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        return self._flip(0, spec)


@dataclass(frozen=True)
class Transpose(Transform):
    """Swap height and width. Sideways datasets such as EMNIST come upright without this."""

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        return [ops.Transpose()]


def centred(size: Size, spec: ImageSpec, fill: Sequence[float], mode: str) -> list[ops.Op]:
    """The middle `size` of each image, padded where the image is smaller."""

    def pad(random: BatchRng, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        lack = np.maximum(size - sizes, 0)
        return lack // 2, lack - lack // 2

    def crop(random: BatchRng, sizes: np.ndarray) -> tuple[np.ndarray, Size]:
        return np.rint((sizes - size) / 2).astype(np.int64), size

    padding = [] if _fits(size, spec.smallest) else [ops.Pad(pad, fill, mode)]
    return [*padding, ops.Crop(crop, size)]


def random_extents(
    random: BatchRng, areas: np.ndarray, scale: Sequence[float], ratio: Sequence[float]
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


def _resize_to(size: Size, interpolation: tuple[str, ...], antialias: bool | None) -> ops.Resize:
    return ops.Resize(lambda random, sizes: size, interpolation, antialias is not False, size)


def _fits(size: Size, room: Size) -> bool:
    return size[0] <= room[0] and size[1] <= room[1]


def _sides(padding: int | Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """torchvision's one, two or four amounts, as (top, left) and (bottom, right)."""
    left, top, right, bottom = np.resize(padding, 4)
    return np.array([top, left]), np.array([bottom, right])
