"""Reading the clips of a video store."""

import numpy as np

from dali_pipes.store.source import DataSource
from dali_pipes.video import ivf
from dali_pipes.video.clips import CodedClip, Run, runs_of
from dali_pipes.video.tracks import Display, Track


def clip_places(source: DataSource, row: int, frames: np.ndarray) -> np.ndarray:
    """Where each of a clip's JPEG frames lies, or each run of the packets that it needs."""
    if source.images.storage == "frames":
        return np.asarray(source.read_row("video.place", row)[frames])
    return _runs(source, row, frames)[0]


def coded_clip(source: DataSource, row: int, frames: np.ndarray) -> CodedClip:
    places, members = _runs(source, row, frames)
    if source.images.storage == "vp9":
        height, width = source.read_sizes(np.array([row]))[0].tolist()
        track = Track("vp9", display=Display(width, height))
    else:
        track = Track.of_row(source.read_row("video.track", row))
    runs = list(map(Run, source.read_bytes(places), members))
    return CodedClip(f"{source.filename(row)} in {source.title}", track, runs, frames.tolist())


def durations(source: DataSource) -> np.ndarray:
    """Each video's length in seconds."""
    return np.array([source.read_row("video.times", row)[-1] for row in range(len(source))])


def _runs(source: DataSource, row: int, frames: np.ndarray) -> tuple[np.ndarray, list[list[int]]]:
    """For VP9 it is one run, from the key frame before the first frame."""
    stored, frames = source.read_row("video.place", row), np.unique(frames)
    places = stored[frames]
    if source.images.storage == "vp9":
        start = stored[frames[0] // ivf.GROUP * ivf.GROUP, 1]
        places[:, 2], places[:, 1] = places[:, 1:].sum(1) - start, start
    return runs_of(places, frames)
