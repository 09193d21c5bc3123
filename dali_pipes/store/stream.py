"""Reading a store at a URL of which this machine has only the columns."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import numpy as np

from dali_pipes.cache import cache_folder
from dali_pipes.errors import OptionError, warn
from dali_pipes.store.checked_file import CheckedFile
from dali_pipes.store.fetcher import Fetcher
from dali_pipes.store.manifest import BLOCK, Manifest
from dali_pipes.store.mapped import array_header
from dali_pipes.store.reader import StoreReader, check_same
from dali_pipes.store.remote import Remote
from dali_pipes.store.stream_cache import BASE_SIZE, StreamCache

DEFAULT_LIMIT = 20 << 30


class _ColumnsReader(StoreReader):
    def __init__(self, remote: Remote, found: Manifest) -> None:
        self._remote = remote
        self._columns_here = [n for n in found.files if n.endswith(".npy") and n != "image.npy"]
        super().__init__(remote.fetch(found, self._columns_here), False, found, self._columns_here)
        self.title, self.location = remote.url, remote


class StreamReader(_ColumnsReader):
    """Fetches the bytes of samples when they are needed. `limit` includes the store's columns."""

    def __init__(self, remote: Remote, limit: int) -> None:
        super().__init__(remote, remote.opened())
        if self.manifest.is_in_place:
            raise OptionError(f"{self.title} has its images in place, so it cannot be streamed.")
        files = self.manifest.files
        self._streamed = self.manifest.sample_files
        #: The bytes that there are to fetch, and the part of the limit that is left for them.
        self.size, self.limit = sum(files[name].size for name in self._streamed), limit
        self.room = limit - sum(files[name].size for name in self._columns_here) - BASE_SIZE
        self._cache = StreamCache(cache_folder() / "stream", self.room + BASE_SIZE)
        self._fetcher: Fetcher | None = None
        if f"{self._streamed[0][:-4]}.crc" not in files:
            warn(
                f"{self.title} has no checksums for parts of files, so each machine first reads "
                "every shard that it needs whole. Convert it with overwrite=True to add them."
            )

    def __reduce__(self) -> tuple[object, ...]:
        return _reopened, (self._remote, self.limit, self.digest)

    def check_room(self, needed: int, purpose: str) -> None:
        """Refuse a limit that leaves fewer bytes than `needed` beside the columns."""
        if self.room < needed:
            least = math.ceil((needed + self.limit - self.room) / 2**20)
            raise OptionError(
                f"cache_limit is too small for {purpose} on {self.title}, which needs "
                f"{least << 20} bytes ({least:,} MiB) with the store's columns."
            )

    def check_unchanged(self, every_file: bool = False) -> None:
        super().check_unchanged(every_file)
        self._cache.check_unchanged()

    def read_column(self, name: str, rows: np.ndarray | None = None) -> np.ndarray:
        if name != "image" or not self.images.form.is_array:
            return super().read_column(name, rows)
        pixels = np.array(self.read_bytes(self._whole_places(rows)), np.uint8)
        return pixels.reshape(-1, *self._array_shape[1:])

    def read_bytes(self, places: np.ndarray) -> list[np.ndarray]:
        return self._fetcher_of_process().read(places)

    def fetch_ahead(self, places: np.ndarray) -> object:
        return self._fetcher_of_process().hold(places)

    def _damaged(self) -> list[str]:
        """Every file is read at the URL, and none is kept. The cached columns are read too."""
        self.check_columns()
        names = list(self.manifest.files)
        with ThreadPoolExecutor(8) as pool:
            intact = pool.map(lambda name: self._checked(name).is_intact(), names)
            return [name for name, is_intact in zip(names, intact, strict=True) if not is_intact]

    @cached_property
    def _array_shape(self) -> tuple[int, ...]:
        (start,) = self.read_bytes(np.array([[0, 0, min(BLOCK, self.size)]]))
        return array_header(start, f"{self.title}/image.npy")[0]

    def _checked(self, name: str) -> CheckedFile:
        return CheckedFile(self._remote, self.manifest, name, self._folder)

    def _fetcher_of_process(self) -> Fetcher:
        if self._fetcher is None or self._fetcher.process != os.getpid():
            self._fetcher = Fetcher(list(map(self._checked, self._streamed)), self._cache)
        return self._fetcher


class DeferredReader(_ColumnsReader):
    """Fetches the whole store once a sample's bytes, or its folder, are asked for."""

    def __reduce__(self) -> tuple[object, ...]:
        return self._whole.__reduce__()

    @property
    def path(self) -> Path:
        return self._whole.path

    def check_unchanged(self, every_file: bool = False) -> None:
        self._whole.check_unchanged(every_file)

    def read_bytes(self, places: np.ndarray) -> list[np.ndarray]:
        return self._whole.read_bytes(places)

    def verify(self) -> None:
        self._whole.verify()

    @cached_property
    def _whole(self) -> StoreReader:
        return StoreReader(self._remote.fetch(self.manifest))


def _reopened(remote: Remote, limit: int, digest: str) -> StoreReader:
    return check_same(StreamReader(remote, limit), digest)
