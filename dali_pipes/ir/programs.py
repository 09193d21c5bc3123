"""The passes that turn a run of operations on pixels into one `PixelProgram`.

They run before `fuse`, so a flip or a `Normalize` that follows such a run joins the program.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from dali_pipes.ir import ops
from dali_pipes.ir.joins import Joined, Nodes
from dali_pipes.ir.nodes import Choice, Node, OpGraph, walk
from dali_pipes.ir.spec import ImageSpec

Predicate = Callable[[Node[ops.Op]], bool]


@dataclass(frozen=True)
class PixelProgram(ops.Op):
    """Nodes that start from uint8 images and keep their size, run as one operator."""

    nodes: Nodes

    def output(self, spec: ImageSpec) -> ImageSpec:
        return self.nodes[-1].output

    @cached_property
    def all_ops(self) -> list[ops.Op]:
        """Its operations, with those inside choices."""
        return [node.op for node in walk(self.nodes)]

    def has(self, kind: type[ops.Op]) -> bool:
        return any(isinstance(op, kind) for op in self.all_ops)

    @cached_property
    def most_channels(self) -> int:
        """How many channels the images have where they have the most."""
        specs = [self.nodes[0].input, *(node.output for node in walk(self.nodes))]
        return max(spec.channels for spec in specs)

    @property
    def ending(self) -> ops.Normalize:
        """What says the type and the memory order of the result."""
        last = self.nodes[-1]
        if isinstance(last.op, ops.Normalize):
            return last.op
        return ops.Normalize(dtype="float32" if last.output.is_float else "uint8")


def fits_program(node: Node[ops.Op]) -> bool:
    """Whether programs have steps for this node."""
    op = node.op
    if isinstance(op, Choice):
        return all(fits_program(inner) for branch in op.branches for inner in branch)
    if isinstance(op, ops.Adjust):
        return not any("jpeg" in names for names in op.steps)
    if isinstance(op, ops.Blur):
        return not node.input.is_float
    if isinstance(op, ops.FilterObjects):
        return not op.crops
    changes_values = isinstance(op, ops.Gray | ops.Noise | ops.Normalize | ops.Erase | ops.Mix)
    return changes_values or isinstance(op, ops.Flip | ops.Clamp | ops.TargetStyle)


def with_programs(graph: OpGraph, fits: Predicate) -> OpGraph:
    """Make a program of every run of nodes that `fits`, wherever it stands."""
    views = tuple(_all_runs(view, fits) for view in graph.views)
    return OpGraph(graph.input, _all_runs(graph.trunk, fits), views)


def with_last_programs(graph: OpGraph) -> OpGraph:
    """Make a program only of the run that ends each output, if its images are of one size.

    That suits a kernel which runs after DALI's pipeline. It takes the run's flips too, since
    each input and operator that DALI is spared saves the host time.
    """
    if not graph.views:
        return replace(graph, trunk=_last_run(graph.trunk))
    trunk = graph.trunk
    shared: Nodes = ()
    if all(fits_program(node) for view in graph.views for node in view):
        trunk, shared = _split_off_shared(graph.trunk)
    return OpGraph(graph.input, trunk, tuple(_last_run(shared + view) for view in graph.views))


def _split_off_shared(trunk: Nodes) -> tuple[Nodes, Nodes]:
    """Cut off the trunk's last work on pixels, so that each view's program can repeat it.

    Geometry stays in the trunk, because masks and boxes pass through that alone.
    """

    def can_repeat(node: Node[ops.Op]) -> bool:
        return fits_program(node) and not any(inner.op.moves_pixels for inner in walk([node]))

    start = _start_of_last_run(trunk, can_repeat)
    shared = trunk[start:]
    if _needs_program(shared) and shared[0].input.stacks:
        return trunk[:start], shared
    return trunk, ()


def _last_run(nodes: Nodes) -> Nodes:
    start = _start_of_last_run(nodes, fits_program)
    if _needs_program(nodes[start:]) and nodes[start].input.stacks and nodes[-1].output.stacks:
        return *nodes[:start], _program_of(nodes[start:])
    return nodes


def _start_of_last_run(nodes: Nodes, fits: Predicate) -> int:
    start = len(nodes)
    while start > 0 and fits(nodes[start - 1]):
        start -= 1
    return start


def _all_runs(nodes: Sequence[Node[ops.Op]], fits: Predicate) -> Nodes:
    result: list[Node[ops.Op]] = []
    for is_run, group in itertools.groupby(nodes, fits):
        run = tuple(group)
        if not is_run:
            result.extend(_with_inner_runs(node, fits) for node in run)
        elif not _needs_program(run):
            result.extend(run)
        else:
            # Flips at the start are left out, since a resize makes them for nothing.
            start = next(
                i for i, node in enumerate(run) if _is_costly(node) or node.output.is_float
            )
            result.extend([*run[:start], _program_of(run[start:])])
    return tuple(result)


def _with_inner_runs(node: Node[ops.Op], fits: Predicate) -> Node[ops.Op]:
    if isinstance(node.op, Choice):
        branches = tuple(_all_runs(branch, fits) for branch in node.op.branches)
        return replace(node, op=replace(node.op, branches=branches))
    if isinstance(node.op, Joined):
        partners = tuple(_all_runs(partner, fits) for partner in node.op.partners)
        return replace(node, op=replace(node.op, partners=partners))
    return node


def _program_of(nodes: Nodes) -> Node[ops.Op]:
    names = tuple(dict.fromkeys(name for node in nodes for name in node.transforms))
    return Node(
        PixelProgram(nodes), f"{nodes[-1].name}.pixels", names, nodes[0].input, field=nodes[0].field
    )


def _needs_program(run: Nodes) -> bool:
    """A run that only flips and normalizes is one operator already. Programs start from uint8."""
    return any(map(_is_costly, run)) and not run[0].input.is_float


def _is_costly(node: Node[ops.Op]) -> bool:
    """Whether it would take DALI several operators."""
    op = node.op
    if isinstance(op, Choice):
        return any(_is_costly(inner) for branch in op.branches for inner in branch)
    if isinstance(op, ops.Adjust):
        return bool(op.steps)
    return isinstance(op, ops.Blur | ops.Noise | ops.Erase | ops.Mix)
