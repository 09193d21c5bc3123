"""What all augmentation policies share: chains of chosen operations, and AugMix's blend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from nvidia.dali.data_node import DataNode

from dali_pipes.draws import Draws
from dali_pipes.transforms import arguments, kernels, warps
from dali_pipes.transforms.base import Form
from dali_pipes.transforms.layers import IDLE, Layer
from dali_pipes.transforms.pixels import Inputs, Pixels, within

if TYPE_CHECKING:
    from dali_pipes.graph.stage import Plan


class Operation(NamedTuple):
    """One of a `Layer`'s operations, with its value for a policy's strength.

    `value` takes the strengths, random signs, and the images' (height, width).
    """

    name: str
    value: Callable[[np.ndarray, np.ndarray, np.ndarray], Any] = lambda strength, sign, sizes: 0


class Picks(NamedTuple):
    """`B×N` indices into a policy's operations, or -1 for none, and their strengths."""

    indices: np.ndarray
    strengths: np.ndarray


class Policy(Pixels, ABC):
    """Applies `_depth` picked operations in a row, or blends `_width` such chains."""

    _carries_targets = False
    interpolation: Any
    fill: Any

    @property
    @abstractmethod
    def _operations(self) -> Mapping[str, Operation]: ...

    @property
    @abstractmethod
    def _depth(self) -> int: ...

    @abstractmethod
    def _pick(self, random: Draws) -> Picks:
        """One chain for each sample."""

    def _blend(self) -> tuple[int, float] | None:
        """AugMix's width and alpha."""
        return None

    def _check(self) -> None:
        filters = arguments.filters(self, list(warps.FILTERS))
        self._set(interpolation=filters, fill=arguments.fill(self))

    def _form(self, form: Form) -> Form:
        self._layer(form)
        return form

    def _layer(self, form: Form) -> Layer:
        names = [operation.name for operation in self._operations.values()]
        return Layer(names, form.channels, self.interpolation, arguments.fill_for(self, form))

    def _chain(self, random: Draws, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`B×N` operation names and values."""
        picks = self._pick(random)
        signs = np.where(random.chance(0.5, (self._depth,)), -1.0, 1.0)
        values = np.zeros(picks.indices.shape)
        for index, operation in enumerate(self._operations.values()):
            at = np.nonzero(picks.indices == index)
            values[at] = operation.value(picks.strengths[at], signs[at], sizes[at[0]])
        names = np.array([*(operation.name for operation in self._operations.values()), IDLE])
        return names[picks.indices], values

    def _plan(self, random: Draws, batch: "Plan", form: Form) -> Mapping[str, Any]:
        layer = self._layer(form)
        feeds: dict[str, Any] = {}
        width, alpha = self._blend() or (1, 0)
        for chain in range(width):
            names, values = self._chain(random, batch.sizes)
            for turn in range(self._depth):
                planned = layer.plan(random, names[:, turn], values[:, turn], batch.sizes)
                feeds |= within(f"{chain}.{turn}", planned)
        if self._blend():
            feeds |= kernels.blend_feeds(blend_weights(random, width, alpha), batch.sizes)
        return feeds

    def _define(self, images: DataNode, inputs: Inputs) -> DataNode:
        layer, results = self._layer(inputs._form), [images]
        width, _ = self._blend() or (1, 0)
        for chain in range(width):
            results.append(images)
            for turn in range(self._depth):
                results[-1] = layer.define(results[-1], inputs._within(f"{chain}.{turn}"))
        return kernels.blend(results, inputs) if self._blend() else results[-1]


def blend_weights(random: Draws, width: int, alpha: float) -> np.ndarray:
    """For the original and each chain: a beta draw splits off the first, a Dirichlet the rest."""
    mixed = random.beta(alpha, alpha, (1,))
    return np.hstack([1 - mixed, mixed * random.dirichlet(alpha, width)])


def chain_of(random: Draws, choices: int, depth: int) -> np.ndarray:
    """AugMix's picks: `depth` of them, or one to three where that is not positive."""
    if depth > 0:
        return random.integers(0, choices, (depth,))
    lengths = random.integers(1, 4, (1,))
    return np.where(np.arange(3) < lengths, random.integers(0, choices, (3,)), -1)


def from_table(
    random: Draws, table: Sequence[Sequence[tuple[str, float, int]]], names: Sequence[str]
) -> Picks:
    """AutoAugment's picks: one row of (operation, probability, level) for each sample."""
    cells = np.array([[(names.index(name), p, level) for name, p, level in row] for row in table])
    rows = cells[random.integers(0, len(table))]
    applied = random.chance(rows[..., 1], (cells.shape[1],))
    return Picks(np.where(applied, rows[..., 0], -1).astype(np.int64), rows[..., 2])
