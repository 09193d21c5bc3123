"""Writing WebDataset tar shards, each with the `.idx` file that DALI's reader takes."""

import hashlib
import os
import tarfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import IO

from dali_pipes.converters.source import Span
from dali_pipes.store.manifest import BLOCK, Checksum, block_sums, checksum

_WRITE_BEHIND = 8 << 20


class ShardWriter:
    """Shards depend on their samples alone: members carry no time, owner or source name."""

    def __init__(self, folder: Path, first: int = 0) -> None:
        #: Of the finished shards, and of their `.idx` and `.crc` files.
        self.checksums: dict[str, Checksum] = {}
        self.indexes: dict[str, Checksum] = {}
        self._folder, self._first = folder, first
        self._file: IO[bytes] | None = None
        self._digest = hashlib.sha256()
        self._size = 0
        self._index: list[str] = []
        #: The checksums of the whole blocks so far, and the bytes after those.
        self._sums, self._rest = bytearray(), b""

    @property
    def size(self) -> int:
        """The current shard's size in bytes."""
        return self._size

    @property
    def number(self) -> int:
        """The current shard's number."""
        return self._first + len(self.checksums)

    def add(self, row: int, members: Mapping[str, bytes | Span]) -> dict[str, tuple[int, int, int]]:
        """Write one sample's members by extension, and give each one's (shard, offset, length)."""
        places, entries = {}, []
        for extension, data in members.items():
            info = tarfile.TarInfo(f"{row:09d}.{extension}")
            info.size = data.length if isinstance(data, Span) else len(data)
            self._write(info.tobuf(tarfile.USTAR_FORMAT))
            places[extension] = (self.number, self._size, info.size)
            entries.append(f"{extension} {self._size} {info.size} {info.name}")
            pieces = data.pieces() if isinstance(data, Span) else [data]
            for piece in pieces:
                self._write(piece)
            self._write(bytes(-info.size % tarfile.BLOCKSIZE))
        self._index.append(" ".join(entries))
        return places

    def release(self, data: Span) -> None:
        """Give up a scratch file whose bytes have all been added."""
        os.unlink(data.path)

    def finish(self, then: Callable[[], None] | None = None) -> None:
        """End the current shard. `then` is called once it and all before it are written."""
        if self._file is None:
            return
        self._write(bytes(2 * tarfile.BLOCKSIZE))
        self.close()
        path = self._path()
        lines = [f"v1.2 {len(self._index)}", *self._index, ""]
        path.with_suffix(".idx").write_text("\n".join(lines))
        path.with_suffix(".crc").write_bytes(self._sums + block_sums(self._rest))
        self._sums, self._rest = bytearray(), b""
        self.checksums[path.name] = Checksum(self._size, self._digest.hexdigest())
        self._digest, self._size, self._index = hashlib.sha256(), 0, []
        for index in (path.with_suffix(".idx"), path.with_suffix(".crc")):
            self.indexes[index.name] = checksum(index)
        if then:
            then()

    def wait(self) -> None:
        """Return once all finished shards are written."""

    def discard(self) -> None:
        self.finish()
        for number in range(self.number):
            for name in shard_files(number):
                (self._folder / name).unlink()
        self.checksums, self.indexes = {}, {}

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def _path(self) -> Path:
        return self._folder / shard_files(self.number)[0]

    def _write(self, data: bytes) -> None:
        if self._file is None:
            self._file = self._path().open("wb")
        self._file.write(data)
        self._digest.update(data)
        self._size += len(data)
        pending = self._rest + data
        whole = len(pending) // BLOCK * BLOCK
        self._sums += block_sums(memoryview(pending)[:whole])
        self._rest = pending[whole:]
        if self._size // _WRITE_BEHIND > (self._size - len(data)) // _WRITE_BEHIND:
            # The kernel starts to write now, so that the shard's `fsync` keeps no worker waiting.
            start = max(self._size - 2 * _WRITE_BEHIND, 0)
            os.posix_fadvise(self._file.fileno(), start, 0, os.POSIX_FADV_DONTNEED)


def shard_files(number: int) -> list[str]:
    return [f"shard-{number:06d}.{extension}" for extension in ("tar", "idx", "crc")]


def finished_files(folder: Path, shards: ShardWriter) -> dict[str, Checksum]:
    """The checksums of all that has been written. An array of images gets its `.crc` file."""
    if (array := folder / "image.npy").exists():
        with array.open("rb") as file:
            pieces = iter(partial(file.read, 64 * BLOCK), b"")
            array.with_suffix(".crc").write_bytes(b"".join(map(block_sums, pieces)))
    files = shards.checksums | shards.indexes
    files |= {path.name: checksum(path) for path in folder.iterdir() if path.name not in files}
    return dict(sorted(files.items()))
