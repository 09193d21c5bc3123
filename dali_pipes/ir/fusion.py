"""The pass that fuses runs of geometric operations. It is a pure function, and knows no device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from dali_pipes.ir import ops
from dali_pipes.ir.joins import Joined
from dali_pipes.ir.nodes import Choice, Node, OpGraph
from dali_pipes.ir.spec import ImageSpec

_Op = TypeVar("_Op", bound=ops.Op)


@dataclass(frozen=True)
class FusedGeometry(ops.Op):
    """Steps in the order pad, crops, resize, crops and normalize, with flips before the last.

    Each is optional. Together they take one box of the input to the output.
    """

    moves_pixels = True
    steps: tuple[Node[ops.Op], ...]
    #: Whether the decoder cuts out that box, and skips the rest of the image.
    decodes_region: bool = False

    def output(self, spec: ImageSpec) -> ImageSpec:
        return self.steps[-1].output

    def find(self, kind: type[_Op]) -> _Op | None:
        """The first step of this kind."""
        return next((step.op for step in self.steps if isinstance(step.op, kind)), None)

    @property
    def crops(self) -> list[Node[ops.Op]]:
        return [step for step in self.steps if _crops(step.op)]

    @property
    def crops_input(self) -> bool:
        """Whether a crop comes before any resize."""
        steps = self._crops_and_resize
        return bool(steps) and _crops(steps[0])

    @property
    def crops_resized(self) -> bool:
        """Whether a crop comes after the resize."""
        return any(isinstance(op, ops.Resize) for op in self._crops_and_resize[:-1])

    @property
    def _crops_and_resize(self) -> list[ops.Op]:
        return [
            step.op for step in self.steps if _crops(step.op) or isinstance(step.op, ops.Resize)
        ]

    def accepts(self, op: ops.Op) -> bool:
        """Whether this operation can be the next step."""
        if self.find(ops.Normalize) or not isinstance(op, ops.GeometryOp | ops.Normalize):
            return False
        if isinstance(op, ops.Pad):  # padding after a crop must not bring pixels back
            return not (self.find(ops.Pad) or self.find(ops.Resize) or self.crops)
        return not (isinstance(op, ops.Resize) and self.find(ops.Resize))


def fuse(graph: OpGraph, decode_regions: bool) -> OpGraph:
    """`decode_regions` allows a crop at the very start to move into the decoder."""
    views = tuple(_fused(view, decode_regions) for view in graph.views)
    return OpGraph(graph.input, _from_decoder(graph.trunk, decode_regions), views)


def region_of(nodes: Sequence[Node[ops.Op]]) -> Node[ops.Op] | None:
    """The node whose crop the decoder makes, if there is one."""
    for node in nodes:
        if isinstance(node.op, FusedGeometry) and node.op.decodes_region:
            return node
    return None


def _from_decoder(nodes: Sequence[Node[ops.Op]], regions: bool) -> tuple[Node[ops.Op], ...]:
    fused = _fused(nodes, regions)
    first = fused[0].op if fused and regions else None
    if isinstance(first, FusedGeometry) and first.crops and not first.find(ops.Pad):
        return replace(fused[0], op=replace(first, decodes_region=True)), *fused[1:]
    return fused


def _fused(nodes: Sequence[Node[ops.Op]], regions: bool) -> tuple[Node[ops.Op], ...]:
    fused: list[Node[ops.Op]] = []
    for node in nodes:
        last = fused[-1] if fused else None
        if last and isinstance(last.op, FusedGeometry) and last.op.accepts(node.op):
            names = tuple(dict.fromkeys(last.transforms + node.transforms))
            fused[-1] = replace(last, op=FusedGeometry((*last.op.steps, node)), transforms=names)
        elif isinstance(node.op, ops.GeometryOp):
            fused.append(replace(node, op=FusedGeometry((node,))))
        elif isinstance(node.op, Choice):
            branches = tuple(_fused(branch, regions) for branch in node.op.branches)
            fused.append(replace(node, op=replace(node.op, branches=branches)))
        elif isinstance(node.op, Joined):
            partners = tuple(_from_decoder(partner, regions) for partner in node.op.partners)
            fused.append(replace(node, op=replace(node.op, partners=partners)))
        else:
            fused.append(node)
    return tuple(fused)


def _crops(op: ops.Op) -> bool:
    return isinstance(op, ops.Crop) or (isinstance(op, ops.FilterObjects) and op.crops)
