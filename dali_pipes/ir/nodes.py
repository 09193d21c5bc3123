"""Operations in their places in a recipe."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic

import numpy as np
from typing_extensions import TypeVar

from dali_pipes.ir.ops import Op
from dali_pipes.ir.spec import ImageSpec
from dali_pipes.sampling import BatchRng

OpType = TypeVar("OpType", bound=Op, covariant=True, default=Op)


@dataclass(frozen=True)
class Node(Generic[OpType]):
    op: OpType
    #: Unique in a recipe. It also seeds the random numbers, so checkpoints depend on it.
    name: str
    #: The transforms that it stands for, by the names that their user knows.
    transforms: tuple[str, ...]
    input: ImageSpec
    #: Set where the whole batch shares one draw: the name that seeds it.
    shared_name: str | None = None
    #: Set where it repeats the image's node of this name, with the same draws, for another field.
    field: str = ""
    #: Set where further images get its change of colour too.
    is_for_all_images: bool = False

    @property
    def prefix(self) -> str:
        """What the names of its inputs start with."""
        return f"{self.field}:{self.name}." if self.field else f"{self.name}."

    @property
    def output(self) -> ImageSpec:
        return self.op.output(self.input)

    @property
    def title(self) -> str:
        return " + ".join(self.transforms)


@dataclass(frozen=True)
class Choice(Op):
    """Each sample passes through one of the branches, drawn with these weights."""

    branches: tuple[tuple[Node[Op], ...], ...]
    weights: tuple[float, ...]
    #: Where several choices depend on each other: each sample's branch, from all its numbers.
    pick: Callable[[BatchRng], np.ndarray] | None = None

    def outputs(self, spec: ImageSpec) -> list[ImageSpec]:
        return [output_of(branch, spec) for branch in self.branches]

    def output(self, spec: ImageSpec) -> ImageSpec:
        specs = self.outputs(spec)
        heights, widths = zip(*(result.smallest for result in specs), strict=True)
        size = specs[0].size if len({result.size for result in specs}) == 1 else None
        smallest = min(heights), min(widths)
        return replace(specs[0], size=size, smallest=smallest, sized_by_batch=False)


@dataclass(frozen=True)
class OpGraph:
    """The `trunk` runs once. Each of `views` then makes one output; without any, the trunk does."""

    input: ImageSpec
    trunk: tuple[Node[Op], ...]
    views: tuple[tuple[Node[Op], ...], ...] = ()

    @property
    def all_views(self) -> tuple[tuple[Node[Op], ...], ...]:
        """One for each output. Without `views` there is one that does nothing."""
        return self.views or ((),)

    @cached_property
    def trunk_output(self) -> ImageSpec:
        return output_of(self.trunk, self.input)

    @cached_property
    def outputs(self) -> list[ImageSpec]:
        return [output_of(view, self.trunk_output) for view in self.all_views]

    @property
    def nodes(self) -> list[Node[Op]]:
        """The trunk's and then each view's, without those inside choices."""
        return [node for nodes in (self.trunk, *self.views) for node in nodes]


def output_of(nodes: tuple[Node[Op], ...], spec: ImageSpec) -> ImageSpec:
    return nodes[-1].output if nodes else spec


def walk(nodes: Iterable[Node[Op]]) -> Iterator[Node[Op]]:
    """These nodes, and all that are inside their choices."""
    for node in nodes:
        yield node
        if isinstance(node.op, Choice):
            for branch in node.op.branches:
                yield from walk(branch)


def first_op(graph: OpGraph, kind: type[OpType]) -> OpType | None:
    return next((node.op for node in walk(graph.nodes) if isinstance(node.op, kind)), None)


def rewritten(
    nodes: Iterable[Node[Op]], spec: ImageSpec, change: Callable[[Node[Op]], Op | None], field: str
) -> tuple[Node[Op], ...]:
    """The nodes for images like `spec`, each with the operation that `change` gives, if any."""
    new: list[Node[Op]] = []
    for node in nodes:
        op: Op | None
        if isinstance(node.op, Choice):
            branches = tuple(rewritten(branch, spec, change, field) for branch in node.op.branches)
            op = replace(node.op, branches=branches) if any(branches) else None
        else:
            op = change(node)
        if op:
            new.append(replace(node, op=op, input=spec, field=field))
            spec = new[-1].output
    return tuple(new)


def without(graph: OpGraph, kind: type[Op]) -> OpGraph:
    """The graph without the operations of one kind, which must not change the images' spec."""

    def change(node: Node[Op]) -> Op | None:
        return None if isinstance(node.op, kind) else node.op

    views = (rewritten(view, graph.trunk_output, change, "") for view in graph.views)
    return OpGraph(graph.input, rewritten(graph.trunk, graph.input, change, ""), tuple(views))
