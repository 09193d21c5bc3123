"""Rotations and other affine maps.

A matrix here is `3×3`, takes an output's (x, y) to the input's, and counts from the top-left
corner of the first pixel, as Pillow's do.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from nvidia.dali import fn, types
from nvidia.dali.data_node import DataNode

from dali_pipes.draws import Draws
from dali_pipes.transforms import arguments
from dali_pipes.transforms.base import Form
from dali_pipes.transforms.pixels import Inputs, Pixels

if TYPE_CHECKING:
    from dali_pipes.graph.stage import Plan

FILTERS = {
    "nearest": types.INTERP_NN,
    "bilinear": types.INTERP_LINEAR,
    "bicubic": types.INTERP_CUBIC,
}
_IDENTITY = np.eye(3)[None]
_NUDGE = np.array([[0, 0, 2e-4], [0, 0, 2e-4], [0, 0, 0]])


def warp(
    images: DataNode,
    matrices: DataNode,
    interpolation: str,
    fill: Sequence[float],
    size: DataNode | None = None,
) -> DataNode:
    # Unlike `warp_affine`, this has bicubic filtering and a fill for each channel, and on the
    # CPU its bilinear filtering is ten times as fast.
    return fn.experimental.warp_perspective(
        images, matrix=matrices, interp_type=FILTERS[interpolation], fill_value=fill, size=size
    )


def for_dali(matrices: np.ndarray) -> np.ndarray:
    """The nudge makes a point on the line between two pixels fall where Pillow puts it."""
    return (matrices + _NUDGE).astype(np.float32)


def _identities(count: int) -> np.ndarray:
    return _IDENTITY.repeat(count, 0)


def shifts(offsets: np.ndarray) -> np.ndarray:
    matrices = _identities(len(offsets))
    matrices[:, :2, 2] = offsets
    return matrices


def shears(values: np.ndarray, axis: int) -> np.ndarray:
    """x grows with y for axis 0, and y with x for axis 1."""
    matrices = _identities(len(values))
    matrices[:, axis, 1 - axis] = values
    return matrices


def turns(degrees: np.ndarray) -> np.ndarray:
    """The image turns anticlockwise around the origin."""
    angles = np.radians(degrees)
    matrices = _identities(len(angles))
    matrices[:, 0, 0] = matrices[:, 1, 1] = np.cos(angles).round(15)
    matrices[:, 1, 0] = np.sin(angles).round(15)
    matrices[:, 0, 1] = -matrices[:, 1, 0]
    return matrices


def around(centres: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    moved: np.ndarray = shifts(centres) @ matrices @ shifts(-centres)
    return moved


class Warp(Pixels):
    """A transform that moves each image by one matrix."""

    _takes = "any"
    interpolation: Any
    fill: Any
    center: Sequence[float] | None

    def _matrices(self, random: Draws, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The matrices and the new sizes."""
        return shifts(np.zeros_like(sizes)), sizes

    def _check(self) -> None:
        if len(filters := arguments.filters(self, list(FILTERS))) != 1:
            raise self._refuse("interpolation", "one filter")
        self._set(interpolation=filters[0], fill=arguments.fill(self))
        if self.center is not None:
            if len(centre := arguments.numbers(self.center)) != 2:
                raise self._refuse("center", "(x, y)")
            self._set(center=centre)

    def _centres(self, sizes: np.ndarray) -> np.ndarray:
        return sizes[:, ::-1] / 2 if self.center is None else np.array([self.center], float)

    def _form(self, form: Form) -> Form:
        arguments.fill_for(self, form)
        return form

    def _plan(self, random: Draws, batch: "Plan", form: Form) -> Mapping[str, Any]:
        matrices, batch.sizes = self._matrices(random, batch.sizes)
        if batch.marks:
            batch.marks.move(np.linalg.inv(matrices), batch.active)
            batch.marks.clip(batch.sizes, batch.active)
        return {"matrix": for_dali(matrices), "size": batch.sizes.astype(np.float32)}

    def _define(self, images: DataNode, inputs: Inputs) -> DataNode:
        fill = arguments.fill_for(self, inputs._form)
        return warp(images, inputs["matrix"], self.interpolation, fill, inputs["size"])

    def _follow(self, ids: DataNode, inputs: Inputs, fill: int) -> DataNode:
        return warp(ids, inputs["matrix"], "nearest", [fill], inputs["size"])


@dataclass(frozen=True)
class RandomRotation(Warp):
    """Turn anticlockwise by an angle in `degrees`. `expand` grows the image to hold it all."""

    degrees: float | Sequence[float]
    interpolation: Any = "nearest"
    expand: bool = False
    center: Sequence[float] | None = None
    fill: Any = 0

    def __post_init__(self) -> None:
        self._check()
        self._set(degrees=arguments.around(self, "degrees", 0))

    def _form(self, form: Form) -> Form:
        form = super()._form(form)
        return replace(form, size=None, smallest=(1, 1), even=False) if self.expand else form

    def _matrices(self, random: Draws, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        degrees = random.uniform(*arguments.around(self, "degrees", 0))
        matrices = around(self._centres(sizes), turns(degrees))
        if not self.expand:
            return matrices, sizes
        extents = sizes[:, ::-1]
        corners = extents[:, :, None] * np.array([[0, 1, 1, 0], [0, 0, 1, 1]])
        moved = matrices[:, :2, :2] @ corners + matrices[:, :2, 2:]
        grown = (np.ceil(moved.max(2)) - np.floor(moved.min(2))).astype(np.int64)
        if self.center is None:  # Pillow transposes for quarter turns
            grown = np.where((degrees % 180 == 90)[:, None], sizes, grown)
        return matrices @ shifts((extents - grown) / 2), grown[:, ::-1]


@dataclass(frozen=True)
class RandomAffine(Warp):
    """Turn clockwise, shift by a share of the size, scale and shear, all at random."""

    degrees: float | Sequence[float]
    translate: Sequence[float] | None = None
    scale: Sequence[float] | None = None
    shear: float | Sequence[float] | None = None
    interpolation: Any = "nearest"
    fill: Any = 0
    center: Sequence[float] | None = None

    def __post_init__(self) -> None:
        self._check()
        self._set(degrees=arguments.around(self, "degrees", 0))
        if self.translate is not None:
            shares = arguments.numbers(self.translate)
            if len(shares) != 2 or not 0 <= min(shares) <= max(shares) <= 1:
                raise self._refuse("translate", "two numbers from 0 to 1")
            self._set(translate=shares)
        if self.scale is not None:
            self._set(scale=arguments.interval(self, "scale", 1e-6, math.inf))
        if self.shear is not None:
            both = arguments.numbers(self.shear)
            self._set(shear=both if len(both) == 4 else (*arguments.around(self, "shear", 0), 0, 0))

    def _matrices(self, random: Draws, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        degrees = random.uniform(*arguments.around(self, "degrees", 0))
        reach = sizes[:, ::-1] * np.array(self.translate or (0, 0))
        offsets = np.rint(random.uniform(-reach, reach, (2,)))
        low, high = self.scale or (1, 1)
        scales = random.uniform(low, high)
        limits = np.radians(np.array(self.shear or (0, 0, 0, 0)))
        slopes = np.tan(random.uniform(limits[::2], limits[1::2], (2,)))
        linear = shears(slopes[:, 0], 0) @ shears(slopes[:, 1], 1) @ turns(-degrees)
        linear[:, :2] /= scales[:, None, None]
        return around(self._centres(sizes), linear) @ shifts(-offsets), sizes
