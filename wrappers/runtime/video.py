"""Passing decoded VP9 clips on to the image pipeline, frame by frame and without a copy."""

from contextlib import ExitStack

import torch

from dali_pipes.graph.stage import BatchParams
from dali_pipes.graph.vp9 import ClipDecoder
from dali_pipes.wrappers.config import Config


def clip_decoder(config: Config, resources: ExitStack) -> ClipDecoder | None:
    """A decoder that closes with `resources`, if the store needs one."""
    images = config.pipeline.decoder
    if images.storage != "vp9":
        return None
    decoder = ClipDecoder(images, config.batch_size, config.threads, config.device.index)
    resources.callback(decoder.close)
    return decoder


def decode_clips(decoder: ClipDecoder, batch: BatchParams) -> None:
    clips = decoder.decode(batch)
    frames = [frame for i in range(len(clips)) for frame in torch.from_dlpack(clips[i])]
    batch.inputs["images"] = frames if frames[0].is_cuda else [frame.numpy() for frame in frames]
