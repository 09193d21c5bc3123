"""Following a batch through the steps of a `FusedGeometry`, on the host."""

import numpy as np
from numpy.typing import ArrayLike

from dali_pipes.fields.coordinates import axis_maps
from dali_pipes.graph.stage import BatchParams
from dali_pipes.ir import Node, ops
from dali_pipes.ir.spec import MOST_PIXELS
from dali_pipes.sampling import BatchRng


class CropState:
    """Where a batch's outputs come from; every array is `B×2`, as (vertical, horizontal).

    The box (`corner`, `extent`) of the input is resized to `scaled`; of that, the box
    (`offset`, `size`) is kept; and that is `flipped`. The batch's boxes and points move along.
    """

    def __init__(self, batch: BatchParams) -> None:
        self.coordinates, self.active = batch.coordinates, batch.active
        self.corner = self.offset = np.zeros_like(batch.sizes)
        self.extent = self.size = batch.sizes
        self.scaled: np.ndarray | None = None
        #: Each sample's filter, as its index among the interpolations.
        self.filters = np.zeros(len(batch.sizes), np.int64)
        self.flipped = np.zeros(batch.sizes.shape, bool)

    def apply(self, step: Node[ops.Op], random: BatchRng) -> None:
        op = step.op
        if isinstance(op, ops.FilterObjects):
            unwanted, box = op.draw(random, self.size, self.coordinates)
            self.coordinates.drop(unwanted, self.active)
            if op.crops:
                self._crop(box[0], box[1], step.title, advice="")
        elif isinstance(op, ops.Crop):
            corner, size = op.draw(random, self.size)
            self._crop(corner, size, step.title, op.advice, op.cuts_targets)
            if op.draw_unread:  # a decoder has least to do for an image's first rows
                self.offset = np.where(op.draw_unread(random)[:, None], 0, self.offset)
        elif isinstance(op, ops.Clamp) and op.boxes:
            self.coordinates.clip(self.size, self.active, points=False)
        elif isinstance(op, ops.Clamp):
            self.coordinates.clamp_points(self.size, self.active)
        elif isinstance(op, ops.Pad):
            self._pad(op, random, step.title)
        elif isinstance(op, ops.Flip):
            self._flip(op, random)
        elif isinstance(op, ops.Resize):
            self._resize(op, random)

    def matrices(self) -> np.ndarray:
        """`B×3×3` maps from output to input (x, y), where nothing is resized."""
        signs = np.where(self.flipped, -1, 1)
        return axis_maps(signs, self.corner + self.flipped * self.size).astype(np.float32)

    def check_limit(self, name: str) -> None:
        """Refuse sizes that no memory holds, before any is allocated."""
        for sizes in (self.extent, self.size):
            is_huge = sizes.prod(1, dtype=float, keepdims=True) > MOST_PIXELS
            self._check(is_huge, sizes, f"{name} would make an image of {{wanted}} pixels")

    def _crop(
        self, corner: ArrayLike, size: ArrayLike, name: str, advice: str, cuts: bool = True
    ) -> None:
        size = np.broadcast_to(size, self.size.shape)
        message = f"{name} cannot cut {{wanted}} pixels out of {{had}}; {advice}"
        self._check((size > self.size) | (size < 1), size, message)
        self._keep_window(corner, np.maximum(size, 1))  # an inactive sample may not fit
        if self.coordinates and cuts:
            self.coordinates.clip(self.size, self.active)

    def _pad(self, op: ops.Pad, random: BatchRng, name: str) -> None:
        before, after = op.draw(random, self.size)
        size = self.size + before + after
        self._check(
            size < self.size, size, f"{name} cannot pad {{had}} to {{wanted}}; resize first"
        )
        self._keep_window(-before, size)

    def _resize(self, op: ops.Resize, random: BatchRng) -> None:
        scaled = np.broadcast_to(op.draw(random, self.size), self.size.shape)
        if self.coordinates:
            self.coordinates.move(axis_maps(scaled / self.size), self.active)
        self.scaled = self.size = scaled
        if len(op.interpolation) > 1:
            self.filters = random.integers(0, len(op.interpolation))

    def _keep_window(self, corner: ArrayLike, size: np.ndarray) -> None:
        """Crop to this box of the images as they are now. Beyond their edges, that pads."""
        corner = np.asarray(corner)
        if self.coordinates:
            self.coordinates.shift(-np.broadcast_to(corner, size.shape), self.active)
        unflipped_corner = np.where(self.flipped, self.size - corner - size, corner)
        if self.scaled is None:
            self.corner, self.extent = self.corner + unflipped_corner, size
        else:
            self.offset = self.offset + unflipped_corner
        self.size = size

    def _flip(self, op: ops.Flip, random: BatchRng) -> None:
        chosen = op.draw(random, self.size)
        flips = np.zeros_like(self.flipped)
        flips[:, op.axis] = chosen
        self.flipped ^= flips
        if self.coordinates:
            matrices = axis_maps(np.where(flips, -1, 1), flips * self.size)
            self.coordinates.move(matrices, self.active, mirrors=True)
        if op.keypoint_order:
            self.coordinates.swap(np.array(op.keypoint_order), chosen & self.active)

    def _check(self, unfit: np.ndarray, wanted: np.ndarray, message: str) -> None:
        """Raise for the first active sample that is `unfit` along some axis."""
        if not unfit.any():
            return
        failed = unfit.any(1) & self.active
        if failed.any():
            sample = int(failed.argmax())
            had, size = ("×".join(map(str, sizes[sample])) for sizes in (self.size, wanted))
            raise ops.SampleError(sample, message.format(had=had, wanted=size))
