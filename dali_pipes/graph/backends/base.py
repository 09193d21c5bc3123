"""What a device decides for itself."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from nvidia.dali.data_node import DataNode

from dali_pipes.aliases import Keywords
from dali_pipes.fields import Size
from dali_pipes.graph.backends.kernels import Kernel
from dali_pipes.graph.builder import Inputs
from dali_pipes.ir import Node, OpGraph, ops

if TYPE_CHECKING:
    from dali_pipes.graph.stage import Stage


class Backend(ABC):
    #: Where the pixels are, by DALI's name for it.
    device: str
    #: DALI's operators for those of `ops.ADJUSTMENTS` that it may run outside a pixel program.
    kernels: ClassVar[Mapping[str, Kernel]]
    #: Whether small inputs are fed together.
    stacks_inputs: ClassVar[bool]
    #: Whether the image decoder may skip what a first crop leaves out.
    decodes_regions: bool = True
    #: Whether videos are decoded on the device where that is possible.
    uses_nvdec: bool = True
    #: Whether it makes a GPU's graph, if only to rehearse it on the CPU.
    is_for_gpu: ClassVar[bool] = False

    @abstractmethod
    def optimize(self, graph: OpGraph, decode_regions: bool) -> OpGraph:
        """Run this device's passes. `decode_regions` lets a first crop move into the decoder."""

    @abstractmethod
    def stage_type(self, node: Node[ops.Op], packed: bool) -> "type[Stage]":
        """The stage that runs a node of an optimized graph."""

    def before_python(self, decodes: bool) -> "Backend":
        """The back end for a section whose images then go to Python, and so to the host."""
        return self

    def without_kernel(self) -> "Backend":
        """The back end for a pipeline whose output must be finished when it leaves DALI."""
        return self

    def stages(self, nodes: Sequence[Node[ops.Op]], packed: bool) -> "list[Stage]":
        return [self.stage_type(node, packed)(node, self, packed) for node in nodes]

    @abstractmethod
    def decoder_options(self, region: bool, largest: Size) -> Keywords:
        """Arguments for DALI's image decoder, which decodes a region or the whole image.

        No image is higher or wider than `largest`.
        """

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
    def same_shape(self, images: DataNode, changed: DataNode, name: Mapping[str, str]) -> DataNode:
        """`changed`, after an operator that fails unless it has the images' shapes.

        DALI has no assertion. `name` holds the arguments that name that operator in the error.
        """

    @abstractmethod
    def remap(
        self, images: DataNode, xs: DataNode, ys: DataNode, inputs: Inputs, nearest: bool
    ) -> DataNode:
        """Read each pixel at its x and y, or at the nearest place within the image.

        The images have a border of one pixel. With it, their size is the input `padded`, and their
        last row and column the input `last`.
        """
