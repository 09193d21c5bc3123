"""Making one batch: planning it, running it through DALI, and handing it over to torch."""

import ctypes
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from dali_pipes.clips import Clips
from dali_pipes.draws import Draws
from dali_pipes.graph.program import Program
from dali_pipes.graph.runner import Runner
from dali_pipes.graph.stage import Plan
from dali_pipes.graph.vp9 import ClipDecoder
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
    clips: Clips | None
    channels_first: bool


class BatchMaker:
    """Runs on the prefetching thread, and takes several steps before the first is collected."""

    def __init__(
        self, recipe: Recipe, batch_size: int, num_threads: int, device: torch.device
    ) -> None:
        self._recipe, self._device = recipe, device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        device_id = device.index if self._stream else None
        frames = recipe.clips.frames if recipe.clips else 1
        self._runner = Runner(recipe.program, batch_size * frames, num_threads, device_id)
        self._decoder = None
        if recipe.program.source.storage == "vp9":
            self._decoder = ClipDecoder(recipe.program.store, batch_size, num_threads, device_id)
        self.capacity = self._runner.capacity

    def submit(self, step: Step) -> Plan:
        recipe = self._recipe
        random = Draws._at(recipe.seed, step.epoch, step.positions)
        rows, frames = recipe.clips.cut(step.rows, random) if recipe.clips else (step.rows, None)
        plan = recipe.program.plan(rows, random, frames)
        if self._decoder:
            clips = self._decoder.decode(plan)
            pictures = [frame for i in range(len(clips)) for frame in torch.from_dlpack(clips[i])]
            plan.feeds["images"] = (
                pictures if self._stream else [frame.numpy() for frame in pictures]
            )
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
        if self._decoder:
            self._decoder.close()

    def _assemble(self, plan: Plan, outputs: tuple[Any, ...]) -> tuple[Any, Any]:
        program, targets = self._recipe.program, self._recipe.targets
        views = tuple(
            self._as_clips(map_tensors(_tensors(output, form), self._finished))
            for output, form in zip(outputs, program.forms, strict=False)
        )
        maps = {
            ids.field: map_tensors(_tensors(output, program.trunk_form), lambda t: t.squeeze(-1))
            for ids, output in zip(program.followers.maps, outputs[len(views) :], strict=True)
        }
        batch = views if program.has_views else views[0], targets.batch(plan, maps, program.mixers)
        return self._recipe.wrap(*batch, targets) if self._recipe.wrap else batch

    def _as_clips(self, frames: Any) -> Any:
        recipe = self._recipe
        if recipe.clips is None:
            return frames
        count = recipe.clips.frames
        if isinstance(frames, list):
            clips: Any = [
                torch.stack(frames[at : at + count]) for at in range(0, len(frames), count)
            ]
        else:
            clips = frames.unflatten(0, (-1, count))
        if not recipe.channels_first:
            return clips
        clips = map_tensors(clips, lambda tensor: tensor.transpose(-4, -3))
        return (
            clips
            if recipe.program.output.channels_last
            else map_tensors(clips, torch.Tensor.contiguous)
        )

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
