"""Turning DALI's outputs and the stored targets into batches of torch tensors."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from dali_pipes.errors import OptionError
from dali_pipes.fields import each
from dali_pipes.graph.pipeline import Trace
from dali_pipes.graph.stage import BatchParams
from dali_pipes.ir import ImageSpec
from dali_pipes.sampling import Step
from dali_pipes.wrappers.config import Config
from dali_pipes.wrappers.runtime.transfer import map_tensors, to_device


class Collator:
    def __init__(self, config: Config, trace: Trace) -> None:
        self._config, self._pipeline, self._trace = config, config.pipeline, trace
        graph = config.pipeline.graph
        self._specs, self._mask_spec = graph.outputs, graph.trunk_output
        self._stream = torch.cuda.Stream(config.device) if config.device.type == "cuda" else None

    def batches(
        self, steps: Sequence[Step], params: BatchParams, outputs: Sequence[Any]
    ) -> list[Any]:
        """Each step's batch. On a GPU, too, it is complete."""
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            whole = self._collate(params, outputs)
            counts = [len(step.rows) for step in steps]
            batches = self._split(whole, counts) if len(steps) > 1 else [whole]
            batches = [self._delivered(*batch) for batch in batches]
            if self._stream:
                # DALI may reuse its buffers once `outputs` is gone, and the caller's stream knows
                # nothing of this one. Waiting here settles both, and stalls only this thread.
                self._stream.synchronize()
        return batches

    def _delivered(self, images: Any, targets: Any) -> Any:
        config = self._config
        batch: Any = images, targets
        if config.output is not None:
            batch = {
                key: images if at is None else targets[at] for key, at in config.output.items()
            }
        if config.batch_transform is None:
            return batch
        with self._trace("batch_transform"):
            batch = config.batch_transform(batch)
        if batch is None:
            raise OptionError("batch_transform gave None; it must return the batch.")
        return to_device(batch, config.device) if self._stream else batch

    def _collate(self, params: BatchParams, outputs: Sequence[Any]) -> tuple[Any, Any]:
        config, pipeline = self._config, self._pipeline
        views = tuple(
            self._as_clips(each(partial(self._finished, config.dtype), _tensors(output, spec)))
            for output, spec in zip(outputs, self._specs, strict=False)
        )
        rest, frames = iter(outputs[len(views) :]), params.clip_length
        fields = {
            mask.field: each(
                lambda ids: ids.squeeze(-1), _tensors(output, self._mask_spec)[::frames]
            )
            for mask, output in zip(pipeline.masks, rest, strict=False)
        }
        for (name, raster), output in zip(pipeline.rasters.items(), rest, strict=True):
            (spec,) = raster.graph.outputs
            dtype = torch.float32 if spec.dense else config.dtype
            fields[name] = each(partial(self._finished, dtype), _tensors(output, spec))
        targets = config.targets.batch(params, fields, pipeline.mix, config.box_style)
        if self._stream:
            targets = to_device(targets, config.device)
        if config.tv_tensors:
            from torchvision import tv_tensors

            sizes = [tuple(image.shape[-2:]) for image in views[0]]
            targets = config.targets.to_tv_tensors(targets, sizes, tv_tensors)
            map_tensors(targets, partial(_name_format, config.box_style.format, tv_tensors))
            views = each(tv_tensors.Video if config.clips else tv_tensors.Image, views)
        return views if pipeline.graph.views else views[0], targets

    def _split(self, whole: Any, counts: list[int]) -> list[Any]:
        if isinstance(whole, tuple):
            parts = [self._split(part, counts) for part in whole]
            return [tuple(part[step] for part in parts) for step in range(len(counts))]
        if isinstance(whole, list):
            items = iter(whole)
            return [[next(items) for _ in range(count)] for count in counts]
        # Plain views would share one storage, all of which `torch.save` would write for each.
        if self._stream:
            return [piece.clone() for piece in whole.split(counts)]
        return [torch.from_dlpack(to_dlpack(piece)) for piece in whole.split(counts)]

    def _as_clips(self, frames: Any) -> Any:
        config = self._config
        if config.clips is None:
            return frames
        count = config.clips.frames
        if isinstance(frames, list):
            clips: Any = [
                torch.stack(frames[at : at + count]) for at in range(0, len(frames), count)
            ]
        else:
            clips = frames.unflatten(0, (-1, count))
        if not config.channels_first:
            return clips
        clips = each(lambda clip: clip.transpose(-4, -3), clips)
        return clips if config.channels_last else each(torch.Tensor.contiguous, clips)

    def _finished(self, dtype: torch.dtype, images: torch.Tensor) -> torch.Tensor:
        if self._pipeline.packed:
            images = images.flatten(0, 1)
        if self._config.channels_last:
            images = images.movedim(-1, -3)
        # On the GPU a copy moves the batch into torch's allocator, which tracks streams.
        return images.to(dtype, copy=self._stream is not None)


def _name_format(name: str | None, tv_tensors: Any, tensor: Any) -> None:
    if name and isinstance(tensor, tv_tensors.BoundingBoxes):
        tensor.format = tv_tensors.BoundingBoxFormat[name.upper()]


def _tensors(output: Any, spec: ImageSpec) -> torch.Tensor | list[torch.Tensor]:
    if spec.stacks:
        return torch.from_dlpack(output.as_tensor())
    return [torch.from_dlpack(output[i]) for i in range(len(output))]


def record_stream(batch: Any, device: torch.device) -> None:
    """Keep torch from reusing a batch's memory while the caller's stream still reads it."""
    if device.type == "cuda":
        stream = torch.cuda.current_stream(device)
        map_tensors(batch, lambda tensor: tensor.record_stream(stream))
