"""A window's resize: DALI's operator, or on the CPU one that also flips and normalizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from nvidia.dali import fn, types
from nvidia.dali.data_node import DataNode

from dali_pipes.draws import Draws
from dali_pipes.graph.dali_internals import numba_function
from dali_pipes.graph.stage import Graph
from dali_pipes.transforms.base import Resizing, Size

#: DALI's filter, and how many pixels it reaches on each side before antialiasing widens it.
_FILTERS = {
    "nearest": (types.INTERP_NN, 1),
    "bilinear": (types.INTERP_LINEAR, 1),
    "bicubic": (types.INTERP_CUBIC, 2),
    "lanczos": (types.INTERP_LANCZOS3, 3),
}


class Encoding(NamedTuple):
    """How the fused operator writes a level from 0 to 255: as `(level - mean) * scale`."""

    floats: bool = False
    channels_first: bool = False
    scale: Sequence[float] = (1,)
    mean: Sequence[float] = (0,)


@dataclass(frozen=True)
class Resampler:
    """`name` is the window's, and prefixes the feeds."""

    name: str
    move: Resizing

    @property
    def smooth(self) -> bool:
        return "nearest" not in self.move.interpolation

    def reach(self, scale: np.ndarray) -> np.ndarray:
        """How many input pixels the filter takes in on each side."""
        reach = max(_FILTERS[name][1] for name in self.move.interpolation)
        return reach * (np.maximum(scale, 1) if self.move.antialias else np.ones_like(scale))

    def choose(self, random: Draws) -> np.ndarray:
        """Each sample's filter, as its place among the interpolations."""
        count = len(self.move.interpolation)
        return random.integers(0, count) if count > 1 else np.zeros(len(random), np.int64)

    def plan(self, start: np.ndarray, end: np.ndarray, filters: np.ndarray) -> dict[str, Any]:
        """The feeds with which `define` resizes the boxes from `start` to `end`."""
        codes = np.array([int(_FILTERS[name][0]) for name in self.move.interpolation], np.int32)
        box = {"roi_start": start.astype(np.float32), "roi_end": end.astype(np.float32)}
        return {**box, "filter": codes[filters]}

    def define(self, graph: Graph, images: DataNode, size: Size | None, boxed: bool) -> DataNode:
        """`boxed` tells whether the planned box can differ from the whole input."""
        if graph.backend.gpu:
            example = self.plan(np.zeros((1, 2)), np.zeros((1, 2)), np.zeros(1, np.int64))
            graph.stack({f"{self.name}.{key}": value for key, value in example.items()})
        kind = _FILTERS[self.move.interpolation[0]][0]
        if len(self.move.interpolation) > 1:
            codes = self._input(graph, "filter")
            kind = fn.reinterpret(codes, dtype=types.DALIDataType.INTERP_TYPE)
        box = {key: self._input(graph, key) for key in ("roi_start", "roi_end") if boxed}
        sizes = size or self._input(graph, "size")
        return fn.resize(images, size=sizes, interp_type=kind, antialias=self.move.antialias, **box)

    def plan_fused(
        self,
        box: np.ndarray,
        filters: np.ndarray,
        shapes: np.ndarray,
        encoding: Encoding,
    ) -> dict[str, Any]:
        """The feeds for `define_fused`: boxes (top, left, bottom, right), to `shapes` (H, W, C)."""
        settings = np.empty((len(box), 14))
        settings[:, :4] = box
        settings[:, 4] = np.array([_FILTERS[name][1] for name in self.move.interpolation])[filters]
        settings[:, 5:8] = self.move.antialias, encoding.floats, encoding.channels_first
        settings[:, 8:11], settings[:, 11:] = encoding.scale, encoding.mean
        # The operator sizes its outputs by its inputs' shapes alone, so empty arrays carry them.
        shapes = shapes[:, [2, 0, 1]] if encoding.channels_first else shapes
        if (shapes == shapes[0]).all():
            return {"settings": settings, "shape": np.empty((len(box), *shapes[0], 0), np.uint8)}
        return {"settings": settings, "shape": [np.empty((*s, 0), np.uint8) for s in shapes]}

    def define_fused(self, graph: Graph, images: DataNode, encoding: Encoding) -> DataNode:
        """For uint8 images on the CPU. A box that ends before it starts comes out flipped."""
        from dali_pipes.graph import resize_kernel  # imports numba, which a GPU does not need

        inputs = [
            (images, types.UINT8, 3),
            (self._input(graph, "settings"), types.FLOAT64, 1),
            (self._input(graph, "shape"), types.UINT8, 4),
        ]
        output = types.FLOAT if encoding.floats else types.UINT8, 3
        addresses = (function.address for function in resize_kernel.callbacks())
        images = numba_function(inputs, output, *addresses)
        return fn.reshape(images, layout="CHW" if encoding.channels_first else "HWC")

    def _input(self, graph: Graph, key: str) -> DataNode:
        return graph.input(f"{self.name}.{key}")
