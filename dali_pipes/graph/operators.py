"""Stages for transforms that bring their own operators, and for choices among recipes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from nvidia.dali.data_node import DataNode

from dali_pipes.draws import Draws
from dali_pipes.errors import OptionError
from dali_pipes.graph.stage import Graph, Plan, Stage, define_all
from dali_pipes.transforms.base import Form
from dali_pipes.transforms.pixels import Custom, Inputs, Pixels, narrowed


class PixelStage(Stage):
    """`shared` names draws that the whole batch has in common, in place of each sample's own."""

    def __init__(self, name: str, form: Form, transform: Pixels, shared: str | None) -> None:
        super().__init__(name, transform._form(form))
        self.transform, self.given, self.shared = transform, form, shared

    @property
    def parts(self) -> list[str]:
        return [type(self.transform).__name__]

    def define(self, graph: Graph, images: DataNode) -> DataNode:
        if graph.backend.gpu and not isinstance(self.transform, Custom):  # whose shapes may vary
            graph.stack(self._example(graph))
        return self.transform._define(images, Inputs(graph, f"{self.name}.", self.given))

    def follow(self, graph: Graph, ids: DataNode, fill: int) -> DataNode:
        return self.transform._follow(ids, Inputs(graph, f"{self.name}.", self.given), fill)

    def plan(self, batch: Plan) -> None:
        random = batch.draws(self.name, self.shared)
        for key, value in self.transform._plan(random, batch, self.given).items():
            batch.feeds[f"{self.name}.{key}"] = self._checked(key, value, len(random))

    def _example(self, graph: Graph) -> dict[str, Any]:
        """The feeds for one made-up sample."""
        rows, sizes = np.zeros(1, np.int64), np.array([self.given.smallest])
        batch = Plan(rows, Draws._at(0, 0, rows), sizes, False, np.zeros(1, bool), graph.backend)
        self.plan(batch)
        return batch.feeds

    def _checked(self, key: str, value: Any, count: int) -> Any:
        if not isinstance(self.transform, Custom):
            return narrowed(value)
        if not (isinstance(value, list) and value and isinstance(value[0], np.ndarray)):
            value = narrowed(np.asarray(value))
        if getattr(value, "ndim", 1) == 0 or len(value) != count:
            raise OptionError(
                f"{type(self.transform).__name__}.draw must give {key!r} as an array with one row "
                f"for each of the {count} samples."
            )
        return value


class Choice(Stage):
    """Each sample passes through one of the options, and costs nothing in the others."""

    def __init__(
        self,
        name: str,
        forms: Sequence[Form],
        options: Sequence[Sequence[Stage]],
        weights: Sequence[float],
        shared: str | None,
    ) -> None:
        if len({(form.channels, form.normalized) for form in forms}) > 1:
            raise OptionError(
                f"{_kind(name)} would give some images other channels or units than the rest; "
                "use Grayscale(3) or RandomGrayscale, and put Normalize after it."
            )
        heights, widths = zip(*(form.smallest for form in forms), strict=True)
        size = forms[0].size if len({form.size for form in forms}) == 1 else None
        smallest = (min(heights), min(widths))
        super().__init__(name, replace(forms[0], size=size, smallest=smallest, even=False))
        self.options, self.shared = options, shared
        self.bounds = np.cumsum(weights)

    @property
    def parts(self) -> list[str]:
        inner = dict.fromkeys(part for option in self.options for s in option for part in s.parts)
        return [f"{_kind(self.name)}({', '.join(inner)})"]

    def define(self, graph: Graph, images: DataNode) -> DataNode:
        return self._from(0, graph, None, images)

    def follow(self, graph: Graph, ids: DataNode, fill: int) -> DataNode:
        return self._from(0, graph, fill, ids)

    def _from(self, first: int, graph: Graph, fill: int | None, images: DataNode) -> DataNode:
        option = partial(define_all, self.options[first], graph, fill=fill)
        if first == len(self.options) - 1:
            return option(images)
        rest = partial(self._from, first + 1, graph, fill)
        return graph.where(f"{self.name}.{first}", images, option, rest)

    def plan(self, batch: Plan) -> None:
        drawn = batch.draws(self.name, self.shared).uniform(0, self.bounds[-1])
        picks = np.searchsorted(self.bounds[:-1], drawn, "right")
        before = replace(batch)
        for number, stages in enumerate(self.options):
            chosen = batch.feeds[f"{self.name}.{number}"] = picks == number
            # Every option is planned for all samples, because DALI splits feeds as it does images.
            branch = replace(before, active=before.active & chosen)
            for stage in stages:
                stage.plan(branch)
            batch.adopt(branch, chosen)


def _kind(name: str) -> str:
    """A stage's name without its scope and its number."""
    return name.rpartition(".")[2].rstrip("0123456789")
