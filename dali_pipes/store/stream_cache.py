"""The disk cache of streamed bytes, which all of a machine's processes share.

Each entry is a file that holds one range of a shard. An SQLite table lists the entries, and room is
reserved in it before a byte is written, so the cache never outgrows its limit. An entry ends with a
checksum. One that a killed process left unfinished, or that the disk has damaged, is fetched again.

A mapped entry takes its room on the disk even after it is deleted. So each map holds a shared lock
on its file, and no entry is evicted while it is locked.
"""

import ctypes
import fcntl
import os
import random
import sqlite3
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dali_pipes.cache import locked
from dali_pipes.errors import StoreError
from dali_pipes.store import bus_errors

#: The most bytes in an entry, and so in one request.
LONGEST = 4 << 20
#: What an entry takes beside its bytes: a disk block for its checksum, and its row and name.
_OVERHEAD = 4096 + 256
#: How often a process tries to have an entry to itself, before it fills it anyway.
_TRIES = 10
#: What the empty table takes.
BASE_SIZE = 64 << 10
_SCHEMA = f"""
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS entries (file, start, stop, used, PRIMARY KEY (file, start))
    WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS by_use ON entries (used);
CREATE TABLE IF NOT EXISTS total AS SELECT {BASE_SIZE} AS size;
CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON entries
    BEGIN UPDATE total SET size = size + new.stop - new.start + {_OVERHEAD}; END;
CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON entries
    BEGIN UPDATE total SET size = size - (old.stop - old.start + {_OVERHEAD}); END;
"""


class Range(NamedTuple):
    """Bytes of a file, which goes by its checksum, so that copies of a store share entries."""

    file: str
    start: int
    stop: int

    @property
    def name(self) -> str:
        return f"{self.file}-{self.start}-{self.stop}"


class StreamCache:
    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit = folder, limit
        self._maps: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()

    def reserve(self, wanted: Iterable[Range]) -> list[Range]:
        """Entries that cover these ranges, in their order. Those unused for longest make room."""
        with self._naming_the_cache(), locked(self.folder):
            self.folder.mkdir(exist_ok=True)
            wanted = list(wanted)
            try:
                entries, evicted = self._update_table(wanted)
            except sqlite3.OperationalError:
                raise
            except sqlite3.DatabaseError:  # it is not synced, so a power cut can damage it
                for path in self.folder.iterdir():
                    path.unlink()
                entries, evicted = self._update_table(wanted)
            for entry in entries.keys() - evicted:
                os.close(os.open(f"{self.folder}/{entry.name}", os.O_CREAT | os.O_WRONLY, 0o666))
        return list(entries)

    def load(self, entry: Range, fetch: Callable[[], bytes]) -> np.ndarray:
        """An entry's bytes. It stays in the cache while they are held. One process fills it."""
        length = entry.stop - entry.start
        with self._naming_the_cache(), self._opened(entry) as file:
            if file is None:  # evicted before it was filled
                return np.frombuffer(fetch(), np.uint8)
            memory = bus_errors.guarded_map(file, length)
            self._maps[ctypes.addressof(memory)] = memory

            def is_filled() -> bool:
                stored = os.pread(file, 4, length)
                return len(stored) == 4 and stored == _checksum(entry, memory)

            if not is_filled():
                try:
                    if _wait_for_turn(file, is_filled):
                        with open(file, "wb", closefd=False) as writer:
                            data = fetch()
                            writer.write(data)
                            writer.write(_checksum(entry, data))
                finally:
                    _lock(file, fcntl.LOCK_SH)
            if not os.fstat(file).st_nlink:  # evicted while it was not locked
                return np.frombuffer(bytes(memory), np.uint8)
        values = np.frombuffer(memoryview(memory), np.uint8)
        values.flags.writeable = False
        return values

    def check_unchanged(self) -> None:
        if any(address in self._maps for address in bus_errors.cut.copy()):
            raise StoreError(f"A file in {self.folder} was cut short while it was being read.")

    def _update_table(self, wanted: list[Range]) -> tuple[dict[Range, None], set[Range]]:
        """The entries, and all that are evicted. No file is ever without its row."""
        address = f"{(self.folder / 'entries.sqlite').as_uri()}?nolock=1"  # `locked` is the lock
        with closing(sqlite3.connect(address, uri=True)) as table, table:
            table.executescript(_SCHEMA)
            now, entries = time.time(), dict[Range, None]()
            for span in wanted:
                for entry in _covering(table, span):
                    entries[entry] = None
                    table.execute(
                        "INSERT INTO entries VALUES (?, ?, ?, ?) "
                        "ON CONFLICT (file, start) DO UPDATE SET used = excluded.used",
                        (*entry, now),
                    )
            excess = table.execute("SELECT size FROM total").fetchone()[0] - self.limit
            evicted = set()
            with closing(
                table.execute("SELECT file, start, stop FROM entries ORDER BY used")
            ) as old:
                while excess > 0 and (row := old.fetchone()):
                    entry = Range(*row)
                    if self._remove(entry):
                        evicted.add(entry)
                        excess -= entry.stop - entry.start + _OVERHEAD
            table.executemany("DELETE FROM entries WHERE (file, start, stop) = (?, ?, ?)", evicted)
        return entries, evicted

    def _remove(self, entry: Range) -> bool:
        """Delete an entry's file, unless it is in use."""
        with suppress(FileNotFoundError), open(f"{self.folder}/{entry.name}", "r+b") as file:
            if not _lock(file.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB):
                return False
            os.unlink(file.name)
        return True

    @contextmanager
    def _opened(self, entry: Range) -> Iterator[int | None]:
        """The entry's file with a shared lock, which any map of it keeps."""
        try:
            file = os.open(f"{self.folder}/{entry.name}", os.O_RDWR)
        except FileNotFoundError:
            yield None
            return
        try:
            _lock(file, fcntl.LOCK_SH)
            yield file
        finally:
            os.close(file)

    @contextmanager
    def _naming_the_cache(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.OperationalError) as error:
            raise StoreError(
                f"The cache {self.folder} cannot be written: {error}. Lower cache_limit, or set "
                "DALI_PIPES_CACHE to a folder on a local disk with room."
            ) from error


def _lock(file: int, how: int) -> bool:
    """False if another holds it. Without locks, two processes may write the same bytes."""
    try:
        fcntl.flock(file, how)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _wait_for_turn(file: int, is_filled: Callable[[], bool]) -> bool:
    """Lock an entry to fill it. False if another process has filled it meanwhile.

    Waiting for the exclusive lock could take as long as another's map lives, so it is only tried.
    """
    for _ in range(_TRIES):
        if _lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB):
            return not is_filled()
        _lock(file, fcntl.LOCK_UN)
        time.sleep(random.SystemRandom().uniform(0, 0.01))
        _lock(file, fcntl.LOCK_SH)  # which waits while another fills it
        if is_filled():
            return False
    return True


def _covering(table: sqlite3.Connection, span: Range) -> Iterator[Range]:
    """The entries that overlap a range, and new ones for its gaps."""
    file, position, end = span
    overlapping = table.execute(
        "SELECT start, stop FROM entries WHERE file = ? AND start > ? AND start < ? AND stop > ? "
        "ORDER BY start",
        (file, position - LONGEST, end, position),
    ).fetchall()
    for start, stop in [*overlapping, (end, end)]:
        for first in range(position, start, LONGEST):
            yield Range(file, first, min(first + LONGEST, start))
        if start < stop:
            yield Range(file, start, stop)
        position = stop


def _checksum(entry: Range, data: "bytes | ctypes.Array[ctypes.c_uint8]") -> bytes:
    from imagecodecs import deflate_crc32  # several times as fast as zlib's

    return int(deflate_crc32(data, deflate_crc32(entry.name.encode()))).to_bytes(4, "little")
