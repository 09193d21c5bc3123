"""How many samples pass through DALI at a time."""

import math

from dali_pipes.graph.pipeline import CompiledPipeline, PipelineSize
from dali_pipes.wrappers.config import Config

#: The most pixels and steps that pass through DALI as one. Larger groups gained nothing.
_GROUP_PIXELS = 2**20
_GROUP_STEPS = 16


def images_in_batch(config: Config) -> int:
    """Each frame of a clip counts as one."""
    clips = config.recipe.clips
    return config.batching.batch_size * (clips.frames if clips else 1)


def pipeline_size(config: Config, pipeline: CompiledPipeline) -> PipelineSize:
    hardware = config.hardware
    samples = hardware.threads if pipeline.packed else images_in_batch(config)
    device_id = hardware.device.index if pipeline.backend.device == "gpu" else None
    return PipelineSize(samples, hardware.threads, device_id)


def group_size(config: Config, pipeline: CompiledPipeline) -> int:
    """How many steps pass through DALI as one.

    A batch of tiny images costs less than planning and launching it, so several share that
    cost. This is safe because no sample of a packed pipeline depends on its neighbours.
    """
    targets, delivery = config.recipe.targets, config.delivery
    runs_users_code = targets.transform or delivery.batch_transform
    if runs_users_code or targets.spatial or delivery.tv_tensors or not pipeline.packed:
        return 1
    specs = [pipeline.graph.input, *pipeline.graph.outputs]
    image_pixels = max(math.prod(spec.smallest) for spec in specs)
    steps = _GROUP_PIXELS // (image_pixels * config.batching.batch_size)
    return min(max(steps, 1), _GROUP_STEPS)
