"""What a converter is given and what it returns."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from PIL import Image

from dali_pipes.converters import limits
from dali_pipes.converters.formats.names import is_image_name, is_raster_name, is_video_name
from dali_pipes.converters.remarks import Tally
from dali_pipes.errors import OptionError, SourceError
from dali_pipes.fields import Field, Size

#: One sample's targets by field name, each in the form that its kind writes.
SampleTargets: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Request:
    """The arguments of `convert` that every converter gets."""

    name: str
    root: Path | None
    split: str | None
    download: bool
    #: The kinds that the user has named, by field.
    fields: Mapping[str, str] = field(default_factory=dict)
    of_videos: bool = False

    def is_image(self, name: str) -> bool:
        """Whether a file of this name can be a main image, or a video where those are wanted."""
        if self.of_videos:
            return is_video_name(name)
        return is_raster_name(name) if "image" in self.fields else is_image_name(name)

    def existing_root(self) -> Path:
        if self.root is None:
            raise OptionError(f"{self.name} needs root=, the folder that holds its files.")
        if not self.root.exists():
            raise SourceError(f"{self.root} does not exist; root= must hold {self.name}'s files.")
        return self.root


class Span(NamedTuple):
    """A whole file, or the stretch of one that holds an archive member."""

    path: str
    offset: int = 0
    length: int = -1

    def read(self) -> bytes:
        if self.length < 0:
            limits.check_size("it", limits.file_size(self.path, "it"))
        with open(self.path, "rb") as file:
            file.seek(self.offset)
            return file.read(self.length)

    def pieces(self, most: int = 1 << 20) -> Iterator[bytes]:
        for start in range(0, self.length, most):
            length = min(most, self.length - start)
            piece = Span(self.path, self.offset + start, length).read()
            if len(piece) != length:
                raise SourceError(f"{self.path} has changed during the conversion; convert again.")
            yield piece


class MaybeFile(NamedTuple):
    """An image in memory, and a file whose bytes are kept instead if they give those pixels."""

    image: Image.Image | np.ndarray
    file: Span


#: An image as a converter hands it over, or the exception that kept it from getting one.
ImageSource: TypeAlias = Span | MaybeFile | bytes | Image.Image | np.ndarray | Exception


class KnownImage(NamedTuple):
    """An image that the store under update has already. `source` is read only if that misfits."""

    size: Size
    original: Size
    source: ImageSource


class Stated(NamedTuple):
    """Targets from an annotation that states its image's (height, width), or None.

    `size` may be a picklable function that gives it. `where` names the annotation. Unless it
    `rescales`, the size tells only whether the annotation saw the image upright.
    """

    size: Size | Callable[[], Size | None] | None
    where: str
    targets: Any
    rescales: bool = True


class Sample(NamedTuple):
    """An image and its targets by field name.

    The image is an `ImageSource` or a `VideoInput`. The targets may be a picklable function of the
    image's (height, width), which a worker calls. They may be wrapped in `Stated`, or be the
    exception that kept the converter from getting them.
    """

    name: str
    image: Any
    targets: Any
    #: The numbers by which an update knows it. The writer fills them in.
    stamps: tuple[int, ...] = ()


@dataclass(frozen=True)
class Block:
    """Images of one size that arrive as one `N×H×W×C` uint8 array, named `{name}#{row}`."""

    name: str
    images: np.ndarray
    targets: Mapping[str, np.ndarray]


class VideoSettings(NamedTuple):
    codec: str
    frame_rate: float | None
    audio: bool
    sample_rate: int | None
    quality: int = 90


class VideoInput(NamedTuple):
    """A video file, or a folder with the `frames` of one, of which it has `fps` a second."""

    path: str
    #: The seconds to keep, counted from the first frame.
    start: float = 0
    end: float = math.inf
    frames: Sequence[str] = ()
    fps: float = 0
    #: Set where `start` and `end` count frames in place of seconds.
    counts_frames: bool = False

    @property
    def files(self) -> list[str]:
        return [os.path.join(self.path, name) for name in self.frames] or [self.path]


@dataclass(frozen=True)
class Contents:
    """A dataset's samples. `target` lists the main fields, and defaults to the first."""

    fields: Mapping[str, Field]
    samples: Iterable[Sample] = ()
    blocks: Iterable[Block] = ()
    length: int | None = None
    axes: Literal["HWC", "WHC"] = "HWC"
    mode: Literal["RGB", "L"] = "RGB"
    #: "apply", "ignore", or "unsure", which ignores it with a warning.
    exif: str = "ignore"
    #: What becomes of transparency unless the user says.
    alpha: str = "white"
    target: Sequence[str] = ()
    refused: Mapping[str, str] = field(default_factory=dict)
    #: Set where the samples' files are videos.
    video: VideoSettings | None = None
    #: Samples that are known to be unusable before any is read: each one's name, and why.
    left_out: Sequence[tuple[str, str]] = ()
    #: Set where the targets have a `columns.RECORD`: the keys seen so far, and any declared kinds.
    records: Mapping[str, str | None] | None = None
    #: The files and columns that are left out. It may grow while `samples` are read.
    remarks: Tally = field(default_factory=Tally)


@dataclass(frozen=True)
class Source:
    """A dataset that has been found but not yet read.

    `files` and `reuse_key` decide whether a finished store can be reused. Where `files` is None,
    only the converted contents can tell. `read` gets a scratch folder for the whole conversion.
    """

    root: Path | None
    split: str | None
    files: Sequence[str | Path] | None
    read: Callable[[Path], Contents]
    reuse_key: Mapping[str, object] = field(default_factory=dict)
    #: What the source calls the main target, where its field has another name.
    label_column: str | None = None
    #: Set where the source has further columns to keep: those that are known before it is read.
    columns: Sequence[str] | None = None
    #: Each field's class names where they are known by now, since other splits may change them.
    classes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    #: Why the source would be misread. A store that already exists is reused with this warning.
    objection: str | None = None
    #: Set where released versions read this source wrongly.
    earlier: "Earlier | None" = None


class Earlier(NamedTuple):
    """How released versions converted a source. Their store is reused, with a warning."""

    #: Ends the sentence "An earlier version ...".
    fault: str
    #: The `files` and the `reuse_key` that they had.
    source: Source
