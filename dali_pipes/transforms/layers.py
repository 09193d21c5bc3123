"""Running a different operation on each sample of a batch.

The host chooses the operations. All geometric ones fold into one warp with a matrix for each
sample, and every other kernel runs only on the samples that chose it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from nvidia.dali.data_node import DataNode

from dali_pipes.draws import Draws
from dali_pipes.transforms import warps
from dali_pipes.transforms.kernels import KERNELS, useful
from dali_pipes.transforms.pixels import Inputs, within

IDLE = ""
_MATRICES = {
    "shear_x": lambda values, sizes: warps.shears(values, 0),
    "shear_y": lambda values, sizes: warps.shears(values, 1),
    "shift_x": lambda values, sizes: warps.shifts(-values[:, None] * [1, 0]),
    "shift_y": lambda values, sizes: warps.shifts(-values[:, None] * [0, 1]),
    "rotate": lambda values, sizes: warps.around(sizes[:, ::-1] / 2, warps.turns(values)),
}


@dataclass(frozen=True)
class Layer:
    """Gives each sample one of `operations`: a kernel's name, a geometric one, or `IDLE`."""

    operations: Sequence[str]
    channels: int
    interpolation: Sequence[str] = ()
    fill: Sequence[float] = ()

    def plan(
        self, random: Draws, chosen: np.ndarray, values: np.ndarray, sizes: np.ndarray
    ) -> dict[str, Any]:
        feeds: dict[str, Any] = {}
        for name in useful(self.operations, self.channels):
            mask = chosen == name
            if name == "sharpness":  # which leaves the rim alone, and a thin image is all rim
                mask &= sizes.min(1) > 2
            feeds |= {name: mask, **within(name, KERNELS[name].plan(values * mask, sizes))}
        if self._filters:
            matrices = warps.shifts(np.zeros_like(sizes))
            for name, make in _MATRICES.items():
                mask = chosen == name
                matrices[mask] = make(values[mask], sizes[mask])
            feeds["matrix"] = warps.for_dali(matrices)
            moves = np.isin(chosen, list(_MATRICES)) & (values != 0)
            filters = random.integers(0, len(self._filters))
            feeds |= {name: moves & (filters == i) for i, name in enumerate(self._filters)}
        return feeds

    def define(self, images: DataNode, inputs: Inputs) -> DataNode:
        for name in useful(self.operations, self.channels):
            kernel = partial(_run, name, inputs._within(name))
            images = inputs.where(name, images, kernel)
        for name in self._filters:
            images = inputs.where(name, images, partial(self._warp, name, inputs))
        return images

    @property
    def _filters(self) -> Sequence[str]:
        return self.interpolation if _MATRICES.keys() & set(self.operations) else ()

    def _warp(self, interpolation: str, inputs: Inputs, images: DataNode) -> DataNode:
        return warps.warp(images, inputs["matrix"], interpolation, self.fill)


def _run(name: str, inputs: Inputs, images: DataNode) -> DataNode:
    return KERNELS[name].define(images, inputs)
