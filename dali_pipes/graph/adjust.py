"""Running a different adjustment on each sample of a batch, with DALI's operators.

In each step, all geometric adjustments become one warp with a matrix for each sample, and every
other one changes only the samples that drew it.
"""

from collections import defaultdict
from functools import cached_property, partial

import numpy as np
from nvidia.dali.data_node import DataNode

from dali_pipes.graph import draws
from dali_pipes.graph.backends.kernels import Kernel
from dali_pipes.graph.builder import Inputs
from dali_pipes.graph.pixel_stages import warp
from dali_pipes.graph.stage import BatchParams, Plan, Stage, narrowed
from dali_pipes.ir import ops
from dali_pipes.ir.ops import CODES, WARP_ADJUSTMENTS


class AdjustStage(Stage[ops.Adjust]):
    def plan(self, batch: BatchParams) -> Plan:
        """Steps with the same choices are planned as one long batch, which saves NumPy calls."""
        drawn = self.op.draw(batch.random_for(self.node), batch.sizes)
        inputs: Plan = {}
        for names, steps in self._steps_by_choices.items():
            codes, values = drawn.codes.T[steps].ravel(), drawn.values.T[steps].ravel()
            sizes = np.tile(batch.sizes, (len(steps), 1))
            planned = self._plan_kernels(names, codes, values, sizes)
            if drawn.filters is not None:
                planned |= self._plan_warps(codes, values, sizes, drawn.filters.T[steps].ravel())
            for name, rows in planned.items():
                by_step = narrowed(rows).reshape(len(steps), -1, *rows.shape[1:])
                for step, step_rows in zip(steps, by_step, strict=True):
                    inputs[f"{step}.{name}"] = step_rows
        if drawn.weights is not None:
            inputs |= self.backend.blend_inputs(drawn.weights, batch.sizes)
        return inputs

    def emit(self, images: DataNode, inputs: Inputs) -> DataNode:
        chains = max(self.op.chains, 1)
        results = [images] * chains
        for step, names in enumerate(self.op.steps):
            chain = step * chains // len(self.op.steps)
            results[chain] = self._emit_step(names, results[chain], inputs.within(step))
        return self.backend.blend([images, *results], inputs) if self.op.chains else results[0]

    @cached_property
    def _steps_by_choices(self) -> dict[tuple[str, ...], list[int]]:
        groups = defaultdict(list)
        for step, names in enumerate(self.op.steps):
            groups[names].append(step)
        return groups

    def _kernels(self, names: tuple[str, ...]) -> dict[str, Kernel]:
        """The back end's kernels for these adjustments, but for those that gray images ignore."""
        wanted = set(names)
        if self.node.input.channels == 1:
            wanted -= set(ops.COLOUR_ADJUSTMENTS)
        return {name: kernel for name, kernel in self.backend.kernels.items() if name in wanted}

    def _plan_kernels(
        self, names: tuple[str, ...], codes: np.ndarray, values: np.ndarray, sizes: np.ndarray
    ) -> dict[str, np.ndarray]:
        inputs = {}
        for name, kernel in self._kernels(names).items():
            inputs[name] = chosen = codes == CODES[name]
            if kernel.smallest > 1:
                chosen &= np.minimum(*sizes.T) >= kernel.smallest
            planned = kernel.plan(np.where(chosen, values, kernel.neutral or 0), sizes)
            inputs |= {f"{name}.{key}": rows for key, rows in planned.items()}
        return inputs

    def _plan_warps(
        self, codes: np.ndarray, values: np.ndarray, sizes: np.ndarray, filters: np.ndarray
    ) -> dict[str, np.ndarray]:
        moves = draws.are_warps(codes, values)
        chosen = {name: moves & (filters == i) for i, name in enumerate(self.op.interpolation)}
        return {"matrix": draws.policy_matrices(codes, values, sizes), **chosen}

    def _emit_step(self, names: tuple[str, ...], images: DataNode, inputs: Inputs) -> DataNode:
        for name, kernel in self._kernels(names).items():
            run = partial(kernel.emit, inputs=inputs.within(name))
            images = inputs.where(name, images, run) if kernel.neutral is None else run(images)
        if any(name in WARP_ADJUSTMENTS for name in names):
            for interpolation in self.op.interpolation:
                run = partial(warp, inputs=inputs, interpolation=interpolation, fill=self.op.fill)
                images = inputs.where(interpolation, images, run)
        return images
