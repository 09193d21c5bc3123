"""Which frames of which video make up each sample of a video store."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from dali_pipes.errors import OptionError, positive_number, whole_number
from dali_pipes.sampling.parts import Parts
from dali_pipes.sampling.rng import BatchRng
from dali_pipes.store import DataSource
from dali_pipes.store.videos import durations

#: Containers round times to this many seconds.
_ROUNDING = 1e-3
_RIVALS = [
    ("step_between_clips", "clips_per_video"),
    *(("segments", other) for other in ("frames_per_clip", "frame_stride", "step_between_clips")),
]


@dataclass(frozen=True)
class Clips(Parts):
    """`lengths` counts each video's frames, or with a `rate` its ticks."""

    #: The arguments of `Loader` that choose frames.
    OPTIONS: ClassVar = (
        *("frames_per_clip", "frame_stride", "step_between_clips", "clips_per_video"),
        *("segments", "frame_rate"),
    )

    source: DataSource
    lengths: np.ndarray
    frames: int
    stride: int
    step: int | None
    per_video: int | None
    random_start: bool
    #: Whether each frame comes from its own part of the video.
    segmented: bool
    rate: float | None

    @classmethod
    def of(cls, source: DataSource, train: bool, **options: Any) -> "Clips":
        """`options` are the loader's."""
        given = {name: value for name, value in options.items() if value is not None}
        if not source.images.is_video:
            raise OptionError(f"{min(given)} is for videos, but {source.title} holds images.")
        rate = positive_number("frame_rate", given.pop("frame_rate", None))
        given = {name: whole_number(name, value) for name, value in given.items()}
        for one, other in _RIVALS:
            if one in given and other in given:
                raise OptionError(f"{one} and {other} both place the clips' frames; drop one.")
        if rate is None:
            lengths = source.read_lengths("video.place")
        else:
            lengths = np.ceil((durations(source) - _ROUNDING) * rate).astype(np.int64).clip(1)
        return cls(
            source,
            lengths,
            given.get("segments") or given.get("frames_per_clip", 16),
            given.get("frame_stride", 1),
            given.get("step_between_clips"),
            given.get("clips_per_video"),
            train,
            "segments" in given,
            rate,
        )

    def state(self) -> dict[str, Any]:
        listed: list[Any] = [self.frames, self.stride, self.step, self.per_video, self.random_start]
        more = ["segments"] * self.segmented + [self.rate] * bool(self.rate)
        return {"clips": listed + more}

    def cut(self, numbers: np.ndarray, random: BatchRng) -> tuple[np.ndarray, np.ndarray]:
        """Each clip's video, and its `B×T` frames. A short video repeats frames."""
        rows, place = self.locate(numbers)
        ticks = (self._segments if self.segmented else self._window)(rows, place, random)
        ticks = np.minimum(ticks, self.lengths[rows, None] - 1)
        if self.rate is None:
            return rows, ticks
        ends = (self.source.read_row("video.times", row)[1:-1] for row in rows)
        times = ticks / self.rate + _ROUNDING
        return rows, np.array(
            [end.searchsorted(own, "right") for end, own in zip(ends, times, strict=True)]
        )

    def _segments(self, rows: np.ndarray, place: np.ndarray, random: BatchRng) -> np.ndarray:
        if self.random_start:
            within = random.stream("segments").uniform(shape=(self.frames,))
        else:
            within = (place[:, None] + 0.5) / (self.per_video or 1)
        parts = np.arange(self.frames) + within
        return np.asarray(parts * self.lengths[rows, None] // self.frames, np.int64)

    def _window(self, rows: np.ndarray, place: np.ndarray, random: BatchRng) -> np.ndarray:
        room = self._room[rows]
        if self.random_start:
            starts = random.stream("clip").integers(0, room + 1)
        elif self.per_video is None:
            starts = place * (self.step or self._span)
        elif self.per_video == 1:
            starts = room // 2
        else:
            starts = np.rint(place * room / (self.per_video - 1)).astype(np.int64)
        return np.asarray(starts[:, None] + np.arange(self.frames) * self.stride)

    @property
    def _span(self) -> int:
        return (self.frames - 1) * self.stride + 1

    @cached_property
    def _room(self) -> np.ndarray:
        """The latest start in each video."""
        return np.asarray(np.maximum(self.lengths - self._span, 0))

    def _counts(self) -> np.ndarray:
        if self.random_start or self.per_video or self.segmented:
            return np.full(len(self.lengths), self.per_video or 1)
        return self._room // (self.step or self._span) + 1
