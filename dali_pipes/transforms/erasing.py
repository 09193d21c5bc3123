"""Erasing random boxes."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dali_pipes.errors import OptionError
from dali_pipes.ir import ImageSpec, ops
from dali_pipes.sampling import BatchRng
from dali_pipes.transforms import arguments
from dali_pipes.transforms.base import Transform
from dali_pipes.transforms.geometry import first_fit, random_extents


@dataclass(frozen=True)
class RandomErasing(Transform):
    """Fill a random box.

    Args:
        p: The probability for each sample.
        scale: The range of the box's share of the image's area.
        ratio: The range of the box's height divided by its width.
        value: One number or one for each channel, in the units that the loader would deliver at
            that point. `"random"` is normal noise for each pixel, and `"colour"` one such draw for
            each channel.
        inplace: Has no effect. It is there for recipes written for torchvision.
        max_count: As in timm, up to this many boxes share the area.
    """

    p: float = 0.5
    scale: tuple[float, float] = (0.02, 0.33)
    ratio: tuple[float, float] = (0.3, 3.3)
    value: float | Sequence[float] | str = 0.0
    inplace: bool = False
    max_count: int = 1

    def __post_init__(self) -> None:
        arguments.number(self, "p", 0, 1)
        arguments.count(self, "max_count", 1)
        self._set(scale=arguments.interval(self, "scale", 0, 1), ratio=arguments.ratios(self))
        if not (isinstance(self.value, str) and self.value in ("random", "colour")):
            if not arguments.numbers(self.value):
                raise arguments.refusal(self, "value", "'random', 'colour', or numbers")
            self._set(value=arguments.numbers(self.value))

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        fill: Sequence[float] | str
        if not isinstance(self.value, str):
            values = arguments.per_channel(
                self, "value", arguments.numbers(self.value), spec.channels
            )
            fill = [value / spec.white for value in values]
        elif spec.white == 1:
            fill = self.value
        else:
            raise OptionError(
                f"RandomErasing(value={self.value!r}) draws normal noise, which dtype=torch.uint8 "
                "cannot hold; use a float dtype, or a number."
            )
        return [ops.Erase(functools.partial(self._boxes, spec.channels), self.max_count, fill)]

    def _boxes(self, channels: int, random: BatchRng, sizes: np.ndarray) -> list[ops.ErasedBoxes]:
        all_counts = random.chance(self.p) * random.integers(1, self.max_count + 1)
        (rows,) = np.nonzero(all_counts)  # only these samples draw boxes
        random, sizes, counts = random.subset(rows), sizes[rows], all_counts[rows]

        def for_all(values: np.ndarray) -> np.ndarray:
            whole = np.zeros((len(all_counts), *values.shape[1:]), values.dtype)
            whole[rows] = values
            return whole

        boxes = []
        for box in range(self.max_count):
            tried = random_extents(random, sizes.prod(1) / counts, self.scale, self.ratio)
            extents, found = first_fit(tried, tried < sizes[:, None])
            chosen = found & (box < counts) & extents.all(1)
            extents = np.where(chosen[:, None], extents, 1)
            corners = random.integers(0, sizes - extents + 1, (2,))
            if self.value == "random":
                fills = random.integers(0, ops.NOISE_STARTS)
            else:  # a fixed value needs no numbers
                fills = random.normal(shape=(channels if self.value == "colour" else 0,))
            boxes.append(ops.ErasedBoxes(*map(for_all, (chosen, corners, extents, fills))))
        return boxes
