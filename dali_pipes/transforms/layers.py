"""Running a different operation on each sample of a batch.

The host chooses the operations. All geometric ones fold into one warp with a matrix for each
sample, and every other kernel changes only the samples that chose it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from nvidia.dali.data_node import DataNode

from dali_pipes.draws import Draws
from dali_pipes.transforms import gpu_kernels, kernels, warps
from dali_pipes.transforms.base import Form
from dali_pipes.transforms.kernels import Kernel
from dali_pipes.transforms.pixels import Inputs, within

if TYPE_CHECKING:
    from dali_pipes.graph.stage import Plan

#: The operation that changes nothing.
IDLE = ""
_WARPS = ("shear_x", "shear_y", "shift_x", "shift_y", "rotate")
#: Numbers compare much faster than names.
_CODES = {name: code for code, name in enumerate([IDLE, *kernels.KERNELS, *_WARPS])}


@dataclass(frozen=True)
class Layer:
    """Gives each sample one of `operations`: a kernel's name, a geometric one, or `IDLE`."""

    operations: Sequence[str]
    channels: int
    gpu: bool
    interpolation: Sequence[str] = ()
    fill: Sequence[float] = ()

    def choose_filters(self, random: Draws, turns: int) -> np.ndarray:
        """Each sample's place among the interpolations, for this many uses of the layer."""
        if not self._filters:
            return np.zeros((len(random), turns), np.int64)
        return random.integers(0, len(self._filters), (turns,))

    def plan(
        self, chosen: np.ndarray, values: np.ndarray, sizes: np.ndarray, filters: Any = 0
    ) -> dict[str, np.ndarray]:
        """`chosen` holds each sample's place among the operations, or -1 for none."""
        picked = np.array([_CODES[name] for name in (*self.operations, IDLE)])[chosen]
        feeds: dict[str, np.ndarray] = {}
        for name, kernel in self._kernels.items():
            mask = picked == _CODES[name]
            if name == "sharpness":  # which leaves the rim alone, and a thin image is all rim
                mask &= np.minimum(*sizes.T) > 2
            own = kernel.plan(np.where(mask, values, self._neutral.get(name, 0)), sizes)
            feeds |= {name: mask, **within(name, own)}
        if self._filters:
            amounts = [np.where(picked == _CODES[name], values, 0) for name in _WARPS]
            feeds["matrix"] = warps.for_dali(_matrices(sizes, *amounts))
            moves = (picked >= _CODES[_WARPS[0]]) & (values != 0)
            feeds |= {name: moves & (filters == i) for i, name in enumerate(self._filters)}
        return feeds

    def define(self, images: DataNode, inputs: Inputs) -> DataNode:
        for name, kernel in self._kernels.items():
            run = partial(_run, kernel, inputs._within(name))
            images = run(images) if name in self._neutral else inputs.where(name, images, run)
        for name in self._filters:
            images = inputs.where(name, images, partial(self._warp, name, inputs))
        return images

    @cached_property
    def _kernels(self) -> dict[str, Kernel]:
        known = gpu_kernels.KERNELS if self.gpu else kernels.KERNELS
        return {name: known[name] for name in kernels.useful(self.operations, self.channels)}

    @property
    def _neutral(self) -> Mapping[str, float]:
        return gpu_kernels.NEUTRAL if self.gpu else {}

    @property
    def _filters(self) -> Sequence[str]:
        return self.interpolation if set(_WARPS) & set(self.operations) else ()

    def _warp(self, interpolation: str, inputs: Inputs, images: DataNode) -> DataNode:
        return warps.warp(images, inputs["matrix"], interpolation, self.fill)


def plan_one(
    name: str, applied: np.ndarray, values: np.ndarray, batch: "Plan", form: Form
) -> dict[str, np.ndarray]:
    """The feeds with which `define_one` applies one kernel to some samples."""
    layer = Layer([name], form.channels, batch.backend.gpu)
    return layer.plan(np.where(applied, 0, -1), values, batch.sizes)


def define_one(name: str, images: DataNode, inputs: Inputs) -> DataNode:
    return Layer([name], inputs.channels, inputs._gpu).define(images, inputs)


def _matrices(
    sizes: np.ndarray,
    shear_x: np.ndarray,
    shear_y: np.ndarray,
    shift_x: np.ndarray,
    shift_y: np.ndarray,
    degrees: np.ndarray,
) -> np.ndarray:
    """A sample has one amount at most. It turns around its centre, and shears from its corner."""
    matrices, (y, x) = warps.turns(degrees), sizes.T / 2
    cos, sin = matrices[:, 0, 0], matrices[:, 1, 0]
    matrices[:, 0, 2] = x - (cos * x - sin * y) - shift_x
    matrices[:, 1, 2] = y - (sin * x + cos * y) - shift_y
    matrices[:, 0, 1] += shear_x
    matrices[:, 1, 0] += shear_y
    return matrices


def _run(kernel: Kernel, inputs: Inputs, images: DataNode) -> DataNode:
    return kernel.define(images, inputs)
