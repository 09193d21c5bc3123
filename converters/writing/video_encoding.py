"""One video as it will be stored. Its bytes wait in a scratch file, however long it is."""

import itertools
import tempfile
import wave
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import IO, Any

import av
import numpy as np
from PIL import Image

from dali_pipes.converters.source import Span, StoredVideo, VideoSettings
from dali_pipes.converters.writing import video_reading
from dali_pipes.converters.writing.images import encode, shrunk_size
from dali_pipes.store import ivf


def prepare(
    path: str, settings: VideoSettings, short_side: int | None, scratch: Path
) -> StoredVideo:
    times: list[float] = []
    original: list[int] = []

    def pictures(container: Any) -> Iterator[Image.Image]:
        size, turns, mirrored = None, 0, False
        for frame, start, end in video_reading.frames(container, settings.frame_rate):
            if size is None:  # the first frame settles both for all
                size = frame.width, frame.height
                size = shrunk_size(size, short_side) or size
                if settings.codec == "vp9":  # NVDEC takes even sizes only
                    size = (max(size[0] & ~1, 2), max(size[1] & ~1, 2))
                turns, mirrored = round(frame.rotation / 90) % 4, video_reading.is_mirrored(frame)
                original[:] = (frame.height, frame.width)[:: -1 if turns % 2 else 1]
            times[-1:] = [start, end]
            pixels = frame.to_ndarray(
                format="rgb24",
                width=size[0],
                height=size[1],
                interpolation="BICUBIC" if size != (frame.width, frame.height) else None,
            )
            yield Image.fromarray(np.rot90(pixels[::-1] if mirrored else pixels, turns))

    with tempfile.NamedTemporaryFile(dir=scratch, delete=False) as spool:
        try:
            with video_reading.opened(path) as container:
                images = pictures(container)
                first = next(images)
                write = _write_vp9 if settings.codec == "vp9" else _write_jpegs
                lengths = write(itertools.chain([first], images), first.size, settings, spool)
            end = spool.tell()
            rate, channels = (
                _write_sound(path, times, settings, spool) if settings.audio else (0, 0)
            )
        except BaseException:
            Path(spool.name).unlink()
            raise
        sound = Span(spool.name, end, spool.tell() - end) if channels else None
    clock = np.array(times) - times[0]
    return StoredVideo(
        Span(spool.name, 0, end),
        lengths,
        first.size[::-1],
        clock,
        sound,
        rate,
        channels,
        (original[0], original[1]),
    )


def _write_jpegs(
    images: Iterator[Image.Image], size: tuple[int, int], settings: VideoSettings, spool: IO[bytes]
) -> list[int]:
    return [spool.write(encode(image, "JPEG", quality=settings.quality)) for image in images]


def _write_vp9(
    images: Iterator[Image.Image], size: tuple[int, int], settings: VideoSettings, spool: IO[bytes]
) -> list[int]:
    """One packet a frame, and a key frame at every multiple of `ivf.GROUP`."""
    encoder: Any = av.CodecContext.create("libvpx-vp9", "w")
    encoder.width, encoder.height, encoder.pix_fmt = *size, "yuv420p"
    encoder.time_base, encoder.thread_count, encoder.bit_rate = Fraction(1, ivf.RATE), 1, 0
    encoder.options = {
        "crf": str(min(63, round(20 + (100 - settings.quality) * 0.9))),
        "g": str(ivf.GROUP),
        "keyint_min": str(ivf.GROUP),
        "auto-alt-ref": "0",
        "lag-in-frames": "0",
        "cpu-used": "5",
    }
    spool.write(ivf.header(*size))
    lengths = []
    for number, image in enumerate(images):
        frame = av.VideoFrame.from_image(image).reformat(format="yuv420p")
        frame.pts = number
        (packet,) = encoder.encode(frame)
        assert packet.is_keyframe or number % ivf.GROUP
        lengths.append(spool.write(ivf.record(bytes(packet), number)))
    return lengths


def _write_sound(
    path: str, times: list[float], settings: VideoSettings, spool: IO[bytes]
) -> tuple[int, int]:
    """A WAV file that starts with the first frame. Gives its rate and channels, or zeros."""
    with video_reading.opened(path) as container:
        if not container.streams.audio:
            return 0, 0
        pieces = video_reading.sound(container, times[0], times[-1], settings.sample_rate)
        if (first := next(pieces, None)) is None:
            return 0, 0
        rate, channels = first[0], first[1].shape[1]
        with wave.open(spool, "wb") as file:
            file.setparams((channels, 2, rate, 0, "NONE", ""))
            for _, samples in itertools.chain([first], pieces):
                file.writeframesraw(samples.tobytes())
    return rate, channels
