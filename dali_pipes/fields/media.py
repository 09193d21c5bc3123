"""A video and its sound. The converters' video writer stores them."""

from typing import Any

import numpy as np

from dali_pipes.fields.base import Batch, Canvas, ColumnReader, Kind


class Video(Kind):
    """The frames, which the DALI graph decodes and transforms. They are never a target."""


class Audio(Kind):
    """16-bit sound. A clip gets it from the start of its first frame to the end of its last."""

    is_metadata = True

    def places(
        self, source: ColumnReader, rows: np.ndarray, frames: np.ndarray | None
    ) -> np.ndarray:
        assert frames is not None
        columns = (f"{self.name}.channels", f"{self.name}.place", "sample_rate")
        channels, places, rates = (source.read_column(name, rows) for name in columns)
        times = [
            source.read_row("video.times", row)[[own[0], own[-1] + 1]]
            for row, own in zip(rows, frames, strict=True)
        ]
        samples = np.rint(np.array(times) * rates[:, None]).astype(np.int64)
        starts, stops = np.minimum(samples * channels[:, None] * 2, places[:, 2:]).T
        return np.column_stack([places[:, 0], places[:, 1] + starts, stops - starts])

    def read(self, batch: Batch) -> Any:
        source = batch.source
        files = source.read_bytes(self.places(source, batch.rows, batch.frames))
        channels = source.read_column(f"{self.name}.channels", batch.rows).clip(1)
        planes = (
            data.view("<i2").reshape(-1, n).T for data, n in zip(files, channels, strict=True)
        )
        return [batch.tensor(np.ascontiguousarray(own, np.float32) / 32768) for own in planes]

    def draw(self, value: Any, canvas: Canvas) -> None:
        canvas.caption(f"{value.shape[1]:,} samples of sound")
