"""A video file's frames and sound, on one clock, in constant memory."""

import heapq
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import av
import numpy as np

from dali_pipes.converters.formats.sniff import really_at
from dali_pipes.errors import SourceError

#: Containers only. FFmpeg would also take pictures, text, and playlists that name other files.
_OPTIONS = {
    "format_whitelist": "avi,mov,matroska,mpeg,mpegts,flv,asf,ogg,ivf",
    "protocol_whitelist": "file",
}
#: Before version 19, PyAV refuses a file whose tags are not UTF-8.
ANY_METADATA: dict[str, Any] = (
    {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
)
#: AVI files give frames in the right order but with the time stamps of up to this many mixed up.
_REORDER = 4
#: How far a video may fall short of its header's length, in seconds, before it counts as cut.
_SLACK = 0.3
#: Smaller jumps in the sound's time stamps are rounding, not gaps.
_GAP = 0.03


class Timed(NamedTuple):
    frame: Any
    start: float
    end: float


@contextmanager
def opened(path: str) -> Iterator[Any]:
    try:
        container = av.open(f"file:{path}", container_options=_OPTIONS, **ANY_METADATA)
    except av.FFmpegError:
        raise SourceError(f"it is not a whole video file{really_at(path)}") from None
    with container:
        try:
            yield container
        except av.FFmpegError as error:
            raise SourceError(f"it is cut short or damaged: {error.strerror}") from None


def frames(container: Any, rate: float | None) -> Iterator[Timed]:
    """Every frame or, given a `rate`, the one on show at each tick from the first frame on."""
    ticks, origin = 0, None
    for timed in _spanned(container):
        if rate is None:
            yield timed
            continue
        origin = timed.start if origin is None else origin
        while (now := origin + ticks / rate) < timed.end - 1e-3 or not ticks:
            yield Timed(timed.frame, now, now + 1 / rate)
            ticks += 1


def sound(
    container: Any, start: float, end: float, rate: int | None
) -> Iterator[tuple[int, np.ndarray]]:
    """The sample rate and `samples×channels` int16 pieces that run from `start` to `end`."""
    resampler, written = None, 0
    for frame in _with_end(_sound_frames(container)):
        if resampler is None and frame is not None:
            resampler = av.AudioResampler("s16", frame.layout, rate or frame.rate)
        for piece in resampler.resample(frame) if resampler else ():
            samples: np.ndarray = piece.to_ndarray().reshape(piece.samples, -1)
            room = round((end - start) * piece.rate) - written
            late = 0 if piece.time is None else round((piece.time - start) * piece.rate) - written
            if not written or abs(late) > _GAP * piece.rate:
                samples = np.pad(samples[max(-late, 0) :], [(min(max(late, 0), room), 0), (0, 0)])
            yield piece.rate, samples[:room]
            written += len(samples[:room])


def is_mirrored(frame: Any) -> bool:
    """Whether the display matrix flips the frame upside down, before it turns it."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return bool(a * d < b * c)


def _sound_frames(container: Any) -> Iterator[Any]:
    """A packet that cannot be decoded leaves a gap, which becomes silence."""
    for packet in container.demux(container.streams.audio[0]):
        with suppress(av.FFmpegError):
            yield from packet.decode()


def _with_end(items: Iterator[Any]) -> Iterator[Any]:
    yield from items
    yield None


def _spanned(container: Any) -> Iterator[Timed]:
    """Each frame lasts until the next one starts."""
    videos = [s for s in container.streams.video if not s.disposition & s.disposition.attached_pic]
    if not videos:
        raise SourceError("it has no video stream")
    stream, last, reached = videos[0], None, [0.0]
    usual = 1 / float(stream.average_rate or stream.guessed_rate or 25)
    for frame, time in _in_order(_decoded(container, stream, reached), usual):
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


def _decoded(container: Any, stream: Any, reached: list[float]) -> Iterator[Any]:
    """`reached` gets the time at which the last packet of any stream ends."""
    for packet in container.demux():
        if packet.pts is not None and packet.time_base:
            reached[0] = max(
                reached[0], float((packet.pts + (packet.duration or 0)) * packet.time_base)
            )
        if packet.stream is stream:
            if packet.is_corrupt:
                raise SourceError("it is cut short or damaged: a frame is incomplete")
            yield from packet.decode()


def _in_order(decoded: Iterator[Any], usual: float) -> Iterator[tuple[Any, float]]:
    waiting: deque[Any] = deque()
    times: list[float] = []
    previous = -usual
    for frame in _with_end(decoded):
        if frame is not None:
            previous = previous + usual if frame.time is None else frame.time
            waiting.append(frame)
            heapq.heappush(times, previous)
        while len(waiting) > (0 if frame is None else _REORDER):
            yield waiting.popleft(), heapq.heappop(times)
