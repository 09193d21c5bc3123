"""All that decides what a step's batch holds, and the host's planning from it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dali_pipes.clips import Clips
from dali_pipes.draws import Draws
from dali_pipes.graph.program import Program
from dali_pipes.graph.stage import Plan
from dali_pipes.ordering import Step
from dali_pipes.wrappers.targets import Targets
from dali_pipes.wrappers.timeline import Timeline

#: The pixels and the steps that one group holds at most. Larger groups gained nothing.
_GROUP_PIXELS, _GROUP_STEPS = 2**20, 16


@dataclass(frozen=True)
class Recipe:
    program: Program
    targets: Targets
    seed: int
    dtype: torch.dtype
    wrap: Callable[[Any, Any, Targets], tuple[Any, Any]] | None
    clips: Clips | None
    channels_first: bool

    def group(self, batch_size: int) -> int:
        """How many steps pass through DALI as one.

        A batch of tiny images costs less than planning and launching it, so several share that
        cost. No sample of a packed graph depends on its neighbours.
        """
        program = self.program
        if not program.packed or program.followers or self.targets.transform or self.wrap:
            return 1
        pixels = max(math.prod(form.smallest) for form in (program.source.form, *program.forms))
        return min(max(_GROUP_PIXELS // (pixels * batch_size), 1), _GROUP_STEPS)

    def plan(self, steps: Sequence[Step], timeline: Timeline) -> Plan:
        """One plan for a group of steps, all of one epoch."""
        rows = np.concatenate([step.rows for step in steps])
        positions = np.concatenate([step.positions for step in steps])
        random = Draws._at(self.seed, steps[0].epoch, positions)
        rows, frames = self.clips.cut(rows, random) if self.clips else (rows, None)
        return self.program.plan(rows, random, frames, timeline.span)
