"""What the graph builder knows about a transform."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dali_pipes.draws import Draws
from dali_pipes.errors import OptionError

Size = tuple[int, int]
#: A function of a batch's draws and its images' (height, width).
Rule = Callable[[Draws, np.ndarray], Any]


@dataclass(frozen=True)
class Form:
    """What holds for every batch at one point of a recipe.

    `smallest` bounds height and width from below. Images are uint8 until they become `real`:
    floats in [0, 1], unless `normalized`. `white` is what the loader delivers 1.0 as.
    Without a fixed `size`, a batch is `even` if it has been padded to one size of its own.
    """

    channels: int
    size: Size | None
    smallest: Size
    white: int = 1
    real: bool = False
    normalized: bool = False
    even: bool = False

    @property
    def stacks(self) -> bool:
        """Whether a batch comes as one tensor."""
        return self.even or self.size is not None


class SampleError(Exception):
    """A transform cannot handle the sample at this place in the batch."""

    def __init__(self, place: int, reason: str) -> None:
        super().__init__(reason)
        self.place = place


class Transform:
    """The base of all transforms."""

    #: Whether it looks at the boxes, and whether masks and boxes can follow what it does.
    _needs_objects = False
    _carries_targets = True

    def _set(self, **values: Any) -> None:
        """Store checked arguments on a frozen dataclass."""
        vars(self).update(values)

    def _refuse(self, argument: str, wanted: str) -> OptionError:
        value = getattr(self, argument)
        return OptionError(f"{type(self).__name__}'s {argument} is {value!r}; use {wanted}.")


@dataclass(frozen=True)
class Cropping:
    """`rule` gives each image's (corners, sizes), and `advice` helps if one does not fit."""

    rule: Rule
    size: Size | None = None
    advice: str = "resize first"


@dataclass(frozen=True)
class Padding:
    """`rule` gives the (top, left) and (bottom, right) amounts."""

    rule: Rule
    fill: Sequence[float]
    mode: str
    size: Size | None = None
    evens: bool = False


@dataclass(frozen=True)
class Resizing:
    """`rule` gives the new sizes. Each image takes one of `interpolation` at random."""

    rule: Rule
    interpolation: tuple[str, ...]
    antialias: bool
    size: Size | None = None
    smallest: Size = (1, 1)


@dataclass(frozen=True)
class Flipping:
    """`rule` tells which images to flip along `axis`: 0 upside down, 1 left to right."""

    rule: Rule
    axis: int


@dataclass(frozen=True)
class Sifting:
    """`rule` also takes the batch's marks, and gives the objects to drop.

    If it `crops`, it gives (corners, sizes) as well, and otherwise None.
    """

    rule: Callable[[Draws, np.ndarray, Any], Any]
    crops: bool = False


Move = Cropping | Padding | Resizing | Flipping | Sifting


class Geometry(Transform):
    """A transform made of moves along the image's axes, which the builder folds together."""

    def _moves(self, form: Form) -> Sequence[Move]:
        return ()
