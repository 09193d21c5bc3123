"""Turning DALI's outputs into torch tensors on the loader's device, through the kernel if any."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch

from dali_pipes.fields import each
from dali_pipes.fields.base import Tensors
from dali_pipes.graph.dali_internals import DaliBatch
from dali_pipes.graph.pipeline import Trace
from dali_pipes.graph.stage import BatchParams
from dali_pipes.ir import ImageSpec
from dali_pipes.wrappers.compiler import CompiledRecipe
from dali_pipes.wrappers.runtime import devices, kernel


class Pixels(NamedTuple):
    """A row for each image or frame. Images are `C×H×W`, and masks `H×W`."""

    views: tuple[Tensors, ...]
    masks: dict[str, Tensors]
    rasters: dict[str, Tensors]


def pixels_from(
    compiled: CompiledRecipe,
    device: torch.device,
    params: BatchParams,
    outputs: Sequence[DaliBatch],
    trace: Trace,
) -> Pixels:
    """Images are complete on return, and DALI may have their buffers back.

    Masks still lie in DALI's buffers, since making a target of one copies it anyway.
    """
    pipeline, recipe = compiled.pipeline, compiled.recipe
    finish = partial(_finished, device=device, channels_last=recipe.channels_last)
    remaining = iter(outputs)

    views = []
    for view, spec in enumerate(pipeline.graph.outputs):
        images = tensors_of(next(remaining), spec, pipeline.packed)
        stage = pipeline.kernel_stages.get(view)
        if stage:
            assert isinstance(images, torch.Tensor)
            with trace(stage.node.title):
                images = kernel.run_programs(images, stage.programs(params), stage.form)
                devices.finish_stream(device)
        views.append(
            each(partial(finish, dtype=compiled.dtype_of(spec), belongs_to_dali=not stage), images)
        )

    masks = {}
    for mask in pipeline.masks:
        ids = tensors_of(next(remaining), pipeline.graph.trunk_output, packed=False)
        masks[mask.field] = each(lambda tensor: tensor.squeeze(-1), ids)

    rasters = {}
    for name, raster in pipeline.rasters.items():
        (spec,) = raster.graph.outputs
        dtype = torch.float32 if spec.dense else recipe.dtype
        images = tensors_of(next(remaining), spec, packed=False)
        rasters[name] = each(partial(finish, dtype=dtype, belongs_to_dali=True), images)
    devices.finish_stream(device)
    return Pixels(tuple(views), masks, rasters)


def tensors_of(output: DaliBatch, spec: ImageSpec, packed: bool) -> Tensors:
    """One of DALI's outputs, in DALI's own memory."""
    if spec.stacks_if_equal and not output.is_dense_tensor():
        images = [torch.from_dlpack(output[i]) for i in range(len(output))]
        return torch.stack(images) if len(set(output.shape())) == 1 else images
    if not (spec.stacks or spec.stacks_if_equal):
        return [torch.from_dlpack(output[i]) for i in range(len(output))]
    tensor = torch.from_dlpack(output.as_tensor())
    return tensor.flatten(0, 1) if packed else tensor


def _finished(
    images: torch.Tensor,
    device: torch.device,
    dtype: torch.dtype,
    channels_last: bool,
    belongs_to_dali: bool,
) -> torch.Tensor:
    if channels_last:
        images = images.movedim(-1, -3)
    # On the GPU a copy moves the batch into torch's allocator, which tracks streams.
    return images.to(device, dtype, copy=belongs_to_dali and images.is_cuda)
