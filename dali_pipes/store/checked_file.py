"""A shard at a URL, of which any range can be read and checked."""

import functools
import hashlib
import math
import threading
from collections.abc import Iterator
from pathlib import Path

from dali_pipes.cache import locked
from dali_pipes.errors import StoreError
from dali_pipes.retries import retried
from dali_pipes.store.manifest import BLOCK, Manifest, block_sums
from dali_pipes.store.remote import Remote

_AT_ONCE = 512 * BLOCK


class CheckedFile:
    """`folder` is where the store's columns are kept on this machine."""

    def __init__(self, remote: Remote, found: Manifest, name: str, folder: Path) -> None:
        self._remote, self._manifest, self._name, self._folder = remote, found, name, folder
        self.size, self._sha256 = found.files[name].size, found.files[name].sha256
        #: Names the contents in the cache. A manifest's text is never used as a path.
        self.key = hashlib.sha256(ascii(self._sha256).encode()).hexdigest()[:24]
        self._lock = threading.Lock()

    def read(self, start: int, stop: int) -> bytes:
        """Whole checksum blocks."""
        with self._lock:
            sums = _recent_sums(self)[start // BLOCK * 4 : math.ceil(stop / BLOCK) * 4]
        path_in_store = self._manifest.path_of(self._name)
        is_whole = stop - start == self.size
        return self._remote.read(
            path_in_store, start, stop, lambda data: block_sums(data) == sums, is_whole
        )

    def is_intact(self) -> bool:
        digest = hashlib.sha256()
        for piece in self._pieces():
            digest.update(piece)
        return digest.hexdigest() == self._sha256

    def sums(self) -> bytes:
        """The `.crc` file. Where the store has none, it is worked out once from the whole shard."""
        name = f"{self._name[:-4]}.crc"
        if listed := self._manifest.files.get(name):
            return self._remote.read(
                self._manifest.path_of(name),
                0,
                listed.size,
                lambda data: hashlib.sha256(data).hexdigest() == listed.sha256,
                is_whole=True,
            )
        path = self._folder / name
        with locked(path):
            if not path.exists() or path.stat().st_size != math.ceil(self.size / BLOCK) * 4:
                url = f"{self._remote.url}/{self._manifest.path_of(self._name)}"
                path.write_bytes(retried(self._summed, lambda what: StoreError(f"{url} {what}.")))
            return path.read_bytes()

    def _summed(self) -> bytes:
        digest, sums = hashlib.sha256(), bytearray()
        for piece in self._pieces():
            digest.update(piece)
            sums += block_sums(piece)
        if digest.hexdigest() != self._sha256:
            raise OSError("its checksum differs from the manifest's")
        return bytes(sums)

    def _pieces(self) -> Iterator[bytes]:
        path_in_store = self._manifest.path_of(self._name)
        for start in range(0, self.size, _AT_ONCE):
            stop = min(start + _AT_ONCE, self.size)
            yield self._remote.read(path_in_store, start, stop, is_whole=self.size <= _AT_ONCE)


#: Enough for every shard that a block shuffle has open: 150 MB at the default shard size.
_recent_sums = functools.lru_cache(2400)(CheckedFile.sums)
