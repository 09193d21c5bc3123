"""Writing a store of videos."""

import logging
import os
import shutil
from collections.abc import Generator
from functools import partial
from typing import cast

import numpy as np
from rich.filesize import decimal

from dali_pipes.converters.source import Sample, Span, StoredVideo, VideoSettings
from dali_pipes.converters.writing.depot import Spool
from dali_pipes.converters.writing.video_encoding import prepare
from dali_pipes.converters.writing.writer import Writer
from dali_pipes.errors import OptionError
from dali_pipes.store.manifest import Storage

#: How many videos the estimate of the store's size rests on.
_FORECAST_AFTER = 8
_WAV_HEADER = 44


class VideoWriter(Writer):
    _read = _written = 0

    def _run(self) -> Generator[int, None, None]:
        if self.job.settings.encoding != "auto":
            raise OptionError("encoding= is for images; choose a video's form with codec=.")
        video = self.contents.video
        assert video
        video = video._replace(quality=self.job.settings.quality or video.quality)
        work = partial(_prepare, video, self.job.settings.short_side)
        yield from self._each(self.contents.samples, work, self._add_video)

    def _settle(self) -> Storage:
        return "vp9" if self.contents.video and self.contents.video.codec == "vp9" else "frames"

    def _add_video(self, sample: Sample, video: StoredVideo) -> None:
        lengths = np.array(video.lengths)
        starts = video.pictures.length - np.cumsum(lengths[::-1])[::-1]
        members = {"ivf": video.pictures}
        if self._settle() == "frames":
            offsets = (video.pictures.offset + starts).tolist()
            spans = map(partial(Span, video.pictures.path), offsets, video.lengths)
            members = {f"{number:06d}.jpg": span for number, span in enumerate(spans)}
        fixed = {"label": np.asarray(sample.targets["label"], np.int64)}
        if "audio" in self.contents.fields:
            fixed["sample_rate"] = np.asarray(video.sample_rate, np.int64)
            fixed["audio.channels"] = np.asarray(video.channels, np.int64)
        sound = {"wav": video.sound} if video.sound else {}
        places = self._add_row(sample.name, video.size, video.original, members | sound, fixed)
        self.shards.release(video.pictures)

        frames = np.array([places[name] for name in members], np.int64)
        if "ivf" in members:
            frames = np.column_stack(
                [np.full_like(starts, frames[0, 0]), frames[0, 1] + starts, lengths]
            )
        self.columns.extend_ragged("video.place", frames, [len(frames)])
        self.columns.extend_ragged("video.times", video.times, [len(video.times)])
        if "audio" in self.contents.fields:
            samples = (
                np.add(places["wav"], (0, _WAV_HEADER, -_WAV_HEADER)) if sound else np.zeros(3)
            )
            self.columns.extend("audio.place", samples[None].astype(np.int64))
        self.counts["frames_in_all"] += len(frames)
        self._forecast(sample, sum(length + 768 for _, _, length in places.values()))

    def _forecast(self, sample: Sample, written: int) -> None:
        if self.length > _FORECAST_AFTER:
            return
        self._read += os.path.getsize(sample.image.path)
        self._written += written
        if self.length == min(_FORECAST_AFTER, (self.contents.length or 0) // 2 or 1):
            total = sum(os.path.getsize(other.image.path) for other in self.contents.samples)
            growth = self._written / self._read
            logging.getLogger("dali_pipes").info(
                "Expected size: about %s, %.1f times the source; %s is free. short_side, "
                "frame_rate, quality, audio=False and codec='vp9' make it smaller.",
                decimal(round(total * growth)),
                growth,
                decimal(shutil.disk_usage(self.folder).free),
            )


def _prepare(
    settings: VideoSettings, short_side: int | None, sample: Sample, spool: Spool
) -> StoredVideo:
    video = prepare(sample.image.path, settings, short_side, spool.folder)
    pictures, sound = (own and spool.keep(own) for own in (video.pictures, video.sound))
    return video._replace(pictures=cast(Span, pictures), sound=cast(Span | None, sound))
