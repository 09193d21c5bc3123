"""Decoding the files of fields: further images, dense values and masks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from PIL import Image

from dali_pipes.converters import limits
from dali_pipes.converters.adapters.pictures import picture
from dali_pipes.converters.columns import file_kind
from dali_pipes.converters.formats import dense
from dali_pipes.converters.formats.mask_files import palette_claims
from dali_pipes.converters.source import MaybeFile, Span
from dali_pipes.converters.writing.images import Settings, prepare
from dali_pipes.converters.writing.pixels import decode
from dali_pipes.errors import SourceError, is_bug
from dali_pipes.fields import EncodedSample, Size
from dali_pipes.fields.rasters import scale_of


@dataclass(frozen=True)
class FieldFiles:
    """Implements `fields.base.FileReader`."""

    settings: Settings
    #: Collects the remarks on dense values and masks.
    remarks: list[str] = field(default_factory=list)

    def picture(self, source: object, sample: EncodedSample) -> tuple[str, bytes, int]:
        def stored_size(size: Size) -> Size:
            scale = scale_of(size, sample.original)
            return sample.stored[0] * scale, sample.stored[1] * scale

        source = _content(source)
        settings = replace(self.settings, short_side=None)
        stored = prepare(picture(source, "it"), settings, stored_size)
        assert isinstance(stored.data, bytes)
        sample.remarks += stored.remarks
        return stored.extension, stored.data, stored.size[0] // sample.stored[0]

    def values(self, source: object, size: Size | None) -> np.ndarray:
        values = self._values(_content(source), size)
        limits.check_pixels(*values.shape[:2])
        return values

    def _values(self, source: object, size: Size | None) -> np.ndarray:
        if isinstance(source, bytes):
            values = dense.parse(source, size, self.remarks)
            if values is not None:
                return values
            source = decode(source)
        if isinstance(source, Image.Image):
            source = source.convert("RGB") if source.mode == "P" else source
            return np.atleast_3d(np.asarray(source))
        return dense.channels_last(np.asarray(source), size)

    def ids(self, source: object, name: str) -> Any:
        source = _content(source)
        if not isinstance(source, bytes):
            return source
        if source.startswith(b"\x93NUMPY"):
            return dense.numpy_array(source)
        image = decode(source)
        ids = np.asarray(image)
        self.remarks.extend(palette_claims(image, ids, name))
        return ids


def size_of(image: object) -> Size | None:
    """A main image's (height, width), if it can be read."""
    try:
        height, width, _ = FieldFiles(Settings(None, "auto")).values(image, None).shape
    except Exception as error:
        if is_bug(error):
            raise
        return None
    return height, width


def inferred_kind(name: str, file: object, image: object) -> str | None:
    """The kind of a file that comes with this main image, unless it is in doubt."""
    size = size_of(image)
    if size is None or size_of(file) is None:
        return None
    data = _content(file)
    if data.startswith(b"PIEH"):
        return "flow"
    values = dense.parse(data, size, [])
    if values is not None and (values.dtype != np.uint8 or data.startswith(b"\x93NUMPY")):
        return file_kind(name, values.squeeze(2) if values.shape[2] == 1 else values, size)
    try:
        return file_kind(name, decode(data), size)
    except SourceError:  # a TIFF of many bands
        return "dense"


@contextmanager
def naming(name: str, value: object) -> Iterator[None]:
    """Name the field's own file in any error, since the report names only the main image."""
    path = value.path if isinstance(value, Span) else value
    try:
        yield
    except Exception as error:
        if is_bug(error) or not isinstance(path, str | os.PathLike):
            raise
        cause = getattr(error, "strerror", None) or error
        raise SourceError(f"its {name}, {os.fspath(path)}, cannot be used: {cause}") from error


def _content(source: object) -> Any:
    """A file's bytes, or else the value itself."""
    if isinstance(source, Exception):
        raise source
    if source is None:
        raise SourceError("a field that needs a file has none")
    if isinstance(source, MaybeFile):
        return source.image
    if isinstance(source, str | os.PathLike):
        source = Span(os.fspath(source))
    return source.read() if isinstance(source, Span) else source
