"""Reading the clips of a video store."""

import numpy as np

from dali_pipes.store.forms import CodedVideo, VideoForm
from dali_pipes.store.source import DataSource
from dali_pipes.video.clips import CodedClip, Run


def clip_places(source: DataSource, row: int, frames: np.ndarray) -> np.ndarray:
    """Where each of a clip's JPEG frames lies, or each run of the packets that it needs."""
    form = source.images.form
    assert isinstance(form, VideoForm)
    return form.clip_places(source, row, frames)


def coded_clip(source: DataSource, row: int, frames: np.ndarray) -> CodedClip:
    """The packets from which a video decoder can make these frames."""
    form = source.images.form
    assert isinstance(form, CodedVideo)
    places, frames_by_run = form.runs(source, row, frames)
    runs = list(map(Run, source.read_bytes(places), frames_by_run))
    name = f"{source.filename(row)} in {source.title}"
    return CodedClip(name, form.track(source, row), runs, frames.tolist())


def durations(source: DataSource) -> np.ndarray:
    """Each video's length in seconds."""
    return np.array([source.read_row("video.times", row)[-1] for row in range(len(source))])
