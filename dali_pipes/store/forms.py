"""The forms in which a store can hold its images or videos.

A manifest names the form as `storage`. Each form is one class, which says what other code must know
of it. `graph/decoding.py` has the decoder for each.
"""

from abc import ABC, abstractmethod
from typing import ClassVar, Literal

import numpy as np

from dali_pipes.fields import ColumnReader, Field, Size
from dali_pipes.fields.rasters import dense_values
from dali_pipes.video import ivf
from dali_pipes.video.clips import runs_of
from dali_pipes.video.tracks import Display, Track

Storage = Literal["array", "encoded", "raw", "dense", "frames", "vp9", "packets"]


class Form:
    """How the pixels of a store lie in its files."""

    name: ClassVar[Storage]
    #: What it holds, for messages. Stores can be concatenated if this is the same.
    contents: ClassVar[str] = "8-bit images"
    #: The first version of the store format that has it.
    version: ClassVar[int] = 1
    #: Whether all images are rows of one `.npy` file. Otherwise they are files in tar shards.
    is_array: ClassVar[bool] = False
    #: Whether they are JPEG or PNG files, for DALI's image decoder.
    is_encoded: ClassVar[bool] = False
    #: Whether the numbers have units of their own, rather than being levels of light.
    is_dense: ClassVar[bool] = False
    #: Whether a video's frames depend on each other, so that a video decoder must make them.
    is_coded_video: ClassVar[bool] = False
    #: Whether a loader needs PyAV for it. DALI decodes all other forms by itself.
    needs_pyav: ClassVar[bool] = False


class PixelArray(Form):
    """Tiny images of one size, as the rows of `image.npy`."""

    name = "array"
    is_array = True


class EncodedFiles(Form):
    """A JPEG or PNG file for each image."""

    name = "encoded"
    is_encoded = True


class UncompressedFiles(Form, ABC):
    """Files whose pixels can be used where they lie, without decoding."""

    @abstractmethod
    def channels(self, field: Field) -> int:
        """How many channels the files have."""

    @abstractmethod
    def pixels(self, file: np.ndarray, size: Size, field: Field) -> np.ndarray:
        """The `H×W×C` values in a file. One that is too short raises `ValueError`."""


class RawFiles(UncompressedFiles):
    """An RGB PPM file for each image."""

    name = "raw"

    def channels(self, field: Field) -> int:
        return 3

    def pixels(self, file: np.ndarray, size: Size, field: Field) -> np.ndarray:
        height, width = size
        length = height * width * 3
        return file[-length:].reshape(height, width, 3)  # a PPM file ends with its pixels


class DenseFiles(UncompressedFiles):
    """A `.npy` file for each image, such as one of depths or of many bands."""

    name = "dense"
    contents = "dense images"
    version = 2
    is_dense = True

    def channels(self, field: Field) -> int:
        return field.shape[0]

    def pixels(self, file: np.ndarray, size: Size, field: Field) -> np.ndarray:
        values = dense_values(file, *size, self.channels(field))
        return values.astype(np.float32 if field.wide else np.uint16, copy=False)


class VideoForm(Form, ABC):
    """The column `video.place` has a place for each frame."""

    #: That of its files in the shards.
    extension: ClassVar[str]

    @abstractmethod
    def clip_places(self, source: ColumnReader, row: int, frames: np.ndarray) -> np.ndarray:
        """The places of the bytes that these frames of a video need."""


class JpegFrames(VideoForm):
    """A JPEG file for each frame."""

    name = "frames"
    extension = "jpg"
    contents = "video as JPEG frames"
    is_encoded = True

    def clip_places(self, source: ColumnReader, row: int, frames: np.ndarray) -> np.ndarray:
        return np.asarray(source.read_row("video.place", row)[frames])


class CodedVideo(VideoForm):
    """Packets, which are decoded in runs that each start at a key frame."""

    is_coded_video = True

    def clip_places(self, source: ColumnReader, row: int, frames: np.ndarray) -> np.ndarray:
        places, _ = self.runs(source, row, frames)
        return places

    def runs(
        self, source: ColumnReader, row: int, frames: np.ndarray
    ) -> tuple[np.ndarray, list[list[int]]]:
        """The place of each run that these frames need, and the frames that it holds."""
        frames = np.unique(frames)
        places = self._from_key_frames(source.read_row("video.place", row), frames)
        return runs_of(places, frames)

    @abstractmethod
    def track(self, source: ColumnReader, row: int) -> Track:
        """What a decoder must know of a video."""

    @abstractmethod
    def _from_key_frames(self, all_places: np.ndarray, frames: np.ndarray) -> np.ndarray:
        """For each of the sorted frames, the place of all packets that lead to it."""


class Vp9Video(CodedVideo):
    """An IVF file for each video, with a key frame at fixed steps. A clip is always one run."""

    name = "vp9"
    extension = "ivf"
    contents = "video as VP9"

    def track(self, source: ColumnReader, row: int) -> Track:
        height, width = source.read_sizes(np.array([row]))[0].tolist()
        return Track("vp9", display=Display(width, height))

    def _from_key_frames(self, all_places: np.ndarray, frames: np.ndarray) -> np.ndarray:
        key_frame = frames[0] // ivf.GROUP * ivf.GROUP
        start = all_places[key_frame, 1]
        shards, offsets, lengths = all_places[frames].T
        return np.column_stack([shards, np.full_like(offsets, start), offsets + lengths - start])


class PacketVideo(CodedVideo):
    """The source's own packets, or H.264. Each frame's place already starts at its key frame."""

    name = "packets"
    extension = "video"
    contents = "video as its own packets, or as H.264"
    version = 2
    needs_pyav = True

    def track(self, source: ColumnReader, row: int) -> Track:
        return Track.of_row(source.read_row("video.track", row))

    def _from_key_frames(self, all_places: np.ndarray, frames: np.ndarray) -> np.ndarray:
        return np.asarray(all_places[frames])


FORMS: dict[str, Form] = {
    form.name: form()
    for form in (PixelArray, EncodedFiles, RawFiles, DenseFiles, JpegFrames, Vp9Video, PacketVideo)
}
