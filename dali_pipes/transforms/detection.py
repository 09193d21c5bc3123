"""The transforms of detection recipes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dali_pipes.fields import Coordinates
from dali_pipes.ir import ImageSpec, ops
from dali_pipes.sampling import BatchRng
from dali_pipes.transforms import arguments
from dali_pipes.transforms.arguments import Fill, Interpolation
from dali_pipes.transforms.base import Transform

#: torchvision tries for ever; a sample that no crop suits is left whole after this many rounds.
_ROUNDS = 50
_DISTORTIONS = ("brightness", "contrast", "saturation", "hue", "contrast", "permute_channels")


@dataclass(frozen=True)
class RandomIoUCrop(Transform):
    """SSD's crop: one that overlaps some box enough. Objects centred outside it are dropped.

    Args:
        min_scale: The least share of the image's width and of its height that the crop has.
        max_scale: The largest such share.
        min_aspect_ratio: The least that the crop's width divided by its height may be.
        max_aspect_ratio: The most that it may be.
        sampler_options: The least overlaps (IoU), of which each sample draws one. 1 means no crop.
        trials: How many crops are tried before another overlap is drawn.
    """

    min_scale: float = 0.3
    max_scale: float = 1.0
    min_aspect_ratio: float = 0.5
    max_aspect_ratio: float = 2.0
    sampler_options: Sequence[float] | None = None
    trials: int = 40

    def __post_init__(self) -> None:
        arguments.number(self, "max_scale", arguments.number(self, "min_scale", 0, 1), 1)
        arguments.number(self, "max_aspect_ratio", arguments.number(self, "min_aspect_ratio"))
        arguments.count(self, "trials", 1)
        if self.sampler_options is not None and not arguments.numbers(self.sampler_options):
            raise arguments.refusal(self, "sampler_options", "a list of overlaps")

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        return [ops.FilterObjects(self._choose, crops=True)]

    def _choose(
        self, random: BatchRng, sizes: np.ndarray, coordinates: Coordinates
    ) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
        """The objects to drop, and each crop's corner and size."""
        corners, extents = np.zeros_like(sizes), sizes.copy()
        unwanted = np.zeros_like(coordinates.kept)
        for sample, size in enumerate(sizes):
            objects = np.flatnonzero((coordinates.boxes.samples == sample) & coordinates.kept)
            if not objects.size:
                continue
            sample_random = random.subset(np.array([sample]))
            found = self._search(sample_random, size, coordinates.boxes.xy[objects])
            if found:
                (top_left, bottom_right), is_centred = found
                corners[sample], extents[sample] = top_left[::-1], (bottom_right - top_left)[::-1]
                unwanted[objects] = ~is_centred
        return unwanted, (corners, extents)

    def _search(
        self, random: BatchRng, size: np.ndarray, boxes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """One sample's window as two (x, y) corners, and the boxes that are centred in it."""
        options = self.sampler_options or (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0)
        whole, centres = size[::-1], boxes.mean(1)
        for _ in range(_ROUNDS):
            least = options[random.integers(0, len(options))[0]]
            if least >= 1:
                break
            shares = random.uniform(self.min_scale, self.max_scale, (self.trials, 1, 2))[0]
            extents = np.maximum((whole * shares).astype(np.int64), 1)
            low = ((whole - extents) * random.uniform(shape=extents.shape)[0]).astype(np.int64)
            high = low + extents
            centred = ((low < centres) & (centres < high)).all(2)
            shared = (np.minimum(high, boxes[:, 1]) - np.maximum(low, boxes[:, 0])).clip(0).prod(2)
            overlaps = shared / (extents.prod(2) + (boxes[:, 1] - boxes[:, 0]).prod(1) - shared)
            aspects = extents[:, 0, 0] / extents[:, 0, 1]
            fits = (self.min_aspect_ratio <= aspects) & (aspects <= self.max_aspect_ratio)
            fits &= (centred & (overlaps >= least)).any(1)
            if fits.any():
                trial = fits.argmax()
                return np.vstack([low[trial], high[trial]]), centred[trial]
        return None


@dataclass(frozen=True)
class RandomZoomOut(Transform):
    """Put the image at a random place on a larger canvas.

    Args:
        fill: The colour of new area: one level from 0 to 255, or one for each channel. Floats that
            all lie in [0, 1] are shares of white. After `Normalize` it is in normalized units.
        side_range: The range of the canvas's size, as multiples of the image's.
        p: The probability for each sample.
    """

    fill: Fill = 0
    side_range: Sequence[float] = (1.0, 4.0)
    p: float = 0.5

    def __post_init__(self) -> None:
        self._set(fill=arguments.fill(self), side_range=arguments.interval(self, "side_range", 1))
        arguments.number(self, "p", 0, 1)

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        return [ops.Pad(self._margins, arguments.fill_for(self, spec), "constant")]

    def _margins(self, random: BatchRng, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        canvas = (sizes * random.uniform(self.side_range[0], self.side_range[1], (1,))).astype(int)
        room = (canvas - sizes) * random.chance(self.p, (1,))
        before = random.uniform(0, room, (2,)).astype(np.int64)
        return before, room - before


class _Rescaling(Transform):
    interpolation: Interpolation
    antialias: bool | None

    def _factors(self, random: BatchRng, sizes: np.ndarray) -> np.ndarray:
        return np.ones(len(sizes))

    def _sizes(self, random: BatchRng, sizes: np.ndarray) -> np.ndarray:
        return np.maximum((sizes * self._factors(random, sizes)[:, None]).astype(np.int64), 1)

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        return [ops.Resize(self._sizes, arguments.filters(self), self.antialias is not False)]


@dataclass(frozen=True)
class RandomShortestSize(_Rescaling):
    """Resize the shorter side to one of several sizes.

    Args:
        min_size: The sizes, of which each sample draws one.
        max_size: The most that the longer side may be.
        interpolation: `"bilinear"`, `"bicubic"`, `"lanczos"` or `"nearest"`, or the constant of
            torchvision or Pillow. A tuple gives each sample one of its filters at random.
        antialias: Smooth when shrinking, as Pillow always does.
    """

    min_size: int | Sequence[int]
    max_size: int | None = None
    interpolation: Interpolation = "bilinear"
    antialias: bool | None = True

    def __post_init__(self) -> None:
        count = len(arguments.numbers(self.min_size)) or 1
        sides = tuple(arguments.whole_numbers(self, "min_size", (count,), 1))
        self._set(min_size=sides, interpolation=arguments.filters(self))
        if self.max_size is not None:
            arguments.count(self, "max_size", 1)

    def _factors(self, random: BatchRng, sizes: np.ndarray) -> np.ndarray:
        sides = np.array(self.min_size)
        factors = sides[random.integers(0, len(sides))] / sizes.min(1)
        return np.asarray(np.minimum(factors, (self.max_size or np.inf) / sizes.max(1)))


@dataclass(frozen=True)
class RandomResize(_Rescaling):
    """Resize the shorter side to a random length.

    Args:
        min_size: The least length.
        max_size: The length that it stays below, as in torchvision.
        interpolation: `"bilinear"`, `"bicubic"`, `"lanczos"` or `"nearest"`, or the constant of
            torchvision or Pillow. A tuple gives each sample one of its filters at random.
        antialias: Smooth when shrinking, as Pillow always does.
    """

    min_size: int
    max_size: int
    interpolation: Interpolation = "bilinear"
    antialias: bool | None = True

    def __post_init__(self) -> None:
        arguments.count(self, "max_size", arguments.count(self, "min_size", 1) + 1)
        self._set(interpolation=arguments.filters(self))

    def _sizes(self, random: BatchRng, sizes: np.ndarray) -> np.ndarray:
        sides = random.integers(self.min_size, self.max_size, (1,))
        return np.asarray(sizes * sides // sizes.min(1, keepdims=True))


@dataclass(frozen=True)
class FixedSizeCrop(Transform):
    """Cut out a random part, and pad a smaller image on the right and below.

    This is the crop of torchvision's reference recipes for large-scale jitter and segmentation.

    Args:
        size: The output's (height, width), or one number for a square.
        fill: The colour of new area: one level from 0 to 255, or one for each channel. Floats that
            all lie in [0, 1] are shares of white. After `Normalize` it is in normalized units.
    """

    size: int | Sequence[int]
    fill: Fill = 0

    def __post_init__(self) -> None:
        self._set(size=arguments.size(self), fill=arguments.fill(self))

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        size = arguments.size(self)

        def crop(random: BatchRng, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            extents = np.minimum(sizes, size)
            return random.integers(0, sizes - extents + 1, (2,)), extents

        def margins(random: BatchRng, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return np.zeros_like(sizes), size - sizes

        return [ops.Crop(crop), ops.Pad(margins, arguments.fill_for(self, spec), "constant", size)]


@dataclass(frozen=True)
class ScaleJitter(_Rescaling):
    """Resize to fit a size, times a random factor.

    Args:
        target_size: The size to fit, which torchvision reads as (width, height).
        scale_range: The range of the factor.
        interpolation: `"bilinear"`, `"bicubic"`, `"lanczos"` or `"nearest"`, or the constant of
            torchvision or Pillow. A tuple gives each sample one of its filters at random.
        antialias: Smooth when shrinking, as Pillow always does.
    """

    target_size: Sequence[int]
    scale_range: tuple[float, float] = (0.1, 2.0)
    interpolation: Interpolation = "bilinear"
    antialias: bool | None = True

    def __post_init__(self) -> None:
        self._set(
            target_size=arguments.size(self, "target_size"),
            scale_range=arguments.interval(self, "scale_range"),
            interpolation=arguments.filters(self),
        )

    def _factors(self, random: BatchRng, sizes: np.ndarray) -> np.ndarray:
        return np.asarray(
            (self.target_size[::-1] / sizes).min(1) * random.uniform(*self.scale_range)
        )


@dataclass(frozen=True)
class PadToBatch(Transform):
    """Pad on the right and below to the batch's largest size, so that it comes as one tensor.

    Args:
        multiple: That size is rounded up to a multiple of this.
        size: A fixed (height, width), in place of the batch's largest.
        fill: The colour of new area: one level from 0 to 255, or one for each channel. Floats that
            all lie in [0, 1] are shares of white. After `Normalize` it is in normalized units.
    """

    multiple: int = 1
    size: int | Sequence[int] | None = None
    fill: Fill = 0

    def __post_init__(self) -> None:
        arguments.count(self, "multiple", 1)
        self._set(fill=arguments.fill(self))
        if self.size is not None:
            self._set(size=arguments.size(self))

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        size = None if self.size is None else arguments.size(self)

        def margins(random: BatchRng, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            largest = np.ceil(sizes.max(0) / self.multiple).astype(np.int64) * self.multiple
            common = largest if size is None else np.array(size)
            return np.zeros_like(sizes), common - sizes

        fill = arguments.fill_for(self, spec)
        return [ops.Pad(margins, fill, "constant", size, to_batch=True, is_margin=True)]


@dataclass(frozen=True)
class RandomPhotometricDistort(Transform):
    """SSD's colour changes, and a shuffle of the channels.

    Args:
        brightness: The range of factors for the brightness.
        contrast: The range of factors for the contrast.
        saturation: The range of factors for the saturation.
        hue: The range of turns of the colour circle, within -0.5 to 0.5.
        p: The probability of each change, for each sample.
    """

    brightness: tuple[float, float] = (0.875, 1.125)
    contrast: tuple[float, float] = (0.5, 1.5)
    saturation: tuple[float, float] = (0.5, 1.5)
    hue: tuple[float, float] = (-0.05, 0.05)
    p: float = 0.5

    def __post_init__(self) -> None:
        self._set(**{name: arguments.interval(self, name) for name in _DISTORTIONS[:3]})
        self._set(hue=arguments.interval(self, "hue", -0.5, 0.5))
        arguments.number(self, "p", 0, 1)

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        return [ops.Adjust(self._draw, [(name,) for name in _DISTORTIONS])]

    def _draw(self, random: BatchRng, sizes: np.ndarray) -> ops.Adjustments:
        order = random.uniform(shape=(3,)).argsort(1)
        permuted = random.chance(self.p) & (order != range(3)).any(1)
        applied = np.column_stack([random.chance(self.p, (4,))[:, [0, 1, 2, 3, 1]], permuted])
        early = random.chance(0.5)  # contrast comes before saturation and hue, or after them
        applied[:, 1] &= early
        applied[:, 4] &= ~early
        values = [random.uniform(*getattr(self, name)) for name in _DISTORTIONS[:-1]]
        values.append(order @ [9, 3, 1])  # an order of the channels, as three digits in base 3
        codes = applied * [ops.CODES[name] for name in _DISTORTIONS]
        return ops.Adjustments(codes, np.column_stack(values))
