"""Making one batch: planning it, running it through DALI, and handing it over to torch."""

import ctypes
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from dali_pipes.draws import Draws
from dali_pipes.graph.program import Program
from dali_pipes.graph.runner import Runner
from dali_pipes.graph.stage import Plan
from dali_pipes.ordering import Step
from dali_pipes.transforms.base import Form
from dali_pipes.wrappers.targets import Targets


@dataclass(frozen=True)
class Recipe:
    """All that decides what a step's batch holds."""

    program: Program
    targets: Targets
    seed: int
    dtype: torch.dtype
    wrap: Callable[[Any, Any, Targets], tuple[Any, Any]] | None


class BatchMaker:
    """Runs on the prefetching thread, and takes several steps before the first is collected."""

    def __init__(
        self, recipe: Recipe, batch_size: int, num_threads: int, device: torch.device
    ) -> None:
        self._recipe, self._device = recipe, device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        device_id = device.index if self._stream else None
        self._runner = Runner(recipe.program, batch_size, num_threads, device_id)
        self.capacity = self._runner.capacity

    def submit(self, step: Step) -> Plan:
        recipe = self._recipe
        plan = recipe.program.plan(step.rows, Draws._at(recipe.seed, step.epoch, step.positions))
        self._runner.submit(plan)
        return plan

    def collect(self, plan: Plan) -> tuple[Any, Any]:
        outputs = self._runner.collect()
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            batch: tuple[Any, Any] = self._assemble(plan, outputs)
            if self._stream:
                batch = map_tensors(batch, lambda tensor: tensor.to(self._device))
                # DALI may reuse its buffers once `outputs` is gone, and the caller's stream knows
                # nothing of this one. Waiting here settles both, and stalls only this thread.
                self._stream.synchronize()
        return batch

    def close(self) -> None:
        self._runner.close()

    def _assemble(self, plan: Plan, outputs: tuple[Any, ...]) -> tuple[Any, Any]:
        program, targets = self._recipe.program, self._recipe.targets
        views = tuple(
            map_tensors(_tensors(output, form), self._finished)
            for output, form in zip(outputs, program.forms, strict=False)
        )
        maps = {
            ids.field: map_tensors(_tensors(output, program.trunk_form), lambda t: t.squeeze(-1))
            for ids, output in zip(program.followers.maps, outputs[len(views) :], strict=True)
        }
        batch = views if program.has_views else views[0], targets.batch(plan, maps, program.mixers)
        return self._recipe.wrap(*batch, targets) if self._recipe.wrap else batch

    def _finished(self, images: torch.Tensor) -> torch.Tensor:
        if self._recipe.program.packed:
            images = images.flatten(0, 1)
        if self._recipe.program.output.channels_last:
            images = images.movedim(-1, -3)
        # On the GPU a copy moves the batch into torch's allocator, which tracks streams.
        return images.to(self._recipe.dtype, copy=self._stream is not None)


def keep_torch_on_this_thread() -> None:
    """OpenMP helpers would spin on the cores that DALI needs.

    OpenMP's own setting holds for the calling thread alone, unlike `torch.set_num_threads`.
    """
    torch.get_num_threads()  # torch sets its default at a thread's first call
    getattr(ctypes.CDLL(None), "omp_set_num_threads", lambda count: None)(1)


def _tensors(output: Any, form: Form) -> torch.Tensor | list[torch.Tensor]:
    if form.stacks:
        return torch.from_dlpack(output.as_tensor())
    return [torch.from_dlpack(output[i]) for i in range(len(output))]


def claim(batch: Any, device: torch.device) -> None:
    """Keep torch from reusing a batch's memory while the caller's stream still reads it."""
    if device.type == "cuda":
        stream = torch.cuda.current_stream(device)
        map_tensors(batch, lambda tensor: tensor.record_stream(stream))


def map_tensors(value: Any, function: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(item, function) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_tensors(item, function) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value
