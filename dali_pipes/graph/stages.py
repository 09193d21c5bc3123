"""The stages that hold other stages, and each operation's stage of DALI's own operators."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from nvidia.dali import fn
from nvidia.dali.data_node import DataNode

from dali_pipes.graph import custom, displacing, draws, joining, pixel_stages
from dali_pipes.graph.adjust import AdjustStage
from dali_pipes.graph.arrivals import ArrivalStage
from dali_pipes.graph.builder import GraphBuilder, Inputs
from dali_pipes.graph.decoding import MaskDecoder
from dali_pipes.graph.geometry import GeometryStage
from dali_pipes.graph.stage import BatchParams, Plan, Stage, emit_stages, plan_stage
from dali_pipes.ir import Choice, FusedGeometry, Joined, ops


class ChoiceStage(Stage[Choice]):
    """Each sample passes through one of the branches, and costs nothing in the others."""

    @cached_property
    def _branches(self) -> list[list[Stage]]:
        return [self.backend.stages(nodes, self.packed) for nodes in self.op.branches]

    def plan(self, batch: BatchParams) -> Plan:
        picks, sizes, inputs = draws.branches(self.node, batch), batch.sizes, {}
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
    def _partners(self) -> dict[str, list[Stage]]:
        """By what the names of their inputs start with."""
        return {
            f"{self.node.name}.{number}/": self.backend.stages(nodes, packed=False)
            for number, nodes in enumerate(self.op.partners, 1)
        }

    def plan(self, batch: BatchParams) -> Plan:
        assert batch.reading
        partners = []
        for scope, stages in self._partners.items():
            partner = batch.reading.partners_of(batch, scope)
            partners.append(partner)
            try:
                for stage in stages:
                    plan_stage(stage, partner)
            except ops.SampleError as error:
                raise batch.reading.refusal(partner, error) from None
            batch.inputs |= {scope + name: value for name, value in partner.inputs.items()}
        if isinstance(self.op.op, ops.Mosaic):
            layout = joining.plan_mosaic(self.op, self.op.op, batch, partners)
            return self._mosaic_inputs(layout, self.op.op, batch)
        if isinstance(self.op.op, ops.Paste):
            pasted = joining.plan_paste(self.node, batch, *partners)
            return {"size": batch.sizes, **self._paste_inputs(pasted)}
        return joining.plan_blend(self.node, self.backend, batch, *partners)

    def emit(self, images: DataNode, inputs: Inputs) -> DataNode:
        all_images = [images, *self._emit_partners(inputs)]
        if isinstance(self.op.op, ops.Mosaic):
            return self._emit_mosaic(all_images, inputs, self.op.op)
        if isinstance(self.op.op, ops.Paste):
            return self._pasted(all_images, inputs)
        return joining.blend(all_images, inputs, self.backend, self.node.input.is_float)

    def emit_mask(self, ids: DataNode, inputs: Inputs, fill: int) -> DataNode:
        assert inputs.mask
        if isinstance(self.op.op, ops.Blend):
            return next(self._emit_partners(inputs)) if inputs.mask.layer else ids
        masks = [ids, *self._emit_partners(inputs)]
        if isinstance(self.op.op, ops.Paste):
            return self._pasted(masks, inputs)
        return self._emit_mask_mosaic(masks, inputs, fill)

    def stackable(self) -> Mapping[str, np.ndarray]:
        corners = np.zeros((1, 4, 2), np.int64)
        return joining.mosaic_inputs(joining.MosaicLayout(corners, corners[:, 0]), corners[:, 0])

    def _mosaic_inputs(
        self, layout: joining.MosaicLayout, op: ops.Mosaic, batch: BatchParams
    ) -> Plan:
        return joining.mosaic_inputs(layout, batch.sizes)

    def _emit_mosaic(self, images: Sequence[DataNode], inputs: Inputs, op: ops.Mosaic) -> DataNode:
        return joining.mosaic(images, inputs, op.fill)

    def _emit_mask_mosaic(self, masks: Sequence[DataNode], inputs: Inputs, fill: int) -> DataNode:
        if inputs.mask and inputs.mask.is_regions:
            masks = joining.numbered(masks)
        return joining.mosaic(masks, inputs, [fill])

    def _paste_inputs(self, pasted: Sequence[np.ndarray]) -> Plan:
        """-1 is no id, and keeps a list from being empty."""
        lists = [np.append(np.flatnonzero(is_pasted), -1) for is_pasted in pasted]
        return {"pasted": [ids.astype(np.int16)[None, None] for ids in lists]}

    def _pasted(self, both: Sequence[DataNode], inputs: Inputs) -> DataNode:
        """An image or a mask, with the pixels of its partner's chosen objects."""
        assert inputs.builder.reading
        under, over = both
        (ids,) = self._emit_partners(replace(inputs, mask=inputs.builder.reading.instance_map))
        if self.node.input.size is None:  # the partner is cut or padded to the sample's size
            box = {"start": [0, 0], "shape": inputs["size"], "axes": [0, 1]}
            over, ids = (fn.slice(node, **box, out_of_bounds_policy="pad") for node in (over, ids))
        return self._emit_paste(under, over, ids, inputs)

    def _emit_paste(
        self, under: DataNode, over: DataNode, ids: DataNode, inputs: Inputs
    ) -> DataNode:
        if inputs.mask and inputs.mask.is_regions:
            under, over = joining.numbered([under, over])
        return joining.paste(under, over, ids, inputs)

    def _emit_partners(self, inputs: Inputs) -> Iterator[DataNode]:
        """A partner's map of ids says where to paste, for the image and for every mask alike."""
        builder, mask = inputs.builder, inputs.mask
        for scope, stages in self._partners.items():
            with builder.scope(scope):
                emit = partial(_from_store, stages, builder, mask)
                node = builder.once(f"{mask.field}:moved", emit) if mask else emit()
            yield node


def _from_store(
    stages: Sequence[Stage], builder: GraphBuilder, mask: MaskDecoder | None
) -> DataNode:
    assert builder.reading
    node = builder.reading.emit(builder, [stage.node for stage in stages], mask)
    return emit_stages(stages, builder, node, mask)


#: Each back end starts from these, and puts its own in place of some.
DALI_STAGES: dict[type[ops.Op], type[Stage]] = {
    FusedGeometry: GeometryStage,
    Choice: ChoiceStage,
    ops.Arrival: ArrivalStage,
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
