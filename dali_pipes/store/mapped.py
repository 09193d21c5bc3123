"""Memory maps of a store's files, and the checks that those files stay as they were."""

import ctypes
import fcntl
import hashlib
import io
import math
import mmap
import os
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from dali_pipes.errors import StoreError, is_bug
from dali_pipes.store import bus_errors
from dali_pipes.store.manifest import BLOCK, Checksum, block_sums, checksum

ADVICE = "copy the store again, or convert with overwrite=True"


class MappedFile:
    """One file, which must have the `expected` size. `sums` holds its blocks' checksums, if any."""

    def __init__(self, path: Path, expected: Checksum, sums: "MappedFile | None" = None) -> None:
        self.path, self._expected, self._sums_file = path, expected, sums
        try:
            with path.open("rb") as file:
                self._status = os.fstat(file.fileno())
                check_size(path, self._status.st_size, expected)
                memory = bus_errors.guarded_map(file.fileno(), expected.size)
                # The map keeps this lock, by which `dali-pipes cache` knows a store in use.
                with suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            raise StoreError(f"{path} cannot be mapped: {error.strerror}.") from None
        self.address = ctypes.addressof(memory)
        self.bytes = np.frombuffer(memoryview(memory), np.uint8)
        self.bytes.flags.writeable = False
        self._sums: np.ndarray | None = None

    def column(self, rows: int | None) -> np.ndarray:
        """The read-only array of a `.npy` file, which must have `rows` rows where that is known."""
        shape, dtype, start = array_header(self.bytes, self.path)
        try:
            values = np.frombuffer(self.bytes, dtype, math.prod(shape), start)
        except (ValueError, OverflowError) as error:
            raise StoreError(f"{self.path} cannot be read: {error}. Convert again.") from None
        if rows is not None and shape[:1] != (rows,):
            raise StoreError(f"{self.path} has shape {shape}, not {rows:,} rows. Convert again.")
        return values.reshape(shape)

    def check_unchanged(self) -> None:
        """Raise if the file has been cut or written to. One that was only replaced stays mapped."""
        if self.address in bus_errors.cut:
            raise StoreError(f"{self.path} was cut short while it was being read; {ADVICE}.")
        try:
            status = os.stat(self.path)
        except OSError:
            return
        if os.path.samestat(status, self._status):
            check_size(self.path, status.st_size, self._expected)
            if status.st_mtime_ns != self._status.st_mtime_ns:  # perhaps only by `touch`
                if checksum(self.path) != self._expected:
                    raise StoreError(f"{self.path} was overwritten while it was open; {ADVICE}.")
                self._status = status

    def check_bytes(self, spans: Iterable[tuple[int, int]]) -> None:
        """Check the blocks that hold each (offset, length)."""
        sums = self._block_sums()
        for offset, length in spans:
            for block in range(offset // BLOCK, math.ceil((offset + length) / BLOCK)):
                if zlib.crc32(self.bytes[block * BLOCK : (block + 1) * BLOCK].data) != sums[block]:
                    raise StoreError(f"{self.path} is damaged near byte {offset:,}; {ADVICE}.")

    def check_whole(self) -> None:
        if hashlib.sha256(self.bytes.data).hexdigest() != self._expected.sha256:
            raise StoreError(f"{self.path} is damaged: its checksum differs; {ADVICE}.")

    def _block_sums(self) -> np.ndarray:
        """A store without them on disk has them worked out, from a file that is first checked."""
        if self._sums is None:
            if self._sums_file:
                self._sums_file.check_whole()
                sums = self._sums_file.bytes.tobytes()
            else:
                self.check_whole()
                sums = block_sums(self.bytes.data)
            self._sums = np.frombuffer(sums, "<u4")
        return self._sums


def array_header(data: np.ndarray, path: object) -> tuple[tuple[int, ...], np.dtype, int]:
    """The shape, the type and the values' offset of the `.npy` file that starts with `data`."""
    try:
        header = io.BytesIO(data[: 1 << 12].tobytes())
        npy.read_magic(header)
        shape, _, dtype = npy.read_array_header_1_0(header)
    except Exception as error:  # NumPy's header parser raises half a dozen types
        if is_bug(error):
            raise
        raise StoreError(f"{path} cannot be read: {error}. Convert again.") from None
    return shape, dtype, header.tell()


def read_ahead(shards: list[MappedFile], places: np.ndarray) -> list[np.ndarray]:
    """Views of each (shard, offset, length). The kernel starts to read them in the background."""
    views, advise = [], bus_errors.LIBC.madvise
    for number, offset, length in places.tolist():
        shard, slack = shards[number], offset % mmap.PAGESIZE
        advise(shard.address + offset - slack, length + slack, mmap.MADV_WILLNEED)
        views.append(shard.bytes[offset : offset + length])
    return views


def check_size(path: Path, size: int, expected: Checksum) -> None:
    if size != expected.size:
        raise StoreError(f"{path} has {size:,} bytes but should have {expected.size:,}; {ADVICE}.")


def spans(offsets: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ranges from `offsets[row]` up to `offsets[row + 1]`, joined, and their lengths."""
    starts = offsets[rows]
    lengths = offsets[rows + 1] - starts
    jumps = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    return jumps + np.arange(len(jumps)), lengths
