"""What it takes to decode a video's packets, and to show its frames as a player does."""

import importlib.util
from typing import TYPE_CHECKING

import msgspec
import numpy as np
from typing_extensions import Self

from dali_pipes.errors import DaliPipesError

if TYPE_CHECKING:
    import av
    from av.video.reformatter import VideoReformatter


class Display(msgspec.Struct, frozen=True):
    """A frame is scaled to this size, flipped upside down if `mirrored`, and then turned left."""

    width: int
    height: int
    turns: int = 0
    mirrored: bool = False

    @property
    def upright(self) -> tuple[int, int]:
        """The final (height, width)."""
        return (self.width, self.height) if self.turns % 2 else (self.height, self.width)

    def pixels(self, frame: "av.VideoFrame", reformatter: "VideoReformatter") -> np.ndarray:
        """`H×W×3`. A reformatter that is used again keeps its tables."""
        scaled = (frame.width, frame.height) != (self.width, self.height)
        how = {"interpolation": "BICUBIC" if scaled else None, "threads": 1}
        pixels = reformatter.reformat(frame, self.width, self.height, "rgb24", **how).to_ndarray()
        return np.ascontiguousarray(np.rot90(pixels[::-1] if self.mirrored else pixels, self.turns))


class Track(msgspec.Struct, frozen=True, omit_defaults=True):
    """One stream. `decoder` is FFmpeg's name, and `options` are for its codec context."""

    decoder: str
    extradata: bytes = b""
    options: dict[str, str] = {}
    display: Display | None = None
    #: The pictures' (width, height), if they are 8-bit, 4:2:0, progressive and BT.601 throughout.
    plain_size: tuple[int, int] | None = None

    @classmethod
    def of_row(cls, row: np.ndarray) -> Self:
        return msgspec.json.decode(row.tobytes(), type=cls)

    def as_row(self) -> np.ndarray:
        return np.frombuffer(msgspec.json.encode(self), np.uint8)

    def opened(self) -> "av.CodecContext":
        """A new decoder, on one thread."""
        import av

        decoder = av.CodecContext.create(self.decoder, "r")
        options = dict(self.options)
        if tag := options.pop("tag", None):  # which tells some decoders of an encoder's quirks
            decoder.codec_tag = tag
        if depth := options.pop("reorder_depth", None):
            decoder.reorder_depth = int(depth)
        decoder.extradata = self.extradata or None
        decoder.options = options
        decoder.thread_count = 1
        return decoder


def packet_of(data: "memoryview | av.Packet", number: int) -> "av.Packet":
    """A copy, since decoders read a little past the end."""
    import av

    packet = av.Packet(memoryview(data).nbytes)
    packet.update(data)
    packet.pts = number
    return packet


def need_pyav(purpose: str) -> None:
    if importlib.util.find_spec("av") is None:
        raise DaliPipesError(f"{purpose} needs PyAV: install dali-pipes' extra 'video'.")
