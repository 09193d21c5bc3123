"""torchvision's augmentation policies. A strength runs from 0 to 1."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum

import numpy as np

from dali_pipes.sampling import BatchRng
from dali_pipes.transforms import arguments
from dali_pipes.transforms.arguments import Fill, Interpolation
from dali_pipes.transforms.auto_augment.base import Operation, Picks, Policy, chain_of, from_table
from dali_pipes.transforms.auto_augment.learned_tables import TABLES

_ENHANCERS = {
    "Brightness": "brightness",
    "Color": "saturation",
    "Contrast": "contrast",
    "Sharpness": "sharpness",
}


def _space(
    shift: Callable[[np.ndarray], np.ndarray | float] = lambda side: side * 150 / 331,
    shear: float = 0.3,
    degrees: float = 30,
    enhance: float = 0.9,
    bits: tuple[int, int] = (8, 4),
) -> dict[str, Operation]:
    """The operations, given what each does at full strength."""

    def shifted(axis: int) -> Callable[..., np.ndarray]:
        # The margin keeps a product such as 9.999999999 from losing a pixel.
        return lambda strength, sign, sizes: (
            sign * np.floor(strength * shift(sizes[:, axis]) + 1e-9)
        )

    return {
        "ShearX": Operation("shear_x", lambda strength, sign, _: sign * strength * shear),
        "ShearY": Operation("shear_y", lambda strength, sign, _: sign * strength * shear),
        "TranslateX": Operation("shift_x", shifted(1)),
        "TranslateY": Operation("shift_y", shifted(0)),
        "Rotate": Operation("rotate", lambda strength, sign, _: sign * strength * degrees),
        "Posterize": Operation(
            "posterize", lambda strength, *_: np.rint(np.interp(strength, (0, 1), bits))
        ),
        "Solarize": Operation("solarize", lambda strength, *_: (255 * (1 - strength)).round(6)),
        "AutoContrast": Operation("autocontrast"),
        "Equalize": Operation("equalize"),
        **{
            name: Operation(kernel, lambda strength, sign, _: 1 + sign * strength * enhance)
            for name, kernel in _ENHANCERS.items()
        },
    }


_RANDOM = {**_space(), "Identity": Operation("identity")}
_WIDE = {**_space(lambda side: 32, 0.99, 135, 0.99, (8, 2)), "Identity": Operation("identity")}
_LEARNED = {**_space(), "Invert": Operation("solarize")}
_MIXED = _space(lambda side: side / 3, bits=(4, 0))


@dataclass(frozen=True)
class RandAugment(Policy):
    """Apply random operations, all at one magnitude.

    Args:
        num_ops: How many each sample gets.
        magnitude: Their strength, from 0 to `num_magnitude_bins - 1`.
        num_magnitude_bins: How many magnitudes there are, from none to the strongest.
        interpolation: The filter for shears, shifts and rotations: `"nearest"`, `"bilinear"` or
            `"bicubic"`, or the constant of torchvision or Pillow. A tuple gives each of those one
            of its filters at random.
        fill: The colour of the area that a shear, shift or rotation uncovers. By default black.

    Examples:
        >>> [T.RandomResizedCrop(224), T.RandAugment(2, 9)]
    """

    num_ops: int = 2
    magnitude: int = 9
    num_magnitude_bins: int = 31
    interpolation: Interpolation = "nearest"
    fill: Fill = None

    def __post_init__(self) -> None:
        self._check()
        arguments.count(self, "num_ops", 0)
        arguments.count(self, "magnitude", 0, arguments.count(self, "num_magnitude_bins", 2) - 1)

    @property
    def _operations(self) -> Mapping[str, Operation]:
        return _RANDOM

    @property
    def _depth(self) -> int:
        return self.num_ops

    def _pick(self, random: BatchRng) -> Picks:
        indices = random.integers(0, len(_RANDOM), (self.num_ops,))
        return Picks(
            indices, np.full(indices.shape, self.magnitude / (self.num_magnitude_bins - 1))
        )


@dataclass(frozen=True)
class TrivialAugmentWide(Policy):
    """Apply one random operation at a random magnitude.

    Args:
        num_magnitude_bins: How many magnitudes there are, from none to the strongest.
        interpolation: The filter for shears, shifts and rotations: `"nearest"`, `"bilinear"` or
            `"bicubic"`, or the constant of torchvision or Pillow. A tuple gives each of those one
            of its filters at random.
        fill: The colour of the area that a shear, shift or rotation uncovers. By default black.
    """

    num_magnitude_bins: int = 31
    interpolation: Interpolation = "nearest"
    fill: Fill = None

    def __post_init__(self) -> None:
        self._check()
        arguments.count(self, "num_magnitude_bins", 2)

    @property
    def _operations(self) -> Mapping[str, Operation]:
        return _WIDE

    @property
    def _depth(self) -> int:
        return 1

    def _pick(self, random: BatchRng) -> Picks:
        bins = self.num_magnitude_bins
        return Picks(
            random.integers(0, len(_WIDE), (1,)), random.integers(0, bins, (1,)) / (bins - 1)
        )


@dataclass(frozen=True)
class AutoAugment(Policy):
    """Apply a random pair of operations from a learned table.

    Args:
        policy: `"imagenet"`, `"cifar10"` or `"svhn"`, or the constant of torchvision.
        interpolation: The filter for shears, shifts and rotations: `"nearest"`, `"bilinear"` or
            `"bicubic"`, or the constant of torchvision or Pillow. A tuple gives each of those one
            of its filters at random.
        fill: The colour of the area that a shear, shift or rotation uncovers. By default black.
    """

    policy: str | Enum = "imagenet"
    interpolation: Interpolation = "nearest"
    fill: Fill = None

    def __post_init__(self) -> None:
        self._check()
        self._set(policy=arguments.choice(self, "policy", ("imagenet", "cifar10", "svhn")))

    @property
    def _operations(self) -> Mapping[str, Operation]:
        return _LEARNED

    @property
    def _depth(self) -> int:
        return 2

    def _pick(self, random: BatchRng) -> Picks:
        indices, levels = from_table(random, TABLES[str(self.policy)], list(_LEARNED))
        return Picks(indices, levels / 9)


@dataclass(frozen=True)
class AugMix(Policy):
    """Blend the image with several chains of random operations.

    Args:
        severity: The strongest magnitude, from 1 to 10.
        mixture_width: How many chains there are.
        chain_depth: How many operations each has. With -1 it has one to three.
        alpha: The parameter of the beta and Dirichlet distributions of the weights.
        all_ops: Also use brightness, contrast, saturation and sharpness.
        interpolation: The filter for shears, shifts and rotations: `"nearest"`, `"bilinear"` or
            `"bicubic"`, or the constant of torchvision or Pillow. A tuple gives each of those one
            of its filters at random.
        fill: The colour of the area that a shear, shift or rotation uncovers. By default black.
    """

    severity: int = 3
    mixture_width: int = 3
    chain_depth: int = -1
    alpha: float = 1.0
    all_ops: bool = True
    interpolation: Interpolation = "bilinear"
    fill: Fill = None

    def __post_init__(self) -> None:
        self._check()
        arguments.count(self, "severity", 1, 10)
        arguments.count(self, "mixture_width", 1)
        arguments.count(self, "chain_depth", -1)
        arguments.number(self, "alpha", 1e-6)

    @property
    def _operations(self) -> Mapping[str, Operation]:
        return {name: op for name, op in _MIXED.items() if self.all_ops or name not in _ENHANCERS}

    @property
    def _depth(self) -> int:
        return self.chain_depth if self.chain_depth > 0 else 3

    def _blend(self) -> tuple[int, float]:
        return self.mixture_width, self.alpha

    def _pick(self, random: BatchRng) -> Picks:
        indices = chain_of(random, len(self._operations), self.chain_depth)
        return Picks(indices, random.integers(0, self.severity, (self._depth,)) / 9)
