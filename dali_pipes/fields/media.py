"""A video and its sound. The converters' video writer stores them."""

from typing import Any

import numpy as np

from dali_pipes.fields.base import Batch, Canvas, Kind


class Video(Kind):
    """The frames, which the DALI graph decodes and transforms. They are never a target."""


class Audio(Kind):
    """16-bit sound. A clip gets it from the start of its first frame to the end of its last."""

    is_metadata = True

    def read(self, batch: Batch) -> Any:
        assert batch.frames is not None
        source, sounds = batch.source, []
        columns = (f"{self.name}.channels", f"{self.name}.place", "sample_rate")
        rows = zip(*(source.read_column(name, batch.rows) for name in columns), strict=True)
        for row, frames, (channels, place, rate) in zip(
            batch.rows, batch.frames, rows, strict=True
        ):
            (shard, offset, length), channels = place, max(channels, 1)
            times = source.read_row("video.times", row)[[frames[0], frames[-1] + 1]]
            start, stop = np.minimum(np.rint(times * rate).astype(np.int64) * channels * 2, length)
            (data,) = source.read_bytes(np.array([[shard, offset + start, stop - start]]))
            planes = data.view("<i2").reshape(-1, channels).T
            sounds.append(batch.tensor(np.ascontiguousarray(planes, np.float32) / 32768))
        return sounds

    def draw(self, value: Any, canvas: Canvas) -> None:
        canvas.caption(f"{value.shape[1]:,} samples of sound")
