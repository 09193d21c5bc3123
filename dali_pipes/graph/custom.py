"""The stages of users' own transforms."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import cast

import numpy as np
from nvidia.dali import Pipeline, fn, types
from nvidia.dali.data_node import DataNode
from nvidia.dali.ops import Reshape

from dali_pipes.errors import OptionError
from dali_pipes.graph import dali_internals
from dali_pipes.graph.builder import GraphBuilder, Inputs
from dali_pipes.graph.pixel_stages import WarpStage
from dali_pipes.graph.stage import BatchParams, Plan, Stage
from dali_pipes.ir import Node, ops

_MOVING = re.compile(r"Flip|Rotate|Warp|Remap|Water$|Sphere|Jitter$|Paste$|Transpose|Crop$|^Slice")
_FAILED_CHECK = re.compile(r"shape check of ([^`]+)`")


class CustomStage(Stage[ops.Custom]):
    def plan(self, batch: BatchParams) -> Plan:
        inputs = dict(self.op.draw(batch.random_for(self.node), batch.sizes.copy()))
        for name, rows in inputs.items():
            is_ragged = isinstance(rows, list) and len(rows) > 0 and isinstance(rows[0], np.ndarray)
            if not is_ragged:
                rows = inputs[name] = np.asarray(rows)
            if getattr(rows, "ndim", 1) == 0 or len(rows) != len(batch.rows):
                raise OptionError(
                    f"{self.node.title}.draw must give {name!r} as an array with one row for each "
                    f"of the {len(batch.rows)} samples."
                )
        return inputs

    def emit(self, images: DataNode, inputs: Inputs) -> DataNode:
        name = dali_internals.called(f"shape check of {self.node.title}")
        changed = fn.cast(self.op.apply(images, inputs), dtype=types.UINT8)
        changed = Reshape(device=changed.device, layout="HWC", **name)(changed)
        return self.backend.same_shape(images, inputs.builder.to_device(changed), name)

    def stackable(self) -> Mapping[str, np.ndarray]:
        return {}


class MovingCustomStage(CustomStage):
    """The user's operators move the image, and a warp moves the masks."""

    def plan(self, batch: BatchParams) -> Plan:
        inputs = super().plan(batch)
        for name, rows in self._warp.plan(batch).items():
            inputs[f"warp.{name}"] = rows
        return inputs

    def emit_mask(self, ids: DataNode, inputs: Inputs, fill: int) -> DataNode:
        return self._warp.emit_mask(ids, inputs.within("warp"), fill)

    @property
    def _warp(self) -> WarpStage:
        assert isinstance(self.op, ops.MovingCustom)
        node = cast(Node[ops.Warp], replace(self.node, op=cast(ops.Custom, self.op.warp)))
        return WarpStage(node, self.backend, self.packed)


def changed_shape(error: Exception) -> OptionError | None:
    """The error for the user, if DALI's comes from the check after a `Custom` transform."""
    if not (failed := _FAILED_CHECK.search(str(error))):
        return None
    return OptionError(
        f"{failed[1]}.apply gave another shape than it got, but it must keep each image's height, "
        "width and channels. Change those with the built-in transforms, before or after it."
    )


def check_keeps_pixels_in_place(node: Node, device: str) -> None:
    """Refuse a transform that would move the image from under its targets."""
    if type(node.op) is not ops.Custom or node.op.is_still:
        return
    builder, spec = GraphBuilder(device), node.input
    with Pipeline(1, 1, None) as pipeline:
        images = builder.to_device(builder.input("images", layout="HWC"))
        pipeline.set_outputs(node.op.apply(images, Inputs(builder, "", spec.channels, spec.size)))
    for name in (operator["name"] for operator in dali_internals.operators(pipeline)):
        if _MOVING.search(name):
            raise OptionError(
                f"{node.title} uses DALI's {name}, so masks, boxes and points would not fit the "
                "image. Give it a method geometry(params, sizes), or set moves_pixels = False if "
                "every pixel stays in its place."
            )
