"""The stage for each operation."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from nvidia.dali.data_node import DataNode

from dali_pipes.graph import custom, displacing, joining, pixel_stages
from dali_pipes.graph.adjust import AdjustStage
from dali_pipes.graph.backends import in_numba
from dali_pipes.graph.backends.base import Backend
from dali_pipes.graph.builder import Inputs
from dali_pipes.graph.geometry import GeometryStage
from dali_pipes.graph.stage import BatchParams, Stage, emit_stages, plan_stage
from dali_pipes.ir import Choice, FusedGeometry, Joined, Node, ops


class ChoiceStage(Stage[Choice]):
    """Each sample passes through one of the branches, and costs nothing in the others."""

    @cached_property
    def _branches(self) -> list[list[Stage[Any]]]:
        return [stages_for(nodes, self.backend, self.packed) for nodes in self.op.branches]

    def plan(self, batch: BatchParams) -> Mapping[str, Any]:
        bounds = np.cumsum(self.op.weights)
        drawn = batch.random_for(self.node).uniform(0, bounds[-1])
        picks, sizes, inputs = np.searchsorted(bounds[:-1], drawn, "right"), batch.sizes, {}
        picks = self.op.pick(batch.random) if self.op.pick else picks
        for number, stages in enumerate(self._branches):
            chosen = inputs[str(number)] = picks == number
            # Every branch is planned for all samples, because DALI splits inputs as it does images.
            branch = replace(batch, sizes=sizes, active=batch.active & chosen)
            for stage in stages:
                plan_stage(stage, branch)
            batch.sizes = np.where(chosen[:, None], branch.sizes, batch.sizes)
        return inputs

    def emit(self, images: DataNode, inputs: Inputs) -> DataNode:
        return self._emit_from(0, inputs, images)

    def emit_mask(self, ids: DataNode, inputs: Inputs, fill: int) -> DataNode:
        return self._emit_from(0, inputs, ids)

    def stackable(self) -> Mapping[str, np.ndarray]:
        return {str(number): np.zeros(1, bool) for number in range(len(self.op.branches))}

    def _emit_from(self, first: int, inputs: Inputs, node: DataNode) -> DataNode:
        branch = partial(emit_stages, self._branches[first], inputs.builder, mask=inputs.mask)
        if first == len(self._branches) - 1:
            return branch(node)
        rest = partial(self._emit_from, first + 1, inputs)
        return inputs.where(str(first), node, branch, rest)


class JoinStage(Stage[Joined]):
    """Runs each partner from the store up to here, and hands the results to `joining`."""

    @cached_property
    def _partners(self) -> dict[str, list[Stage[Any]]]:
        """By what the names of their inputs start with."""
        return {
            f"{self.node.name}.{number}/": stages_for(nodes, self.backend, False)
            for number, nodes in enumerate(self.op.partners, 1)
        }

    def plan(self, batch: BatchParams) -> Mapping[str, Any]:
        assert batch.reading
        partners = []
        for scope, stages in self._partners.items():
            partners.append(partner := batch.reading.partners_of(batch, scope))
            try:
                for stage in stages:
                    plan_stage(stage, partner)
            except ops.SampleError as error:
                raise batch.reading.refusal(partner, error) from None
            batch.inputs |= {scope + name: value for name, value in partner.inputs.items()}
        if isinstance(self.op.op, ops.Mosaic):
            return joining.plan_mosaic(self.op, self.op.op, batch, partners, self._in_numba)
        return joining.plan_blend(self.node, self.backend, batch, *partners)

    def emit(self, images: DataNode, inputs: Inputs) -> DataNode:
        parts = [images, *self._emit_partners(inputs)]
        if isinstance(self.op.op, ops.Mosaic) and self._in_numba:
            return in_numba.sized("paste_four", parts, inputs)
        if isinstance(self.op.op, ops.Mosaic):
            return joining.mosaic(parts, inputs, self.op.op.fill)
        return joining.blend(parts, inputs, self.backend, self.node.input.is_float)

    def emit_mask(self, ids: DataNode, inputs: Inputs, fill: int) -> DataNode:
        parts = [ids, *self._emit_partners(inputs)]
        return joining.mosaic(
            joining.numbered(parts) if inputs.mask.is_regions else parts, inputs, [fill]
        )

    def stackable(self) -> Mapping[str, np.ndarray]:
        return {}

    @property
    def _in_numba(self) -> bool:
        return self.backend.uses_numba and not self.node.input.is_float

    def _emit_partners(self, inputs: Inputs) -> Iterator[DataNode]:
        builder = inputs.builder
        for scope, stages in self._partners.items():
            with builder.scope(scope):
                node = builder.reading.emit(builder, [stage.node for stage in stages], inputs.mask)
                node = emit_stages(stages, builder, node, inputs.mask)
            yield node


STAGES: dict[type[ops.Op], type[Stage[Any]]] = {
    FusedGeometry: GeometryStage,
    Choice: ChoiceStage,
    ops.Adjust: AdjustStage,
    ops.Blur: pixel_stages.BlurStage,
    Joined: JoinStage,
    ops.Custom: custom.CustomStage,
    ops.MovingCustom: custom.MovingCustomStage,
    ops.Displace: displacing.DisplaceStage,
    ops.Noise: pixel_stages.NoiseStage,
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
