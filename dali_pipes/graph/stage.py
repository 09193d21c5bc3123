"""The two sides of a stage: the graph being defined, and the batch being planned."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from nvidia.dali import fn
from nvidia.dali.data_node import DataNode

from dali_pipes.draws import Draws
from dali_pipes.graph.backend import Backend
from dali_pipes.graph.marks import Marks
from dali_pipes.transforms.base import Form

Part = Callable[[DataNode], DataNode]
#: The most numbers that a sample has in a feed that is worth copying into a stack.
_STACKED_SIZE = 64


@dataclass
class Graph:
    """A pipeline under definition.

    In a `packed` graph one DALI sample holds many images, as the frames of a sequence. DALI's
    cost per sample outweighs the pixel work on tiny images, and packing pays it once.

    Feeding an input takes the Python thread as long whatever it holds, and on a GPU that thread
    can set the pace. There, small feeds of one type are stacked into one input.
    """

    backend: Backend
    packed: bool
    #: The name of each external source, with the names of the plan's feeds that it stacks, if any.
    inputs: dict[str, list[str]] = field(default_factory=dict)
    #: One sample's value of each feed that is stacked.
    _examples: dict[str, np.ndarray] = field(default_factory=dict)
    _nodes: dict[str, DataNode] = field(default_factory=dict)
    #: For each enclosing `where`: its condition, which side of it, and the inputs split so far.
    _branches: list[tuple[DataNode, int, dict[str, DataNode]]] = field(default_factory=list)

    @property
    def layout(self) -> str:
        return "FHWC" if self.packed else "HWC"

    def stack(self, example: Mapping[str, np.ndarray]) -> None:
        """Stack the small ones of these feeds. Every batch must give them this type and shape."""
        self._examples |= {k: v[0] for k, v in example.items() if v[0].size <= _STACKED_SIZE}

    def input(self, name: str, layout: str | None = None, device: str = "cpu") -> DataNode:
        """What `plan` feeds under this name. Operators take their arguments from the CPU."""
        if name not in self._examples:
            node = self._source(name, layout=layout, device=device)
        elif (node := self._nodes.get(name)) is None:
            node = self._nodes[name] = self._unstacked(name)
        for condition, side, parts in self._branches:
            if name not in parts:
                parts[name] = fn._conditional.split(node, predicate=condition)[side]
            node = parts[name]
        return node

    def _unstacked(self, name: str) -> DataNode:
        """A stack joins its feeds along each sample's first axis. Booleans travel as bytes."""
        example = self._examples[name]
        stack = f"arguments:{np.promote_types(example.dtype, np.uint8)}"
        stack += "".join(f"x{side}" for side in example.shape[1:])
        source, parts = self._source(stack), self.inputs[stack]
        start = sum(len(np.atleast_1d(self._examples[part])) for part in parts)
        parts.append(name)
        return source[start : start + len(example)] if example.ndim else source[start]

    def _source(self, name: str, **options: Any) -> DataNode:
        if name not in self.inputs:
            self.inputs[name] = []
            self._nodes[name] = fn.external_source(name=name, no_copy=True, **options)
        return self._nodes[name]

    def where(self, name: str, images: DataNode, then: Part, otherwise: Part | None) -> DataNode:
        """Split the batch by fed booleans, and merge it again.

        These are the operators behind DALI's `if`, whose source rewriting takes seconds.
        """
        condition, results = self.input(name), []
        halves = fn._conditional.split(images, predicate=condition)
        for side, part in enumerate((then, otherwise)):
            self._branches.append((condition, side, {}))
            results.append(part(halves[side]) if part else halves[side])
            self._branches.pop()
        return fn._conditional.merge(*results, predicate=condition)

    def to_device(self, node: DataNode) -> DataNode:
        return node.gpu() if self.backend.device == "gpu" else node


@dataclass
class Plan:
    """One batch on the host. Stages update `sizes` and add to `feeds`, a row for each sample.

    `active` marks the samples that really pass the current stage. `kept` gets the share of itself
    that each sample keeps, for every mixing transform that acts on the batch.
    """

    rows: np.ndarray
    random: Draws
    sizes: np.ndarray
    packed: bool
    active: np.ndarray
    backend: Backend
    feeds: dict[str, Any] = field(default_factory=dict)
    kept: list[float] = field(default_factory=list)
    marks: Marks | None = None
    #: For video, each clip's frame numbers. All else then has a row for each frame.
    frames: np.ndarray | None = None

    @property
    def clip_length(self) -> int:
        return 1 if self.frames is None else self.frames.shape[1]

    @property
    def sample_rows(self) -> np.ndarray:
        return self.rows[:: self.clip_length]

    def draws(self, name: str, shared: str | None = None) -> Draws:
        return self.random._stream(shared)._shared() if shared else self.random._stream(name)

    def adopt(self, branch: "Plan", chosen: np.ndarray) -> None:
        """Take over what a copy of this plan has made of the chosen samples."""
        self.sizes = np.where(chosen[:, None], branch.sizes, self.sizes)


class Stage(ABC):
    """`name` is unique in a graph, and `form` describes the stage's output."""

    def __init__(self, name: str, form: Form) -> None:
        self.name, self.form = name, form

    @property
    def parts(self) -> list[str]:
        """What the stage does, in the names that its user knows."""
        return [self.name]

    @functools.cached_property
    def title(self) -> str:
        return " + ".join(self.parts)

    @property
    def packable(self) -> bool:
        """Whether the stage can run in a packed graph."""
        return False

    @abstractmethod
    def define(self, graph: Graph, images: DataNode) -> DataNode: ...

    def follow(self, graph: Graph, ids: DataNode, fill: int) -> DataNode:
        """Move a mask as `define` moves the image. New area gets the id `fill`."""
        return ids

    def plan(self, batch: Plan) -> None:
        """By default there is nothing to compute."""
        return


def define_all(
    stages: Sequence[Stage], graph: Graph, node: DataNode, fill: int | None = None
) -> DataNode:
    """Pass images through the stages or, given its `fill`, a mask."""
    for stage in stages:
        node = stage.define(graph, node) if fill is None else stage.follow(graph, node, fill)
    return node
