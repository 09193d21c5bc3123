"""A compiled graph with the same operators on 8×8 images, so that only DALI's overhead is left."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from nvidia.dali import fn
from nvidia.dali.data_node import DataNode

from dali_pipes.fields import Coordinates
from dali_pipes.graph.builder import GraphBuilder, Inputs
from dali_pipes.graph.decoding import MaskDecoder
from dali_pipes.graph.pipeline import CompiledPipeline
from dali_pipes.graph.reading import StoreReading
from dali_pipes.graph.stage import BatchParams
from dali_pipes.ir import (
    Choice,
    FusedGeometry,
    ImageSpec,
    Joined,
    Node,
    OpGraph,
    PixelProgram,
    ops,
    region_of,
)
from dali_pipes.sampling import BatchRng

_SIZE = (8, 8)


def with_tiny_images(compiled: CompiledPipeline) -> CompiledPipeline:
    """Nothing is decoded: a slice stands in for the decoder of a region."""
    graph = compiled.graph
    views = tuple(_tiny_nodes(view) for view in graph.views)
    tiny = OpGraph(_tiny_spec(graph.input), _tiny_nodes(graph.trunk), views)
    rasters = {name: with_tiny_images(raster) for name, raster in compiled.rasters.items()}
    reading = _TinyReading(compiled.decoder, compiled.masks, targets=())
    return CompiledPipeline(reading, tiny, compiled.parts, 0, rasters)


class _TinyReading(StoreReading):
    """Gives noise in place of the store's images, and zeros in place of its masks."""

    def begin(self, rows: np.ndarray, random: BatchRng, **more: Any) -> BatchParams:
        sizes, active = np.tile(_SIZE, (len(rows), 1)), np.ones(len(rows), bool)
        return BatchParams(rows, random, sizes, active, Coordinates(), reading=self, **more)

    def read(self, batch: BatchParams) -> None:
        spec, shape = self.decoder.spec, (len(batch.rows), *_SIZE)
        noise = np.random.default_rng(0).integers(0, 256, (*shape, spec.channels), np.uint8)
        batch.inputs[self.decoder.input] = noise.astype(np.float32) if spec.dense else noise
        for mask in self.masks:
            dtype = np.int16 if mask.is_int16 else np.uint8
            batch.inputs[f"{mask.stem}:ids"] = np.zeros((*shape, 1), dtype)

    def emit(
        self,
        builder: GraphBuilder,
        nodes: Sequence[Node],
        mask: MaskDecoder | None,
        packed: bool = False,
    ) -> DataNode:
        name = f"{mask.stem}:ids" if mask else self.decoder.input
        pixels = builder.input(name, layout="FHWC" if packed else "HWC")
        if node := region_of(nodes):
            box = Inputs(builder, node.prefix, self.decoder.spec.channels)
            return fn.slice(pixels, start=box["corner"], shape=box["extent"], axes=[0, 1])
        return pixels


def _tiny_spec(spec: ImageSpec) -> ImageSpec:
    return replace(spec, size=_SIZE if spec.size else None, smallest=_SIZE)


def _tiny_nodes(nodes: Sequence[Node[ops.Op]]) -> tuple[Node[ops.Op], ...]:
    return tuple(
        replace(node, op=_tiny_op(node.op), input=_tiny_spec(node.input)) for node in nodes
    )


def _tiny_op(op: ops.Op) -> ops.Op:
    match op:
        case FusedGeometry():
            return replace(op, steps=_tiny_nodes(op.steps))
        case PixelProgram():
            return replace(op, nodes=_tiny_nodes(op.nodes))
        case Choice():
            return replace(op, branches=tuple(map(_tiny_nodes, op.branches)))
        case Joined():
            join = replace(op.op, size=_SIZE) if isinstance(op.op, ops.Mosaic) else op.op
            partners = tuple(map(_tiny_nodes, op.partners))
            return replace(op, op=join, partners=partners, layout=_centred_mosaics)
    return _tiny_simple_op(op)


def _tiny_simple_op(op: ops.Op) -> ops.Op:
    """For an operation that holds no others."""
    if isinstance(op, ops.MovingCustom):
        op = op.warp
    if isinstance(op, ops.Custom):  # a user's operators may need the real sizes
        return ops.Custom(lambda random, sizes: {}, lambda images, inputs: images)
    if isinstance(op, ops.FilterObjects):
        return ops.Crop(_SAME_SIZE[ops.Crop]) if op.crops else ops.Clamp(boxes=True)
    if isinstance(op, ops.Crop | ops.Pad | ops.Resize | ops.Warp):
        return replace(op, draw=_SAME_SIZE[type(op)], size=_SIZE if op.size else None)
    return op


def _centred_mosaics(random: BatchRng) -> tuple[np.ndarray, ...]:
    sizes = np.tile(_SIZE, (len(random), 1))
    return sizes // 2, np.zeros_like(sizes), sizes


#: For each operation that changes sizes, a draw that does not.
_SAME_SIZE: dict[type[ops.Op], ops.Draw] = {
    ops.Crop: lambda random, sizes: (np.zeros_like(sizes), sizes),
    ops.Pad: lambda random, sizes: (np.zeros_like(sizes), np.zeros_like(sizes)),
    ops.Resize: lambda random, sizes: sizes,
    ops.Warp: lambda random, sizes: (np.tile(np.eye(3), (len(sizes), 1, 1)), sizes),
}
