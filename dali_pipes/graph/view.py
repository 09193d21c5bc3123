"""The host's side of a window: where each sample's moves lead."""

from typing import Any

import numpy as np

from dali_pipes.draws import Draws
from dali_pipes.graph.marks import axis_maps
from dali_pipes.graph.stage import Plan
from dali_pipes.transforms.base import Cropping, Flipping, Move, Padding, SampleError, Sifting


class View:
    """Where a batch's outputs come from; every array is `B×2`, as (vertical, horizontal).

    The box (`corner`, `extent`) of the input is resized to `scaled`; of that, the box
    (`offset`, `size`) is kept; and that is `flipped`. The batch's marks move along.
    """

    def __init__(self, batch: Plan) -> None:
        self.marks, self.active = batch.marks, batch.active
        self.corner = self.offset = np.zeros_like(batch.sizes)
        self.extent = self.size = batch.sizes
        self.scaled: np.ndarray | None = None
        self.flipped = np.zeros(batch.sizes.shape, bool)

    def apply(self, move: Move, random: Draws, name: str) -> None:
        if isinstance(move, Sifting):
            assert self.marks
            unwanted, box = move.rule(random, self.size, self.marks)
            self.marks.drop(unwanted, self.active)
            if move.crops:
                self._crop(box[0], box[1], name, "")
        elif isinstance(move, Cropping):
            corner, size = move.rule(random, self.size)
            self._crop(corner, size, name, move.advice)
        elif isinstance(move, Padding):
            before, after = move.rule(random, self.size)
            size = self.size + before + after
            self._check(
                size < self.size, size, f"{name} cannot pad {{had}} to {{wanted}}; resize first"
            )
            self._frame(-before, size)
        elif isinstance(move, Flipping):
            self._flip(move.rule(random, self.size)[:, None] & (np.arange(2) == move.axis))
        else:
            scaled = np.broadcast_to(move.rule(random, self.size), self.size.shape)
            if self.marks:
                self.marks.move(axis_maps(scaled / self.size), self.active)
            self.scaled = self.size = scaled

    def matrices(self) -> np.ndarray:
        """`B×3×3` maps from output to input (x, y), for a view that is not resized."""
        signs = np.where(self.flipped, -1, 1)
        return axis_maps(signs, self.corner + self.flipped * self.size).astype(np.float32)

    def _crop(self, corner: Any, size: Any, name: str, advice: str) -> None:
        size = np.broadcast_to(size, self.size.shape)
        message = f"{name} cannot cut {{wanted}} pixels out of {{had}}; {advice}"
        self._check((size > self.size) | (size < 1), size, message)
        self._frame(corner, np.maximum(size, 1))  # samples only planned along must not fail
        if self.marks:
            self.marks.clip(self.size, self.active)

    def _frame(self, corner: Any, size: np.ndarray) -> None:
        if self.marks:
            self.marks.shift(-np.broadcast_to(corner, size.shape), self.active)
        corner = np.where(self.flipped, self.size - corner - size, corner)
        if self.scaled is None:
            self.corner, self.extent = self.corner + corner, size
        else:
            self.offset = self.offset + corner
        self.size = size

    def _flip(self, axes: np.ndarray) -> None:
        self.flipped ^= axes
        if self.marks:
            matrices = axis_maps(np.where(axes, -1, 1), axes * self.size)
            self.marks.move(matrices, self.active, mirrors=True)

    def _check(self, unfit: np.ndarray, wanted: np.ndarray, message: str) -> None:
        if unfit.any() and (failed := unfit.any(1) & self.active).any():
            place = int(failed.argmax())
            had, size = ("×".join(map(str, sizes[place])) for sizes in (self.size, wanted))
            raise SampleError(place, message.format(had=had, wanted=size))
