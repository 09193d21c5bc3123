"""Finding a dataset's published files, and fetching them with checksums."""

import logging
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from dali_pipes.cache import cache_folder
from dali_pipes.converters.formats import archives
from dali_pipes.converters.source import Request
from dali_pipes.errors import SourceError
from dali_pipes.progress import progress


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


def obtain(request: Request, download: Download, folder: Path, missing: str) -> Path:
    """Fetch a file that was not found, or explain with `missing` why conversion stops."""
    if not request.download:
        raise SourceError(f"{missing} Check root=, or pass download=True to fetch it.")
    import pooch  # imports `requests`, which is slow

    name = download.url.rpartition("/")[2]
    logger = pooch.get_logger()
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        with progress(f"Downloading {name}", None, in_bytes=True) as advance:
            fetch = pooch.HTTPDownloader(progressbar=_Bar(advance), chunk_size=1 << 20, timeout=60)
            return Path(
                pooch.retrieve(download.url, download.checksum, name, folder, downloader=fetch)
            )
    except ValueError as error:
        raise SourceError(
            f"{download.url} arrived with the wrong checksum and was discarded; try again. {error}"
        ) from None
    except OSError as error:
        raise SourceError(
            f"{download.url} could not be downloaded: {error}. "
            f"Try again, or put the file into {folder} yourself."
        ) from None
    finally:
        logger.setLevel(level)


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


class _Bar:
    """The part of tqdm's interface that pooch drives."""

    total: int | None = None

    def __init__(self, advance: Callable[[int, int | None], None]) -> None:
        self._advance = advance

    def update(self, amount: int) -> None:
        self._advance(amount, self.total or None)

    def reset(self) -> None:
        """pooch rewinds a finished bar to fill it exactly; ours is about to vanish."""

    close = reset
