"""Which frames of which video make up each sample of a video store."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dali_pipes.errors import OptionError, whole_number
from dali_pipes.sampling.parts import Parts
from dali_pipes.sampling.rng import BatchRng


@dataclass(frozen=True)
class Clips(Parts):
    """`lengths` counts each video's frames."""

    lengths: np.ndarray
    frames: int
    stride: int
    step: int | None
    per_video: int | None
    random_start: bool

    @classmethod
    def of(cls, lengths: np.ndarray, train: bool, **options: Any) -> "Clips":
        given = {name: whole_number(name, v) for name, v in options.items() if v is not None}
        if {"step_between_clips", "clips_per_video"} <= given.keys():
            raise OptionError(
                "step_between_clips and clips_per_video both place the clips; drop one."
            )
        shape = given.get("frames_per_clip", 16), given.get("frame_stride", 1)
        return cls(
            lengths, *shape, given.get("step_between_clips"), given.get("clips_per_video"), train
        )

    def state(self) -> dict[str, Any]:
        return {"clips": [self.frames, self.stride, self.step, self.per_video, self.random_start]}

    def cut(self, numbers: np.ndarray, random: BatchRng) -> tuple[np.ndarray, np.ndarray]:
        """Each clip's video, and its `B×T` frames. A short video repeats its last frame."""
        rows, place = self.locate(numbers)
        room = self._room[rows]
        if self.random_start:
            starts = random.stream("clip").integers(0, room + 1)
        elif self.per_video is None:
            starts = place * (self.step or self._span)
        elif self.per_video == 1:
            starts = room // 2
        else:
            starts = np.rint(place * room / (self.per_video - 1)).astype(np.int64)
        frames = starts[:, None] + np.arange(self.frames) * self.stride
        return rows, np.minimum(frames, self.lengths[rows, None] - 1)

    @property
    def _span(self) -> int:
        return (self.frames - 1) * self.stride + 1

    @cached_property
    def _room(self) -> np.ndarray:
        """The latest start in each video."""
        return np.asarray(np.maximum(self.lengths - self._span, 0))

    def _counts(self) -> np.ndarray:
        if self.random_start or self.per_video:
            return np.full(len(self.lengths), self.per_video or 1)
        return self._room // (self.step or self._span) + 1
