"""What all augmentation policies share: chains of chosen operations, and AugMix's blend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from nvidia.dali.data_node import DataNode

from dali_pipes.draws import Draws
from dali_pipes.transforms import arguments, gpu_kernels, kernels, warps
from dali_pipes.transforms.base import Form
from dali_pipes.transforms.layers import Layer
from dali_pipes.transforms.pixels import Inputs, Pixels, narrowed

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
        arguments.fill_for(self, form)
        return form

    def _layer(self, form: Form, gpu: bool) -> Layer:
        names = [operation.name for operation in self._operations.values()]
        return Layer(names, form.channels, gpu, self.interpolation, arguments.fill_for(self, form))

    def _chains(
        self, random: Draws, sizes: np.ndarray, layer: Layer
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The arguments of `Layer.plan`, with the batch repeated for each turn of each chain.

        NumPy's cost is mostly for each call, so one long batch is far cheaper than many.
        """
        width, _ = self._blend() or (1, 0)
        drawn = [
            (
                *self._pick(random),
                np.where(random.chance(0.5, (self._depth,)), -1.0, 1.0),
                layer.choose_filters(random, self._depth),
            )
            for _ in range(width)
        ]
        chosen, strengths, signs, filters = (
            np.hstack(part).T.ravel() for part in zip(*drawn, strict=True)
        )
        sizes, values = np.tile(sizes, (width * self._depth, 1)), np.zeros(len(chosen))
        order = chosen.argsort(kind="stable")  # each operation's picks in one run
        bounds = np.searchsorted(chosen[order], np.arange(len(self._operations) + 1)).tolist()
        ranked = strengths[order], signs[order], sizes[order]
        for operation, (low, high) in zip(self._operations.values(), pairwise(bounds), strict=True):
            values[order[low:high]] = operation.value(*[column[low:high] for column in ranked])
        return chosen, values, sizes, filters

    def _plan(self, random: Draws, batch: "Plan", form: Form) -> Mapping[str, Any]:
        gpu, count = batch.backend.gpu, len(random)
        layer = self._layer(form, gpu)
        width, alpha = self._blend() or (1, 0)
        feeds: dict[str, Any] = {}
        for name, planned in layer.plan(*self._chains(random, batch.sizes, layer)).items():
            turns = narrowed(planned).reshape(width * self._depth, count, *planned.shape[1:])
            feeds |= {f"{turn}.{name}": rows for turn, rows in enumerate(turns)}
        if self._blend():
            weights = blend_weights(random, width, alpha)
            feeds |= (gpu_kernels if gpu else kernels).blend_feeds(weights, batch.sizes)
        return feeds

    def _define(self, images: DataNode, inputs: Inputs) -> DataNode:
        layer, results = self._layer(inputs._form, inputs._gpu), [images]
        width, _ = self._blend() or (1, 0)
        for chain in range(width):
            results.append(images)
            for turn in range(chain * self._depth, (chain + 1) * self._depth):
                results[-1] = layer.define(results[-1], inputs._within(str(turn)))
        if not self._blend():
            return results[-1]
        return (gpu_kernels if inputs._gpu else kernels).blend(results, inputs)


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
