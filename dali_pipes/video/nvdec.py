"""Which packets a GPU can decode, and the small Matroska files in which DALI takes them."""

from typing import NamedTuple

import numpy as np

from dali_pipes.video import ivf
from dali_pipes.video.clips import Run
from dali_pipes.video.tracks import Track


class _Codec(NamedTuple):
    matroska_id: str
    #: NVDEC's least (width, height), and its longest side.
    least: tuple[int, int]
    longest: int


_CODECS = {
    "h264": _Codec("V_MPEG4/ISO/AVC", (48, 16), 4096),
    "hevc": _Codec("V_MPEGH/ISO/HEVC", (144, 144), 8192),
    "libdav1d": _Codec("V_AV1", (128, 128), 8192),
    "mpeg4": _Codec("V_MPEG4/ISO/ASP", (48, 16), 2032),
    "vp8": _Codec("V_VP8", (48, 16), 4096),
    "vp9": _Codec("V_VP9", (128, 128), 8192),
}
_MILLISECONDS_A_FRAME = 40


class Excerpt(NamedTuple):
    """A whole video file, and the frames to take from it."""

    file: np.ndarray
    frames: np.ndarray


def fits(decoder: str, width: int, height: int) -> bool:
    codec = _CODECS.get(decoder)
    if codec is None or max(width, height) > codec.longest or width % 2 or height % 2:
        return False
    return width >= codec.least[0] and height >= codec.least[1]


def excerpt(track: Track, run: Run) -> Excerpt | None:
    """None where NVDEC cannot take the run. DALI needs one frame from each packet."""
    if not (track.plain_size and fits(track.decoder, *track.plain_size)):
        return None
    packets = list(ivf.records(run.records))
    first, numbers = packets[0][0], [number for number, _ in packets]
    # MPEG-4's B-frames may be packed into their neighbours' packets.
    maybe_packed = track.decoder == "mpeg4" and track.options.get("reorder_depth") != "0"
    if ivf.NO_FRAME in numbers or run.frames[0] < first or maybe_packed:
        return None
    packets = [packet for packet in packets if packet[0] >= first]  # as when a player seeks
    ranks = {number: rank for rank, number in enumerate(sorted(n for n, _ in packets))}
    clusters = (_cluster(ranks[number], data) for number, data in packets)
    file = _element(0x1A45DFA3, _element(0x4282, b"matroska"))
    file += _element(0x18538067, _description(track, *track.plain_size), *clusters)
    frames = np.array([ranks[number] for number in run.frames], np.int32)
    return Excerpt(np.frombuffer(file, np.uint8), frames)


def _description(track: Track, width: int, height: int) -> bytes:
    """The elements Info and Tracks. PyAV can give a stream its extradata only from an open file."""
    entry = [
        _element(0xD7, 1),  # TrackNumber
        _element(0x83, 1),  # TrackType: video
        _element(0x23E383, _MILLISECONDS_A_FRAME * 10**6),  # DefaultDuration
        _element(0x86, _CODECS[track.decoder].matroska_id.encode()),
        _element(0x63A2, track.extradata) if track.extradata else b"",  # CodecPrivate
        _element(0xE0, _element(0xB0, width), _element(0xBA, height)),
    ]
    timestamp_scale = _element(0x2AD7B1, 10**6)
    return _element(0x1549A966, timestamp_scale) + _element(0x1654AE6B, _element(0xAE, *entry))


def _cluster(rank: int, packet: memoryview) -> bytes:
    """A Timestamp and one SimpleBlock of track 1. Only the first counts as a key frame."""
    block = _element(0xA3, b"\x81\0\0", b"\0" if rank else b"\x80", packet)
    return _element(0x1F43B675, _element(0xE7, rank * _MILLISECONDS_A_FRAME), block)


def _element(tag: int, *parts: bytes | memoryview | int) -> bytes:
    body = b"".join(part.to_bytes(8, "big") if isinstance(part, int) else part for part in parts)
    size = (1 << 56 | len(body)).to_bytes(8, "big")
    return tag.to_bytes((tag.bit_length() + 7) // 8, "big") + size + body
