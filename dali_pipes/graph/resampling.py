"""A window's resize: one operator on the GPU, and the quickest way to its pixels on the CPU."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from nvidia.dali import fn, types
from nvidia.dali.data_node import DataNode

from dali_pipes.draws import Draws
from dali_pipes.graph.marks import axis_maps
from dali_pipes.graph.stage import Graph
from dali_pipes.transforms.base import Resizing, Size

#: DALI's filter, and how many pixels it reaches on each side before antialiasing widens it.
_FILTERS = {
    "nearest": (types.INTERP_NN, 1),
    "bilinear": (types.INTERP_LINEAR, 1),
    "bicubic": (types.INTERP_CUBIC, 2),
    "lanczos": (types.INTERP_LANCZOS3, 3),
}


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

    def choose(self, random: Draws) -> dict[str, np.ndarray]:
        """Each sample's filter, where there is a choice."""
        if len(self.move.interpolation) == 1:
            return {}
        codes = np.array([int(_FILTERS[name][0]) for name in self.move.interpolation], "i4")
        return {"filter": codes[random.integers(0, len(codes))]}

    def plan(
        self, start: np.ndarray, end: np.ndarray, size: np.ndarray, extent: np.ndarray
    ) -> dict[str, np.ndarray]:
        """The feeds to resize the box from `start` to `end`, of an input `extent`, to `size`."""
        step = (end - start) / size
        wide = np.column_stack([size[:, 0], self._wider(np.abs(step), size, extent[:, 1])])
        feeds = {
            "roi_start": start,
            "roi_end": end,
            "wide_end": np.where(wide == size, end, start + step * wide),
            "wide": wide,
            "zoom": axis_maps(step, start),
        }
        feeds = {key: value.astype(np.float32) for key, value in feeds.items()}
        return {**feeds, "grows": (np.abs(step) <= 1).all(1), "kept": size.astype(np.int32)}

    def widens(self, graph: Graph) -> bool:
        """Whether the output can have spare columns on its right, for `trim` to cut off."""
        return self.smooth and not graph.gpu

    def define(self, graph: Graph, images: DataNode, size: Size | None, boxed: bool) -> DataNode:
        """`boxed` tells whether the planned box can differ from the whole input."""
        if not self.widens(graph):
            bounds = ("roi_start", "roi_end") if boxed else ()
            box = {bound: self._input(graph, bound) for bound in bounds}
            return self._resize(graph, images, size=size or self._input(graph, "size"), **box)
        shrink = partial(self._resize_rows_first, graph)
        if self.move.interpolation != ("bilinear",):
            return shrink(images)
        return graph.where(f"{self.name}.grows", images, partial(self._enlarge, graph), shrink)

    def trim(self, graph: Graph, images: DataNode) -> DataNode:
        return fn.slice(images, start=[0, 0], shape=self._input(graph, "kept"), axes=[0, 1])

    def _input(self, graph: Graph, key: str) -> DataNode:
        return graph.input(f"{self.name}.{key}")

    def _resize(self, graph: Graph, images: DataNode, **options: Any) -> DataNode:
        kind = _FILTERS[self.move.interpolation[0]][0]
        if len(self.move.interpolation) > 1:
            codes = self._input(graph, "filter")
            kind = fn.reinterpret(codes, dtype=types.DALIDataType.INTERP_TYPE)
        return fn.resize(images, interp_type=kind, antialias=self.move.antialias, **options)

    def _resize_rows_first(self, graph: Graph, images: DataNode) -> DataNode:
        size, start, end = (self._input(graph, key) for key in ("wide", "roi_start", "wide_end"))
        return self._resize(graph, images, size=size, roi_start=start, roi_end=end)

    def _wider(self, scale: np.ndarray, size: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The output width at which DALI resizes vertically first, where that pays.

        DALI orders the two passes by a cost model that suits GPUs. On the CPU its horizontal pass
        is by far the slowest, above all when it comes first, on bytes and on all the input's rows.
        A few more output columns at the same scale tip the model, and are cut off again. Should
        the model change, the pixels stay the same.
        """
        taps = np.ceil(2 * self.reach(scale))
        down, across = taps[:, 0] + 3, 1.4 * taps[:, 1] + 3  # the model's cost of a pixel
        rows, width = scale[:, 0], size[:, 1]  # `rows` of the input for each of the output
        tipping = down * columns / np.maximum(across * (rows - 1) + down, 1e-3)
        wider = (tipping // 8 + 1) * 8
        return np.where((tipping >= width) & (wider < 1.5 * rows * width), wider, width)

    def _enlarge(self, graph: Graph, images: DataNode) -> DataNode:
        """Enlarging needs no antialiasing, and on the CPU a warp does it in half the time."""
        matrices, size = (self._input(graph, key) for key in ("zoom", "size"))
        return fn.experimental.warp_perspective(
            images, matrix=matrices, size=size, border_mode="replicate"
        )
