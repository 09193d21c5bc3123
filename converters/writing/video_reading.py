"""A video file's frames with their times, in constant memory."""

import functools
import heapq
import itertools
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.video.frame import PictureType

from dali_pipes.aliases import Keywords
from dali_pipes.converters import limits
from dali_pipes.converters.formats.sniff import really_at
from dali_pipes.converters.source import VideoInput
from dali_pipes.errors import SourceError
from dali_pipes.video.tracks import Display

#: Containers only. FFmpeg would also take pictures, text, and playlists that name other files.
_OPTIONS = {
    "format_whitelist": "avi,mov,matroska,mpeg,mpegts,flv,asf,ogg,ivf",
    "protocol_whitelist": "file",
}
#: Before version 19, PyAV refuses a file whose tags are not UTF-8.
ANY_METADATA: Keywords = (
    {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
)
#: AVI files give frames in the right order but with the time stamps of up to this many mixed up.
_REORDER = 4
#: How far a video may fall short of its header's length, in seconds, before it counts as cut.
_SLACK = 0.3
#: Containers round times to this many seconds.
_ROUNDING = 1e-3
#: The formats whose index makes seeking safe, and how many seconds early it aims.
_INDEXED, _SEEK_MARGIN = ("mov", "matroska", "avi"), 1.0
#: The transfer functions PQ and HLG.
_HDR = 16, 18


class Timed(NamedTuple):
    frame: Any
    start: float
    end: float


@contextmanager
def opened(path: str) -> Iterator[InputContainer]:
    limits.file_size(path, "it")
    try:
        container = av.open(f"file:{path}", container_options=_OPTIONS, **ANY_METADATA)
    except av.FFmpegError:
        raise SourceError(f"it is not a whole video file{really_at(path)}") from None
    with container:
        try:
            yield container
        except av.FFmpegError as error:
            raise SourceError(f"it is cut short or damaged: {error.strerror}") from None


def video_stream(container: InputContainer) -> av.VideoStream:
    for stream in container.streams.video:
        if not stream.disposition & stream.disposition.attached_pic:
            if stream.codec_context is None:
                raise SourceError("FFmpeg has no decoder for its video codec")
            return stream
    raise SourceError("it has no video stream")


@contextmanager
def opened_at(video: VideoInput) -> Iterator[tuple[InputContainer, float, float]]:
    """The file, at or before the first frame to keep, and the times to keep on its own clock."""
    start, end, seeks = -math.inf, math.inf, False
    if (video.start, video.end) != (0, math.inf):
        with opened(video.path) as container:
            origin = next(frames(container)).start
            start, end = origin + video.start, origin + video.end
            seek(container, start)
            with suppress(SourceError, av.FFmpegError):  # not every key frame is a true one
                frame, time, _ = next(frames(container))
                seeks = frame.pict_type == PictureType.I and time <= start + _ROUNDING
    with opened(video.path) as container:
        if seeks:
            seek(container, start)
        yield container, start, end


def in_seconds(video: VideoInput) -> VideoInput:
    """The same stretch, with its start and its end as times."""
    if not video.counts_frames:
        return video
    if video.frames:
        times, duration = np.zeros(1), 1 / video.fps
    else:
        times, duration = _frame_times(video.path, os.stat(video.path).st_mtime_ns)

    def time_of(frame: float) -> float:
        known = int(min(frame, len(times) - 1))
        return float(times[known] + (frame - known) * duration)

    return video._replace(start=time_of(video.start), end=time_of(video.end), counts_frames=False)


@functools.lru_cache(maxsize=8)
def _frame_times(path: str, changed: int) -> tuple[np.ndarray, float]:
    """When the frames start, as far as their packets tell, and a frame's usual duration."""
    with opened(path) as container:
        stream = video_stream(container)
        packets = (p for p in container.demux(stream) if p.size and not p.is_discard)
        stamps = [packet.pts for packet in packets]
        times = np.zeros(1) if None in stamps or not stamps else np.sort(stamps)
        return (times - times[0]) * float(stream.time_base), _usual_duration(stream)


def _usual_duration(stream: av.VideoStream) -> float:
    rate = stream.average_rate or stream.guessed_rate
    return 1 / float(rate) if rate else 1 / 25


def seek(container: InputContainer, time: float) -> None:
    """Go to a key frame some way before this time, where that is safe."""
    time -= _SEEK_MARGIN
    begun = time > (container.start_time or 0) / av.time_base
    if begun and container.format.name.startswith(_INDEXED):
        with suppress(av.FFmpegError):  # a file without its index is read from the start
            container.seek(int(time * av.time_base))


def within(timed: Iterable[Timed], start: float, end: float, remarks: set[str]) -> Iterator[Timed]:
    """The frames that are on show between these times."""
    last = None
    for frame, first, following in timed:
        if first >= end - _ROUNDING and last is not None:
            return
        if following > start + _ROUNDING:
            last = min(following, end)
            yield Timed(frame, max(first, start), last)
    if last is None:
        raise SourceError("it ends before its listed start time")
    if last + _SLACK < end < math.inf:
        remarks.add("ends early")


def at_rate(timed: Iterable[Timed], rate: float | None) -> Iterator[Timed]:
    """Every frame or, given a `rate`, the one on show at each tick from the first frame on."""
    ticks, origin = 0, None
    for one in timed:
        if rate is None:
            yield one
            continue
        origin = one.start if origin is None else origin
        while (now := origin + ticks / rate) < one.end - _ROUNDING or not ticks:
            yield Timed(one.frame, now, now + 1 / rate)
            ticks += 1


def display_of(container: InputContainer, frame: av.VideoFrame, remarks: set[str]) -> Display:
    """The first frame settles it for all. Pixels that are not square change the width."""
    aspect = video_stream(container).sample_aspect_ratio or 1
    width = max(round(frame.width * aspect), 1) if 1 / 4 <= aspect <= 4 else frame.width
    mirrored = False
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        mirrored = a * d < b * c
    if frame.color_trc in _HDR:
        remarks.add("hdr")
    return Display(width, frame.height, round(frame.rotation / 90) % 4, mirrored)


def frames(
    container: InputContainer, on_packet: Callable[[av.Packet], object] = bool
) -> Iterator[Timed]:
    """Each frame lasts until the next one starts. Its `pts` is the number of its packet."""
    stream, last, reached = video_stream(container), None, [0.0]
    usual = _usual_duration(stream)
    for frame, time in _in_order(_decoded(container, stream, reached, on_packet), usual):
        if last is not None:
            yield Timed(last[0], last[1], time)
        last = frame, time
    if last is None:
        raise SourceError("it holds no frames")
    if container.format.name == "avi" and stream.frames:
        found, promised = last[1] + usual, float(stream.frames * stream.time_base)
    else:  # the longest stream's length is all that some containers record
        found, promised = reached[0], (container.duration or 0) / av.time_base
    if found < promised - max(_SLACK, 3 * usual):
        raise SourceError(f"it is cut short: it ends after {found:.1f} of {promised:.1f} seconds")
    yield Timed(last[0], last[1], last[1] + usual)


def _decoded(
    container: InputContainer,
    stream: av.VideoStream,
    reached: list[float],
    on_packet: Callable[[av.Packet], object],
) -> Iterator[tuple[av.VideoFrame, float | None]]:
    """`reached` gets the time at which the last packet of any stream ends."""
    times: dict[int, float] = {}
    numbers = itertools.count()
    for packet in container.demux():
        if packet.pts is not None and packet.time_base:
            reached[0] = max(
                reached[0], float((packet.pts + (packet.duration or 0)) * packet.time_base)
            )
        if packet.stream is stream:
            if packet.is_corrupt:
                raise SourceError("it is cut short or damaged: a frame is incomplete")
            if packet.size:
                on_packet(packet)
                stamp, packet.pts = packet.pts, next(numbers)
                if stamp is not None:
                    times[packet.pts] = float(stamp * packet.time_base)
            yield from ((frame, times.pop(frame.pts, None)) for frame in packet.decode())


def _in_order(
    decoded: Iterator[tuple[av.VideoFrame, float | None]], usual: float
) -> Iterator[tuple[av.VideoFrame, float]]:
    """The frames with their times sorted. One without a time follows the one before it."""
    waiting: deque[av.VideoFrame] = deque()
    times: list[float] = []
    previous = -usual
    for frame, time in decoded:
        previous = previous + usual if time is None else time
        waiting.append(frame)
        heapq.heappush(times, previous)
        if len(waiting) > _REORDER:
            yield waiting.popleft(), heapq.heappop(times)
    while waiting:
        yield waiting.popleft(), heapq.heappop(times)
