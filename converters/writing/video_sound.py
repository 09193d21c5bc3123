"""A video's sound from its first frame on, as 16-bit PCM or as its own packets."""

import itertools
import wave
from collections.abc import Iterator
from typing import IO, NamedTuple

import av
import numpy as np
from av.container import InputContainer

from dali_pipes.errors import SourceError
from dali_pipes.video import ivf
from dali_pipes.video.tracks import Track, packet_of

#: Smaller jumps in the time stamps are rounding, not gaps.
_GAP = 0.03
#: The seconds before the first frame from which packets are kept, as later ones depend on them.
_LEAD = 0.3
_PACKETS_AN_ENTRY = 8


class Sound(NamedTuple):
    """The defaults are those of a silent video. See `fields.CodedAudio` for the last two."""

    rate: int = 0
    channels: int = 0
    track: Track = Track("")
    entries: np.ndarray = np.zeros((1, 2), np.int64)


def write_wav(
    container: InputContainer,
    start: float,
    end: float,
    rate: int | None,
    spool: IO[bytes],
    remarks: set[str],
) -> Sound:
    pieces = _samples(container, start, end, rate, remarks)
    first = next(pieces, None)
    if first is None:
        return Sound()
    rate, channels = first[0], first[1].shape[1]
    with wave.open(spool, "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        for _, samples in itertools.chain([first], pieces):
            file.writeframesraw(samples.tobytes())
    return Sound(rate, channels)


def write_packets(
    container: InputContainer, start: float, end: float, spool: IO[bytes], remarks: set[str]
) -> Sound:
    """Each packet is decoded as a loader will decode it, and numbered with its first sample."""
    stream = container.streams.audio[0]
    track, form, entries = _track_of(stream), None, []
    position = offset = count = 0
    for packet, frames in _decoded(stream, track, remarks):
        time = None if packet.pts is None else float(packet.pts * packet.time_base) - start
        rate = frames[0].rate if frames else stream.rate
        if time is not None and (form is None or abs(time * rate - position) > _GAP * rate):
            position = round(time * rate)
        if position >= (end - start) * rate:
            break
        if form is None and frames:
            form = rate, frames[0].layout.nb_channels
        samples = sum(frame.samples for frame in frames)
        if position + samples > -_LEAD * rate:
            if count % _PACKETS_AN_ENTRY == 0:
                entries.append((position, offset))
            offset, count = offset + spool.write(ivf.record(bytes(packet), position)), count + 1
        position += samples
    if form is None or not count:
        return Sound()
    index = np.array([*entries, (max(min(position, round((end - start) * form[0])), 0), offset)])
    index[:, 0] = np.minimum.accumulate(index[::-1, 0])[::-1]  # time stamps may jump back
    return Sound(*form, track, index)


def _track_of(stream: av.AudioStream) -> Track:
    codec = stream.codec_context
    options = {"ar": codec.rate, "ch_layout": f"{codec.channels}C", "b": codec.bit_rate or 0}
    if codec.name.startswith(("wma", "adpcm")):  # whose block size PyAV does not tell
        raise SourceError(
            f"its {codec.name} sound cannot be kept as it is; pass sample_rate= to store sound as "
            "PCM, or audio=False"
        )
    # Without it, a decoder cuts its delay off whichever packet it gets first.
    options["flags2"] = "+skip_manual"
    return Track(codec.name, codec.extradata or b"", {k: str(v) for k, v in options.items()})


def _decoded(
    stream: av.AudioStream, track: Track | None, remarks: set[str]
) -> Iterator[tuple[av.Packet, list[av.AudioFrame]]]:
    """Each sound packet with its frames, from the `track`'s decoder or else the stream's own.

    One that is damaged, or has another format than the first, leaves a gap.
    """
    decoder = track.opened() if track else None
    first_format = None
    for packet in stream.container.demux(stream):
        try:
            if decoder and not packet.size:
                continue
            frames = decoder.decode(packet_of(packet, 0)) if decoder else packet.decode()
        except av.FFmpegError:
            remarks.add("damaged sound")
            continue
        formats = [(frame.rate, frame.layout.name, frame.format.name) for frame in frames]
        if first_format is None and formats:
            first_format = formats[0]
        if all(frame_format == first_format for frame_format in formats):
            yield packet, frames
        else:
            remarks.add("damaged sound")


def _samples(
    container: InputContainer, start: float, end: float, rate: int | None, remarks: set[str]
) -> Iterator[tuple[int, np.ndarray]]:
    """The sample rate and `samples×channels` int16 pieces that run from `start` to `end`."""
    written = 0
    decoded = _decoded(container.streams.audio[0], None, remarks)
    for piece in _resampled((frame for _, frames in decoded for frame in frames), rate):
        samples: np.ndarray = piece.to_ndarray().reshape(piece.samples, -1)
        room = round((end - start) * piece.rate) - written
        late = 0 if piece.time is None else round((piece.time - start) * piece.rate) - written
        if (
            not written or abs(late) > _GAP * piece.rate
        ):  # cut an overlap, and fill a gap with silence
            overlap, gap = max(-late, 0), min(max(late, 0), room)
            samples = np.pad(samples[overlap:], [(gap, 0), (0, 0)])
        yield piece.rate, samples[:room]
        written += len(samples[:room])
        if len(samples) >= room:
            return


def _resampled(frames: Iterator[av.AudioFrame], rate: int | None) -> Iterator[av.AudioFrame]:
    """As 16-bit samples, at this rate or else at their own."""
    resampler = None
    for frame in frames:
        if resampler is None:
            resampler = av.AudioResampler("s16", frame.layout, rate or frame.rate)
        yield from resampler.resample(frame)
    if resampler:
        yield from resampler.resample(None)
