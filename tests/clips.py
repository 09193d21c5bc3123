"""Generated videos, and PyAV as the oracle for reading them."""

from fractions import Fraction

import av
import numpy as np
import torch
from PIL import Image

from dali_pipes.converters.writing.video_reading import ANY_METADATA
from tests.helpers import noise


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


def moving(count, height=48, width=64):
    """A colourful picture that drifts, so that encoders predict and no two frames are alike."""
    picture = np.asarray(Image.fromarray(noise(6, 8)).resize((width, height), Image.BICUBIC))
    return [np.roll(picture, (2 * number, 3 * number), (0, 1)) for number in range(count)]


def encode_video(path, frames, codec="libx264", options=None, muxing=None, ticks=None, **settings):
    """At 10 frames a second. `settings` are attributes of the encoder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", options=muxing or {}) as container:
        video = container.add_stream(codec, 10, options or {})
        video.height, video.width = frames[0].shape[:2]
        video.thread_count = 1
        for name, value in settings.items():
            setattr(video.codec_context, name, value)
        for pixels, tick in zip(frames, ticks or range(len(frames)), strict=True):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = tick, Fraction(1, 10)
            container.mux(video.encode(frame))
        container.mux(video.encode())
    return path


_X264 = "keyint=12:bframes=3:b-adapt=0:scenecut=0"
_X265 = f"{_X264}:log-level=none:pools=none:frame-threads=1"
#: By file name: the arguments of `encode_video`.
FORMS = {
    "b-frames.mp4": {"options": {"x264-params": _X264}},
    "open-gop.mp4": {"options": {"x264-params": f"{_X264}:open-gop=1"}},
    "open-gop.ts": {"options": {"x264-params": f"{_X264}:open-gop=1"}},
    "h264.avi": {"options": {"x264-params": _X264}},
    "intra-refresh.mkv": {"options": {"x264-params": "keyint=8:intra-refresh=1"}},
    "interlaced.mp4": {"options": {"x264-params": f"{_X264}:interlaced=1"}},
    "edit-list.mp4": {"options": {"x264-params": _X264}, "ticks": range(-5, 35)},
    "variable.mkv": {
        "options": {"x264-params": _X264},
        "ticks": [n * n // 9 + n for n in range(40)],
    },
    "bt709.mp4": {"colorspace": 1},
    "hevc.mp4": {"codec": "libx265", "options": {"x265-params": _X265}},
    "ten-bits.mkv": {
        "codec": "libx265",
        "options": {"x265-params": _X265},
        "pix_fmt": "yuv420p10le",
    },
    "mpeg4.avi": {"codec": "mpeg4", "gop_size": 12},
    "mpeg4-b-frames.avi": {"codec": "mpeg4", "gop_size": 12, "max_b_frames": 2},
    "mpeg2.mpg": {"codec": "mpeg2video", "gop_size": 12, "max_b_frames": 2},
    "vp8.webm": {"codec": "libvpx", "gop_size": 12},
    "vp9.webm": {"codec": "libvpx-vp9", "gop_size": 12, "options": {"cpu-used": "5"}},
    "av1.mp4": {"codec": "libsvtav1", "gop_size": 12, "options": {"preset": "12"}},
}


def write_forms(root, side=144):
    """Each of `FORMS`, with 40 frames that are large enough for NVDEC."""
    for name, form in FORMS.items():
        encode_video(root / "all" / name, moving(40, side, side + 16), **form)
    return root


def read_video(path, size=None):
    """`size` is a (height, width) to scale to."""
    scaled = (
        {} if size is None else {"height": size[0], "width": size[1], "interpolation": "BICUBIC"}
    )
    with av.open(path, **ANY_METADATA) as container:
        frames = [
            frame.to_ndarray(
                format="rgb24", **scaled if size != [frame.height, frame.width] else {}
            )
            for frame in container.decode(video=0)
        ]
    return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)
