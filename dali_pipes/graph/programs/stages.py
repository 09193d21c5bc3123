"""The stage of a `PixelProgram` on each device."""

import itertools
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
from nvidia.dali import fn, types
from nvidia.dali.data_node import DataNode

from dali_pipes.graph import dali_internals, draws
from dali_pipes.graph.builder import Inputs
from dali_pipes.graph.programs import steps
from dali_pipes.graph.programs.launches import ProgramForm
from dali_pipes.graph.programs.planning import plan_programs
from dali_pipes.graph.programs.steps import Code, Programs
from dali_pipes.graph.stage import BatchParams, Plan, Stage
from dali_pipes.ir import Node, PixelProgram, ops


class _ProgramStage(Stage[PixelProgram]):
    """A mask takes no program. It is only flipped, where its image is."""

    def plan(self, batch: BatchParams) -> Plan:
        programs = plan_programs(self.op, batch)
        inputs: Plan = {"programs": programs}
        if self.op.has(ops.Flip):
            are_flips = programs.codes == Code.FLIP
            for axis, name in enumerate(("down", "across")):
                flips = are_flips & (programs.table[..., 1 + axis] != 0)
                inputs[name] = flips.sum(1) % 2
        return inputs

    def emit_mask(self, ids: DataNode, inputs: Inputs, fill: int) -> DataNode:
        if not self.op.has(ops.Flip):
            return ids
        return fn.flip(ids, vertical=inputs["down"], horizontal=inputs["across"])

    def stackable(self) -> Mapping[str, np.ndarray]:
        return {}


class KernelStage(_ProgramStage):
    """It adds no operator. DALI gives the uint8 images, and the CUDA kernel runs on those."""

    @classmethod
    def can_pack(cls, node: Node) -> bool:
        """Packed batches run in groups, and a sample must not be mixed with another batch's."""
        return isinstance(node.op, PixelProgram) and not node.op.has(ops.Mix)

    def emit(self, images: DataNode, inputs: Inputs) -> DataNode:
        return images

    @property
    def programs_name(self) -> str:
        return f"{self.node.prefix}programs"

    def programs(self, batch: BatchParams) -> Programs:
        """Those that were planned for the batch."""
        programs: Programs = batch.inputs[self.programs_name]
        return programs

    @cached_property
    def form(self) -> ProgramForm:
        ending = self.op.ending
        return ProgramForm(
            self.op.most_channels,
            self.node.output.channels,
            gives_floats=ending.dtype != "uint8",
            channels_last=ending.channels_last,
        )


class _Segment(NamedTuple):
    """The steps from `first` up to `stop`, which one numba operator runs."""

    first: int
    stop: int
    mixes: bool
    takes_floats: bool
    gives_floats: bool
    planar: bool
    channels: int


class InterpreterStage(_ProgramStage):
    """One numba operator runs the program. It sees a sample at a time, so where a MixUp or a
    CutMix needs the partner as it is by then, a further operator takes over.
    """

    def plan(self, batch: BatchParams) -> Plan:
        inputs = super().plan(batch)
        return {**inputs, **self.operator_inputs(inputs["programs"], batch, batch.sizes)}

    def operator_inputs(
        self, programs: Programs, batch: BatchParams, sizes: np.ndarray
    ) -> dict[str, np.ndarray]:
        """What the operators need to run these programs on images of these sizes."""
        most_values = int(sizes.prod(1).max()) * self.op.most_channels
        noise = steps.noise(steps.noise_length(most_values) if programs.has_noise else 1)
        inputs = {"noise": np.broadcast_to(noise, (len(batch.rows), len(noise)))}
        if programs.mixing_steps:
            inputs["partner"] = draws.mixing_partners(batch)
        for segment in self._segments:
            inputs[f"steps{segment.first}"] = self._with_header(programs, segment)
        return inputs

    def emit(self, images: DataNode, inputs: Inputs) -> DataNode:
        # These import numba, which takes a while.
        from dali_pipes.graph.backends.c_functions import c_functions, same_shape
        from dali_pipes.graph.programs import interpreter

        for segment in self._segments:
            partners = (
                fn.permute_batch(images, indices=inputs["partner"]) if segment.mixes else images
            )
            input_type = types.FLOAT if segment.takes_floats else types.UINT8
            output_type = types.FLOAT if segment.gives_floats else types.UINT8
            tensors = [
                (images, input_type, 3),
                (partners, input_type, 3),
                (inputs[f"steps{segment.first}"], types.FLOAT, 2),
                (inputs["noise"], types.FLOAT, 1),
            ]
            set_up = interpreter.output_shape(segment.channels, segment.planar)
            functions = c_functions(interpreter.run, same_shape if segment.takes_floats else set_up)
            addresses = (function.address for function in functions)
            images = dali_internals.numba_function(tensors, (output_type, 3), *addresses)
        return fn.reshape(images, layout="CHW" if self._segments[-1].planar else "HWC")

    @cached_property
    def _segments(self) -> list[_Segment]:
        """Every batch's programs have the same length, and mix in the same steps."""
        example = plan_programs(self.op, self.example_batch())
        length, steps_on_levels = example.table.shape[1], example.steps_on_levels
        bounds = sorted({0, *example.mixing_steps, length})
        segments = []
        for first, stop in itertools.pairwise(bounds):
            gives_floats = stop > steps_on_levels
            has_final_form = gives_floats or stop == length
            segment = _Segment(
                first,
                stop,
                mixes=first in example.mixing_steps,
                takes_floats=first > steps_on_levels,
                gives_floats=gives_floats,
                planar=has_final_form and not self.op.ending.channels_last,
                channels=self.node.output.channels if has_final_form else self.op.most_channels,
            )
            segments.append(segment)
        return segments

    def _with_header(self, programs: Programs, segment: _Segment) -> np.ndarray:
        """The segment's steps, after the row that `interpreter.run` reads its settings from."""
        samples, _, step_size = programs.table.shape
        steps_on_levels = min(programs.steps_on_levels, segment.stop) - segment.first
        header = np.zeros((samples, 1, step_size), np.float32)
        header[..., :4] = (
            segment.takes_floats,
            segment.planar,
            self.op.most_channels,
            steps_on_levels,
        )
        return np.concatenate([header, programs.table[:, segment.first : segment.stop]], 1)
