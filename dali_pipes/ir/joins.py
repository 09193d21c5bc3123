"""The pass that gives `Mosaic`, `Blend` and `Paste` their partners.

A partner is another sample, which has passed through all that comes before the join, with draws of
its own. Of a mosaic's four images only what will be seen is decoded and resized, also where a warp
and a crop follow: the pass works out which window of the canvas those read.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np

from dali_pipes.fields import Size
from dali_pipes.ir import ops
from dali_pipes.ir.matrices import shifts
from dali_pipes.ir.nodes import Choice, Node, OpGraph, output_of
from dali_pipes.ir.spec import ImageSpec
from dali_pipes.sampling import BatchRng

Nodes = tuple[Node[ops.Op], ...]
#: From all of a sample's numbers to its mosaic's centre, and the window's two corners.
Layout = Callable[[BatchRng], tuple[np.ndarray, ...]]
#: For each of a mosaic's images, whether it lies below the centre, and to the right of it.
QUADRANTS = np.array([[False, False], [False, True], [True, False], [True, True]])
#: How far a warp's filter reaches.
_RIM = 3


@dataclass(frozen=True)
class Joined(ops.Op):
    """A join, with the nodes that lead from the store to each partner."""

    op: ops.Join
    partners: tuple[Nodes, ...]
    #: Set for a mosaic.
    layout: Layout | None = None
    #: Whether the output is only a window of the canvas.
    is_window: bool = False

    def output(self, spec: ImageSpec) -> ImageSpec:
        whole = self.op.output(spec)
        return replace(whole, size=None, smallest=(1, 1)) if self.is_window else whole


def with_partners(graph: OpGraph) -> OpGraph:
    trunk = _expanded(graph.trunk, ())
    return OpGraph(graph.input, trunk, tuple(_expanded(view, trunk) for view in graph.views))


def _expanded(nodes: Sequence[Node[ops.Op]], before: Nodes) -> Nodes:
    done: Nodes = ()
    rest = list(nodes)
    while rest:
        node = rest.pop(0)
        if isinstance(node.op, Choice):
            branches = tuple(_expanded(branch, before + done) for branch in node.op.branches)
            done += (replace(node, op=replace(node.op, branches=branches)),)
        elif isinstance(node.op, ops.Mosaic):
            done += _mosaic(node, node.op, before + done, _take_warp(rest))
        elif isinstance(node.op, ops.Blend | ops.Paste):
            done += (replace(node, op=Joined(node.op, (before + done,))),)
        else:
            done += (node,)
    return done


def _take_warp(rest: list[Node[ops.Op]]) -> list[Node[ops.Op]]:
    """Remove and give a leading affine warp, with any crop after it that surely fits."""
    warp = rest[0].op if rest else None
    if not (isinstance(warp, ops.Warp) and warp.is_affine and warp.keeps_size):
        return []
    taken = [rest.pop(0)]
    crop = rest[0].op if rest else None
    if isinstance(crop, ops.Crop) and crop.size:
        height, width = taken[0].output.smallest
        if crop.size[0] <= height and crop.size[1] <= width:
            taken.append(rest.pop(0))
    return taken


def _mosaic(node: Node[ops.Op], op: ops.Mosaic, before: Nodes, after: list[Node[ops.Op]]) -> Nodes:
    """The nodes in place of a mosaic and of the warp and crop `after` it."""
    layout = lru_cache(1)(partial(_layout, node, op, after))  # six steps ask for each batch's
    resize: Node[ops.Op] = replace(node, op=op.resize, name=f"{node.name}.size")
    tails = []  # for each of the four images: its resize, and the crop to what is seen
    for number, quadrant in enumerate(QUADRANTS):
        is_unseen = partial(_is_unseen, layout, quadrant, op.size)
        seen = ops.Crop(
            partial(_seen_part, layout, quadrant, is_unseen),
            draws_from="parent" if number else "sample",
            cuts_targets=False,
            draw_unread=is_unseen,
        )
        tails.append(
            (resize, replace(node, op=seen, name=f"{node.name}.part", input=resize.output))
        )
    joined = Joined(op, tuple(before + tail for tail in tails[1:]), layout, bool(after))
    nodes = (*tails[0], replace(node, op=joined, input=output_of(tails[0], node.input)))
    if not after:
        return nodes
    first = after[0].op
    assert isinstance(first, ops.Warp)
    draw, size = partial(_from_window, layout, after), after[-1].output.size
    warp = replace(first, draw=draw, keeps_size=False, size=size, draws_from="sample")
    names = tuple(dict.fromkeys(name for later in after for name in later.transforms))
    return *nodes, replace(after[0], op=warp, input=nodes[-1].output, transforms=names)


def _warps(after: list[Node[ops.Op]], random: BatchRng) -> tuple[np.ndarray, np.ndarray]:
    """The matrices from the output of the warp and its crop to the canvas, and its sizes."""
    warp, *crops = after
    assert isinstance(warp.op, ops.Warp)
    canvas = np.tile(warp.input.smallest, (len(random), 1))
    matrices, sizes = warp.op.draw(random.stream(warp.name), canvas)
    for crop in crops:
        assert isinstance(crop.op, ops.Crop)
        corners, extents = crop.op.draw(random.stream(crop.name), sizes)
        corners = np.broadcast_to(corners, sizes.shape)
        matrices = matrices @ shifts(corners[:, ::-1])
        sizes = np.broadcast_to(extents, sizes.shape)
    return matrices, sizes


def _layout(
    node: Node[ops.Op], op: ops.Mosaic, after: list[Node[ops.Op]], random: BatchRng
) -> tuple[np.ndarray, ...]:
    """The window always has a pixel of each image, since DALI cannot paste an empty one."""
    centres = op.draw(random.stream(node.name))
    if not after:
        return centres, np.zeros_like(centres), np.broadcast_to(op.size, centres.shape)
    matrices, sizes = _warps(after, random)
    corners = sizes[:, ::-1, None] * np.array([[0, 1, 1, 0], [0, 0, 1, 1]])
    read = (matrices[:, :2, :2] @ corners + matrices[:, :2, 2:])[:, ::-1]
    low = np.clip(np.floor(read.min(2)) - _RIM, 0, centres - 1)
    high = np.clip(np.ceil(read.max(2)) + _RIM, centres + 1, op.size)
    return centres, low.astype(np.int64), high.astype(np.int64)


def _is_unseen(
    layout: Layout,
    quadrant: np.ndarray,
    canvas: Size,
    random: BatchRng,
) -> np.ndarray:
    """Whether the window has only its outermost pixels in this quadrant, which no warp reads."""
    centres, low, high = layout(random)
    ends_at_centre = (high - centres == 1) & (high < canvas)
    starts_at_centre = (centres - low == 1) & (low > 0)
    return np.asarray(np.where(quadrant, ends_at_centre, starts_at_centre).any(1))


def _seen_part(
    layout: Layout,
    quadrant: np.ndarray,
    is_unseen: Callable[[BatchRng], np.ndarray],
    random: BatchRng,
    sizes: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    centres, low, high = layout(random)
    extents = np.minimum(sizes, np.where(quadrant, high - centres, centres - low))
    extents[is_unseen(random)] = 1
    return np.where(quadrant, 0, sizes - extents), extents


def _from_window(
    layout: Layout,
    after: list[Node[ops.Op]],
    random: BatchRng,
    sizes: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    matrices, new_sizes = _warps(after, random)
    _, window_corners, _ = layout(random)
    return shifts(-window_corners[:, ::-1]) @ matrices, new_sizes
