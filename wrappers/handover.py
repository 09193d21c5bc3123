"""Handing a finished batch over from DALI to torch."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from dali_pipes.graph.stage import Plan
from dali_pipes.ordering import Step
from dali_pipes.transforms.base import Form
from dali_pipes.wrappers.recipe import Recipe
from dali_pipes.wrappers.transfer import map_tensors, to_device


class Handover:
    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        self._recipe, self._device = recipe, device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def batches(self, steps: Sequence[Step], plan: Plan, outputs: Sequence[Any]) -> list[Any]:
        """The `(images, targets)` of each step, complete also on the GPU."""
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            whole = self._assemble(plan, outputs)
            counts = [len(step.rows) for step in steps]
            batches = self._split(whole, counts) if len(steps) > 1 else [whole]
            if self._stream:
                # DALI may reuse its buffers once `outputs` is gone, and the caller's stream knows
                # nothing of this one. Waiting here settles both, and stalls only this thread.
                self._stream.synchronize()
        return batches

    def _assemble(self, plan: Plan, outputs: Sequence[Any]) -> tuple[Any, Any]:
        program, targets = self._recipe.program, self._recipe.targets
        views = tuple(
            self._as_clips(map_tensors(_tensors(output, form), self._finished))
            for output, form in zip(outputs, program.forms, strict=False)
        )
        maps = {
            ids.field: map_tensors(_tensors(output, program.trunk_form), lambda t: t.squeeze(-1))
            for ids, output in zip(program.followers.maps, outputs[len(views) :], strict=True)
        }
        values = targets.batch(plan, maps, program.mixers)
        if self._stream:
            values = to_device(values, self._device)
        batch = views if program.has_views else views[0], values
        return self._recipe.wrap(*batch, targets) if self._recipe.wrap else batch

    def _split(self, whole: Any, counts: list[int]) -> list[Any]:
        if isinstance(whole, tuple):
            return list(zip(*(self._split(part, counts) for part in whole), strict=True))
        if isinstance(whole, list):
            items = iter(whole)
            return [[next(items) for _ in range(count)] for count in counts]
        # Plain views would share one storage, all of which `torch.save` would write for each.
        if self._stream:
            return [piece.clone() for piece in whole.split(counts)]
        return [torch.from_dlpack(to_dlpack(piece)) for piece in whole.split(counts)]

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


def _tensors(output: Any, form: Form) -> torch.Tensor | list[torch.Tensor]:
    if form.stacks:
        return torch.from_dlpack(output.as_tensor())
    return [torch.from_dlpack(output[i]) for i in range(len(output))]


def claim(batch: Any, device: torch.device) -> None:
    """Keep torch from reusing a batch's memory while the caller's stream still reads it."""
    if device.type == "cuda":
        stream = torch.cuda.current_stream(device)
        map_tensors(batch, lambda tensor: tensor.record_stream(stream))
