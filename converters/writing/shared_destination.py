"""A store's destination as an executor's workers reach it, so that no image passes the caller.

Where a shard ends depends on the sizes of all samples before it. So workers first prepare samples
and report those sizes, and then each writes whole shards as the caller has laid them out. Bytes
that are not in a source file wait in between in a spool file at the destination.
"""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO

from dali_pipes.aliases import Record
from dali_pipes.cache import flush
from dali_pipes.converters.source import Span
from dali_pipes.errors import DaliPipesError, StoreError
from dali_pipes.store.remote import SCRATCH, Remote

#: Starts the path of a `Span` that lies in a spool file.
_SPOOLED = "spool:"


class UnreachableError(StoreError):
    """A worker does not see the destination."""


class Spool:
    """Where one task leaves bytes. This one hands them to the caller, who writes the shards."""

    def __init__(self, folder: Path) -> None:
        #: For files that a task writes on the way.
        self.folder = folder

    def keep(self, data: bytes | Span) -> bytes | Span:
        return data


@contextmanager
def local_spool(folder: Path) -> Iterator[Spool]:
    yield Spool(folder)


class _FileSpool(Spool):
    def __init__(self, folder: Path, file: IO[bytes], name: str) -> None:
        self.folder, self._file, self._name = folder, file, name

    def keep(self, data: bytes | Span) -> bytes | Span:
        if isinstance(data, Span) and not data.path.startswith(str(self.folder)):
            return data
        start = self._file.tell()
        self._file.writelines(data.pieces() if isinstance(data, Span) else [data])
        return Span(_SPOOLED + self._name, start, self._file.tell() - start)


@dataclass(frozen=True)
class SharedDestination:
    """The shards go into `folder`, or with a `url` into that URL's `subfolder`.

    Spool files lie in a folder for each `run`, so that a task that has outlived its conversion
    cannot disturb the next one.
    """

    folder: Path
    scratch: Path
    url: str | None = None
    options: Record | None = None
    subfolder: str | None = None
    run: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_remote"}

    @contextmanager
    def opened(self) -> Iterator[None]:
        """The caller's part: it leaves a mark by which workers know that they see it too."""
        mark = self.scratch / self.run / "mark"
        mark.parent.mkdir()
        mark.write_bytes(b"1")
        if self._remote:
            self._remote.remove(SCRATCH, recursive=True)
            self._remote.put(mark, self._at_url(mark.name))
        yield
        if self._remote:
            self._remote.remove(SCRATCH, recursive=True)

    def sizes(self) -> dict[str, int]:
        """The files that are at the URL already."""
        if not self._remote:
            return {}
        prefix, sizes = self._in_store(""), self._remote.sizes()
        return {
            name.removeprefix(prefix): size
            for name, size in sizes.items()
            if name.startswith(prefix)
        }

    def remove(self, name: str) -> None:
        (self.folder / name).unlink(missing_ok=True)
        if self._remote:
            self._remote.remove(self._in_store(name))

    @contextmanager
    def spool(self) -> Iterator[Spool]:
        with self.workbench() as folder:
            path = folder / uuid.uuid4().hex
            with path.open("wb") as file:
                yield _FileSpool(folder, file, path.name)
            if path.stat().st_size and self._remote:
                self._remote.put(path, self._at_url(path.name))
            elif path.stat().st_size:
                path.rename(folder.parent / path.name)

    @contextmanager
    def workbench(self) -> Iterator[Path]:
        """A worker's temporary folder."""
        try:
            if self._remote:
                self._remote.read(self._at_url("mark"), 0, 1)
            folder = tempfile.mkdtemp(dir=None if self._remote else self.scratch / self.run)
        except (OSError, DaliPipesError) as error:
            raise UnreachableError(str(error)) from None
        try:
            yield Path(folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def at_hand(self, data: bytes | Span, workbench: Path) -> bytes | Span:
        """The same bytes, in a file that this worker can open."""
        name = spool_of(data)
        if name is None:
            return data
        assert isinstance(data, Span)
        path = (workbench if self._remote else workbench.parent) / name
        if self._remote and not path.exists():
            self._remote.download(self._at_url(name), path)
        return data._replace(path=str(path))

    def deliver(self, file: Path) -> None:
        if self._remote:
            self._remote.put(file, self._in_store(file.name))
        else:
            flush(file)
            os.replace(file, self.folder / file.name)

    def drop(self, spools: Iterable[str]) -> None:
        for name in spools:
            if self._remote:
                self._remote.remove(self._at_url(name))
            else:
                (self.scratch / self.run / name).unlink(missing_ok=True)

    @cached_property
    def _remote(self) -> Remote | None:
        return Remote(self.url, self.options) if self.url else None

    def _at_url(self, name: str) -> str:
        return f"{SCRATCH}/{self.run}/{name}"

    def _in_store(self, name: str) -> str:
        return f"{self.subfolder}/{name}" if self.subfolder else name


def spool_of(data: bytes | Span) -> str | None:
    """The name of the spool file that holds these bytes, if one does."""
    if isinstance(data, Span) and data.path.startswith(_SPOOLED):
        return data.path.removeprefix(_SPOOLED)
    return None
