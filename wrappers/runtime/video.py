"""Turning a batch's coded clips into the frames that the image pipeline is fed."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, Protocol

import numpy as np
import torch

from dali_pipes.errors import StoreError
from dali_pipes.graph.video import VideoPipeline
from dali_pipes.video import ivf
from dali_pipes.video.clips import CodedClip
from dali_pipes.video.nvdec import Excerpt
from dali_pipes.wrappers.config import Config
from dali_pipes.wrappers.runtime.nvdec import Nvdec


class ClipDecoder(Protocol):
    #: How many batches should have been started beyond the one that is awaited.
    ahead: int

    def start(self, clips: Sequence[CodedClip]) -> Callable[[], list[Any]]:
        """What it returns waits for all frames, each `H×W×3`."""

    def close(self) -> None: ...


def clip_decoder(config: Config, resources: ExitStack) -> ClipDecoder | None:
    """A decoder that closes with `resources`, if the store needs one."""
    images = config.pipeline.decoder
    if not images.takes_clips:
        return None
    decoder = _Vp9Decoder(config) if images.storage == "vp9" else _PacketDecoder(config)
    resources.callback(decoder.close)
    return decoder


class _Vp9Decoder:
    """DALI decodes on either device, so these stores load without PyAV."""

    ahead = 0

    def __init__(self, config: Config) -> None:
        device = config.pipeline.decoder.clips_device
        self._dali = VideoPipeline(device, config.batch_size, config.threads, config.device.index)
        self.close = self._dali.close

    def start(self, clips: Sequence[CodedClip]) -> Callable[[], list[Any]]:
        return lambda: self._decode(clips)

    def _decode(self, clips: Sequence[CodedClip]) -> list[Any]:
        try:
            decoded = self._dali.decode(list(map(_ivf_file, clips)))
        except Exception as error:
            raise StoreError(
                f"One of the videos {', '.join(clip.name for clip in clips)} cannot be decoded; "
                f"Store.verify() names damaged files. {error}"
            ) from error
        frames = [frame for clip in decoded for frame in torch.from_dlpack(clip)]
        return frames if frames[0].is_cuda else [frame.numpy() for frame in frames]


class _PacketDecoder:
    """PyAV decodes on threads whatever NVDEC does not take."""

    def __init__(self, config: Config) -> None:
        self.ahead = -(-config.threads // config.batch_size)
        self._pool = ThreadPoolExecutor(config.threads, "dali-pipes video")
        on_gpu = config.pipeline.decoder.clips_device == "gpu"
        self._nvdec = Nvdec(config.device, *config.dali_sizes[:2]) if on_gpu else None

    def start(self, clips: Sequence[CodedClip]) -> Callable[[], list[Any]]:
        def on_threads(clip: CodedClip) -> Future[list[np.ndarray]]:
            return self._pool.submit(clip.decode)

        if self._nvdec:
            return self._nvdec.start(clips, on_threads)
        futures = list(map(on_threads, clips))
        return lambda: [frame for future in futures for frame in future.result()]

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)  # a finalizer may run on its threads
        if self._nvdec:
            self._nvdec.close()


def _ivf_file(clip: CodedClip) -> Excerpt:
    (run,), display = clip.runs, clip.track.display
    assert display
    frames = np.array(clip.frames, np.int32) - clip.frames[0] // ivf.GROUP * ivf.GROUP
    header = ivf.header(display.width, display.height, int(frames[-1]) + 1)
    return Excerpt(np.concatenate([np.frombuffer(header, np.uint8), run.records]), frames)
