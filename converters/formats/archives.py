"""Reading tar and zip archives, in place wherever that is possible."""

import gzip
import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from dali_pipes.converters.formats.sniff import really_at
from dali_pipes.converters.source import Span
from dali_pipes.errors import SourceError

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_NESTING = 4

_BROKEN = (
    tarfile.TarError,
    zipfile.BadZipFile,
    gzip.BadGzipFile,
    lzma.LZMAError,
    zlib.error,
    EOFError,
)


class Member(NamedTuple):
    """A file inside an archive. `parts` leads to it through any nested archives' names."""

    parts: tuple[str, ...]
    content: Span | SourceError


def stem(name: str) -> str | None:
    """A tar archive's name without its suffix; None for any other name."""
    suffix = next((suffix for suffix in SUFFIXES if name.lower().endswith(suffix)), None)
    return name[: -len(suffix)] if suffix else None


def is_clutter(name: str) -> bool:
    """Whether an operating system or a tool left this file or folder behind."""
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")


def read_members(path: Path, wanted: Callable[[str], bool]) -> dict[str, bytes]:
    """The small files of a tar or zip archive whose base names are wanted, by base name."""
    with _explained(path, path):
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as zipped:
                names = {PurePosixPath(name).name: name for name in zipped.namelist()}
                return {base: zipped.read(name) for base, name in names.items() if wanted(base)}
        with tarfile.open(path) as tar:
            return {
                base: _open(tar, info).read()
                for info in tar
                if info.isfile() and wanted(base := PurePosixPath(info.name).name)
            }


def extract(path: Path, folder: Path) -> None:
    """Unpack a downloaded archive. No member can land outside `folder`."""
    with _explained(path, path):
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as zipped:
                zipped.extractall(folder)
        else:
            with tarfile.open(path) as tar:
                tar.extractall(folder, filter="data")


def index(path: Path, scratch: Path, wanted: Callable[[str], bool]) -> Iterator[Member]:
    """Where each wanted file of a tar lies, nested tars included.

    Members of a plain tar are read in place later. Compressed ones allow no such jump, so they
    are unpacked once, end to end, into one spool file in `scratch`.
    """
    with path.open("rb") as file, (scratch / "spool").open("ab") as spool:
        yield from _Indexer(path, spool, wanted).walk(file, (), 0, 1)


class _Indexer:
    def __init__(self, path: Path, spool: IO[bytes], wanted: Callable[[str], bool]) -> None:
        self.path, self.spool, self.wanted = path, spool, wanted

    def walk(
        self, file: IO[bytes], outer: tuple[str, ...], start: int | None, depth: int
    ) -> Iterator[Member]:
        """`start` is where `file` begins in the archive on disk, if it lies there as it is."""
        name = self.path.joinpath(*outer)
        if depth > MAX_NESTING:
            raise SourceError(f"{name} is nested more than {MAX_NESTING} archives deep.")
        with _explained(name, None if outer else self.path), tarfile.open(fileobj=file) as tar:
            start = start if tar.fileobj is file else None
            for info in tar:
                own = tuple(part for part in PurePosixPath(info.name).parts if part.strip("/."))
                if not own or info.isdir() or any(map(is_clutter, own)):
                    continue
                parts = outer + own
                if info.isfile() and stem(own[-1]) is not None:
                    inner = None if start is None else start + info.offset_data
                    yield from self.walk(_open(tar, info), parts, inner, depth + 1)
                elif self.wanted(own[-1]):
                    yield Member(parts, self._locate(tar, info, start))
            _check_end(tar)

    def _locate(
        self, tar: tarfile.TarFile, info: tarfile.TarInfo, start: int | None
    ) -> Span | SourceError:
        if start is not None and info.isfile() and not info.issparse():
            return Span(str(self.path), start + info.offset_data, info.size)
        try:
            member = _open(tar, info)
        except (KeyError, RecursionError):
            return SourceError(f"it is a link to {info.linkname!r}, which is not in the archive")
        offset = self.spool.tell()
        shutil.copyfileobj(member, self.spool)
        return Span(self.spool.name, offset, self.spool.tell() - offset)


def _open(tar: tarfile.TarFile, info: tarfile.TarInfo) -> IO[bytes]:
    member = tar.extractfile(info)
    if member is None:
        raise KeyError(info.name)
    return member


def _check_end(tar: tarfile.TarFile) -> None:
    """`tarfile` takes a cut or garbled header for the end, and silently drops the rest."""
    assert tar.fileobj is not None
    tar.fileobj.seek(tar.offset)
    if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError(f"it is cut short or garbled at byte {tar.offset:,}")


@contextmanager
def _explained(name: Path, on_disk: Path | None) -> Iterator[None]:
    try:
        yield
    except _BROKEN as error:
        kind = really_at(on_disk) if on_disk else ""
        cause = str(error).splitlines()[0].rstrip(":")
        raise SourceError(f"{name} is not a whole archive{kind}: {cause}; get it again.") from None
