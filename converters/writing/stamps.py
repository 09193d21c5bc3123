"""Stamps: numbers that stay the same as long as a sample does, and need no file to be read.

A stamp is a digest of what the converter hands over, and of the size and the time of each file that
this names. Where that may not cover all that the sample depends on, the stamp is `UNKNOWN`.
"""

import hashlib
import io
import os
import pickle
import stat
from collections.abc import Callable, Mapping
from pathlib import PurePath

from dali_pipes.converters.source import Contents, Sample, Span, VideoInput
from dali_pipes.fields import Field

UNKNOWN = 0


class _UnknownError(Exception):
    pass


class Stamper:
    """Paths count from `root`, so a dataset that has moved keeps its stamps."""

    def __init__(self, root: str, fields: Mapping[str, Field], has_records: bool) -> None:
        self._prefix = os.path.join(root, "") if root else ""
        #: A label's number means something else once the classes have changed.
        self._meaning = hashlib.sha256(ascii(dict(fields)).encode()).digest()
        #: The type of a record's column depends on all samples, so none can be left out.
        self._has_records = has_records

    @classmethod
    def of(cls, contents: Contents, root: str) -> "Stamper":
        return cls(root, contents.fields, contents.records is not None)

    def stamps(self, sample: Sample) -> tuple[int, int]:
        """The stamp of its image, and that of the whole sample."""
        try:
            image = ascii((sample.name, self._image_state(sample.image))).encode()
        except _UnknownError:
            return UNKNOWN, UNKNOWN
        if self._has_records:
            return _number(image), UNKNOWN
        try:
            return _number(image), _number(image + self._meaning + self._pickled(sample.targets))
        except Exception:  # pickling runs the user's code
            return _number(image), UNKNOWN

    def _image_state(self, image: object) -> object:
        if isinstance(image, Span):
            return self._file_state(image.path), image.offset, image.length
        if isinstance(image, VideoInput):
            return list(map(self._file_state, image.files)), tuple(image._replace(path=""))
        raise _UnknownError

    def _file_state(self, path: str) -> tuple[str, int, int]:
        """A path that is no file may be the folder or the stem of files that are read later."""
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            raise _UnknownError from None
        if not stat.S_ISREG(status.st_mode):
            raise _UnknownError
        return path.removeprefix(self._prefix), status.st_size, status.st_mtime_ns

    def _pickled(self, targets: object) -> bytes:
        file = io.BytesIO()
        _PathPickler(file, self._file_state).dump(targets)
        return file.getvalue()


class _PathPickler(pickle.Pickler):
    """It writes each path as the state of its file."""

    def __init__(self, file: io.BytesIO, state_of: Callable[[str], object]) -> None:
        super().__init__(file, 4)
        self.fast = True  # so that equal values give equal bytes, whether or not they are shared
        self._state_of = state_of

    def persistent_id(self, value: object) -> str | None:
        if isinstance(value, PurePath) or (isinstance(value, str) and value.startswith("/")):
            return ascii(self._state_of(str(value)))
        return None


def _number(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little", signed=True)
