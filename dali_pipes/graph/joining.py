"""Putting a sample and its partners together, as a mosaic, as a blend or by pasting."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from nvidia.dali import fn, types
from nvidia.dali.data_node import DataNode

from dali_pipes.graph.backends.base import Backend
from dali_pipes.graph.builder import Inputs
from dali_pipes.graph.stage import BatchParams, Plan
from dali_pipes.ir import Joined, Node, ops
from dali_pipes.ir.joins import QUADRANTS


class MosaicLayout(NamedTuple):
    """Where a mosaic's images lie, as (y, x) within the window of the canvas that is made."""

    #: The top left corner of each of a sample's four images.
    corners: np.ndarray
    #: Where they meet.
    centres: np.ndarray


def plan_mosaic(
    joined: Joined, op: ops.Mosaic, batch: BatchParams, partners: list[BatchParams]
) -> MosaicLayout:
    """It also moves and joins the boxes and points, and sets the batch's sizes."""
    assert joined.layout
    centres, low, high = joined.layout(batch.random)
    coordinates, active, corners = batch.coordinates, batch.active, []
    for number, member in enumerate([batch, *partners]):
        corners.append(np.where(QUADRANTS[number], centres, centres - member.sizes))
        member.coordinates.shift(corners[-1], active)
        member.coordinates.number_ids(number, len(QUADRANTS), active)
    for partner in partners:
        coordinates.join(partner.coordinates, active)
    coordinates.clip(np.broadcast_to(op.size, centres.shape), active)
    coordinates.shift(-low, active)
    batch.sizes, batch.unpadded = high - low, None
    return MosaicLayout(np.stack(corners, 1) - low[:, None], centres - low)


def mosaic_inputs(layout: MosaicLayout, sizes: np.ndarray) -> dict[str, np.ndarray]:
    """For each image, the box around it that is its quadrant of the window."""
    inputs = {}
    for number, quadrant in enumerate(QUADRANTS):
        quadrant_corners = np.where(quadrant, layout.centres, 0)
        inputs[f"start{number}"] = quadrant_corners - layout.corners[:, number]
        inputs[f"size{number}"] = np.where(quadrant, sizes - layout.centres, layout.centres)
    return inputs


def mosaic(images: Sequence[DataNode], inputs: Inputs, fill: Sequence[float]) -> DataNode:
    """Each image is padded to its quadrant, and those are laid side by side."""
    border = {"axes": [0, 1], "out_of_bounds_policy": "pad", "fill_values": fill}
    quadrants = [
        fn.slice(image, start=inputs[f"start{number}"], shape=inputs[f"size{number}"], **border)
        for number, image in enumerate(images)
    ]
    return fn.cat(fn.cat(*quadrants[:2], axis=1), fn.cat(*quadrants[2:], axis=1), axis=0)


def numbered(masks: Sequence[DataNode]) -> list[DataNode]:
    """Ids that differ between the masks, as `Coordinates.number_ids` notes them."""
    count = types.Constant(len(masks), types.INT16)
    return [ids * count + types.Constant(number, types.INT16) for number, ids in enumerate(masks)]


def plan_blend(
    node: Node[Joined], backend: Backend, batch: BatchParams, partner: BatchParams
) -> Plan:
    assert isinstance(node.op.op, ops.Blend)
    share = node.op.op.draw(batch.random_for(node), batch.sizes)
    partner.coordinates.layers[:] = 1
    batch.coordinates.join(partner.coordinates, batch.active)
    if node.input.is_float:
        return {"share": share, "partners_share": 1 - share}
    return backend.blend_inputs(np.stack([share, 1 - share], 1), batch.sizes)


def blend(images: Sequence[DataNode], inputs: Inputs, backend: Backend, floats: bool) -> DataNode:
    if floats:
        return images[0] * inputs.on_device("share") + images[1] * inputs.on_device(
            "partners_share"
        )
    return backend.blend(images, inputs)


def plan_paste(node: Node[Joined], batch: BatchParams, partner: BatchParams) -> list[np.ndarray]:
    """For each sample, whether each of its partner's ids is pasted. It also joins the objects."""
    assert isinstance(node.op.op, ops.Paste) and batch.reading
    ours, theirs, active = batch.coordinates, partner.coordinates, batch.active
    theirs.clip(batch.sizes, active)
    theirs.kept &= node.op.op.draw(batch.random_for(node), theirs.boxes.samples)
    pasted = batch.reading.kept_ids(partner)
    for number, coordinates in enumerate([ours, theirs]):
        coordinates.number_ids(number, 2, active)
    ours.join(theirs, active)
    ours.is_pasted_on |= active[ours.boxes.samples]
    return pasted


def paste(under: DataNode, over: DataNode, ids: DataNode, inputs: Inputs) -> DataNode:
    """`over` where `ids` are among the input `pasted`. DALI has no lookup table for each sample."""
    matches = fn.cast(ids == inputs.on_device("pasted"), dtype=types.UINT8)
    is_pasted = fn.reductions.max(matches, axes=[2], keep_dims=True)
    return fn.cast_like(under * (1 - is_pasted) + over * is_pasted, under)
