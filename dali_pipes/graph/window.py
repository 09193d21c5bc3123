"""Folding a run of pads, crops, flips and a resize into at most three operators."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from nvidia.dali import fn, types
from nvidia.dali.data_node import DataNode

from dali_pipes.graph.backend import Backend
from dali_pipes.graph.resampling import Encoding, Resampler
from dali_pipes.graph.stage import Graph, Plan, Stage
from dali_pipes.graph.view import View
from dali_pipes.transforms.base import (
    Cropping,
    Flipping,
    Form,
    Move,
    Padding,
    Resizing,
    Sifting,
    Transform,
)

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
        self.resizing: Resampler | None = None
        self.crops_input = self.crops_resized = False
        self.flips: set[int] = set()
        #: Set by the builder: the decoder cuts out the region; the next stage can mirror.
        self.decodes = self.ends_later = False
        #: Set by the builder: what the next stage would do, where a fused resize can do it.
        self.encoding: Encoding | None = None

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
            self.resizing, smallest = Resampler(self.name, move), move.smallest
        elif self.resizing:
            self.crops_resized = True
        else:
            self.crops_input = True
        even = isinstance(move, Padding) and move.evens
        self.form = replace(self.form, size=size, smallest=size or smallest, even=even)

    @property
    def parts(self) -> list[str]:
        return self._names(lambda move: True)

    @property
    def decoded_parts(self) -> list[str]:
        """The transforms whose crop the decoder makes."""
        return self._names(lambda move: self.decodes and isinstance(move, Cropping | Sifting))

    def later_parts(self, backend: Backend) -> list[str]:
        """The transforms whose flip the next stage makes, unless the graph is packed."""
        later = self.flips - self._own_flips(backend)
        return self._names(lambda move: isinstance(move, Flipping) and move.axis in later)

    def is_fused(self, backend: Backend) -> bool:
        """Whether the CPU's fused operator resizes and flips."""
        return bool(self.resizing and self.resizing.smooth and not (backend.gpu or self.form.real))

    def normalizes(self, backend: Backend) -> bool:
        """Whether that operator also does all of the next stage's work."""
        return self.encoding is not None and self.is_fused(backend)

    def _names(self, wanted: Callable[[Move], bool]) -> list[str]:
        names = (type(transform).__name__ for _, transform, move in self.moves if wanted(move))
        return list(dict.fromkeys(names))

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
        view, filters = View(batch), np.zeros(0, np.int64)
        for stream, transform, move in self.moves:
            random = batch.draws(stream)
            view.apply(move, random, type(transform).__name__)
            if self.resizing and move is self.resizing.move:
                filters = self.resizing.choose(random)
        batch.sizes = view.size
        if batch.packed:
            matrices = view.matrices()
            feeds = {"matrix": matrices, "affine": matrices[:, :2]}
        else:
            feeds = self._arguments(view, filters, batch.backend)
        batch.feeds.update({f"{self.name}.{key}": value for key, value in feeds.items()})

    def region(self, graph: Graph) -> tuple[DataNode, DataNode]:
        return graph.input(f"{self.name}.corner"), graph.input(f"{self.name}.extent")

    def ending(self, graph: Graph) -> dict[str, Any]:
        """The arguments with which a following `crop_mirror_normalize` finishes this window."""
        if 1 in self.flips - self._own_flips(graph.backend) and not graph.packed:
            return {"mirror": graph.input(f"{self.name}.flip1")}
        return {}

    def define(self, graph: Graph, images: DataNode) -> DataNode:
        if graph.packed:
            return self._warp(graph, images)
        images = self._cut(graph, images, self.padding.fill if self.padding else ())
        by_resizing = self._flips_by_resizing(graph.backend)
        if self.resizing and self.is_fused(graph.backend):
            images = self.resizing.define_fused(graph, images, self.encoding or Encoding())
        elif self.resizing:
            boxed = self.crops_resized or bool(by_resizing)
            images = self.resizing.define(graph, images, self.form.size, boxed)
        return self._flip(graph, images, self._own_flips(graph.backend) - by_resizing)

    def follow(self, graph: Graph, ids: DataNode, fill: int) -> DataNode:
        ids = self._cut(graph, ids, [fill])
        if self.resizing:
            start, end, size = (
                graph.input(f"{self.name}.{key}") for key in ("start", "end", "size")
            )
            options = {"interp_type": types.INTERP_NN, "antialias": False}
            ids = fn.resize(ids, size=size, roi_start=start, roi_end=end, **options)
        return self._flip(graph, ids, self.flips)

    def _own_flips(self, backend: Backend) -> set[int]:
        return self.flips - ({1} if self.ends_later and not self.is_fused(backend) else set())

    def _flips_by_resizing(self, backend: Backend) -> set[int]:
        """A region that ends before it starts comes out flipped, except for nearest's ties."""
        return self._own_flips(backend) if self.resizing and self.resizing.smooth else set()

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

    def _warp(self, graph: Graph, images: DataNode) -> DataNode:
        """Whole-pixel shifts and flips, which only warps take for each frame.

        Both operators copy the same pixels. The second is the faster one on the CPU.
        """
        options = {
            "matrix": fn.per_frame(
                graph.input(f"{self.name}.{'affine' if graph.backend.gpu else 'matrix'}")
            ),
            "size": self.form.size,
            "interp_type": types.INTERP_NN,
        }
        constant = self.padding and self.padding.mode == "constant"
        fill = self.padding.fill[0] if self.padding and constant else None
        if graph.backend.gpu:
            return fn.warp_affine(images, fill_value=fill, **options)
        border = "constant" if constant else "replicate"
        return fn.experimental.warp_perspective(
            images, fill_value=fill, border_mode=border, **options
        )

    def _arguments(self, view: View, filters: np.ndarray, backend: Backend) -> dict[str, Any]:
        feeds = {f"flip{axis}": view.flipped[:, axis].astype(np.int32) for axis in self.flips}
        corner, extent = view.corner, view.extent
        if self.resizing and view.scaled is not None:
            feeds["size"] = view.size.astype(np.float32)
            scale = extent / view.scaled
            start, end = view.offset * scale, (view.offset + view.size) * scale
            if self.decodes and self.crops_resized:  # and the rim that the filter reaches into
                rim = self.resizing.reach(scale) + 1
                low = np.maximum(np.floor(start - rim), 0)
                corner, extent = corner + low, np.minimum(np.ceil(end + rim), extent) - low
                start, end = start - low, end - low
            feeds["start"], feeds["end"] = start.astype("f4"), end.astype("f4")  # for masks
            if axes := self._flips_by_resizing(backend):
                swapped = view.flipped & [axis in axes for axis in (0, 1)]
                start, end = np.where(swapped, end, start), np.where(swapped, start, end)
            if self.is_fused(backend):
                box, shapes = (
                    np.hstack([start, end]),
                    np.insert(view.size, 2, self.form.channels, 1),
                )
                feeds |= self.resizing.plan_fused(box, filters, shapes, self.encoding or Encoding())
            else:
                feeds |= self.resizing.plan(start, end, filters)
        return {**feeds, "corner": corner.astype(np.int32), "extent": extent.astype(np.int32)}
