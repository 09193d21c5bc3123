"""The inputs and branches of a DALI pipeline that is being defined."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from nvidia.dali import fn
from nvidia.dali.data_node import DataNode

from dali_pipes.graph import dali_internals

if TYPE_CHECKING:
    from dali_pipes.graph.decoding import MaskDecoder
    from dali_pipes.graph.stage import Reading
Branch = Callable[[DataNode], DataNode]
#: The most numbers that a sample has in an input that is worth copying into a stack.
_STACKED_SIZE = 64


class GraphBuilder:
    """`device` is where the pixels are: `"cpu"` or `"gpu"`."""

    def __init__(self, device: str, reading: "Reading | None" = None) -> None:
        self.device, self.reading, self._scope = device, reading, ""
        #: The name of each external source, with the names of the inputs that it stacks, if any.
        self.sources: dict[str, list[str]] = {}
        #: One sample's value of each input that is stacked.
        self._examples: dict[str, np.ndarray] = {}
        self._nodes: dict[str, DataNode] = {}
        #: For each enclosing `where`: its condition, which side of it, and the inputs split so far.
        self._branches: list[tuple[DataNode, int, dict[str, DataNode]]] = []

    def stack(self, example: Mapping[str, np.ndarray]) -> None:
        """Feed these inputs together, if small. Every batch must give them this type and shape."""
        small = {name: rows[0] for name, rows in example.items() if rows[0].size <= _STACKED_SIZE}
        self._examples |= {self._scope + name: value for name, value in small.items()}

    @contextmanager
    def scope(self, prefix: str) -> Iterator[None]:
        """Put this in front of the names of all inputs, which lets stages be emitted again."""
        outer, self._scope = self._scope, self._scope + prefix
        yield
        self._scope = outer

    def input(self, name: str, **options: object) -> DataNode:
        """What the host plans under this name. `options` are for `fn.external_source`."""
        name = self._scope + name
        if name not in self._nodes:
            stacked = name in self._examples
            self._nodes[name] = self._unstacked(name) if stacked else self._source(name, **options)
        node = self._nodes[name]
        for condition, side, split_inputs in self._branches:
            if name not in split_inputs:
                split_inputs[name] = dali_internals.split(node, condition)[side]
            node = split_inputs[name]
        return node

    def once(self, name: str, emit: Callable[[], DataNode]) -> DataNode:
        """What `emit` gives, which is called only when this scope first asks for the name."""
        name = self._scope + name
        if name not in self._nodes:
            self._nodes[name] = emit()
        return self._nodes[name]

    def where(
        self, name: str, images: DataNode, then: Branch, otherwise: Branch | None
    ) -> DataNode:
        """Split the batch by a boolean input, run each side, and merge it again."""
        condition, results = self.input(name), []
        halves = dali_internals.split(images, condition)
        for side, branch in enumerate((then, otherwise)):
            self._branches.append((condition, side, {}))
            results.append(branch(halves[side]) if branch else halves[side])
            self._branches.pop()
        return dali_internals.merge(results, condition)

    def to_device(self, node: DataNode) -> DataNode:
        return node.gpu() if self.device == "gpu" else node

    def _source(self, name: str, **options: object) -> DataNode:
        self.sources[name] = []
        return fn.external_source(name=name, no_copy=True, **options)

    def _unstacked(self, name: str) -> DataNode:
        """A stack joins its inputs along each sample's first axis. Booleans travel as bytes."""
        example = self._examples[name]
        stack = f"arguments:{np.promote_types(example.dtype, np.uint8)}"
        stack += "".join(f"x{side}" for side in example.shape[1:])
        if stack not in self._nodes:
            self._nodes[stack] = self._source(stack)
        source, stacked_names = self._nodes[stack], self.sources[stack]
        start = sum(len(np.atleast_1d(self._examples[earlier])) for earlier in stacked_names)
        stacked_names.append(name)
        return source[start : start + len(example)] if example.ndim else source[start]


@dataclass(frozen=True)
class Inputs:
    """One stage's inputs, as DALI nodes with one value a sample. `Custom.apply` gets this too."""

    builder: GraphBuilder
    prefix: str
    #: How many channels the images have: 1 or 3.
    channels: int
    #: Their (height, width), where all have the same.
    size: tuple[int, int] | None = None
    #: The decoder of the mask that is passing through in the images' place, if one is.
    mask: "MaskDecoder | None" = None

    def __getitem__(self, name: str) -> DataNode:
        """On the CPU, where operators take their named arguments from."""
        return self.builder.input(self.prefix + name)

    def on_device(self, name: str) -> DataNode:
        """Where the images are, for arithmetic and for operators' positional inputs."""
        return self.builder.to_device(self[name])

    def where(
        self, name: str, images: DataNode, then: Branch, otherwise: Branch | None = None
    ) -> DataNode:
        """Run `then` on the samples whose boolean `name` is true, and `otherwise` on the rest."""
        return self.builder.where(self.prefix + name, images, then, otherwise)

    def within(self, scope: object) -> "Inputs":
        """The inputs whose names start with `scope` and a dot."""
        return Inputs(self.builder, f"{self.prefix}{scope}.", self.channels, self.size)
