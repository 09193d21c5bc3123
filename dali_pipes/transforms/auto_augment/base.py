"""What all augmentation policies share: chains of chosen operations, and AugMix's blend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dali_pipes.ir import ImageSpec, ops
from dali_pipes.sampling import BatchRng
from dali_pipes.transforms import arguments, warps
from dali_pipes.transforms.arguments import Fill, Interpolation
from dali_pipes.transforms.base import Transform


class Operation(NamedTuple):
    """One of `ops.ADJUSTMENTS`, with its value for a policy's strength.

    `value` takes the strengths, random signs, and the images' (height, width).
    """

    name: str
    value: Callable[[np.ndarray, np.ndarray, np.ndarray], ArrayLike] = (
        lambda strength, sign, sizes: 0
    )


class Picks(NamedTuple):
    """`B×N` indices into a policy's operations, or -1 for none, and their strengths."""

    indices: np.ndarray
    strengths: np.ndarray


class Policy(Transform, ABC):
    """Applies `_depth` picked operations in a row, or blends several such chains."""

    interpolation: Interpolation
    fill: Fill

    @property
    @abstractmethod
    def _operations(self) -> Mapping[str, Operation]: ...

    @property
    @abstractmethod
    def _depth(self) -> int: ...

    @abstractmethod
    def _pick(self, random: BatchRng) -> Picks:
        """One chain for each sample."""

    def _blend(self) -> tuple[int, float] | None:
        """AugMix's width and alpha."""
        return None

    def _check(self) -> None:
        filters = arguments.filters(self, warps.FILTERS)
        self._set(interpolation=filters, fill=arguments.fill(self))

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        operations, blend = list(self._operations.values()), self._blend()
        chains = blend[0] if blend else 0
        choices = tuple(operation.name for operation in operations)
        steps = [choices] * (self._depth * max(chains, 1))
        draw, fill = partial(self._draw, operations), arguments.fill_for(self, spec)
        return [ops.Adjust(draw, steps, chains, arguments.filters(self), fill)]

    def _draw(
        self, operations: list[Operation], random: BatchRng, sizes: np.ndarray
    ) -> ops.Adjustments:
        width, alpha = self._blend() or (1, 0)
        may_warp = any(operation.name in ops.WARP_ADJUSTMENTS for operation in operations)
        filter_count, warp_steps = len(arguments.filters(self)), self._depth if may_warp else 0
        chains = []
        for _ in range(width):
            picks, strengths = self._pick(random)
            signs = np.where(random.chance(0.5, (self._depth,)), -1.0, 1.0)
            filters = random.integers(0, filter_count, (warp_steps,))
            chains.append((picks, strengths, signs, filters))
        picks, strengths, signs, filters = map(np.hstack, zip(*chains, strict=True))
        # Sorted by operation, the picks of all samples and steps take one NumPy call for each.
        order = picks.ravel().argsort(kind="stable")
        bounds = np.searchsorted(picks.take(order), np.arange(len(operations) + 1)).tolist()
        ranked = strengths.take(order), signs.take(order), sizes.take(order // picks.shape[1], 0)
        values = np.zeros(picks.size)
        for operation, (low, high) in zip(operations, pairwise(bounds), strict=True):
            values[order[low:high]] = operation.value(*[column[low:high] for column in ranked])
        codes = np.array([*(ops.CODES[operation.name] for operation in operations), 0])[picks]
        weights = blend_weights(random, width, alpha) if alpha else None
        return ops.Adjustments(
            codes, values.reshape(picks.shape), filters if may_warp else None, weights
        )


def blend_weights(random: BatchRng, width: int, alpha: float) -> np.ndarray:
    """For the original and each chain: a beta draw splits off the first, a Dirichlet the rest."""
    mixed = random.beta(alpha, alpha, (1,))
    return np.hstack([1 - mixed, mixed * random.dirichlet(alpha, width)])


def chain_of(random: BatchRng, choices: int, depth: int) -> np.ndarray:
    """AugMix's picks: `depth` of them, or one to three where that is not positive."""
    if depth > 0:
        return random.integers(0, choices, (depth,))
    lengths = random.integers(1, 4, (1,))
    return np.where(np.arange(3) < lengths, random.integers(0, choices, (3,)), -1)


def from_table(
    random: BatchRng, table: Sequence[Sequence[tuple[str, float, int]]], names: Sequence[str]
) -> Picks:
    """AutoAugment's picks: one row of (operation, probability, level) for each sample."""
    cells = np.array([[(names.index(name), p, level) for name, p, level in row] for row in table])
    rows = cells[random.integers(0, len(table))]
    applied = random.chance(rows[..., 1], (cells.shape[1],))
    return Picks(np.where(applied, rows[..., 0], -1).astype(np.int64), rows[..., 2])
