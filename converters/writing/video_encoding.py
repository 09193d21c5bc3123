"""Encoding a video's frames anew. The bytes go to a scratch file, however long it is."""

import io
import itertools
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import IO, NamedTuple, TypeAlias

import av
import msgspec
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image

from dali_pipes.converters.source import Span, VideoInput, VideoSettings
from dali_pipes.converters.writing import images, video_reading
from dali_pipes.converters.writing.field_files import naming
from dali_pipes.converters.writing.video_reading import Timed
from dali_pipes.errors import SourceError
from dali_pipes.fields import Size
from dali_pipes.video import ivf
from dali_pipes.video.tracks import Display, Track

#: A frame to encode. For a store of JPEG frames, it may be the finished file.
_Content: TypeAlias = Image.Image | bytes


class Pictures(NamedTuple):
    """`places` has each frame's (offset, length) in the scratch file, as in `video.place`."""

    places: np.ndarray
    #: When each frame starts, and when the last one ends, on the source's clock.
    times: list[float]
    size: Size
    #: The upright size before `short_side`.
    original: Size
    track: Track | None = None


class _Frame(NamedTuple):
    content: _Content
    size: Size
    original: Size


def encode(
    video: VideoInput,
    settings: VideoSettings,
    given: images.Settings,
    spool: IO[bytes],
    remarks: set[str],
) -> Pictures:
    times: list[float] = []

    def contents(frames: Iterator[Timed]) -> Iterator[_Content]:
        for frame, start, end in frames:
            times[-1:] = start, end  # it starts where the last one ended
            yield frame.content

    read = _from_images if video.frames else _from_file
    frames = read(video, settings, given, remarks)
    first = next(frames)
    _, size, original = first.frame
    write = {"jpeg": _write_jpegs, "vp9": _write_vp9, "h264": _write_h264}[settings.codec]
    quality = given.quality or settings.quality
    places = write(contents(itertools.chain([first], frames)), size, quality, spool)
    track = Track("h264", display=Display(*size[::-1]), plain_size=size[::-1])
    return Pictures(places, times, size, original, track if settings.codec == "h264" else None)


def _from_file(
    video: VideoInput, settings: VideoSettings, given: images.Settings, remarks: set[str]
) -> Iterator[Timed]:
    display, reformatter = None, VideoReformatter()
    with video_reading.opened_at(video) as (container, first, last):
        timed = video_reading.within(video_reading.frames(container), first, last, remarks)
        for frame, start, end in video_reading.at_rate(timed, settings.frame_rate):
            if display is None:
                full = video_reading.display_of(container, frame, remarks)
                height, width = _stored_size(
                    (full.height, full.width), given.short_side, settings.codec
                )
                display = msgspec.structs.replace(full, width=width, height=height)
            image = Image.fromarray(display.pixels(frame, reformatter))
            yield Timed(_Frame(image, display.upright, full.upright), start, end)


def _from_images(
    video: VideoInput, settings: VideoSettings, given: images.Settings, remarks: set[str]
) -> Iterator[Timed]:
    """JPEG files keep their bytes, unless they are shrunk or `quality` makes them lighter."""
    as_jpeg, short_side = settings.codec == "jpeg", given.short_side
    how = replace(given, short_side=None, encoding="jpeg", exif="apply")
    if not as_jpeg:
        how = replace(how, encoding="raw", quality=None)
    original = None

    def stored_size(size: Size) -> Size:
        return _stored_size(size, short_side, settings.codec)

    every = (
        Timed(path, number / video.fps, (number + 1) / video.fps)
        for number, path in enumerate(video.files)
    )
    timed = video_reading.within(every, video.start, video.end, remarks)
    for path, start, end in video_reading.at_rate(timed, settings.frame_rate):
        with naming("frame", Span(path)):
            image = images.prepare(
                Span(path), how, stored_size if short_side or not as_jpeg else None
            )
        original = original or image.original
        if image.original != original:
            raise SourceError(
                f"its frame {os.path.basename(path)} has the height and width {image.original}, "
                f"but the first has {original}"
            )
        remarks.update(image.remarks)
        data = image.data.read() if isinstance(image.data, Span) else image.data
        content = data if as_jpeg else Image.open(io.BytesIO(data))
        yield Timed(_Frame(content, image.size, original), start, end)


def _stored_size(size: Size, short_side: int | None, codec: str) -> Size:
    """4:2:0 video, and NVDEC, take even sizes only."""
    height, width = images.shrunk_size(size, short_side) or size
    return (height, width) if codec == "jpeg" else (max(height & ~1, 2), max(width & ~1, 2))


def _write_jpegs(
    frames: Iterator[_Content], size: Size, quality: int, spool: IO[bytes]
) -> np.ndarray:
    places = []
    for frame in frames:
        file = frame if isinstance(frame, bytes) else images.encode(frame, "JPEG", quality=quality)
        places.append((spool.tell(), spool.write(file)))
    return np.array(places)


def _write_vp9(
    frames: Iterator[_Content], size: Size, quality: int, spool: IO[bytes]
) -> np.ndarray:
    spool.write(ivf.header(*size[::-1]))
    crf = min(63, round(20 + (100 - quality) * 0.9))
    options = {"crf": crf, "auto-alt-ref": 0, "lag-in-frames": 0, "cpu-used": 5}
    return _write_packets("libvpx-vp9", options, frames, size, spool)


def _write_h264(
    frames: Iterator[_Content], size: Size, quality: int, spool: IO[bytes]
) -> np.ndarray:
    crf = min(51, round(19 + (100 - quality) * 0.4))
    options = {"crf": crf, "preset": "veryfast", "bf": 0, "sc_threshold": 0}
    starts, lengths = _write_packets("libx264", options, frames, size, spool).T
    keys = starts[np.arange(len(starts)) // ivf.GROUP * ivf.GROUP]
    return np.column_stack([keys, starts + lengths - keys])


def _write_packets(
    name: str,
    options: Mapping[str, object],
    frames: Iterator[_Content],
    size: Size,
    spool: IO[bytes],
) -> np.ndarray:
    """One record a frame, in order, and a key frame at every multiple of `ivf.GROUP`."""
    encoder = av.CodecContext.create(name, "w")
    encoder.height, encoder.width, encoder.pix_fmt = *size, "yuv420p"
    encoder.time_base, encoder.thread_count, encoder.bit_rate = Fraction(1, ivf.RATE), 1, 0
    options = {**options, "g": ivf.GROUP, "keyint_min": ivf.GROUP}
    encoder.options = {key: str(value) for key, value in options.items()}
    reformatter, places = VideoReformatter(), list[tuple[int, int]]()
    for number, image in enumerate(itertools.chain(frames, [None])):
        frame = None
        if image is not None:
            frame = av.VideoFrame.from_ndarray(np.asarray(image))
            frame = reformatter.reformat(frame, format="yuv420p", threads=1)
            frame.pts = number
        for packet in encoder.encode(frame):
            assert packet.pts == len(places) and (packet.is_keyframe or packet.pts % ivf.GROUP)
            places.append((spool.tell(), spool.write(ivf.record(bytes(packet), packet.pts))))
    return np.array(places)
