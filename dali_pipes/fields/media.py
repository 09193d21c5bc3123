"""A video, its sound, and values for each of its frames."""

import numpy as np
from numpy.typing import ArrayLike

from dali_pipes.aliases import Tensor
from dali_pipes.errors import SourceError
from dali_pipes.fields.base import Batch, Canvas, ColumnReader, EncodedSample, Kind, as_array
from dali_pipes.video import sound
from dali_pipes.video.tracks import Track


class Video(Kind):
    """The frames, which the DALI graph decodes and transforms. They are never a target."""

    given_as = None


class Frames(Kind):
    """An array with a row for each frame. A clip gets the rows of its own frames, as `B×T×...`."""

    version = 3

    def write(self, value: ArrayLike, sample: EncodedSample) -> None:
        if sample.frame_count is None:
            raise SourceError(f"its {self.name} is of the kind frames, which only videos have")
        values = np.asarray(value, self.field.dtype)
        if len(values) != sample.frame_count:
            raise SourceError(
                f"its {self.name} has {len(values):,} rows, but {sample.frame_count:,} frames are "
                "stored; it needs one for each, after any cut and any frame_rate"
            )
        sample.ragged[self.stem] = values

    def read(self, batch: Batch) -> Tensor:
        assert batch.frames is not None
        clips = zip(batch.rows, batch.frames, strict=True)
        rows = [batch.source.read_row(self.stem, row)[frames] for row, frames in clips]
        return batch.tensor(np.stack(rows))

    def draw(self, value: Tensor, canvas: Canvas) -> None:
        canvas.caption(f"{self.name} {np.array2string(as_array(value), precision=2, threshold=8)}")


class Audio(Kind):
    """16-bit sound. A clip gets it from the start of its first frame to the end of its last."""

    is_metadata = True
    given_as = None

    def places(
        self, source: ColumnReader, rows: np.ndarray, frames: np.ndarray | None
    ) -> np.ndarray:
        channels, places = (
            self._column(source, "channels", rows),
            self._column(source, "place", rows),
        )
        samples = self._samples(source, rows, frames)
        starts, stops = np.minimum(samples * channels[:, None] * 2, places[:, 2:]).T
        return np.column_stack([places[:, 0], places[:, 1] + starts, stops - starts])

    def read(self, batch: Batch) -> list[Tensor]:
        source = batch.source
        files = source.read_bytes(self.places(source, batch.rows, batch.frames))
        channels = self._column(source, "channels", batch.rows).clip(1)
        sounds = []
        for data, channel_count in zip(files, channels, strict=True):
            planes = data.view("<i2").reshape(-1, channel_count).T
            sounds.append(batch.tensor(np.ascontiguousarray(planes, np.float32) / 32768))
        return sounds

    def draw(self, value: Tensor, canvas: Canvas) -> None:
        canvas.caption(f"{value.shape[1]:,} samples of sound")

    def _column(self, source: ColumnReader, name: str, rows: np.ndarray) -> np.ndarray:
        return source.read_column(f"{self.name}.{name}", rows)

    def _samples(
        self, source: ColumnReader, rows: np.ndarray, frames: np.ndarray | None
    ) -> np.ndarray:
        """Each clip's first sample, and the one after its last."""
        assert frames is not None
        times = [
            source.read_row("video.times", row)[[clip[0], clip[-1] + 1]]
            for row, clip in zip(rows, frames, strict=True)
        ]
        rates = source.read_column("sample_rate", rows)
        return np.asarray(np.rint(np.array(times) * rates[:, None]).astype(np.int64))


class CodedAudio(Audio):
    """The source's own packets. `index` has the first sample and the offset of every few."""

    version = 2

    def places(
        self, source: ColumnReader, rows: np.ndarray, frames: np.ndarray | None
    ) -> np.ndarray:
        places = self._column(source, "place", rows)
        for place, row, span in zip(places, rows, self._samples(source, rows, frames), strict=True):
            samples, offsets = source.read_row(f"{self.name}.index", row).T
            first, last = np.searchsorted(samples, span)
            # One more entry at the start, as a packet's sound depends on those before it.
            start, stop = offsets[max(first - 2, 0)], offsets[min(last, len(offsets) - 1)]
            place[1:] = place[1] + start, stop - start
        return places

    def read(self, batch: Batch) -> list[Tensor]:
        source, rows, sounds = batch.source, batch.rows, []
        files = source.read_bytes(self.places(source, rows, batch.frames))
        channels = self._column(source, "channels", rows).clip(1).tolist()
        spans = self._samples(source, rows, batch.frames)
        for row, records, count, span in zip(rows, files, channels, spans, strict=True):
            track = Track.of_row(source.read_row(f"{self.name}.track", row))
            start, stop = np.minimum(span, source.read_row(f"{self.name}.index", row)[-1, 0])
            sounds.append(batch.tensor(sound.decode(track, records, count, start, stop)))
        return sounds
