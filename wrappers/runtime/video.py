"""Turning a batch's coded clips into the frames that the image pipeline is fed."""

import math
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Protocol

import numpy as np
import torch

from dali_pipes.errors import STEP_DOWN, StoreError, warn
from dali_pipes.graph.dali_internals import DaliTensor
from dali_pipes.graph.pipeline import CompiledPipeline
from dali_pipes.graph.video import VideoPipeline
from dali_pipes.video import ivf
from dali_pipes.video.clips import CodedClip
from dali_pipes.video.nvdec import Excerpt
from dali_pipes.wrappers.config import Config
from dali_pipes.wrappers.ladder import is_out_of_memory
from dali_pipes.wrappers.runtime.nvdec import Frame, Nvdec, PendingFrames
from dali_pipes.wrappers.runtime.sizing import images_in_batch


class ClipDecoder(Protocol):
    #: How many batches should have been started beyond the one that is awaited.
    ahead: int

    def start(self, clips: Sequence[CodedClip]) -> PendingFrames:
        """What it returns waits for all frames, each `H×W×3`."""

    def close(self) -> None: ...


def clip_decoder(
    config: Config, pipeline: CompiledPipeline, resources: ExitStack
) -> ClipDecoder | None:
    """A decoder that closes with `resources`, if the store needs one."""
    if not pipeline.decoder.takes_clips:
        return None
    decoder_type = _PacketDecoder if pipeline.decoder.form.needs_pyav else _Vp9Decoder
    decoder = decoder_type(config, pipeline.decoder.clips_device)
    resources.callback(decoder.close)
    return decoder


class _Vp9Decoder:
    """DALI decodes on either device, so these stores load without PyAV.

    Where NVDEC fails on clips that the CPU can decode, the CPU takes over for good.
    """

    ahead = 0

    def __init__(self, config: Config, frames_device: str) -> None:
        self._config = config
        #: Where the image pipeline takes the frames, and where they are decoded by now.
        self._frames_device = self._decodes_on = frames_device
        self._dali = self._pipeline()

    def start(self, clips: Sequence[CodedClip]) -> PendingFrames:
        return lambda: self._frames(clips)

    def close(self) -> None:
        self._dali.close()

    def _pipeline(self) -> VideoPipeline:
        hardware = self._config.hardware
        return VideoPipeline(
            self._decodes_on,
            self._config.batching.batch_size,
            hardware.threads,
            hardware.device.index,
            self._config.source.images.largest,
        )

    def _frames(self, clips: Sequence[CodedClip]) -> list[Frame]:
        decoded = [torch.from_dlpack(clip) for clip in self._decoded(clips)]
        if self._frames_device == "gpu":
            return [frame for clip in decoded for frame in clip.to(self._config.hardware.device)]
        return [frame for clip in decoded for frame in clip.numpy()]

    def _decoded(self, clips: Sequence[CodedClip]) -> list[DaliTensor]:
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

    def __init__(self, config: Config, frames_device: str) -> None:
        threads, device = config.hardware.threads, config.hardware.device
        self.ahead = math.ceil(threads / config.batching.batch_size)
        self._pool = ThreadPoolExecutor(threads, "dali-pipes video")
        self._nvdec = None
        if frames_device == "gpu":
            most_runs = images_in_batch(config)  # each frame may need a run of its own
            self._nvdec = Nvdec(device, most_runs, threads, config.source.images.largest)

    def start(self, clips: Sequence[CodedClip]) -> PendingFrames:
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
    key_frame = clip.frames[0] // ivf.GROUP * ivf.GROUP
    frames = np.array(clip.frames, np.int32) - key_frame
    header = ivf.header(display.width, display.height, int(frames[-1]) + 1)
    return Excerpt(np.concatenate([np.frombuffer(header, np.uint8), run.records]), frames)
