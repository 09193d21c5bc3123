"""Stages that change how pixels are laid out and typed, the same way for every image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from nvidia.dali import fn, types
from nvidia.dali.data_node import DataNode

from dali_pipes.graph.resampling import Encoding
from dali_pipes.graph.stage import Graph, Plan, Stage
from dali_pipes.graph.window import Window
from dali_pipes.transforms.base import Form
from dali_pipes.transforms.kernels import gray

_TYPES = {"float32": types.FLOAT, "float16": types.FLOAT16, "uint8": types.UINT8}


@dataclass(frozen=True)
class Output:
    """The type and memory order in which images leave the graph."""

    dtype: str = "float32"
    channels_last: bool = True


class _Uniform(Stage):
    @property
    def packable(self) -> bool:
        return True


class Transposing(_Uniform):
    def __init__(self, name: str, form: Form) -> None:
        smallest = form.smallest[::-1]
        super().__init__(name, replace(form, size=form.size and smallest, smallest=smallest))

    @property
    def parts(self) -> list[str]:
        return ["Transpose"]

    def define(self, graph: Graph, images: DataNode) -> DataNode:
        order = [0, 2, 1, 3] if graph.packed else [1, 0, 2]
        return fn.transpose(images, perm=order, transpose_layout=False)

    def follow(self, graph: Graph, ids: DataNode, fill: int) -> DataNode:
        return self.define(graph, ids)

    def plan(self, batch: Plan) -> None:
        batch.sizes = batch.sizes[:, ::-1]
        if batch.marks:
            batch.marks.move(np.eye(3)[[1, 0, 2]], batch.active)


class Recolouring(_Uniform):
    """From gray to RGB, or from RGB to gray."""

    def __init__(self, name: str, form: Form) -> None:
        super().__init__(name, replace(form, channels=4 - form.channels))

    @property
    def parts(self) -> list[str]:
        return ["to RGB" if self.form.channels == 3 else "to gray"]

    def define(self, graph: Graph, images: DataNode) -> DataNode:
        return gray(images, 4 - self.form.channels, self.form.channels)


class Scaling(_Uniform):
    """One operator that mirrors, scales to [0, 1], normalizes, casts and reorders."""

    def __init__(
        self, name: str, form: Form, by: tuple[Sequence[float], Sequence[float]] | None = None
    ) -> None:
        super().__init__(name, replace(form, real=True, normalized=form.normalized or bool(by)))
        self.white = 1.0 if form.real else 255.0
        self.mean, self.std = by or ([0.0], [1.0])
        self.output = Output()
        #: The stage just before, whose left-right flips cost nothing here.
        self.ends: Window | None = None
        self._normalizes = bool(by)

    @property
    def parts(self) -> list[str]:
        return ["Normalize" if self._normalizes else f"to {self.output.dtype}"]

    @property
    def encoding(self) -> Encoding | None:
        """The same work as a fused resize takes it, which cannot write float16."""
        if self.output.dtype == "float16":
            return None
        # In float32, as DALI's operator has them, so that both give the same bits.
        mean, std = (np.array([self.mean, self.std]) * self._unit).astype(np.float32)
        floats, channels_first = self.output.dtype == "float32", not self.output.channels_last
        return Encoding(floats, channels_first, (1 / std).tolist(), mean.tolist())

    @property
    def _unit(self) -> float:
        """The input that becomes 1 before `mean` and `std` apply."""
        return self.white / 255 if self.output.dtype == "uint8" else self.white

    def define(self, graph: Graph, images: DataNode) -> DataNode:
        if self.ends and self.ends.normalizes(graph.backend):
            return images
        return fn.crop_mirror_normalize(
            images,
            mean=[value * self._unit for value in self.mean],
            std=[value * self._unit for value in self.std],
            dtype=_TYPES[self.output.dtype],
            output_layout=graph.layout.replace(
                "HWC", "HWC" if self.output.channels_last else "CHW"
            ),
            **(self.ends.ending(graph) if self.ends else {}),
        )
