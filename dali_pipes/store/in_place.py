"""Reading the images that a store has left in the source's own files.

The place of such an image has the shard number `-1 - row`. That row has the file's path, and the
CRC-32 of the image's bytes. Every read is held against that, so a file that has changed is an
error, while one that was only copied or touched is not.
"""

import os
import weakref
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import numpy as np
from imagecodecs import deflate_crc32  # several times as fast as zlib's

from dali_pipes.errors import StoreError
from dali_pipes.fields import ColumnReader
from dali_pipes.store.manifest import CRC, PATH

#: Each has one file open at most. So many keep a network disk busy.
_THREADS = 16
#: A task for each file would cost more than reading it from the page cache.
_FILES_A_TASK = 8
_MOST_BYTES_AHEAD = 512 << 20
_Read = Future[dict[int, np.ndarray | StoreError]]


class _File(NamedTuple):
    row: int
    path: str
    offset: int
    length: int
    crc: int


def shard_of(rows: np.ndarray) -> np.ndarray:
    """The shard numbers of these rows, and likewise the rows of such shard numbers."""
    return -1 - rows


class FilesInPlace:
    """Paths count from `root`. `store` has the columns."""

    def __init__(self, store: ColumnReader, root: str, title: str) -> None:
        self._store, self._root, self._title = weakref.proxy(store), root, title
        #: The reads that someone holds, by process and row.
        self._reads: weakref.WeakValueDictionary[tuple[int, int], _Read]
        self._reads = weakref.WeakValueDictionary()

    def read_ahead(self, places: np.ndarray) -> list[_Read]:
        """Start to read. The bytes are kept while the result is."""
        return self._started(places[places[:, 2].cumsum() <= _MOST_BYTES_AHEAD])

    def read(self, places: np.ndarray) -> list[np.ndarray]:
        files = []
        for file in self.read_or_error(places):
            if isinstance(file, StoreError):
                raise file
            files.append(file)
        return files

    def read_or_error(self, places: np.ndarray) -> list[np.ndarray | StoreError]:
        rows = shard_of(places[:, 0]).tolist()
        return [read.result()[row] for read, row in zip(self._started(places), rows, strict=True)]

    def _started(self, places: np.ndarray) -> list[_Read]:
        """The read that has each place."""
        process, rows = os.getpid(), shard_of(places[:, 0]).tolist()
        reads = {row: read for row in rows if (read := self._reads.get((process, row)))}
        spans = dict(zip(rows, places[:, 1:].tolist(), strict=True))
        lacking = [row for row in spans if row not in reads]
        for start in range(0, len(lacking), _FILES_A_TASK):
            some = lacking[start : start + _FILES_A_TASK]
            crcs = self._store.read_column(CRC, np.array(some)).tolist()
            files = [
                _File(row, self._path(row), spans[row][0], spans[row][1], crc)
                for row, crc in zip(some, crcs, strict=True)
            ]
            read = _threads(process).submit(self._read_all, files)
            for row in some:
                reads[row] = self._reads[process, row] = read
        return [reads[row] for row in rows]

    def _path(self, row: int) -> str:
        return os.path.join(self._root, os.fsdecode(self._store.read_row(PATH, row).tobytes()))

    def _read_all(self, files: Sequence[_File]) -> dict[int, np.ndarray | StoreError]:
        return {file.row: self._checked(file) for file in files}

    def _checked(self, file: _File) -> np.ndarray | StoreError:
        _, path, offset, length, crc = file
        # An archive's member comes after a header. One more byte shows a whole file that has grown.
        wanted = length if offset else length + 1
        try:
            # Without O_NONBLOCK, a pipe in the file's place would never open.
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                data = os.pread(descriptor, wanted, offset)
            finally:
                os.close(descriptor)
        except OSError as error:
            return StoreError(
                f"{path} cannot be read: {error.strerror}. {self._title} has no copy of it. If the "
                "dataset has moved, open the store with root=; otherwise convert with update=True."
            )
        if len(data) != length or deflate_crc32(data) != crc:
            return StoreError(
                f"{path} has changed since {self._title} was made from it; convert with "
                "update=True."
            )
        return np.frombuffer(data, np.uint8)


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """All stores share them. A forked process needs its own."""
    return ThreadPoolExecutor(_THREADS, "dali-pipes files")
