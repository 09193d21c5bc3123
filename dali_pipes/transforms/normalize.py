"""Normalization, which the builder fuses with the conversion to floats."""

from collections.abc import Sequence
from dataclasses import dataclass

from dali_pipes.transforms import arguments
from dali_pipes.transforms.base import Transform


@dataclass(frozen=True)
class Normalize(Transform):
    """Give `(image - mean) / std` for an image in [0, 1]. `inplace` has no effect."""

    mean: Sequence[float]
    std: Sequence[float]
    inplace: bool = False

    def __post_init__(self) -> None:
        mean, std = arguments.numbers(self.mean), arguments.numbers(self.std)
        if not mean:
            raise self._refuse("mean", "one number for each channel")
        if not std or min(std) <= 0:
            raise self._refuse("std", "one positive number for each channel")
        self._set(mean=mean, std=std)
