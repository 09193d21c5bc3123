"""Turning a batch's coded clips into the frames that the image pipeline is fed."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, Protocol

import numpy as np
import torch

from dali_pipes.errors import STEP_DOWN, StoreError, warn
from dali_pipes.graph.video import VideoPipeline
from dali_pipes.video import ivf
from dali_pipes.video.clips import CodedClip
from dali_pipes.video.nvdec import Excerpt
from dali_pipes.wrappers.config import Config
from dali_pipes.wrappers.ladder import is_out_of_memory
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
    """DALI decodes on either device, so these stores load without PyAV.

    Where NVDEC fails on clips that the CPU can decode, the CPU takes over for good.
    """

    ahead = 0

    def __init__(self, config: Config) -> None:
        self._config, self._decodes_on = config, config.pipeline.decoder.clips_device
        self._dali = self._pipeline()

    def start(self, clips: Sequence[CodedClip]) -> Callable[[], list[Any]]:
        return lambda: self._frames(clips)

    def close(self) -> None:
        self._dali.close()

    def _pipeline(self) -> VideoPipeline:
        config = self._config
        sizes = config.batch_size, config.threads, config.device.index
        return VideoPipeline(self._decodes_on, *sizes, config.source.images.largest)

    def _frames(self, clips: Sequence[CodedClip]) -> list[Any]:
        decoded = [torch.from_dlpack(clip) for clip in self._decoded(clips)]
        if self._config.pipeline.decoder.clips_device == "gpu":  # where the graph takes them
            return [frame for clip in decoded for frame in clip.to(self._config.device)]
        return [frame for clip in decoded for frame in clip.numpy()]

    def _decoded(self, clips: Sequence[CodedClip]) -> list[Any]:
        try:
            return self._dali.decode(list(map(_ivf_file, clips)))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            if self._decodes_on == "cpu":
                raise StoreError(
                    f"One of the videos {', '.join(clip.name for clip in clips)} cannot be "
                    f"decoded; Store.verify() names damaged files. {error}"
                ) from error
            cause = str(error)
        self._dali.close()
        self._decodes_on = "cpu"
        self._dali = self._pipeline()
        decoded = self._decoded(clips)
        warn(
            f"{STEP_DOWN} from NVDEC to decoding VP9 on the CPU, which is slower; "
            "video_decoder='cpu' asks for that. In Docker, NVDEC needs video in "
            f"NVIDIA_DRIVER_CAPABILITIES. The cause: {cause:.500}"
        )
        return decoded


class _PacketDecoder:
    """PyAV decodes on threads whatever NVDEC does not take."""

    def __init__(self, config: Config) -> None:
        self.ahead = -(-config.threads // config.batch_size)
        self._pool = ThreadPoolExecutor(config.threads, "dali-pipes video")
        on_gpu = config.pipeline.decoder.clips_device == "gpu"
        most_runs, threads, _ = config.dali_sizes
        largest = config.source.images.largest
        self._nvdec = Nvdec(config.device, most_runs, threads, largest) if on_gpu else None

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
