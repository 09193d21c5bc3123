"""Turning a batch's pixels and the stored targets into batches of torch tensors."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import torch
from torch.utils.dlpack import to_dlpack

from dali_pipes.errors import OptionError
from dali_pipes.fields import each
from dali_pipes.fields.base import Target, Tensors
from dali_pipes.graph.pipeline import Trace
from dali_pipes.graph.stage import BatchParams
from dali_pipes.sampling import Step
from dali_pipes.wrappers.compiler import CompiledRecipe
from dali_pipes.wrappers.config import Delivery
from dali_pipes.wrappers.python_steps.collating import collated, in_loaders_form
from dali_pipes.wrappers.runtime import devices
from dali_pipes.wrappers.runtime.pixels import Pixels
from dali_pipes.wrappers.runtime.transfer import map_tensors, to_device

#: `(images, targets)`, a dict for `output`, or whatever `batch_transform` returns.
FinishedBatch: TypeAlias = object


class Collator:
    def __init__(
        self, compiled: CompiledRecipe, delivery: Delivery, device: torch.device, trace: Trace
    ) -> None:
        self._compiled, self._recipe, self._delivery = compiled, compiled.recipe, delivery
        self._device, self._trace = device, trace
        self._on_gpu = device.type == "cuda"

    def batches(
        self, steps: Sequence[Step], params: BatchParams, pixels: Pixels
    ) -> list[FinishedBatch]:
        """Each step's batch. On a GPU, too, it is complete."""
        pairs = [self._collate(params, pixels)]
        if len(steps) > 1:
            pairs = self._split(pairs[0], [len(step.rows) for step in steps])
        batches = [self._delivered(images, targets) for images, targets in pairs]
        # DALI may reuse its buffers once `pixels` is gone, and the caller's stream knows nothing
        # of this thread's. Waiting here settles both, and stalls only this thread.
        devices.finish_stream(self._device)
        return batches

    def _collate(self, params: BatchParams, pixels: Pixels) -> tuple[object, Target]:
        pipeline, box_style = self._compiled.pipeline, self._compiled.box_style
        views = self._with_finished(pixels.views, params.from_python.finished)
        if clips := self._recipe.clips:
            views = tuple(self._as_clips(frames, clips.frames) for frames in views)
        # A clip's frames share their geometry, so the first one's mask stands for all.
        masks = {name: ids[:: params.clip_length] for name, ids in pixels.masks.items()}
        targets = self._recipe.targets.batch(
            params, masks | pixels.rasters, pipeline.mix, box_style
        )
        if self._on_gpu:
            targets = to_device(targets, self._device)
        if self._delivery.tv_tensors:
            views, targets = self._as_tv_tensors(views, targets)
        images = views if pipeline.graph.views else views[0]
        return images, targets

    def _with_finished(
        self, views: tuple[Tensors, ...], finished: Mapping[int, Sequence[object]]
    ) -> tuple[Tensors, ...]:
        """Where a Python step has made a view's final tensors, they take its place."""
        replaced = list(views)
        for view, samples in finished.items():
            images = in_loaders_form(
                collated(samples), self._recipe.dtype, self._recipe.channels_last
            )
            replaced[view] = to_device(images, self._device)
        return tuple(replaced)

    def _as_clips(self, frames: Tensors, length: int) -> Tensors:
        if isinstance(frames, list):
            starts = range(0, len(frames), length)
            return [self._in_order(torch.stack(frames[start : start + length])) for start in starts]
        return self._in_order(frames.unflatten(0, (-1, length)))

    def _in_order(self, clips: torch.Tensor) -> torch.Tensor:
        """From `...×T×C×H×W` to the axes of `output_format`."""
        if not self._delivery.channels_first:
            return clips
        clips = clips.transpose(-4, -3)
        return clips if self._recipe.channels_last else clips.contiguous()

    def _as_tv_tensors(
        self, views: tuple[Tensors, ...], targets: Target
    ) -> tuple[tuple[Tensors, ...], Target]:
        from torchvision import tv_tensors

        box_format = self._compiled.box_style.format

        def name_format(tensor: torch.Tensor) -> None:
            if box_format and isinstance(tensor, tv_tensors.BoundingBoxes):
                tensor.format = tv_tensors.BoundingBoxFormat[box_format.upper()]

        sizes = [(image.shape[-2], image.shape[-1]) for image in views[0]]
        targets = self._recipe.targets.to_tv_tensors(targets, sizes, tv_tensors)
        map_tensors(targets, name_format)
        return each(tv_tensors.Video if self._recipe.clips else tv_tensors.Image, views), targets

    def _split(self, whole: object, counts: list[int]) -> list[Target]:
        """Cut all that a group holds into one piece for each of its steps."""
        if isinstance(whole, tuple):
            parts = [self._split(part, counts) for part in whole]
            return [tuple(part[step] for part in parts) for step in range(len(counts))]
        if isinstance(whole, list):
            items = iter(whole)
            return [[next(items) for _ in range(count)] for count in counts]
        assert isinstance(whole, torch.Tensor)
        # Plain views would share one storage, all of which `torch.save` would write for each.
        if self._on_gpu:
            return [piece.clone() for piece in whole.split(counts)]
        return [torch.from_dlpack(to_dlpack(piece)) for piece in whole.split(counts)]

    def _delivered(self, images: object, targets: Target) -> FinishedBatch:
        batch: FinishedBatch = images, targets
        if self._delivery.is_flat:
            batch = (images, *targets) if targets else images
        if self._delivery.output is not None:
            batch = {
                key: images if index is None else targets[index]
                for key, index in self._delivery.output.items()
            }
        if self._delivery.batch_transform is None:
            return batch
        with self._trace("batch_transform"):
            batch = self._delivery.batch_transform(batch)
        if batch is None:
            raise OptionError("batch_transform gave None; it must return the batch.")
        return to_device(batch, self._device) if self._on_gpu else batch


def record_stream(batch: FinishedBatch, device: torch.device) -> None:
    """Keep torch from reusing a batch's memory while the caller's stream still reads it."""
    if device.type == "cuda":
        stream = torch.cuda.current_stream(device)
        map_tensors(batch, lambda tensor: tensor.record_stream(stream))
