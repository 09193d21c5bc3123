"""Reading tar and zip archives, in place wherever that is possible."""

import contextlib
import gzip
import lzma
import os
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from dali_pipes.converters import limits
from dali_pipes.converters.formats.sniff import really_at
from dali_pipes.converters.source import Span
from dali_pipes.errors import SourceError

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".zip")
_BROKEN = (
    tarfile.TarError,
    zipfile.BadZipFile,
    gzip.BadGzipFile,
    lzma.LZMAError,
    zlib.error,
    EOFError,
)
_ZIP_NAMES_ARE_UTF8 = 0x800


class Member(NamedTuple):
    """A file inside an archive. `parts` leads to it through any nested archives' names."""

    parts: tuple[str, ...]
    content: Span | SourceError


#: The content of a member that was not asked for.
UNREAD = SourceError("it was not read")
_CLUTTER = ("__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini")


class _Entry(NamedTuple):
    """`offset` is set where the bytes lie in the archive's file as they are."""

    parts: tuple[str, ...]
    size: int
    offset: int | None
    open: Callable[[], IO[bytes]]


def stem(name: str) -> str | None:
    """An archive's name without its suffix; None for any other name."""
    suffix = next((suffix for suffix in SUFFIXES if name.lower().endswith(suffix)), None)
    return name[: -len(suffix)] if suffix else None


def is_clutter(name: str) -> bool:
    """Whether an operating system or a tool left this file or folder behind."""
    return name.startswith(".") or name.lower() in _CLUTTER


def read_members(path: Path, wanted: Callable[[str], bool]) -> dict[str, bytes]:
    """The files of an archive whose base names are wanted, by base name."""
    files = {}
    with path.open("rb") as file, _explained(path, path):
        for entry in _entries(file):
            if wanted(entry.parts[-1]):
                limits.check_size(path.joinpath(*entry.parts), entry.size)
                files[entry.parts[-1]] = entry.open().read()
    return files


def extract(path: Path, folder: Path) -> None:
    """Unpack a downloaded archive as plain files. None can land outside `folder`."""
    with path.open("rb") as file, _explained(path, path):
        for entry in _entries(file):
            target = folder.joinpath(*entry.parts)
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as copy:
                shutil.copyfileobj(entry.open(), copy)


def index(path: Path, scratch: Path, wanted: Callable[[str], bool]) -> Iterator[Member]:
    """Each file of an archive, nested ones included, and where it lies if it is wanted.

    Members of a plain tar are read in place later. The others are unpacked once, end to end,
    into `scratch`.
    """
    with path.open("rb") as file, (scratch / "spool").open("ab") as spool:
        yield from _Indexer(path, spool, wanted).walk(file, (), Span(str(path)), 1)


class _Indexer:
    def __init__(self, path: Path, spool: IO[bytes], wanted: Callable[[str], bool]) -> None:
        self.path, self.spool, self.wanted = path, spool, wanted

    def walk(
        self, file: IO[bytes], outer: tuple[str, ...], home: Span, depth: int
    ) -> Iterator[Member]:
        """`home` is where `file` begins on disk."""
        name = self.path.joinpath(*outer)
        if depth > limits.NESTING:
            raise SourceError(f"{name} is nested more than {limits.NESTING} archives deep.")
        with _explained(name, None if outer else self.path):
            for entry in _entries(file):
                parts, span = outer + entry.parts, None
                if entry.offset is not None:
                    span = Span(home.path, home.offset + entry.offset, entry.size)
                if stem(parts[-1]) is None:
                    wanted = self.wanted(parts[-1])
                    yield Member(parts, self._locate(entry, span) if wanted else UNREAD)
                elif span:
                    yield from self.walk(entry.open(), parts, span, depth + 1)
                else:
                    yield from self._walk_copy(entry, parts, depth + 1)

    def _walk_copy(self, entry: _Entry, parts: tuple[str, ...], depth: int) -> Iterator[Member]:
        """Seeking back in a compressed stream decompresses all before it again, so it is copied."""
        folder = os.path.dirname(self.spool.name)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as copy:
            shutil.copyfileobj(entry.open(), copy)
        with open(copy.name, "rb") as file:
            members = list(self.walk(file, parts, Span(copy.name), depth))
        if not any(getattr(content, "path", None) == copy.name for _, content in members):
            os.unlink(copy.name)
        yield from members

    def _locate(self, entry: _Entry, span: Span | None) -> Span | SourceError:
        offset = self.spool.tell()
        try:
            limits.check_size("it", entry.size)
            if span is not None:
                return span
            shutil.copyfileobj(entry.open(), self.spool)
            self.spool.flush()
        except (SourceError, zipfile.BadZipFile) as error:  # this member alone is bad
            return SourceError(str(error))
        return Span(self.spool.name, offset, self.spool.tell() - offset)


def _entries(file: IO[bytes]) -> Iterator[_Entry]:
    """An archive's files without clutter. The format comes from the bytes."""
    is_zip = file.read(4) in (b"PK\x03\x04", b"PK\x05\x06")
    file.seek(0)
    entries = _zip_entries(file) if is_zip else _tar_entries(file)
    for entry in entries:
        if entry.parts and not any(map(is_clutter, entry.parts)):
            yield entry


def _parts(name: str) -> tuple[str, ...]:
    """A member's path in parts, without `..` or a leading slash."""
    return tuple(part for part in name.replace("\\", "/").split("/") if part.strip("."))


def _zip_entries(file: IO[bytes]) -> Iterator[_Entry]:
    def open_member(info: zipfile.ZipInfo) -> IO[bytes]:
        try:
            return zipped.open(info)
        except RuntimeError as error:  # a password, or an unusual compression
            raise zipfile.BadZipFile(str(error)) from None

    with zipfile.ZipFile(file) as zipped:
        for info in zipped.infolist():
            name = info.filename
            if not info.flag_bits & _ZIP_NAMES_ARE_UTF8:  # macOS writes UTF-8 without saying so
                with contextlib.suppress(UnicodeError):
                    name = name.encode("cp437").decode()
            if not name.endswith(("/", "\\")):
                yield _Entry(_parts(name), info.file_size, None, partial(open_member, info))


def _tar_entries(file: IO[bytes]) -> Iterator[_Entry]:
    def open_member(info: tarfile.TarInfo) -> IO[bytes]:
        with contextlib.suppress(KeyError, RecursionError):
            if member := tar.extractfile(info):
                return member
        raise SourceError(f"it is a link to {info.linkname!r}, which is not in the archive")

    with tarfile.open(fileobj=file) as tar:
        for info in tar:
            plain = tar.fileobj is file and info.isfile() and not info.issparse()
            if not info.isdir():
                offset = info.offset_data if plain else None
                yield _Entry(_parts(info.name), info.size, offset, partial(open_member, info))
        # `tarfile` takes a cut or garbled header for the end, and silently drops the rest.
        assert tar.fileobj is not None
        tar.fileobj.seek(tar.offset)
        if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError(f"it is cut short or garbled at byte {tar.offset:,}")


@contextlib.contextmanager
def _explained(name: Path, on_disk: Path | None) -> Iterator[None]:
    try:
        yield
    except _BROKEN as error:
        kind = really_at(on_disk) if on_disk else ""
        cause = str(error).partition("\n")[0].rstrip(":")
        raise SourceError(f"{name} is not a whole archive{kind}: {cause}; get it again.") from None
