"""A sample's pixels and a video's sound. The converters' image and video writers store them."""

from typing import Any

import numpy as np

from dali_pipes.fields.base import Batch, Canvas, Kind


class Pixels(Kind):
    """The image or the video, which the DALI graph decodes and transforms."""

    is_target = False


class Audio(Kind):
    """16-bit sound. A clip gets it from the start of its first frame to the end of its last."""

    mixes, companions = False, ("sample_rate",)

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
