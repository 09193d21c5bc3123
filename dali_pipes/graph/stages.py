"""The stage for each operation."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from nvidia.dali.data_node import DataNode

from dali_pipes.graph import pixel_stages
from dali_pipes.graph.adjust import AdjustStage
from dali_pipes.graph.backends.base import Backend
from dali_pipes.graph.builder import Inputs
from dali_pipes.graph.geometry import GeometryStage
from dali_pipes.graph.stage import BatchParams, Stage, emit_stages, plan_stage
from dali_pipes.ir import Choice, FusedGeometry, Node, ops


class ChoiceStage(Stage[Choice]):
    """Each sample passes through one of the branches, and costs nothing in the others."""

    @cached_property
    def _branches(self) -> list[list[Stage[Any]]]:
        return [stages_for(nodes, self.backend, self.packed) for nodes in self.op.branches]

    def plan(self, batch: BatchParams) -> Mapping[str, Any]:
        bounds = np.cumsum(self.op.weights)
        drawn = batch.random_for(self.node).uniform(0, bounds[-1])
        picks, sizes, inputs = np.searchsorted(bounds[:-1], drawn, "right"), batch.sizes, {}
        for number, stages in enumerate(self._branches):
            chosen = inputs[str(number)] = picks == number
            # Every branch is planned for all samples, because DALI splits inputs as it does images.
            branch = replace(batch, sizes=sizes, active=batch.active & chosen)
            for stage in stages:
                plan_stage(stage, branch)
            batch.sizes = np.where(chosen[:, None], branch.sizes, batch.sizes)
        return inputs

    def emit(self, images: DataNode, inputs: Inputs) -> DataNode:
        return self._emit_from(0, inputs, None, images)

    def emit_mask(self, ids: DataNode, inputs: Inputs, fill: int) -> DataNode:
        return self._emit_from(0, inputs, fill, ids)

    def stackable(self) -> Mapping[str, np.ndarray]:
        return {str(number): np.zeros(1, bool) for number in range(len(self.op.branches))}

    def _emit_from(self, first: int, inputs: Inputs, fill: int | None, node: DataNode) -> DataNode:
        branch = partial(emit_stages, self._branches[first], inputs.builder, fill=fill)
        if first == len(self._branches) - 1:
            return branch(node)
        rest = partial(self._emit_from, first + 1, inputs, fill)
        return inputs.where(str(first), node, branch, rest)


STAGES: dict[type[ops.Op], type[Stage[Any]]] = {
    FusedGeometry: GeometryStage,
    Choice: ChoiceStage,
    ops.Adjust: AdjustStage,
    ops.Blur: pixel_stages.BlurStage,
    ops.Custom: pixel_stages.CustomStage,
    ops.CutMix: pixel_stages.CutMixStage,
    ops.Erase: pixel_stages.EraseStage,
    ops.Gray: pixel_stages.GrayStage,
    ops.MixUp: pixel_stages.MixUpStage,
    ops.Normalize: pixel_stages.NormalizeStage,
    ops.Transpose: pixel_stages.TransposeStage,
    ops.Warp: pixel_stages.WarpStage,
}


def stages_for(nodes: Sequence[Node[ops.Op]], backend: Backend, packed: bool) -> list[Stage[Any]]:
    return [STAGES[type(node.op)](node, backend, packed) for node in nodes]
