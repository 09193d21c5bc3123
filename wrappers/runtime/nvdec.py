"""Decoding a video's own packets on the GPU, with PyAV for whatever fails there.

What NVDEC takes depends on the GPU's generation and on the driver. So the first clip of each codec
is decoded both ways, and a codec that fails or differs is left to PyAV from then on.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future

import numpy as np
import torch
from torch.nn.functional import interpolate

from dali_pipes.errors import STEP_DOWN, warn
from dali_pipes.fields import Size
from dali_pipes.graph.dali_internals import DaliTensor
from dali_pipes.graph.video import VideoPipeline
from dali_pipes.video import nvdec
from dali_pipes.video.clips import CodedClip, decoded
from dali_pipes.video.nvdec import Excerpt
from dali_pipes.video.tracks import Display
from dali_pipes.wrappers.ladder import is_out_of_memory
from dali_pipes.wrappers.runtime import devices

#: The mean difference of 8-bit levels that rounding and the upsampling of colour stay below.
_TOLERANCE = 5
#: A frame counts as its neighbour if it is this much closer to that than to its own reference.
#: Without a margin, noise would decide in a scene that does not move.
_CLOSER = 0.9
_OnThreads = Callable[[CodedClip], Future[list[np.ndarray]]]
#: `H×W×3` pixels, on the CPU or on the device.
Frame = np.ndarray | torch.Tensor
#: Waits for the frames of a batch of clips.
PendingFrames = Callable[[], list[Frame]]


class Nvdec:
    """On the `device` CPU it runs DALI's software decoder, which is how it is tested."""

    def __init__(
        self, device: torch.device, most_runs: int, num_threads: int, largest: Size
    ) -> None:
        self._device = device
        where = "gpu" if device.type == "cuda" else "cpu"
        self._settings = where, most_runs, num_threads, device.index, largest
        self._dali: VideoPipeline | None = None
        #: By FFmpeg's name for the decoder, once it has been tried.
        self.works: dict[str, bool] = {}

    def start(self, clips: Sequence[CodedClip], on_threads: _OnThreads) -> PendingFrames:
        """What it returns waits for all frames, which are then complete on the device."""
        excerpts = [self._excerpts(clip) for clip in clips]
        by_codec: dict[str, list[int]] = {}
        futures = {}
        for index, clip in enumerate(clips):
            if excerpts[index]:
                by_codec.setdefault(clip.track.decoder, []).append(index)
            else:
                futures[index] = on_threads(clip)

        def finish() -> list[Frame]:
            frames: dict[int, list[torch.Tensor]] = {}
            for codec, indices in by_codec.items():
                if decoded_clips := self._tried(codec, [(clips[i], excerpts[i]) for i in indices]):
                    frames.update(zip(indices, decoded_clips, strict=True))
                else:
                    futures.update({index: on_threads(clips[index]) for index in indices})
            for index, future in futures.items():
                frames[index] = list(self._moved(future.result()))
            devices.finish_stream(self._device)
            return [frame for index in range(len(clips)) for frame in frames[index]]

        return finish

    def close(self) -> None:
        dali, self._dali = self._dali, None
        if dali:
            dali.close()

    def _excerpts(self, clip: CodedClip) -> list[Excerpt]:
        """A file for each of the clip's runs, or nothing unless NVDEC can take them all."""
        if self.works.get(clip.track.decoder) is False:
            return []
        excerpts = [nvdec.excerpt(clip.track, run) for run in clip.runs]
        usable = [excerpt for excerpt in excerpts if excerpt]
        return usable if len(usable) == len(excerpts) else []

    def _tried(
        self, codec: str, work: list[tuple[CodedClip, list[Excerpt]]]
    ) -> list[list[torch.Tensor]]:
        """Each clip's frames, or nothing at all."""
        if self.works.get(codec) is False:
            return []
        try:
            self._dali = self._dali or VideoPipeline(*self._settings)
            runs = iter(
                self._dali.decode([excerpt for _, excerpts in work for excerpt in excerpts])
            )
            clips = [_frames(clip, [next(runs) for _ in excerpts]) for clip, excerpts in work]
            if codec not in self.works:
                check_frames(work[0][0], clips[0])
        except RuntimeError as error:
            self.close()  # an error ends a DALI pipeline for good
            if is_out_of_memory(error):
                raise
            warn(
                f"{STEP_DOWN} from NVDEC, which failed on the batch with {work[0][0].name}, so "
                f"PyAV decodes {codec} on the CPU; video_decoder='cpu' asks for that. The cause: "
                f"{error!s:.500}"
            )
            clips = []
        self.works[codec] = bool(clips)
        return clips

    def _moved(self, frames: list[np.ndarray]) -> torch.Tensor:
        return torch.from_numpy(np.stack(frames)).to(self._device)


def check_frames(clip: CodedClip, frames: Sequence[torch.Tensor]) -> None:
    """Raise unless each frame is near PyAV's, and no nearer to the one before or after that.

    In a slow scene, a clip that is off by one frame would pass the first test alone.
    """
    from av.video.reformatter import VideoReformatter

    display, reformatter = clip.track.display, VideoReformatter()
    assert display
    references = dict(zip(clip.frames, map(torch.from_numpy, clip.decode()), strict=True))
    for run in clip.runs:
        wanted = {number + offset for number in run.frames for offset in (-1, 1)}
        for picture in decoded(clip.track, run.records, wanted):
            references[picture.pts] = torch.from_numpy(display.pixels(picture, reformatter))
    for number, frame in zip(clip.frames, frames, strict=True):
        ours = frame.cpu().float()
        difference = ours - references[number]
        if (apart := difference.abs().mean()) > _TOLERANCE:
            raise RuntimeError(f"a frame differs from PyAV's by {apart:.0f} levels")
        for other in references.keys() & {number - 1, number + 1}:
            if (ours - references[other]).square().mean() < _CLOSER * difference.square().mean():
                raise RuntimeError(f"frame {other} came in place of frame {number}")


def _frames(clip: CodedClip, runs: list[DaliTensor]) -> list[torch.Tensor]:
    assert clip.track.display
    found: dict[int, torch.Tensor] = {}
    for run, pixels in zip(clip.runs, runs, strict=True):
        shown = _displayed(torch.from_dlpack(pixels), clip.track.display)
        found |= dict(zip(run.frames, shown, strict=True))
    return [found[number] for number in clip.frames]


def _displayed(frames: torch.Tensor, display: Display) -> torch.Tensor:
    """A copy, with what `Display.pixels` does."""
    size = display.height, display.width
    if frames.shape[1:3] != size:
        scaled = interpolate(frames.movedim(3, 1).float(), size, mode="bicubic", antialias=True)
        frames = scaled.round().clamp(0, 255).byte().movedim(1, 3)
    frames = frames.flip(1) if display.mirrored else frames
    return frames.rot90(display.turns, (1, 2)).contiguous()
