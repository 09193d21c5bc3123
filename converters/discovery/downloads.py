"""Finding a dataset's published files, and fetching them with checksums."""

import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dali_pipes.cache import cache_folder, locked
from dali_pipes.converters.formats import archives
from dali_pipes.converters.source import Request
from dali_pipes.errors import SourceError
from dali_pipes.progress import progress
from dali_pipes.retries import retried


@dataclass(frozen=True)
class Download:
    url: str
    checksum: str  # "md5:..." or "sha256:..."
    folder: str = ""  # where an archive unpacks, below the root


def download_root(request: Request) -> Path:
    """The root of a dataset that can be downloaded, which therefore need not exist yet."""
    if request.root is None:
        return cache_folder() / "downloads" / request.name
    return request.root if request.download else request.existing_root()


def first_file(folders: Iterable[Path], names: Iterable[str]) -> Path | None:
    names = list(names)
    paths = (folder / name for folder in folders for name in names)
    return next((path for path in paths if path.is_file()), None)


@contextmanager
def alone_at(request: Request, root: Path) -> Iterator[None]:
    """Keep other ranks from looking at a root while one may be unpacking into it."""
    may_change = request.download and (not root.exists() or os.access(root, os.W_OK))
    with locked(root / "download") if may_change else nullcontext():
        yield


def obtain(request: Request, download: Download, folder: Path, missing: str) -> Path:
    """Fetch a file that was not found, or explain with `missing` why conversion stops.

    One process fetches and the rest wait. A transfer that broke off goes on where it stopped.
    """
    if not request.download:
        raise SourceError(f"{missing} Check root=, or pass download=True to fetch it.")
    path = folder / download.url.rpartition("/")[2]
    arriving = path.with_name(f".{path.name}.partial")

    def refusal(what: str) -> SourceError:
        return SourceError(
            f"Downloading {download.url} {what}. Try again, or put the file into {folder} yourself."
        )

    with locked(path):
        if not (path.exists() and _is_intact(path, download)):
            retried(partial(_fetch, download, arriving), refusal)
            arriving.replace(path)
    return path


def unpack_into(request: Request, download: Download, root: Path, missing: str) -> None:
    """Fetch an archive and unpack it, with any archives inside. No file that exists is replaced."""
    target = root / download.folder
    archive = obtain(request, download, target, missing)
    with tempfile.TemporaryDirectory(prefix=".unpacking-", dir=target) as scratch:
        archives.extract(archive, Path(scratch))
        for inner in sorted(Path(scratch).glob("*/*")):  # Caltech 101 wraps two tars in a zip
            if archives.stem(inner.name) and not archives.is_clutter(inner.name):
                archives.extract(inner, Path(scratch))
                inner.unlink()
        _merge(Path(scratch), target)


def _merge(source: Path, target: Path) -> None:
    for item in source.iterdir():
        if not (target / item.name).exists():
            item.rename(target / item.name)
        elif item.is_dir():
            _merge(item, target / item.name)


def _fetch(download: Download, path: Path) -> None:
    """Complete the file at `path`."""
    import requests  # which is slow

    start = path.stat().st_size if path.exists() else 0
    headers = {"Accept-Encoding": "identity"}
    if start:
        headers["Range"] = f"bytes={start}-"
    with requests.get(download.url, headers=headers, stream=True, timeout=60) as reply:
        status = reply.status_code
        if status in (401, 403, 404, 410):
            raise PermissionError(f"the server answered {status} {reply.reason}")
        if status not in (206, 416):  # the server sends the whole file
            start = 0
        if status != 416:  # which says that no byte is left
            reply.raise_for_status()
            total = start + int(reply.headers.get("Content-Length", 0)) or None
            title = f"Downloading {download.url.rpartition('/')[2]}"
            with path.open("ab" if start else "wb") as file, progress(title, total, True) as step:
                step(start)
                for piece in reply.iter_content(1 << 16):
                    step(file.write(piece))
    if not _is_intact(path, download):
        path.unlink()
        if start:  # the earlier bytes may be at fault
            return _fetch(download, path)
        raise SourceError(
            f"{download.url} arrived with the wrong checksum and was discarded; try again."
        )


def _is_intact(path: Path, download: Download) -> bool:
    algorithm, _, expected = download.checksum.partition(":")
    digest = hashlib.new(algorithm, usedforsecurity=False)
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest() == expected
