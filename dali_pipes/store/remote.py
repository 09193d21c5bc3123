"""Stores at fsspec URLs, which are read through a copy in the local cache."""

import contextlib
import hashlib
import re
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from dali_pipes.cache import cache_folder, flush, locked
from dali_pipes.errors import DaliPipesError, StoreError, is_bug
from dali_pipes.progress import progress
from dali_pipes.store import manifest
from dali_pipes.store.manifest import Checksum, Manifest

_Result = TypeVar("_Result")
ATTEMPTS = 4
_AT_ONCE = 8


def is_url(place: object) -> bool:
    return isinstance(place, str) and bool(re.match(r"[A-Za-z][\w+.:-]*://", place))


class Remote:
    """A store at a URL. Its manifest is uploaded last, so an unfinished store never opens."""

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        self.url = url.rstrip("/")
        try:
            from fsspec.core import url_to_fs

            self._fs, self._root = url_to_fs(self.url, **(options or {}))
        except (ImportError, ValueError) as error:
            raise StoreError(
                f"{url} cannot be opened: {error}. For S3, install the extra 's3'."
            ) from None

    def manifest(self) -> Manifest | None:
        self._fs.invalidate_cache()
        try:
            data = self._retried(manifest.FILENAME, self._fs.cat_file)
        except FileNotFoundError:
            return None
        return manifest.parse(data, self.url)

    def check_free(self) -> None:
        """Refuse a URL that holds other files than those of an unfinished upload."""
        for path in self._retried("", self._fs.find):
            if not re.search(r"(^|/)(shard-\d+\.(tar|idx|crc)|[\w.-]+\.npy|image\.crc)$", path):
                raise StoreError(
                    f"{self.url} holds {path} and is not a store; choose another out=."
                )

    def fetch(self) -> Path:
        """The local copy, which the machine's processes share. Whole files survive a failure."""
        if (found := self.manifest()) is None:
            raise StoreError(f"{self.url} is not a store: it has no {manifest.FILENAME}.")
        folder = self.copy_of(found)
        if (folder / manifest.FILENAME).exists():
            return folder
        with locked(folder):
            folder.mkdir(exist_ok=True)
            missing = {
                name: entry for name, entry in found.files.items() if not (folder / name).exists()
            }
            self._for_all(f"Fetching {self.url}", missing, partial(self._get, found, folder))
            manifest.write(folder, msgspec.structs.replace(found, folder=None))
        return folder

    def upload(self, folder: Path) -> None:
        """A store that replaces another goes into a subfolder, until its manifest switches over."""
        old, new = self.manifest(), manifest.read(folder)
        if old is not None:
            new = msgspec.structs.replace(
                new, folder=old.folder if old.files == new.files else new.identity
            )
        self._fs.makedirs(f"{self._root}/{new.folder or ''}".rstrip("/"), exist_ok=True)

        def put(name: str) -> None:
            self._retried(new.place(name), partial(self._fs.put_file, str(folder / name)))

        if old is None or old.files != new.files:
            self._for_all(f"Uploading to {self.url}", new.files, put)
        self._retried(manifest.FILENAME, lambda path: self._fs.pipe_file(path, manifest.dumps(new)))
        for name in old.files if old and old.folder != new.folder else ():
            with contextlib.suppress(FileNotFoundError):
                self._retried(old.place(name) if old else name, self._fs.rm_file)

    @staticmethod
    def copy_of(found: Manifest) -> Path:
        whole = manifest.dumps(msgspec.structs.replace(found, folder=None))
        return cache_folder() / "remote" / hashlib.sha256(whole).hexdigest()[:16]

    def _get(self, found: Manifest, folder: Path, name: str) -> None:
        arriving = folder / f".{name}.partial"

        def get(path: str) -> None:
            self._fs.get_file(path, str(arriving))
            if manifest.checksum(arriving) != found.files[name]:
                raise OSError("its checksum differs from the manifest's")

        try:
            self._retried(found.place(name), get)
            flush(arriving)
            arriving.rename(folder / name)
        except FileNotFoundError:
            raise StoreError(
                f"{self.url}/{found.place(name)} is missing; upload the store again."
            ) from None
        finally:
            arriving.unlink(missing_ok=True)

    def _for_all(
        self, title: str, files: Mapping[str, Checksum], move: Callable[[str], None]
    ) -> None:
        total = sum(entry.size for entry in files.values())
        with progress(title, total, in_bytes=True) as advance, ThreadPoolExecutor(_AT_ONCE) as pool:
            for entry, _ in zip(files.values(), pool.map(move, files), strict=True):
                advance(entry.size)

    def _retried(self, name: str, action: Callable[[str], _Result]) -> _Result:
        attempt = 1
        while True:
            try:
                return action(f"{self._root}/{name}".rstrip("/"))
            except (DaliPipesError, FileNotFoundError):
                raise
            except Exception as error:  # each file system has errors of its own
                if is_bug(error):
                    raise
                if attempt == ATTEMPTS or isinstance(error, PermissionError):
                    raise StoreError(
                        f"{self.url}/{name} failed {attempt} times: {error}."
                    ) from error
            time.sleep(0.1 * 3**attempt)
            attempt += 1
