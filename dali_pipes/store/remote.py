"""A store's files at an fsspec URL: fetching them whole or in part, and uploading them."""

import contextlib
import hashlib
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import msgspec

from dali_pipes.aliases import Keywords, Record
from dali_pipes.cache import cache_folder, flush, locked
from dali_pipes.errors import StoreError, warn
from dali_pipes.progress import progress
from dali_pipes.retries import is_denial, retried
from dali_pipes.store import manifest
from dali_pipes.store.manifest import Checksum, Manifest

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem
_Result = TypeVar("_Result")
#: How many requests a stream has under way, and how many whole files move at once.
CONNECTIONS, _FILES_AT_ONCE = 32, 8
#: The seconds for which a server may be silent, and those that a small read may take in all.
SILENCE, DEADLINE = 15, 120
#: The subfolder in which a conversion's workers leave files for each other.
SCRATCH = ".partial"
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
#: What an unfinished upload leaves, and the markers with which consoles and Hadoop make folders.
_HARMLESS = re.compile(
    rf"(^|/)(shard-\d+\.(tar|idx|crc)|[\w.-]+\.npy|image\.crc|{re.escape(SCRATCH)}/.*)$"
    r"|/$|_\$folder\$$"
)


def is_url(path: object) -> bool:
    return isinstance(path, str) and bool(re.match(r"[A-Za-z][\w+.:-]*://", path))


class Remote:
    """A store at a URL. Its manifest is uploaded last, so an unfinished store never opens."""

    def __init__(self, url: str, options: Record | None) -> None:
        self.url, self.options = url.rstrip("/"), dict(options or {})
        self._connect()

    def __reduce__(self) -> tuple[object, ...]:
        return Remote, (self.url, self.options)

    def manifest(self, attempts: int | None = None) -> Manifest | None:
        self._fs.invalidate_cache()
        try:
            data = self._retried(manifest.FILENAME, self._cat, attempts)
        except FileNotFoundError:
            return None
        return manifest.parse(data, self.url)

    def opened(self) -> Manifest:
        """The manifest. If the server does not answer, the one that it gave last time."""
        last = cache_folder() / "manifests" / hashlib.sha256(self.url.encode()).hexdigest()[:16]
        known = manifest.read(last) if manifest.is_store(last) else None
        try:
            found = self.manifest(2 if known else None)
        except StoreError as error:
            if known is None or not error.__cause__ or is_denial(error.__cause__):
                raise
            warn(f"{error} The store is opened as the cache has it.")
            return known
        if found is None:
            raise StoreError(f"{self.url} is not a store: it has no {manifest.FILENAME}.")
        if found != known:
            with contextlib.suppress(OSError), locked(last):  # the cache may be read-only
                last.mkdir(exist_ok=True)
                manifest.write(last, found)
        return found

    def sizes(self) -> dict[str, int]:
        """Every file below the URL, by its name there."""
        self._fs.invalidate_cache()
        found = self._retried("", partial(self._fs.find, detail=True))
        return {path.removeprefix(self._root).lstrip("/"): found[path]["size"] for path in found}

    def check_free(self) -> None:
        """Refuse a URL that holds other files than those of an unfinished upload."""
        for name, size in self.sizes().items():
            if not _HARMLESS.search(name) and (name or size):
                raise StoreError(
                    f"{self.url} holds {name or 'a file'} and is not a store; choose another out=."
                )

    def read(
        self,
        name: str,
        start: int,
        stop: int,
        check: Callable[[bytes], bool] | None = None,
        is_whole: bool = False,
    ) -> bytes:
        """A range of a file. One that is short, or fails the `check`, is read again."""

        def attempt(path: str) -> bytes:
            data = self._cat(path, start=start, end=stop)
            if len(data) > stop - start:
                self._lacks_ranges = True
                raise self._no_ranges(name)
            if len(data) < stop - start:
                raise OSError(f"{len(data):,} of the bytes {start:,} to {stop:,} arrived")
            if check and not check(data):
                raise OSError(f"the checksum differs for the bytes {start:,} to {stop:,}")
            return data

        try:
            with contextlib.nullcontext() if is_whole else self._first_range_alone(name):
                return self._retried(name, attempt)
        except FileNotFoundError:
            raise self._missing(name) from None

    def fetch(self, found: Manifest, names: Iterable[str] | None = None) -> Path:
        """The local copy, or only these files of it. The machine's processes share it."""
        folder = self.copy_of(found)
        wanted = list(found.files if names is None else names)

        def lacking() -> dict[str, int]:
            absent = (name for name in wanted if not _is_here(folder / name, found.files[name]))
            return {name: found.files[name].size for name in absent}

        if (names is not None or (folder / manifest.FILENAME).exists()) and not lacking():
            return folder
        try:
            with locked(folder):
                folder.mkdir(exist_ok=True)
                if found.updates:
                    _link_earlier_copies(found, folder, lacking())
                _for_all(f"Fetching {self.url}", lacking(), partial(self._get, found, folder))
                if names is None:
                    manifest.write(folder, found.flat())
        except OSError as error:
            raise StoreError(f"{self.url} cannot be copied into the cache: {error}.") from error
        return folder

    def download(self, name: str, file: Path, expected: Checksum | None = None) -> None:
        def attempt(path: str) -> None:
            self._fs.get_file(path, str(file))
            if expected and manifest.checksum(file) != expected:
                raise OSError("its checksum differs from the manifest's")

        try:
            self._retried(name, attempt)
        except FileNotFoundError:
            raise self._missing(name) from None

    def put(self, file: Path, name: str) -> None:
        """Folders are made only if they turn out to be missing, since that may mean a bucket."""

        def attempt(path: str) -> None:
            try:
                self._fs.put_file(str(file), path)
            except FileNotFoundError:
                self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
                self._fs.put_file(str(file), path)

        self._retried(name, attempt)

    def remove(self, name: str, recursive: bool = False) -> None:
        action = partial(self._fs.rm, recursive=True) if recursive else self._fs.rm_file
        with contextlib.suppress(FileNotFoundError):
            self._retried(name, action)

    def upload(self, folder: Path, new: Manifest, old: Manifest | None) -> None:
        """Send those files of `new` that are in `folder`, and then put it in the place of `old`."""
        if old is None or (old.files, old.folder) != (new.files, new.folder):
            here = {name: file.size for name, file in new.files.items() if (folder / name).exists()}
            title = f"Uploading to {self.url}"
            _for_all(title, here, lambda name: self.put(folder / name, new.path_of(name)))
        self._retried(manifest.FILENAME, lambda path: self._fs.pipe_file(path, manifest.dumps(new)))
        if old and old.folder != new.folder:
            for name in old.files:
                self.remove(old.path_of(name))

    def replace(self, folder: Path, new: Manifest, old: Manifest | None) -> None:
        """Upload the store in `folder`, which then becomes this machine's copy of it."""
        subfolder = None
        if old:  # files that differ go into a subfolder, until the manifest switches over
            subfolder = old.folder if old.files == new.files and not old.kept else new.identity
        self.upload(folder, msgspec.structs.replace(new, folder=subfolder), old)
        self.keep_as_copy(folder, new)

    def keep_as_copy(self, folder: Path, found: Manifest) -> None:
        copy = self.copy_of(found)
        with locked(copy):
            if not copy.exists():
                folder.rename(copy)

    @staticmethod
    def copy_of(found: Manifest) -> Path:
        whole = manifest.dumps(found.flat())
        return cache_folder() / "remote" / hashlib.sha256(whole).hexdigest()[:16]

    @property
    def _fs(self) -> "AbstractFileSystem":
        self._reconnect_after_fork()
        return self._file_system

    def _reconnect_after_fork(self) -> None:
        if self._process != os.getpid():  # neither fsspec's connections nor a lock survive one
            self._connect()

    def _connect(self) -> None:
        from fsspec.core import url_to_fs

        protocol = self.url.partition("://")[0].lower()
        try:
            options = _with_defaults(protocol, self.options)
            self._file_system, self._root = url_to_fs(self.url, **options)
        except (ImportError, ValueError) as error:
            lacks_extra = isinstance(error, ImportError) and protocol in _EXTRAS
            advice = f" Install dali-pipes' extra {_EXTRAS[protocol]!r}." if lacks_extra else ""
            raise StoreError(f"{self.url} cannot be opened: {error}.{advice}") from None
        self._first_range = threading.Lock()
        self._has_tried_range = self._lacks_ranges = False
        self._process = os.getpid()

    @contextlib.contextmanager
    def _first_range_alone(self, name: str) -> Iterator[None]:
        """A server without ranges would otherwise send a whole shard on every connection."""
        self._reconnect_after_fork()
        with self._first_range:
            if not self._has_tried_range:
                self._has_tried_range = True
                yield
                return
        if self._lacks_ranges:
            raise self._no_ranges(name)
        yield

    def _no_ranges(self, name: str) -> StoreError:
        return StoreError(
            f"{self.url}/{name} cannot be streamed: the server sends whole files, and streaming "
            "needs range requests. Open the store without stream=True."
        )

    def _cat(self, path: str, **span: int) -> bytes:
        deadline = {"timeout": DEADLINE} if self._fs.async_impl else {}
        return bytes(self._fs.cat_file(path, **span, **deadline))

    def _get(self, found: Manifest, folder: Path, name: str) -> None:
        arriving = folder / f".{name}.partial"
        try:
            self.download(found.path_of(name), arriving, found.files[name])
            flush(arriving)
            arriving.rename(folder / name)
        finally:
            arriving.unlink(missing_ok=True)

    def _missing(self, name: str) -> StoreError:
        return StoreError(
            f"{self.url}/{name} is missing; open the store anew if it has been replaced, or else "
            "upload it again."
        )

    def _retried(
        self, name: str, action: Callable[[str], _Result], attempts: int | None = None
    ) -> _Result:
        path = f"{self._root}/{name}".rstrip("/")
        return retried(
            lambda: action(path), lambda what: StoreError(f"{self.url}/{name} {what}."), attempts
        )


def _link_earlier_copies(found: Manifest, folder: Path, names: Iterable[str]) -> None:
    """Shards that the cache has from before an update are not fetched again."""
    wanted = {found.files[name]: name for name in names}
    for other in folder.parent.iterdir():
        with contextlib.suppress(StoreError, OSError):
            for name, checksum in manifest.read(other).files.items():
                if checksum in wanted:
                    os.link(other / name, folder / wanted.pop(checksum))


def _is_here(path: Path, expected: Checksum) -> bool:
    """Whether the cache has a sound copy. Only columns are small enough to be read for that."""
    if not path.is_file() or path.stat().st_size != expected.size:
        return False
    is_column = path.suffix == ".npy" and path.name != "image.npy"
    return not is_column or manifest.checksum(path) == expected


def _with_defaults(protocol: str, options: Record) -> Keywords:
    """aiohttp ends any transfer after 300 s, and botocore keeps only ten connections."""
    from fsspec.config import conf

    if protocol in ("http", "https"):
        from aiohttp import ClientTimeout

        timeout = ClientTimeout(total=None, sock_connect=SILENCE, sock_read=SILENCE)
        key, defaults = "client_kwargs", {"timeout": timeout}
    elif protocol in ("s3", "s3a"):
        key, defaults = "config_kwargs", {"max_pool_connections": CONNECTIONS}
    else:
        return dict(options)
    chosen = options.get(key) or conf.get(protocol, {}).get(key, {})
    return {**options, key: {**defaults, **chosen}}


def _for_all(title: str, sizes: Mapping[str, int], move: Callable[[str], None]) -> None:
    with (
        progress(title, sum(sizes.values()), in_bytes=True) as advance,
        ThreadPoolExecutor(_FILES_AT_ONCE) as pool,
    ):
        for size, _ in zip(sizes.values(), pool.map(move, sizes), strict=True):
            advance(size)
