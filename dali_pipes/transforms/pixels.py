"""Transforms that bring their own DALI operators, and how users write one."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from nvidia.dali import fn, types
from nvidia.dali.data_node import DataNode

from dali_pipes.draws import Draws
from dali_pipes.transforms.base import Form, Transform

if TYPE_CHECKING:
    from dali_pipes.graph.stage import Graph, Part, Plan

_NARROWER = {np.dtype(np.float64): np.float32, np.dtype(np.int64): np.int32}


class Inputs:
    """The values that a transform drew on the host, as DALI nodes with one value a sample."""

    def __init__(self, graph: "Graph", prefix: str, form: Form) -> None:
        self._graph, self._prefix, self._form = graph, prefix, form

    @property
    def channels(self) -> int:
        """How many channels the images have: 1 or 3."""
        return self._form.channels

    def __getitem__(self, name: str) -> DataNode:
        """On the CPU, where operators take their named arguments from."""
        return self._graph.input(self._prefix + name)

    def on_device(self, name: str) -> DataNode:
        """Where the images are, for arithmetic and for operators' positional inputs."""
        return self._graph.to_device(self[name])

    def where(
        self, name: str, images: DataNode, then: "Part", otherwise: "Part | None" = None
    ) -> DataNode:
        """Run `then` on the samples whose boolean `name` is true, and `otherwise` on the rest."""
        return self._graph.where(self._prefix + name, images, then, otherwise)

    @property
    def _gpu(self) -> bool:
        """Whether to choose the operators that suit a GPU."""
        return self._graph.backend.gpu

    def _within(self, scope: str) -> "Inputs":
        return Inputs(self._graph, f"{self._prefix}{scope}.", self._form)


class Pixels(Transform):
    #: Whether it works on uint8 images, on floats, or on either.
    _takes: ClassVar[Literal["bytes", "reals", "any"]] = "bytes"

    def _form(self, form: Form) -> Form:
        """What comes out for this input. The place to refuse an input, too."""
        return form

    def _plan(self, random: Draws, batch: "Plan", form: Form) -> Mapping[str, Any]:
        return {}

    def _define(self, images: DataNode, inputs: Inputs) -> DataNode:
        return images

    def _follow(self, ids: DataNode, inputs: Inputs, fill: int) -> DataNode:
        """What happens to a mask, where the transform moves pixels."""
        return ids


class Custom(Pixels):
    """Subclass this for a transform written with DALI's `fn`. It must keep the images' shape."""

    def draw(self, random: Draws, sizes: np.ndarray) -> Mapping[str, Any]:
        """A batch's parameters by name, a row for each sample, from `random` alone.

        `sizes` holds each image's (height, width).
        """
        return {}

    def apply(self, images: DataNode, inputs: Inputs) -> DataNode:
        """Define the operators for `H×W×C` uint8 images. The result is rounded into 0..255."""
        raise self._refuse("apply", "a method of your own that returns the changed images")

    def _plan(self, random: Draws, batch: "Plan", form: Form) -> Mapping[str, Any]:
        return self.draw(random, batch.sizes.copy())

    def _define(self, images: DataNode, inputs: Inputs) -> DataNode:
        return fn.reshape(fn.cast(self.apply(images, inputs), dtype=types.UINT8), layout="HWC")


def within(scope: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """The host's side of `Inputs._within`."""
    return {f"{scope}.{name}": value for name, value in values.items()}


def narrowed(values: np.ndarray) -> np.ndarray:
    """DALI's operators take their arguments in 32 bits."""
    return values.astype(_NARROWER[values.dtype]) if values.dtype in _NARROWER else values
