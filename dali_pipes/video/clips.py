"""Decoding a clip from its packets with PyAV."""

import struct
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dali_pipes.errors import StoreError
from dali_pipes.video import ivf
from dali_pipes.video.tracks import Track, packet_of

if TYPE_CHECKING:
    import av


class Run(NamedTuple):
    """Records that start at a key frame, and the frames to take from them, in ascending order."""

    records: np.ndarray
    frames: list[int]


class CodedClip(NamedTuple):
    """`name` is for messages. `frames` may repeat."""

    name: str
    track: Track
    runs: Sequence[Run]
    frames: list[int]

    def decode(self) -> list[np.ndarray]:
        """Each frame as `H×W×3`."""
        import av
        from av.video.reformatter import VideoReformatter

        display, reformatter = self.track.display, VideoReformatter()
        assert display
        try:
            found = {
                frame.pts: display.pixels(frame, reformatter)
                for run in self.runs
                for frame in decoded(self.track, run.records, run.frames)
            }
            return [found[number] for number in self.frames]
        except (av.FFmpegError, struct.error, KeyError, ValueError) as error:
            cause = f"frame {error} is missing" if isinstance(error, KeyError) else error
            raise StoreError(
                f"{self.name} cannot be decoded ({cause}); Store.verify() names damaged files."
            ) from error


def decoded(
    track: Track, records: ivf.Packets, wanted: Collection[int]
) -> Iterator["av.VideoFrame"]:
    """The wanted frames, each with its number as `pts`.

    In H.264, other frames are skipped unless they are references. In an open GOP, the frames that
    are shown before the first key frame cannot be decoded, and belong to the run before.
    """
    import av

    decoder, wanted, first = track.opened(), set(wanted), None
    # In HEVC, higher temporal layers may depend on such frames. In MPEG-4 they may share packets.
    may_skip = track.decoder == "h264"
    for number, data in ivf.records(records):
        first = number if first is None else first
        if may_skip:
            decoder.skip_frame = "DEFAULT" if number in wanted or number < 0 else "NONREF"
        try:
            frames = decoder.decode(packet_of(data, number))
        except av.FFmpegError:
            if number >= first:
                raise
            continue
        yield from (frame for frame in frames if frame.pts in wanted)
    yield from (frame for frame in decoder.decode(None) if frame.pts in wanted)


def runs_of(places: np.ndarray, frames: np.ndarray) -> tuple[np.ndarray, list[list[int]]]:
    """Join the places that each of some ascending frames needs, where they touch.

    Gives each run's (shard, offset, length), and its frames.
    """
    runs: list[list[int]] = []
    members: list[list[int]] = []
    for (shard, start, length), frame in zip(places.tolist(), frames.tolist(), strict=True):
        if not runs or start > runs[-1][1] + runs[-1][2]:
            runs.append([shard, start, 0])
            members.append([])
        runs[-1][2] = max(runs[-1][2], start + length - runs[-1][1])
        members[-1].append(frame)
    return np.array(runs), members
