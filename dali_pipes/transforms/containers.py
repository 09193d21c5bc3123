"""Transforms that hold other transforms."""

from collections.abc import Sequence
from dataclasses import dataclass

from dali_pipes.errors import OptionError
from dali_pipes.ir import ImageSpec, ops
from dali_pipes.transforms import arguments
from dali_pipes.transforms.base import Transform, Transforms


class RandomBranch(Transform):
    """Gives each sample one of several recipes, or each batch where they mix samples."""

    def branches(self) -> Sequence[tuple[float, Sequence[Transform]]]:
        """Each recipe with its weight."""
        raise NotImplementedError


@dataclass(frozen=True)
class RandomApply(RandomBranch):
    """Apply some transforms to some samples.

    Args:
        transforms: A list, which is applied whole or not at all.
        p: The probability for each sample, or for each batch if the list has MixUp or CutMix.
    """

    transforms: Transforms
    p: float = 0.5

    def __post_init__(self) -> None:
        arguments.number(self, "p", 0, 1)

    def branches(self) -> Sequence[tuple[float, Sequence[Transform]]]:
        return [(self.p, self.transforms), (1 - self.p, ())]


@dataclass(frozen=True)
class RandomChoice(RandomBranch):
    """Apply one of several transforms to each sample, or to each batch if they mix samples.

    Args:
        transforms: The choices. Each may itself be a list.
        p: Their weights. By default they are equal.
    """

    transforms: Transforms
    p: Sequence[float] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.transforms, Sequence) or not self.transforms:
            raise arguments.refusal(self, "transforms", "a list of at least one")
        weights = (1,) * len(self.transforms) if self.p is None else arguments.numbers(self.p)
        if len(weights) != len(self.transforms) or min(weights) < 0 or not sum(weights):
            raise arguments.refusal(self, "p", f"{len(self.transforms)} weights, none negative")
        self._set(p=tuple(weight / sum(weights) for weight in weights))

    def branches(self) -> Sequence[tuple[float, Sequence[Transform]]]:
        return list(zip(self.p or (), self.transforms, strict=True))


@dataclass(frozen=True)
class RandomOrder(Transform):
    """Apply all of some transforms, in a random order for each sample.

    Args:
        transforms: A list. Each may itself be a list, which stays together.
    """

    transforms: Transforms

    def __post_init__(self) -> None:
        if not isinstance(self.transforms, Sequence) or not self.transforms:
            raise arguments.refusal(self, "transforms", "a list of at least one")


@dataclass(frozen=True)
class OnAllImages(Transform):
    """Give a sample's further images the same changes of colour as its main one.

    It is for the second frame in optical flow, and for the other view in stereo.

    Args:
        transforms: A list, or one transform.

    Examples:
        >>> T.OnAllImages([T.ColorJitter(0.4, 0.4, 0.4, 0.16)])
    """

    transforms: Transforms


@dataclass(frozen=True, init=False)
class Views(Transform):
    """Give a tuple of batches, with one target for all.

    What comes before runs once. What comes after runs on each view, with draws of its own.

    Args:
        *views: A list of transforms for each view. It may be empty.

    Examples:
        >>> [T.RandomResizedCrop(224), T.Views([], [T.AugMix()], [T.AugMix()])]
    """

    views: tuple[Transforms, ...]

    def __init__(self, *views: Transforms) -> None:
        if not views:
            raise OptionError("Views needs at least one list of transforms, which may be empty.")
        self._set(views=views)

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        raise OptionError(
            "Views can stand only once in a recipe, and not inside another transform."
        )
