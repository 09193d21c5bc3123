"""Decoding a stretch of sound from its packets with PyAV."""

from contextlib import suppress
from typing import Any

import numpy as np

from dali_pipes.video import ivf
from dali_pipes.video.tracks import Track, packet_of


def decode(track: Track, records: Any, channels: int, start: int, stop: int) -> np.ndarray:
    """`channels×samples` float32. Where no packet has sound, there is silence."""
    import av

    sound = np.zeros((channels, stop - start), np.float32)
    decoder = track.opened() if len(records) else None
    for at, data in ivf.records(records):
        assert decoder
        with suppress(av.FFmpegError):  # the first packets may depend on earlier ones
            for frame in decoder.decode(packet_of(data, at)):
                first, last = max(at, start), min(at + frame.samples, stop)
                if first < last and frame.layout.nb_channels == channels:
                    sound[:, first - start : last - start] = _planes(frame)[
                        :, first - at : last - at
                    ]
                at += frame.samples
    return sound.clip(-1, 1)


def _planes(frame: Any) -> np.ndarray:
    values = frame.to_ndarray()
    values = values if frame.format.is_planar else values.reshape(frame.samples, -1).T
    if values.dtype.kind == "f":
        return np.asarray(values)
    return np.asarray(values / 2 ** (8 * values.itemsize - 1) - (values.dtype.kind == "u"))
