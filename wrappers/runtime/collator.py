"""Turning a batch's pixels and the stored targets into batches of torch tensors."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from dali_pipes.errors import OptionError
from dali_pipes.fields import each
from dali_pipes.graph.pipeline import Trace
from dali_pipes.graph.stage import BatchParams
from dali_pipes.sampling import Step
from dali_pipes.wrappers.config import Config
from dali_pipes.wrappers.runtime import devices
from dali_pipes.wrappers.runtime.pixels import Pixels
from dali_pipes.wrappers.runtime.transfer import map_tensors, to_device


class Collator:
    def __init__(self, config: Config, trace: Trace) -> None:
        self._config, self._pipeline, self._trace = config, config.pipeline, trace
        self._on_gpu = config.device.type == "cuda"

    def batches(self, steps: Sequence[Step], params: BatchParams, pixels: Pixels) -> list[Any]:
        """Each step's batch. On a GPU, too, it is complete."""
        whole = self._collate(params, pixels)
        counts = [len(step.rows) for step in steps]
        batches = self._split(whole, counts) if len(steps) > 1 else [whole]
        batches = [self._delivered(*batch) for batch in batches]
        # DALI may reuse its buffers once `pixels` is gone, and the caller's stream knows nothing
        # of this thread's. Waiting here settles both, and stalls only this thread.
        devices.finish_stream(self._config.device)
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
        return to_device(batch, config.device) if self._on_gpu else batch

    def _collate(self, params: BatchParams, pixels: Pixels) -> tuple[Any, Any]:
        config, pipeline = self._config, self._pipeline
        views = tuple(map(self._as_clips, pixels.views))
        masks = {name: ids[:: params.clip_length] for name, ids in pixels.masks.items()}
        fields = masks | pixels.rasters
        targets = config.targets.batch(params, fields, pipeline.mix, config.box_style)
        if self._on_gpu:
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
        if self._on_gpu:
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


def _name_format(name: str | None, tv_tensors: Any, tensor: Any) -> None:
    if name and isinstance(tensor, tv_tensors.BoundingBoxes):
        tensor.format = tv_tensors.BoundingBoxFormat[name.upper()]


def record_stream(batch: Any, device: torch.device) -> None:
    """Keep torch from reusing a batch's memory while the caller's stream still reads it."""
    if device.type == "cuda":
        stream = torch.cuda.current_stream(device)
        map_tensors(batch, lambda tensor: tensor.record_stream(stream))
