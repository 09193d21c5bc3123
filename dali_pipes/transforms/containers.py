"""Transforms that hold other transforms."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dali_pipes.errors import OptionError
from dali_pipes.transforms import arguments
from dali_pipes.transforms.base import Transform

Recipe = Sequence[Transform]


class Choosing(Transform):
    """Gives each sample one of several recipes, or each batch where they mix samples."""

    transforms: Any

    def _options(self) -> Sequence[tuple[float, Recipe]]:
        """Each recipe with its weight."""
        return ()


@dataclass(frozen=True)
class RandomApply(Choosing):
    """Apply all of `transforms` with probability `p`."""

    transforms: Any
    p: float = 0.5

    def __post_init__(self) -> None:
        arguments.number(self, "p", 0, 1)

    def _options(self) -> Sequence[tuple[float, Recipe]]:
        return [(self.p, self.transforms), (1 - self.p, ())]


@dataclass(frozen=True)
class RandomChoice(Choosing):
    """Apply one of `transforms`, with the weights `p`. Each may itself be a list."""

    transforms: Any
    p: Sequence[float] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.transforms, Sequence) or not self.transforms:
            raise self._refuse("transforms", "a list of at least one")
        weights = (1,) * len(self.transforms) if self.p is None else arguments.numbers(self.p)
        if len(weights) != len(self.transforms) or min(weights) < 0 or not sum(weights):
            raise self._refuse("p", f"{len(self.transforms)} weights, none negative")
        self._set(p=tuple(weight / sum(weights) for weight in weights))

    def _options(self) -> Sequence[tuple[float, Recipe]]:
        return list(zip(self.p or (), self.transforms, strict=True))


@dataclass(frozen=True, init=False)
class Views(Transform):
    """Give a tuple of batches, one for each list of transforms, with one target for all.

    What comes before runs once. What comes after runs on each view, with draws of its own.
    """

    views: tuple[Any, ...]

    def __init__(self, *views: Any) -> None:
        if not views:
            raise OptionError("Views needs at least one list of transforms, which may be empty.")
        self._set(views=views)


def flattened(recipe: Recipe) -> Iterator[Transform]:
    """All transforms of a translated recipe, those inside others too."""
    for transform in recipe:
        yield transform
        if isinstance(transform, Choosing):
            for _, option in transform._options():
                yield from flattened(option)
        elif isinstance(transform, Views):
            for view in transform.views:
                yield from flattened(view)
