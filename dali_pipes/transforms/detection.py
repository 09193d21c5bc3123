"""The transforms of detection recipes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from nvidia.dali import fn
from nvidia.dali.data_node import DataNode

from dali_pipes.draws import Draws
from dali_pipes.transforms import arguments
from dali_pipes.transforms.base import Form, Geometry, Move, Padding, Resizing, Sifting
from dali_pipes.transforms.layers import define_one, plan_one
from dali_pipes.transforms.pixels import Inputs, Pixels, within

if TYPE_CHECKING:
    from dali_pipes.graph.marks import Marks
    from dali_pipes.graph.stage import Plan

#: torchvision tries for ever; a sample that no crop suits is left whole after this many rounds.
_ROUNDS = 50
_DISTORTIONS = ("brightness", "contrast", "saturation", "hue", "contrast")


@dataclass(frozen=True)
class RandomIoUCrop(Geometry):
    """SSD's crop: one that overlaps some box enough. Objects centred outside it are dropped."""

    _needs_objects = True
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
            raise self._refuse("sampler_options", "a list of overlaps")

    def _moves(self, form: Form) -> Sequence[Move]:
        return [Sifting(self._choose, crops=True)]

    def _choose(self, random: Draws, sizes: np.ndarray, marks: "Marks") -> Any:
        windows = np.stack([np.zeros_like(sizes), sizes[:, ::-1]], 1)
        unwanted = np.zeros_like(marks.alive)
        for sample, size in enumerate(sizes):
            own = np.flatnonzero((marks.boxes.owners == sample) & marks.alive)
            if own.size and (
                found := self._search(random._only(sample), size, marks.boxes.xy[own])
            ):
                windows[sample], unwanted[own] = found[0], ~found[1]
        return unwanted, (windows[:, 0, ::-1], (windows[:, 1] - windows[:, 0])[:, ::-1])

    def _search(self, random: Draws, size: np.ndarray, boxes: np.ndarray) -> Any:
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
class SanitizeBoundingBoxes(Geometry):
    """Drop objects whose box is smaller than this, or reaches outside the image."""

    _needs_objects = True
    min_size: float = 1.0
    min_area: float = 1.0

    def __post_init__(self) -> None:
        arguments.number(self, "min_size", 1)
        arguments.number(self, "min_area", 1)

    def _moves(self, form: Form) -> Sequence[Move]:
        return [Sifting(self._unwanted)]

    def _unwanted(self, random: Draws, sizes: np.ndarray, marks: "Marks") -> Any:
        corners, limits = marks.boxes.xy, sizes[marks.boxes.owners, None, ::-1]
        outside = ((corners < -1e-3) | (corners > limits + 1e-3)).any((1, 2))
        small = (marks.extents.min(1) < self.min_size) | (marks.extents.prod(1) < self.min_area)
        return outside | small, None


@dataclass(frozen=True)
class RandomZoomOut(Geometry):
    """With probability `p`, place the image on a canvas that is `side_range` times as large."""

    fill: Any = 0
    side_range: Sequence[float] = (1.0, 4.0)
    p: float = 0.5

    def __post_init__(self) -> None:
        self._set(fill=arguments.fill(self), side_range=arguments.interval(self, "side_range", 1))
        arguments.number(self, "p", 0, 1)

    def _moves(self, form: Form) -> Sequence[Move]:
        return [Padding(self._margins, arguments.fill_for(self, form), "constant")]

    def _margins(self, random: Draws, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        canvas = (sizes * random.uniform(self.side_range[0], self.side_range[1], (1,))).astype(int)
        room = (canvas - sizes) * random.chance(self.p, (1,))
        before = random.uniform(0, room, (2,)).astype(np.int64)
        return before, room - before


class _Rescaling(Geometry):
    interpolation: Any
    antialias: bool | None

    def _factors(self, random: Draws, sizes: np.ndarray) -> np.ndarray:
        return np.ones(len(sizes))

    def _sizes(self, random: Draws, sizes: np.ndarray) -> np.ndarray:
        return np.maximum((sizes * self._factors(random, sizes)[:, None]).astype(np.int64), 1)

    def _moves(self, form: Form) -> Sequence[Move]:
        return [Resizing(self._sizes, self.interpolation, self.antialias is not False)]


@dataclass(frozen=True)
class RandomShortestSize(_Rescaling):
    """Resize the shorter side to one of `min_size`, and the longer to at most `max_size`."""

    min_size: int | Sequence[int]
    max_size: int | None = None
    interpolation: Any = "bilinear"
    antialias: bool | None = True

    def __post_init__(self) -> None:
        count = len(arguments.numbers(self.min_size)) or 1
        sides = tuple(arguments.whole_numbers(self, "min_size", (count,), 1))
        self._set(min_size=sides, interpolation=arguments.filters(self))
        if self.max_size is not None:
            arguments.count(self, "max_size", 1)

    def _factors(self, random: Draws, sizes: np.ndarray) -> np.ndarray:
        sides = np.array(self.min_size)
        factors = sides[random.integers(0, len(sides))] / sizes.min(1)
        return np.asarray(np.minimum(factors, (self.max_size or np.inf) / sizes.max(1)))


@dataclass(frozen=True)
class ScaleJitter(_Rescaling):
    """Resize to fit `target_size`, which torchvision reads as (width, height), times a scale."""

    target_size: Sequence[int]
    scale_range: tuple[float, float] = (0.1, 2.0)
    interpolation: Any = "bilinear"
    antialias: bool | None = True

    def __post_init__(self) -> None:
        self._set(
            target_size=arguments.size(self, "target_size"),
            scale_range=arguments.interval(self, "scale_range"),
            interpolation=arguments.filters(self),
        )

    def _factors(self, random: Draws, sizes: np.ndarray) -> np.ndarray:
        return np.asarray(
            (self.target_size[::-1] / sizes).min(1) * random.uniform(*self.scale_range)
        )


@dataclass(frozen=True)
class PadToBatch(Geometry):
    """Pad on the right and below to the batch's largest size, so that it comes as one tensor.

    That size is rounded up to a `multiple`. `size` fixes it instead.
    """

    multiple: int = 1
    size: int | Sequence[int] | None = None
    fill: Any = 0

    def __post_init__(self) -> None:
        arguments.count(self, "multiple", 1)
        self._set(fill=arguments.fill(self))
        if self.size is not None:
            self._set(size=arguments.size(self))

    def _moves(self, form: Form) -> Sequence[Move]:
        size = None if self.size is None else arguments.size(self)

        def margins(random: Draws, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            common = size or -(-sizes.max(0) // self.multiple) * self.multiple
            return np.zeros_like(sizes), common - sizes

        return [Padding(margins, arguments.fill_for(self, form), "constant", size, evens=True)]


@dataclass(frozen=True)
class RandomPhotometricDistort(Pixels):
    """SSD's colour changes and a shuffle of the channels, each with probability `p`."""

    brightness: tuple[float, float] = (0.875, 1.125)
    contrast: tuple[float, float] = (0.5, 1.5)
    saturation: tuple[float, float] = (0.5, 1.5)
    hue: tuple[float, float] = (-0.05, 0.05)
    p: float = 0.5

    def __post_init__(self) -> None:
        self._set(**{name: arguments.interval(self, name) for name in _DISTORTIONS[:3]})
        self._set(hue=arguments.interval(self, "hue", -0.5, 0.5))
        arguments.number(self, "p", 0, 1)

    def _plan(self, random: Draws, batch: "Plan", form: Form) -> Mapping[str, Any]:
        order = random.uniform(shape=(3,)).argsort(1)
        feeds = {"order": order, "shuffled": random.chance(self.p) & (order != range(3)).any(1)}
        applied = random.chance(self.p, (4,))[:, [0, 1, 2, 3, 1]]
        early = random.chance(0.5)  # contrast comes before saturation and hue, or after them
        applied[:, 1] &= early
        applied[:, 4] &= ~early
        for turn, name in enumerate(_DISTORTIONS):
            values = random.uniform(*getattr(self, name))
            feeds |= within(str(turn), plan_one(name, applied[:, turn], values, batch, form))
        return feeds

    def _define(self, images: DataNode, inputs: Inputs) -> DataNode:
        def shuffle(chosen: DataNode) -> DataNode:
            planes = fn.transpose(chosen, perm=[2, 0, 1], output_layout="FHW")
            planes = fn.sequence_rearrange(planes, new_order=inputs["order"])
            return fn.transpose(planes, perm=[1, 2, 0], output_layout="HWC")

        for turn, name in enumerate(_DISTORTIONS):
            images = define_one(name, images, inputs._within(str(turn)))
        return images if inputs.channels == 1 else inputs.where("shuffled", images, shuffle)
