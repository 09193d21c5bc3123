"""The pass that cuts each object's window out of its image, where a sample is one object.

A warp of that window should show what lies around it. So the recipe's first warps are moved to the
start, and joined into one that reads the whole image. The steps that they pass keep their effect.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from dali_pipes.fields.coordinates import axis_maps
from dali_pipes.ir import matrices, ops
from dali_pipes.ir.joins import Nodes
from dali_pipes.ir.nodes import Choice, Node, OpGraph, rewritten, walk
from dali_pipes.ir.spec import ImageSpec
from dali_pipes.sampling import BatchRng

#: How far a warp's filter reaches.
_RIM = 2


def with_windows(graph: OpGraph) -> OpGraph:
    """`graph` was lowered for the windows, as images of any size."""
    count = next((i for i, node in enumerate(graph.trunk) if not _can_pass(node)), len(graph.trunk))
    leading = graph.trunk[:count]
    warps = [node.op for node in walk(leading) if isinstance(node.op, ops.Warp)]
    first: Node[ops.Op] = Node(ops.Op(), "object", ("per_object",), graph.input)
    if warps:
        to_image = partial(_to_image, leading)
        crop = ops.Crop(partial(_read_part, to_image), draws_from="objects", cuts_targets=False)
        draw = partial(_from_read_part, to_image)
        second: ops.Op = ops.Warp(draw, "bilinear", warps[0].fill, False, draws_from="objects")
    else:
        crop = ops.Crop(_inner_part, draws_from="objects")
        second = ops.Pad(_margins, _black(graph.input), "constant", draws_from="objects")
    windows = replace(first, op=crop), replace(first, op=second, name="object.window")
    unwarped = rewritten(leading, graph.input, _unless_warp, "")
    return replace(graph, trunk=(*windows, *unwarped, *graph.trunk[count:]))


def _black(spec: ImageSpec) -> list[float]:
    return [0.0] * (1 if spec.dense else spec.channels)


def _unless_warp(node: Node[ops.Op]) -> ops.Op | None:
    return None if isinstance(node.op, ops.Warp) else node.op


def _can_pass(node: Node[ops.Op]) -> bool:
    """Whether a later warp can be made before it."""
    op = node.op
    if isinstance(op, Choice):
        return all(_can_pass(inner) for branch in op.branches for inner in branch)
    if isinstance(op, ops.Warp):  # the new one gets uint8 images, and their fill
        keeps_type = node.input.dense or not node.input.is_float
        return op.is_affine and op.keeps_size and keeps_type
    if isinstance(op, ops.Gray):
        return op.channels == node.input.channels
    return isinstance(
        op, ops.Crop | ops.Resize | ops.Flip | ops.Adjust | ops.Blur | ops.TargetStyle
    )


def _inner_part(windows: ops.ObjectWindows, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The part of each window that lies within its image."""
    return _within(windows.corners, windows.corners + windows.sizes, windows.image_sizes)


def _margins(windows: ops.ObjectWindows, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    corners, extents = _inner_part(windows, sizes)
    before = corners - windows.corners
    return before, windows.sizes - extents - before


def _within(low: np.ndarray, high: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    low = np.clip(low, 0, sizes - 1).astype(np.int64)
    return low, np.clip(high, low + 1, sizes).astype(np.int64) - low


def _read_part(
    to_image: "partial[np.ndarray]", windows: ops.ObjectWindows, sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The part of each image that the warp reads, and so all that must be decoded."""
    corners = windows.sizes[:, ::-1, None] * np.array([[0, 1, 1, 0], [0, 0, 1, 1]])
    maps = to_image(windows)
    read = (maps[:, :2, :2] @ corners + maps[:, :2, 2:])[:, ::-1]
    return _within(np.floor(read.min(2)) - _RIM, np.ceil(read.max(2)) + _RIM, windows.image_sizes)


def _from_read_part(
    to_image: "partial[np.ndarray]", windows: ops.ObjectWindows, sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    corners, _ = _read_part(to_image, windows, sizes)
    return matrices.shifts(-corners[:, ::-1]) @ to_image(windows), windows.sizes


def _to_image(nodes: Nodes, windows: ops.ObjectWindows) -> np.ndarray:
    """The warp after which the nodes without their warps give what they would with them."""
    with_warps, _ = _to_input(nodes, windows.random, windows.sizes, has_warps=True)
    without, _ = _to_input(nodes, windows.random, windows.sizes, has_warps=False)
    return np.asarray(
        matrices.shifts(windows.corners[:, ::-1]) @ with_warps @ np.linalg.inv(without)
    )


def _to_input(
    nodes: Sequence[Node[ops.Op]], random: BatchRng, sizes: np.ndarray, has_warps: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The matrices from these nodes' output to their input, and the output's sizes."""
    maps = matrices.shifts(np.zeros(sizes.shape))
    for node in nodes:
        step, sizes = _one_step(node, random, sizes, has_warps)
        maps = maps @ step
    return maps, sizes


def _one_step(
    node: Node[ops.Op], random: BatchRng, sizes: np.ndarray, has_warps: bool
) -> tuple[np.ndarray, np.ndarray]:
    op, draws = node.op, random if node.op.draws_from == "sample" else random.stream(node.name)
    maps, new_sizes = matrices.shifts(np.zeros(sizes.shape)), sizes
    if isinstance(op, Choice):
        picks = op.pick(random) if op.pick else draws.weighted(op.weights)
        branches = [_to_input(branch, random, sizes, has_warps) for branch in op.branches]
        all_maps, all_sizes = map(np.stack, zip(*branches, strict=True))
        taken = picks, np.arange(len(picks))
        maps, new_sizes = all_maps[taken], all_sizes[taken]
    elif isinstance(op, ops.Warp) and has_warps:
        maps, _ = op.draw(draws, sizes)
    elif isinstance(op, ops.Resize):
        new_sizes = np.broadcast_to(op.draw(draws, sizes), sizes.shape)
        maps = axis_maps(sizes / new_sizes)
    elif isinstance(op, ops.Crop):
        corners, new_sizes = (np.broadcast_to(part, sizes.shape) for part in op.draw(draws, sizes))
        maps = matrices.shifts(corners[:, ::-1])
    elif isinstance(op, ops.Flip):
        flips = op.draw(draws, sizes)[:, None] & (np.arange(2) == op.axis)
        maps = axis_maps(np.where(flips, -1, 1), flips * sizes)
    return maps, new_sizes
