"""Generated videos, and PyAV as the oracle for reading them."""

from fractions import Fraction

import av
import numpy as np
import torch

from dali_pipes.converters.writing.video_reading import ANY_METADATA


def numbered(count, height=48, width=64):
    """Frames whose gray level tells their number; see `numbers`."""
    return [np.full((height, width, 3), 20 + 5 * number, np.uint8) for number in range(count)]


def numbers(clips):
    return ((clips.float().mean((-3, -2, -1)) - 20) / 5).round().int().tolist()


def write_video(path, frames, rate=10, ticks=None, sound=None, delay=0, rotation=0, options=None):
    """`ticks` are the frames' times in units of 1/`rate`; `sound` is mono at 8 kHz."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", options=options or {}) as container:
        video = container.add_stream("mpeg4" if path.suffix == ".avi" else "libx264", rate)
        video.height, video.width = frames[0].shape[:2]
        video.options = {"crf": "12"} if path.suffix != ".avi" else {"qmax": "2"}
        if rotation:
            video.set_display_rotation(rotation)
        if sound is not None:
            audio = container.add_stream(
                "aac" if path.suffix == ".mp4" else "pcm_s16le", 8000, layout="mono"
            )
            frame = av.AudioFrame.from_ndarray(sound[None].astype(np.float32), "fltp", "mono")
            frame.rate, frame.pts, frame.time_base = 8000, round(delay * 8000), Fraction(1, 8000)
            container.mux([*audio.encode(frame), *audio.encode()])
        for pixels, tick in zip(frames, ticks or range(len(frames)), strict=True):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = tick, Fraction(1, rate)
            container.mux(video.encode(frame))
        container.mux(video.encode())
    return path


def read_video(path):
    with av.open(path, **ANY_METADATA) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)
