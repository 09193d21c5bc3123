"""Keeping a video's own packets, with the range of them that each frame needs.

Every frame is decoded once. A key frame then counts as a place to start only if a new decoder that
starts there gives the same first frames, since containers flag more than is true.
"""

import itertools
import os
import zlib
from collections.abc import Iterator
from typing import IO

import av
import numpy as np
from av.container import InputContainer

from dali_pipes.converters.source import VideoInput
from dali_pipes.converters.writing import video_reading
from dali_pipes.converters.writing.video_encoding import Pictures
from dali_pipes.converters.writing.video_reading import Timed
from dali_pipes.errors import SourceError
from dali_pipes.video import clips, ivf
from dali_pipes.video.tracks import Track

#: How many frames are compared after each key frame. It is enough to reach the B-frames.
_COMPARED = 4
#: FFmpeg's numbers for BT.601 and for an unnamed matrix. DALI converts colour by no other.
_BT601 = 2, 5, 6


def keep(video: VideoInput, spool: IO[bytes], remarks: set[str]) -> Pictures:
    with video_reading.opened_at(video) as (container, start, end):
        codec = video_reading.video_stream(container).codec_context
        extradata, options, log = codec.extradata or b"", _options(codec), _Log(spool)
        times: list[float] = []
        timed = video_reading.within(log.frames(container), start, end, remarks)
        for frame, frame_start, frame_end in timed:
            if not times:
                display = video_reading.display_of(container, frame, remarks)
                first = len(log.packets) - 1
            times[-1:] = frame_start, frame_end  # it starts where the last one ended
        options["reorder_depth"] = str(codec.reorder_depth)
        track = Track(codec.name, extradata, options, display, log.plain_size())
    places = log.places(track, first)[first : first + len(times) - 1]
    return Pictures(places, times, display.upright, display.upright, track)


class _Log:
    """Writes the packets as records, and notes what they decode to."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool, self._offsets = spool, [0]
        #: Each frame's packet.
        self.packets: list[int] = []
        #: By key frame, the digests of the frames from it on. The first frame counts as one.
        self._digests: dict[int, list[object]] = {}
        self._forms: set[tuple[int, int] | None] = set()

    def frames(self, container: InputContainer) -> Iterator[Timed]:
        digests: list[object] = []
        for timed in video_reading.frames(container, self._write):
            frame = timed.frame
            if frame.key_frame or not self.packets:
                digests = self._digests[len(self.packets)] = []
            if len(digests) < _COMPARED:
                digests.append(_digest(frame))
            is_420 = frame.format.name in ("yuv420p", "yuvj420p")
            is_plain = is_420 and frame.colorspace in _BT601 and not frame.interlaced_frame
            self._forms.add((frame.width, frame.height) if is_plain else None)
            self.packets.append(frame.pts)
            yield timed

    def plain_size(self) -> tuple[int, int] | None:
        return next(iter(self._forms)) if len(self._forms) == 1 else None

    def places(self, track: Track, first: int) -> np.ndarray:
        """Each frame's (offset, length). The records get their numbers, with `first` as 0."""
        if None in self.packets or len(set(self.packets)) < len(self.packets):
            raise _refusal("its frames cannot be traced to their packets")
        self._spool.flush()
        file = self._spool.fileno()
        offsets, packets = np.array(self._offsets), np.array(self.packets)
        for number, packet in enumerate(self.packets, -first):
            length = offsets[packet + 1] - offsets[packet] - ivf.RECORD.size
            os.pwrite(file, ivf.RECORD.pack(length, number), offsets[packet])
        # A following packet without a frame may hold this one's second field.
        following = np.where(np.isin(packets + 1, packets), 1, 2)
        stops = offsets[np.minimum(packets + following, len(offsets) - 1)]
        starts = np.zeros_like(stops)
        for key, digests in self._digests.items():
            start, frames = offsets[packets[key]] if key else 0, range(key, key + len(digests))
            records = os.pread(file, max(stops[frames].max() - start, 0), start)
            if _decodes_to(track, records, [number - first for number in frames], digests):
                starts[key] = start
            elif not key:
                raise _refusal(f"its {track.decoder} packets do not decode by themselves")
        starts = np.maximum.accumulate(starts)
        if (starts > offsets[packets]).any():
            raise _refusal("its frames lie before their key frames")
        return np.column_stack([starts, stops - starts])

    def _write(self, packet: av.Packet) -> None:
        if len(self._offsets) > 1 and packet.has_sidedata("new_extradata"):
            raise _refusal("its codec's settings change along the way")
        length = self._spool.write(ivf.record(bytes(packet), ivf.NO_FRAME))
        self._offsets.append(self._offsets[-1] + length)


def _options(codec: av.VideoCodecContext) -> dict[str, str]:
    """What a decoder learns from the container."""
    options = {"colorspace": codec.colorspace, "color_range": codec.color_range}
    options["video_size"] = f"{codec.width}x{codec.height}"
    if codec.name in ("mpeg4", "rawvideo") and codec.codec_tag.isalnum():
        options["tag"] = codec.codec_tag
    return {name: str(value) for name, value in options.items()}


def _decodes_to(track: Track, records: bytes, frames: list[int], digests: list[object]) -> bool:
    try:
        found = itertools.islice(clips.decoded(track, records, frames), len(frames) + 1)
        return list(map(_digest, found)) == digests
    except av.FFmpegError:
        return False


def _digest(frame: av.VideoFrame) -> object:
    plane = frame.planes[0]
    rows = np.frombuffer(plane, np.uint8, plane.height * plane.line_size).reshape(plane.height, -1)
    pixels = zlib.crc32(rows[::4, : plane.width].tobytes())
    return pixels, frame.format.name, frame.colorspace, frame.color_range


def _refusal(cause: str) -> SourceError:
    return SourceError(f"{cause}, so it cannot be kept as it is; codec='h264' encodes it anew")
