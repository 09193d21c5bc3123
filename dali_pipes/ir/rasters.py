"""The pass that derives the operations for a further image or a dense field from the image's."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from dali_pipes.errors import OptionError
from dali_pipes.fields import Raster
from dali_pipes.ir import ops
from dali_pipes.ir.nodes import Node, OpGraph, rewritten
from dali_pipes.ir.spec import ImageSpec
from dali_pipes.sampling import BatchRng


def graph_for_raster(graph: OpGraph, kind: Raster, spec: ImageSpec, ignore_index: int) -> OpGraph:
    """The same geometry at the field's own scale, without most changes of colour.

    Its nodes keep their names, and so draw the same numbers. Of several views it follows the first.
    """
    nodes = graph.trunk + graph.all_views[0]
    dense_fill = ignore_index if kind.field.dtype == "int64" else math.nan

    def change(node: Node[ops.Op]) -> ops.Op | None:
        op = node.op
        if isinstance(op, ops.Normalize):
            return _normalization(op, spec, graph.input, is_last=node is nodes[-1])
        if node.is_for_all_images and not (spec.dense or op.moves_pixels):
            return op
        if isinstance(op, ops.Gray):
            is_in_choice = not any(node is other for other in nodes)
            only_changes_colour = is_in_choice and op.channels == node.input.channels
            return None if spec.dense or only_changes_colour else op
        if not op.moves_pixels:
            return None
        if isinstance(op, ops.MovingCustom):
            op = op.warp
        _check(replace(node, op=op), kind)
        return _scaled(_refilled(op, kind, spec, graph.input, dense_fill), kind.field.scale)

    return OpGraph(spec, rewritten(nodes, spec, change, kind.stem))


def _normalization(
    op: ops.Normalize, spec: ImageSpec, main: ImageSpec, is_last: bool
) -> ops.Normalize | None:
    """Means and deviations carry over only from colours to colours."""
    if not (spec.dense or main.dense):
        return op
    if not is_last:  # the last one also sets the type and the memory order
        return None
    if spec.dense:
        return ops.Normalize(channels_last=op.channels_last)
    return replace(op, mean=(), std=())


def _check(node: Node[ops.Op], kind: Raster) -> None:
    op = node.op
    changes_directions = isinstance(op, ops.Flip | ops.Resize | ops.Warp | ops.Transpose)
    if kind.holds_vectors is None and changes_directions:
        raise OptionError(
            f"{kind.name!r} has two channels, and {node.title} would make them wrong if they are "
            f"vectors. Convert with fields={{{kind.name!r}: 'flow'}} to turn them with the image, "
            "or with 'bands' to leave their values alone."
        )
    displaces = isinstance(op, ops.Displace)
    is_perspective = isinstance(op, ops.Warp) and not op.is_affine
    bends_values = kind.is_dense and (displaces or is_perspective)
    if bends_values or (displaces and kind.field.scale > 1):
        raise OptionError(f"{node.title} cannot move {kind.name!r}; use RandomAffine.")
    if isinstance(op, ops.FilterObjects) and op.crops and kind.field.scale > 1:
        raise OptionError(
            f"{node.title} cannot crop {kind.name!r}, which is larger than the image."
        )


def _refilled(
    op: ops.Op, kind: Raster, spec: ImageSpec, main: ImageSpec, dense_fill: float
) -> ops.Op:
    """Dense values take the nearest filter, which invents none."""
    if isinstance(op, ops.Pad | ops.Warp) and (spec.dense or main.dense):
        op = replace(op, fill=[float(dense_fill) if spec.dense else 0.0])
    if isinstance(op, ops.Pad) and kind.holds_vectors is not False:  # a mirror would not turn them
        return replace(op, mode="constant")
    if isinstance(op, ops.Warp) and spec.dense:
        return replace(op, interpolation="nearest")
    if isinstance(op, ops.Resize) and spec.dense:
        return replace(op, interpolation=("nearest",), antialias=False)
    return op


def _scaled(op: ops.Op, scale: int) -> ops.Op | None:
    """It draws for the main image's sizes, and multiplies the result, so crops align exactly."""
    if scale == 1 or isinstance(op, ops.Flip | ops.Transpose):
        return op
    if isinstance(op, ops.Warp):
        return replace(op, draw=partial(_scaled_warps, op.draw, scale))
    if not isinstance(op, ops.Crop | ops.Pad | ops.Resize):
        return None  # it only drops objects
    size = (op.size[0] * scale, op.size[1] * scale) if op.size else None
    return replace(op, draw=partial(_scaled_lengths, op.draw, scale), size=size)


def _scaled_lengths(
    draw: ops.Draw, scale: int, random: BatchRng, sizes: np.ndarray
) -> np.ndarray | tuple[np.ndarray, ...]:
    drawn = draw(random, np.maximum(sizes // scale, 1))
    if isinstance(drawn, tuple):
        return tuple(np.multiply(part, scale) for part in drawn)
    return drawn * scale


def _scaled_warps(
    draw: ops.Draw, scale: int, random: BatchRng, sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    matrices, new_sizes = draw(random, np.maximum(sizes // scale, 1))
    return matrices * [[1, 1, scale], [1, 1, scale], [1 / scale, 1 / scale, 1]], new_sizes * scale
