"""Folding a run of pads, crops, flips and a resize into at most three operators."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from nvidia.dali import fn, types
from nvidia.dali.data_node import DataNode

from dali_pipes.graph.marks import axis_maps
from dali_pipes.graph.stage import Graph, Plan, Stage
from dali_pipes.graph.view import View
from dali_pipes.transforms.base import (
    Flipping,
    Form,
    Move,
    Padding,
    Resizing,
    Sifting,
    Transform,
)

#: DALI's filter, and how many pixels it reaches on each side before antialiasing widens it.
FILTERS = {
    "nearest": (types.INTERP_NN, 1),
    "bilinear": (types.INTERP_LINEAR, 1),
    "bicubic": (types.INTERP_CUBIC, 2),
    "lanczos": (types.INTERP_LANCZOS3, 3),
}
_BORDERS = {
    "constant": "pad",
    "edge": "clamp",
    "reflect": "reflect_101",
    "symmetric": "reflect_1001",
}


class Window(Stage):
    """Moves in the order pad, crops, resize, crops, each optional, with flips anywhere."""

    def __init__(self, name: str, form: Form) -> None:
        super().__init__(name, form)
        self.moves: list[tuple[str, Transform, Move]] = []
        self.padding: Padding | None = None
        self.resizing: Resizing | None = None
        self.crops_input = self.crops_resized = False
        self.flips: set[int] = set()
        #: Set by the builder: the decoder cuts out the region; the next stage mirrors.
        self.decodes = self.mirrors_later = False

    def accepts(self, move: Move) -> bool:
        if isinstance(move, Padding):  # padding after a crop must not bring pixels back
            return not (self.padding or self.resizing or self.crops_input)
        return not (isinstance(move, Resizing) and self.resizing)

    def add(self, stream: str, transform: Transform, move: Move) -> None:
        """`stream` names the move's random numbers."""
        self.moves.append((stream, transform, move))
        if isinstance(move, Flipping):
            self.flips.add(move.axis)
            return
        if isinstance(move, Sifting) and not move.crops:
            return
        size, smallest = None if isinstance(move, Sifting) else move.size, (1, 1)
        if isinstance(move, Padding):
            self.padding, smallest = move, self.form.smallest
        elif isinstance(move, Resizing):
            self.resizing, smallest = move, move.smallest
        elif self.resizing:
            self.crops_resized = True
        else:
            self.crops_input = True
        even = isinstance(move, Padding) and move.evens
        self.form = replace(self.form, size=size, smallest=size or smallest, even=even)

    @property
    def can_decode(self) -> bool:
        return not self.padding and (self.crops_input or self.crops_resized)

    @property
    def packable(self) -> bool:
        if self.resizing or not self.form.size:
            return False
        pad = self.padding
        return not pad or pad.mode == "edge" or (pad.mode == "constant" and len(set(pad.fill)) == 1)

    def plan(self, batch: Plan) -> None:
        view = View(batch)
        for stream, transform, move in self.moves:
            random = batch.draws(stream)
            view.apply(move, random, type(transform).__name__)
            if isinstance(move, Resizing) and len(move.interpolation) > 1:
                codes = np.array([int(FILTERS[name][0]) for name in move.interpolation], "i4")
                batch.feeds[f"{self.name}.filter"] = codes[random.integers(0, len(codes))]
        batch.sizes = view.size
        if batch.packed:
            matrices = view.matrices()
            feeds = {"matrix": matrices, "affine": matrices[:, :2]}
        else:
            feeds = self._arguments(view)
        batch.feeds.update({f"{self.name}.{key}": value for key, value in feeds.items()})

    def region(self, graph: Graph) -> tuple[DataNode, DataNode]:
        return graph.input(f"{self.name}.corner"), graph.input(f"{self.name}.extent")

    def mirror(self, graph: Graph) -> DataNode:
        return graph.input(f"{self.name}.flip1")

    def define(self, graph: Graph, images: DataNode) -> DataNode:
        if graph.packed:
            return self._warp(graph, images)
        images = self._cut(graph, images, self.padding.fill if self.padding else ())
        if self.resizing:
            resize = partial(self._resize, graph, self.resizing)
            if self.resizing.interpolation == ("bilinear",) and not graph.gpu:
                images = graph.where(
                    f"{self.name}.grows", images, partial(self._enlarge, graph), resize
                )
            else:
                images = resize(images)
        return images if self._flips_by_resizing else self._flip(graph, images, self._own_flips)

    def follow(self, graph: Graph, ids: DataNode, fill: int) -> DataNode:
        ids = self._cut(graph, ids, [fill])
        if self.resizing:
            start, end, size = (
                graph.input(f"{self.name}.{key}") for key in ("start", "end", "size")
            )
            options = {"interp_type": types.INTERP_NN, "antialias": False}
            ids = fn.resize(ids, size=size, roi_start=start, roi_end=end, **options)
        return self._flip(graph, ids, self.flips)

    @property
    def _own_flips(self) -> set[int]:
        return self.flips - ({1} if self.mirrors_later else set())

    @property
    def _flips_by_resizing(self) -> bool:
        """A region that ends before it starts comes out flipped, except for nearest's ties."""
        smooth = self.resizing and "nearest" not in self.resizing.interpolation
        return bool(smooth and self._own_flips)

    def _flip(self, graph: Graph, images: DataNode, axes: set[int]) -> DataNode:
        if not axes:
            return images
        down, across = (graph.input(f"{self.name}.flip{i}") if i in axes else 0 for i in (0, 1))
        return fn.flip(images, vertical=down, horizontal=across)

    def _cut(self, graph: Graph, images: DataNode, fill: Sequence[float]) -> DataNode:
        if self.decodes or not (self.padding or self.crops_input):
            return images
        border: dict[str, Any] = {}
        if self.padding:
            border["out_of_bounds_policy"] = _BORDERS[self.padding.mode]
            if self.padding.mode == "constant":
                border["fill_values"] = fill
        corner, extent = self.region(graph)
        return fn.slice(images, start=corner, shape=extent, axes=[0, 1], **border)

    def _resize(self, graph: Graph, resizing: Resizing, images: DataNode) -> DataNode:
        options: dict[str, Any] = {"antialias": resizing.antialias}
        if self.crops_resized or self._flips_by_resizing:
            for bound in ("roi_start", "roi_end"):
                options[bound] = graph.input(f"{self.name}.{bound}")
        if len(resizing.interpolation) > 1:
            codes = graph.input(f"{self.name}.filter")
            options["interp_type"] = fn.reinterpret(codes, dtype=types.DALIDataType.INTERP_TYPE)
        else:
            options["interp_type"] = FILTERS[resizing.interpolation[0]][0]
        size: Sequence[int] | DataNode = self.form.size or graph.input(f"{self.name}.size")
        return fn.resize(images, size=size, **options)

    def _enlarge(self, graph: Graph, images: DataNode) -> DataNode:
        """Enlarging needs no antialiasing, and on the CPU a warp does it in half the time."""
        matrices, size = (graph.input(f"{self.name}.{key}") for key in ("zoom", "size"))
        return fn.experimental.warp_perspective(
            images, matrix=matrices, size=size, border_mode="replicate"
        )

    def _warp(self, graph: Graph, images: DataNode) -> DataNode:
        """Whole-pixel shifts and flips, which only warps take for each frame.

        Both operators copy the same pixels. The second is the faster one on the CPU.
        """
        options = {
            "matrix": fn.per_frame(
                graph.input(f"{self.name}.{'affine' if graph.gpu else 'matrix'}")
            ),
            "size": self.form.size,
            "interp_type": types.INTERP_NN,
        }
        constant = self.padding and self.padding.mode == "constant"
        fill = self.padding.fill[0] if self.padding and constant else None
        if graph.gpu:
            return fn.warp_affine(images, fill_value=fill, **options)
        border = "constant" if constant else "replicate"
        return fn.experimental.warp_perspective(
            images, fill_value=fill, border_mode=border, **options
        )

    def _arguments(self, view: View) -> dict[str, np.ndarray]:
        feeds = {f"flip{axis}": view.flipped[:, axis].astype(np.int32) for axis in self.flips}
        corner, extent = view.corner, view.extent
        if self.resizing and view.scaled is not None:
            feeds["size"] = view.size.astype(np.float32)
            scale = extent / view.scaled
            start, end = view.offset * scale, (view.offset + view.size) * scale
            if self.decodes and self.crops_resized:  # and the rim that the filter reaches into
                reach = max(FILTERS[name][1] for name in self.resizing.interpolation)
                rim = reach * np.maximum(scale, 1) + 1
                low = np.maximum(np.floor(start - rim), 0)
                corner, extent = corner + low, np.minimum(np.ceil(end + rim), extent) - low
                start, end = start - low, end - low
            feeds["start"], feeds["end"] = start.astype("f4"), end.astype("f4")  # for masks
            if self._flips_by_resizing:
                swapped = view.flipped & [axis in self._own_flips for axis in (0, 1)]
                start, end = np.where(swapped, end, start), np.where(swapped, start, end)
            feeds["roi_start"], feeds["roi_end"] = start.astype("f4"), end.astype("f4")
            feeds["grows"] = (scale <= 1).all(1)
            feeds["zoom"] = axis_maps((end - start) / view.size, start).astype("f4")
        return {**feeds, "corner": corner.astype(np.int32), "extent": extent.astype(np.int32)}
