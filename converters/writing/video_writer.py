"""Writing a store of videos."""

import logging
import os
import shutil
import tempfile
from collections.abc import Generator, Mapping
from functools import partial
from typing import IO, NamedTuple, cast

import numpy as np
from rich.filesize import decimal

from dali_pipes.converters.source import Sample, Span, VideoInput, VideoSettings
from dali_pipes.converters.writing import video_encoding, video_packets, video_reading, video_sound
from dali_pipes.converters.writing.images import Settings
from dali_pipes.converters.writing.shared_destination import Spool
from dali_pipes.converters.writing.video_encoding import Pictures
from dali_pipes.converters.writing.video_sound import Sound
from dali_pipes.converters.writing.writer import Writer
from dali_pipes.errors import OptionError
from dali_pipes.fields import EncodedSample, Field, kind_of
from dali_pipes.store import forms

#: How many videos the estimate of the store's size rests on.
_FORECAST_AFTER = 8
_WAV_HEADER = 44
#: The form in which each `codec` stores a video.
_FORMS: dict[str, forms.VideoForm] = {
    "jpeg": forms.JpegFrames(),
    "vp9": forms.Vp9Video(),
    "h264": forms.PacketVideo(),
    "source": forms.PacketVideo(),
}


class _Prepared(NamedTuple):
    """A video in a scratch file. The places of `pictures` count from the start of `video`."""

    video: Span
    pictures: Pictures
    audio: Span | None
    sound: Sound
    targets: EncodedSample


class VideoWriter(Writer):
    _read = _written = 0

    def _run(self) -> Generator[int, None, None]:
        video, given = self.contents.video, self.job.settings
        assert video
        if given.in_place:
            raise OptionError("copy=False is for images; codec='source' keeps a video's size.")
        if given.encoding != "auto":
            raise OptionError("encoding= is for images; choose a video's form with codec=.")
        if video.codec == "source" and (given.short_side or given.quality):
            raise OptionError(
                "codec='source' encodes nothing, so it takes no short_side or quality; "
                "codec='h264' does."
            )
        work = partial(_prepare, self.contents.fields, video, given)
        yield from self._each(self.contents.samples, work, self._add_video)

    def _settle(self) -> forms.VideoForm:
        assert self.contents.video
        return _FORMS[self.contents.video.codec]

    def _add_video(self, sample: Sample, prepared: _Prepared) -> None:
        video, pictures, audio, sound, targets = prepared
        form, field = self._settle(), self.contents.fields.get("audio")
        if form.is_coded_video:
            members = {form.extension: video}
        else:
            members = {
                f"{number:06d}.{form.extension}": Span(video.path, video.offset + offset, length)
                for number, (offset, length) in enumerate(pictures.places.tolist())
            }
        is_wav = field is not None and field.kind == "audio"
        heard = {"wav" if is_wav else "audio": audio} if audio else {}
        places = self._add_row(
            sample, pictures.size, pictures.original, members | heard, targets.fixed
        )
        self.shards.release(video)

        frames = np.array([places[name] for name in members], np.int64)
        if form.is_coded_video:  # from the one file's place to those of the frames within it
            shard, start, _ = frames[0]
            offsets, lengths = pictures.places.T
            frames = np.column_stack([np.full_like(offsets, shard), start + offsets, lengths])
        fixed, ragged = {}, {"video.place": frames, **targets.ragged}
        ragged["video.times"] = np.subtract(pictures.times, pictures.times[0])
        if pictures.track:
            ragged["video.track"] = pictures.track.as_row()
        if field is not None and field.kind in ("audio", "coded_audio"):
            place = np.array(places[min(heard)] if heard else (0, 0, 0), np.int64)
            header = _WAV_HEADER if heard and is_wav else 0
            fixed["audio.place"] = np.add(place, (0, header, -header))
            fixed["audio.channels"] = np.asarray(sound.channels, np.int64)
            if not is_wav:
                ragged |= {"audio.track": sound.track.as_row(), "audio.index": sound.entries}
        self.columns.add_row(fixed, ragged)
        self.counts["frames_in_all"] += len(frames)
        self.remarks.add(sample.name, targets.remarks)
        self._forecast(sample.image, sum(length + 768 for _, _, length in places.values()))

    def _forecast(self, video: VideoInput, written: int) -> None:
        if self.length > _FORECAST_AFTER:
            return
        self._read += _size(video)
        self._written += written
        half_of_all = max((self.contents.length or 0) // 2, 1)
        if self.length == min(_FORECAST_AFTER, half_of_all):
            inputs = [other.image for other in self.contents.samples]
            sizes = {other.path: _size(other) for other in inputs}
            total = sum(sizes[other.path] for other in inputs)
            expected = total * self._written / self._read
            logging.getLogger("dali_pipes").info(
                "Expected size: about %s, %.1f times the source; %s is free. codec='source' keeps "
                "the source's size, and codec='h264' with short_side is smallest.",
                decimal(round(expected)),
                expected / sum(sizes.values()),
                decimal(shutil.disk_usage(self.folder).free),
            )


def _size(video: VideoInput) -> int:
    return sum(map(os.path.getsize, filter(os.path.exists, video.files)))


def _prepare(
    fields: Mapping[str, Field], how: VideoSettings, given: Settings, sample: Sample, spool: Spool
) -> _Prepared:
    source, remarks = video_reading.in_seconds(sample.image), set[str]()
    with tempfile.NamedTemporaryFile(dir=spool.folder, delete=False) as file:
        try:
            if how.codec == "source":
                pictures = video_packets.keep(source, file, remarks)
            else:
                pictures = video_encoding.encode(source, how, given, file, remarks)
            end, sound, values = file.tell(), Sound(), dict(sample.targets)
            if how.audio:
                sound = _write_sound(source, pictures, how, fields["audio"], file, remarks)
                values["sample_rate"] = sound.rate
            targets = EncodedSample(pictures.original, pictures.size)
            targets.frame_count = len(pictures.places)
            for name, value in values.items():
                kind_of(name, fields[name]).write(value, targets)
        except BaseException:
            os.unlink(file.name)
            raise
        audio = Span(file.name, end, file.tell() - end) if sound.channels else None
    targets.remarks += sorted(remarks)
    start = 0 if how.codec == "vp9" else int(pictures.places[0, 0])
    video = Span(file.name, start, int(pictures.places.sum(1).max()) - start)
    return _Prepared(
        cast(Span, spool.keep(video)),
        pictures._replace(places=pictures.places - (start, 0)),
        cast(Span, spool.keep(audio)) if audio else None,
        sound,
        targets,
    )


def _write_sound(
    source: VideoInput,
    pictures: Pictures,
    how: VideoSettings,
    field: Field,
    file: IO[bytes],
    remarks: set[str],
) -> Sound:
    if source.frames:
        return Sound()
    start, end = pictures.times[0], pictures.times[-1]
    with video_reading.opened(source.path) as container:
        if not container.streams.audio:
            return Sound()
        if container.streams.audio[0].codec_context is None:  # FFmpeg has no decoder for it
            remarks.add("damaged sound")
            return Sound()
        video_reading.seek(container, start)
        if field.kind == "coded_audio":
            return video_sound.write_packets(container, start, end, file, remarks)
        return video_sound.write_wav(container, start, end, how.sample_rate, file, remarks)
