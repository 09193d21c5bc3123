"""Which frames of which video make up each sample of a video store."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dali_pipes.aliases import JsonObject
from dali_pipes.errors import OptionError, positive_number, whole_number
from dali_pipes.sampling.parts import Parts
from dali_pipes.sampling.rng import BatchRng
from dali_pipes.store import DataSource
from dali_pipes.store.videos import durations

#: Containers round times to this many seconds.
_ROUNDING = 1e-3
#: As `clips_per_video`: as many as it takes to reach the last frame.
ALL = "all"
_CONFLICTS = [
    ("step_between_clips", "clips_per_video"),
    ("segments", "frames_per_clip"),
    ("segments", "frame_stride"),
    ("segments", "step_between_clips"),
]


class ClipOptions(NamedTuple):
    """The arguments of `Loader` that choose frames. None stands for one that was not given."""

    frames_per_clip: int | None = None
    frame_stride: int | None = None
    step_between_clips: int | None = None
    clips_per_video: int | str | None = None
    segments: int | None = None
    frame_rate: float | None = None

    @property
    def given(self) -> list[str]:
        """The names of those that are set."""
        return [name for name, value in self._asdict().items() if value is not None]

    def checked(self) -> "ClipOptions":
        """The same as Python's own numbers, unless one is wrong or two conflict."""
        rate = positive_number("frame_rate", self.frame_rate)
        counts = {
            name: whole_number(name, getattr(self, name))
            for name in self.given
            if name != "frame_rate" and (name, getattr(self, name)) != ("clips_per_video", ALL)
        }
        if self.clips_per_video == ALL and self.segments is not None:
            raise OptionError("segments cover the whole video already; drop clips_per_video='all'.")
        for first, second in _CONFLICTS:
            if first in counts and second in counts:
                raise OptionError(f"{first} and {second} both place the clips' frames; drop one.")
        return self._replace(**counts, frame_rate=rate)


@dataclass(frozen=True)
class Clips(Parts):
    """`lengths` counts each video's frames, or with a `rate` its ticks."""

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
    #: Whether a last clip ends with the video, where the others leave frames over.
    covers_end: bool = False

    @classmethod
    def of(cls, source: DataSource, train: bool, options: ClipOptions) -> "Clips":
        if not source.images.is_video:
            first = min(options.given)
            raise OptionError(f"{first} is for videos, but {source.title} holds images.")
        options = options.checked()
        if options.frame_rate is None:
            lengths = source.read_lengths("video.place")
        else:
            ticks = np.ceil((durations(source) - _ROUNDING) * options.frame_rate)
            lengths = ticks.astype(np.int64).clip(1)
        frames = options.segments or options.frames_per_clip  # at most one is given
        per_video = options.clips_per_video
        return cls(
            source,
            lengths,
            frames=frames or 16,
            stride=options.frame_stride or 1,
            step=options.step_between_clips,
            per_video=None if isinstance(per_video, str) else per_video,
            random_start=train,
            segmented=options.segments is not None,
            rate=options.frame_rate,
            covers_end=per_video == ALL,
        )

    def state(self) -> JsonObject:
        settings: list[object] = [
            self.frames,
            self.stride,
            self.step,
            self.per_video,
            self.random_start,
        ]
        # Checkpoints that were saved without these settings must still match.
        if self.segmented:
            settings.append("segments")
        if self.rate:
            settings.append(self.rate)
        if self.covers_end:
            settings.append(ALL)
        return {"clips": settings}

    def cut(self, numbers: np.ndarray, random: BatchRng) -> tuple[np.ndarray, np.ndarray]:
        """Each clip's video, and its `B×T` frames. A short video repeats frames."""
        rows, nth_clip = self.locate(numbers)
        choose = self._segments if self.segmented else self._window
        ticks = choose(rows, nth_clip, random)
        ticks = np.minimum(ticks, self.lengths[rows, None] - 1)
        if self.rate is None:
            return rows, ticks
        ends = (self.source.read_row("video.times", row)[1:-1] for row in rows)
        times = ticks / self.rate + _ROUNDING
        return rows, np.array(
            [
                end.searchsorted(clip_times, "right")
                for end, clip_times in zip(ends, times, strict=True)
            ]
        )

    def _segments(self, rows: np.ndarray, nth_clip: np.ndarray, random: BatchRng) -> np.ndarray:
        if self.random_start:
            within = random.stream("segments").uniform(shape=(self.frames,))
        else:
            within = (nth_clip[:, None] + 0.5) / (self.per_video or 1)
        segments = np.arange(self.frames) + within
        return np.asarray(segments * self.lengths[rows, None] // self.frames, np.int64)

    def _window(self, rows: np.ndarray, nth_clip: np.ndarray, random: BatchRng) -> np.ndarray:
        room = self._room[rows]
        if self.random_start:
            starts = random.stream("clip").integers(0, room + 1)
        elif self.per_video is None:
            starts = np.minimum(nth_clip * (self.step or self._span), room)
        elif self.per_video == 1:
            starts = room // 2
        else:
            starts = np.rint(nth_clip * room / (self.per_video - 1)).astype(np.int64)
        return np.asarray(starts[:, None] + np.arange(self.frames) * self.stride)

    @property
    def _span(self) -> int:
        return (self.frames - 1) * self.stride + 1

    @cached_property
    def _room(self) -> np.ndarray:
        """The latest start in each video."""
        return np.asarray(np.maximum(self.lengths - self._span, 0))

    def _counts(self) -> np.ndarray:
        if self.covers_end:
            return np.asarray(np.ceil(self._room / (self.step or self._span)), np.int64) + 1
        if self.random_start or self.per_video or self.segmented:
            return np.full(len(self.lengths), self.per_video or 1)
        return self._room // (self.step or self._span) + 1
