"""Turning DALI's outputs into torch tensors on the loader's device, through the kernel if any."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from dali_pipes.fields import each
from dali_pipes.graph.pipeline import Trace
from dali_pipes.graph.stage import BatchParams
from dali_pipes.ir import ImageSpec
from dali_pipes.wrappers.config import Config
from dali_pipes.wrappers.runtime import devices, kernel

#: One tensor where all images have one size, and else one for each.
Images = torch.Tensor | list[torch.Tensor]


class Pixels(NamedTuple):
    """A row for each image or frame. Images are `C×H×W`, and masks `H×W`."""

    views: tuple[Images, ...]
    masks: dict[str, Images]
    rasters: dict[str, Images]


def pixels_from(
    config: Config, params: BatchParams, outputs: Sequence[Any], trace: Trace
) -> Pixels:
    """Images are complete on return, and DALI may have their buffers back.

    Masks still lie in DALI's buffers, since making a target of one copies it anyway.
    """
    pipeline, remaining = config.pipeline, iter(outputs)
    views = []
    for number, spec in enumerate(pipeline.graph.outputs):
        images = tensors_of(next(remaining), spec, pipeline.packed)
        stage = pipeline.kernel_stages.get(number)
        if stage:
            assert isinstance(images, torch.Tensor)
            with trace(stage.node.title):
                images = kernel.run_programs(images, stage.programs(params), stage.form)
                devices.finish_stream(config.device)
        views.append(each(partial(_finished, config, config.dtype, not stage), images))
    masks = {}
    for mask in pipeline.masks:
        ids = tensors_of(next(remaining), pipeline.graph.trunk_output, packed=False)
        masks[mask.field] = each(lambda tensor: tensor.squeeze(-1), ids)
    rasters = {}
    for name, raster in pipeline.rasters.items():
        (spec,) = raster.graph.outputs
        dtype = torch.float32 if spec.dense else config.dtype
        images = tensors_of(next(remaining), spec, packed=False)
        rasters[name] = each(partial(_finished, config, dtype, True), images)
    devices.finish_stream(config.device)
    return Pixels(tuple(views), masks, rasters)


def tensors_of(output: Any, spec: ImageSpec, packed: bool) -> Images:
    """One of DALI's outputs, in DALI's own memory."""
    if not spec.stacks:
        return [torch.from_dlpack(output[i]) for i in range(len(output))]
    tensor = torch.from_dlpack(output.as_tensor())
    return tensor.flatten(0, 1) if packed else tensor


def _finished(
    config: Config, dtype: torch.dtype, is_dalis: bool, images: torch.Tensor
) -> torch.Tensor:
    if config.channels_last:
        images = images.movedim(-1, -3)
    # On the GPU a copy moves the batch into torch's allocator, which tracks streams.
    return images.to(config.device, dtype, copy=is_dalis and images.is_cuda)
