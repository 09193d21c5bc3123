"""Putting a sample and its partners together, as a mosaic or as a blend."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from nvidia.dali import fn, types
from nvidia.dali.data_node import DataNode

from dali_pipes.graph.backends import in_numba
from dali_pipes.graph.backends.base import Backend
from dali_pipes.graph.builder import Inputs
from dali_pipes.graph.stage import BatchParams
from dali_pipes.ir import Joined, Node, ops
from dali_pipes.ir.joins import QUADRANTS


def plan_mosaic(
    joined: Joined, op: ops.Mosaic, batch: BatchParams, partners: list[BatchParams], numba: bool
) -> dict[str, Any]:
    assert joined.layout
    centres, low, high = joined.layout(batch.random)
    coordinates, active, corners = batch.coordinates, batch.active, []
    for number, part in enumerate([batch, *partners]):
        corners.append(np.where(QUADRANTS[number], centres, centres - part.sizes))
        part.coordinates.shift(corners[-1], active)
        part.coordinates.number_ids(number, len(QUADRANTS), active)
    for partner in partners:
        coordinates.join(partner.coordinates, active)
    coordinates.clip(np.broadcast_to(op.size, centres.shape), active)
    coordinates.shift(-low, active)
    batch.sizes, batch.unpadded = high - low, None
    anchors = np.stack([low, *corners[1:]], 1) - low[:, None]
    inputs = {"start": low - corners[0], "size": batch.sizes, "anchors": anchors}
    places = np.stack(corners, 1) - low[:, None]
    return inputs | in_numba.plan_sized(places, op.fill, batch.sizes) if numba else inputs


def mosaic(parts: Sequence[DataNode], inputs: Inputs, fill: Sequence[float]) -> DataNode:
    """The first image is padded to the canvas, as `multi_paste` has no colour for a background."""
    border = {"out_of_bounds_policy": "pad", "fill_values": fill}
    canvas = fn.slice(parts[0], start=inputs["start"], shape=inputs["size"], axes=[0, 1], **border)
    return fn.multi_paste(
        canvas, *parts[1:], out_anchors=inputs["anchors"], output_size=inputs["size"]
    )


def numbered(masks: Sequence[DataNode]) -> list[DataNode]:
    """Ids that differ between the masks, as `Coordinates.number_ids` notes them."""
    count, *places = (types.Constant(n, types.INT16) for n in (len(masks), *range(len(masks))))
    return [ids * count + place for ids, place in zip(masks, places, strict=True)]


def plan_blend(
    node: Node[Joined], backend: Backend, batch: BatchParams, partner: BatchParams
) -> dict[str, Any]:
    assert isinstance(node.op.op, ops.Blend)
    share = node.op.op.draw(batch.random_for(node), batch.sizes)
    batch.coordinates.join(partner.coordinates, batch.active)
    if node.input.is_float:
        return {"own": share, "other": 1 - share}
    return backend.blend_inputs(np.stack([share, 1 - share], 1), batch.sizes)


def blend(parts: Sequence[DataNode], inputs: Inputs, backend: Backend, floats: bool) -> DataNode:
    if floats:
        return parts[0] * inputs.on_device("own") + parts[1] * inputs.on_device("other")
    return backend.blend(parts, inputs)
