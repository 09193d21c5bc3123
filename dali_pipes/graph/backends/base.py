"""What a device decides for itself."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from nvidia.dali.data_node import DataNode

from dali_pipes.fields import Size
from dali_pipes.graph.backends.kernels import Kernel
from dali_pipes.graph.builder import Inputs


class Backend(ABC):
    #: Where the pixels are, by DALI's name for it.
    device: str
    #: The operators for each of `ops.ADJUSTMENTS` that is not a warp.
    kernels: ClassVar[Mapping[str, Kernel]]
    #: Whether small inputs are fed together, and whether uint8 images go to numba's operators.
    stacks_inputs: ClassVar[bool]
    uses_numba: ClassVar[bool]

    @abstractmethod
    def decoder_options(self, region: bool) -> dict[str, Any]:
        """Arguments for DALI's image decoder, which decodes a region or the whole image."""

    @abstractmethod
    def shift_frames(
        self, frames: DataNode, inputs: Inputs, size: Size, fill: float | None
    ) -> DataNode:
        """Move each frame by whole pixels, as the input `matrix` says. No `fill` repeats edges."""

    @abstractmethod
    def shift_inputs(self, matrices: np.ndarray) -> dict[str, np.ndarray]: ...

    @abstractmethod
    def blend(self, batches: Sequence[DataNode], inputs: Inputs) -> DataNode:
        """A weighted sum of uint8 images."""

    @abstractmethod
    def blend_inputs(self, weights: np.ndarray, sizes: np.ndarray) -> dict[str, np.ndarray]: ...

    @abstractmethod
    def remap(self, images: DataNode, inputs: Inputs, nearest: bool) -> DataNode:
        """Read each pixel at the (x, y) of the input `places`. Images have a border of one more."""
