"""Decoding a stretch of sound from its packets with PyAV."""

from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from dali_pipes.video import ivf
from dali_pipes.video.tracks import Track, packet_of

if TYPE_CHECKING:
    import av


def decode(track: Track, records: np.ndarray, channels: int, start: int, stop: int) -> np.ndarray:
    """`channels×samples` float32. Where no packet has sound, there is silence."""
    import av

    sound = np.zeros((channels, stop - start), np.float32)
    decoder = track.opened() if len(records) else None
    for position, data in ivf.records(records):
        assert decoder
        with suppress(av.FFmpegError):  # the first packets may depend on earlier ones
            for frame in decoder.decode(packet_of(data, position)):
                first, last = max(position, start), min(position + frame.samples, stop)
                if first < last and frame.layout.nb_channels == channels:
                    wanted = _planes(frame)[:, first - position : last - position]
                    sound[:, first - start : last - start] = wanted
                position += frame.samples
    return sound.clip(-1, 1)


def _planes(frame: "av.AudioFrame") -> np.ndarray:
    values = frame.to_ndarray()
    values = values if frame.format.is_planar else values.reshape(frame.samples, -1).T
    if values.dtype.kind == "f":
        return np.asarray(values)
    scaled = values / 2 ** (8 * values.itemsize - 1)
    return np.asarray(scaled - 1 if values.dtype.kind == "u" else scaled)
