"""The pass that cuts a recipe at its Python steps.

DALI cannot call Python in other processes, nor plan for sizes that it does not know yet. So each
stretch of native operations becomes a pipeline of its own, which is planned from the images that
the Python steps before it have given. A recipe without Python is one section.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from dali_pipes.ir import ops
from dali_pipes.ir.nodes import Node, OpGraph, output_of
from dali_pipes.ir.spec import ImageSpec

Nodes = tuple[Node[ops.Op], ...]


class PythonRun(NamedTuple):
    """Python steps that follow each other, so that a sample visits a worker once for all.

    It has no steps where a view only waits for those of other views.
    """

    steps: tuple[Node[ops.Python], ...]
    result: ImageSpec
    #: Whether only the conversion to the output's type follows.
    is_last: bool = False

    @property
    def fetches(self) -> bool:
        """Whether it starts with a live dataset's item, and so takes no image."""
        return any(step.op.calling == "row" for step in self.steps)

    @property
    def gives_targets(self) -> bool:
        return self.fetches or any(isinstance(step.op, ops.JointPython) for step in self.steps)


class Section(NamedTuple):
    #: What comes before the graph: nothing at the start, and then one run for each image or view.
    runs: tuple[PythonRun, ...]
    graph: OpGraph


class _Leg(NamedTuple):
    """A run, and the native nodes up to the next one."""

    run: PythonRun
    nodes: Nodes


def sections_of(graph: OpGraph) -> list[Section]:
    first_nodes, legs = _cut(graph.trunk, is_output=not graph.views)
    sections = [Section((), OpGraph(graph.input, first_nodes))]
    for leg in legs:
        sections.append(Section((leg.run,), OpGraph(leg.run.result, leg.nodes)))
    if not graph.views:
        return sections

    cut_views = [_cut(view, is_output=True) for view in graph.views]
    most = max(len(legs) for _, legs in cut_views)
    cut_views = [_with_waits(*view, most, graph.trunk_output) for view in cut_views]
    starts = tuple(nodes for nodes, _ in cut_views)
    sections[-1] = sections[-1]._replace(graph=replace(sections[-1].graph, views=starts))
    for legs_of_views in zip(*(legs for _, legs in cut_views), strict=True):
        sections.append(_side_by_side(legs_of_views))
    return sections


def arrival_name(view: int) -> str:
    """The name of the node at which a view's images arrive. The first view's are the graph's."""
    return f"view{view}.arrival"


def _cut(nodes: Nodes, is_output: bool) -> tuple[Nodes, list[_Leg]]:
    """The nodes before the first Python step, and all that follows."""
    first_nodes: Nodes = ()
    legs: list[_Leg] = []
    for is_python, group in itertools.groupby(nodes, lambda node: isinstance(node.op, ops.Python)):
        stretch = tuple(group)
        if is_python:
            steps = cast(tuple[Node[ops.Python], ...], stretch)
            legs.append(_Leg(PythonRun(steps, stretch[-1].output), ()))
        elif legs:
            legs[-1] = legs[-1]._replace(nodes=stretch)
        else:
            first_nodes = stretch
    if legs and is_output and _only_converts(legs[-1].nodes):
        run = legs[-1].run
        legs[-1] = legs[-1]._replace(run=run._replace(is_last=run.steps[-1].op.when is None))
    return first_nodes, legs


def _only_converts(nodes: Nodes) -> bool:
    return all(isinstance(node.op, ops.Normalize) and not node.op.mean for node in nodes)


def _with_waits(
    first_nodes: Nodes, legs: list[_Leg], count: int, spec: ImageSpec
) -> tuple[Nodes, list[_Leg]]:
    """A view with `count` legs. Its output is made in the last one, and it waits before that."""
    if len(legs) == count:
        return first_nodes, legs
    if not legs:  # it waits while its images are still bytes, which are the least to carry
        split = next(i for i, node in enumerate(first_nodes) if node.output.is_float)
        first_nodes, rest = first_nodes[:split], first_nodes[split:]
        legs = [_Leg(PythonRun((), output_of(first_nodes, spec)), rest)]
    *earlier, last = legs
    waiting = last.run.steps[0].input if last.run.steps else last.run.result
    waits = [_Leg(PythonRun((), waiting), ())] * (count - len(legs))
    return first_nodes, [*earlier, *waits, last]


def _side_by_side(legs: Sequence[_Leg]) -> Section:
    spec = legs[0].run.result
    views = [legs[0].nodes]
    for number, leg in enumerate(legs[1:], 1):
        arrival = Node(ops.Arrival(leg.run.result), arrival_name(number), ("copying in",), spec)
        views.append((arrival, *leg.nodes))
    return Section(tuple(leg.run for leg in legs), OpGraph(spec, (), tuple(views)))
