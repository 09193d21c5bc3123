"""The two sides of a stage: the graph being defined, and the batch being planned."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from nvidia.dali import fn
from nvidia.dali.data_node import DataNode

from dali_pipes.draws import Draws
from dali_pipes.transforms.base import Form


@dataclass
class Graph:
    """A pipeline under definition.

    In a `packed` graph one DALI sample holds many images, as the frames of a sequence. DALI's
    cost per sample outweighs the pixel work on tiny images, and packing pays it once.
    """

    gpu: bool
    packed: bool
    inputs: list[str] = field(default_factory=list)

    @property
    def layout(self) -> str:
        return "FHWC" if self.packed else "HWC"

    def input(self, name: str, layout: str | None = None) -> DataNode:
        """What `plan` feeds under this name, on the CPU, where operators take their arguments."""
        self.inputs.append(name)
        return fn.external_source(name=name, layout=layout, no_copy=True)

    def to_device(self, node: DataNode) -> DataNode:
        return node.gpu() if self.gpu else node


@dataclass
class Plan:
    """One batch on the host. Stages update `sizes` and add to `feeds`, a row for each sample."""

    rows: np.ndarray
    random: Draws
    sizes: np.ndarray
    packed: bool
    feeds: dict[str, Any] = field(default_factory=dict)


class Stage(ABC):
    """`name` is unique in a graph, and `form` describes the stage's output."""

    def __init__(self, name: str, form: Form) -> None:
        self.name, self.form = name, form

    @property
    def packable(self) -> bool:
        """Whether the stage can run in a packed graph."""
        return False

    @abstractmethod
    def define(self, graph: Graph, images: DataNode) -> DataNode: ...

    def plan(self, batch: Plan) -> None:
        """By default there is nothing to compute."""
        return
