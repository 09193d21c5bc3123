"""What the cache folder holds, and removing those of its stores that nothing uses."""

import fcntl
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dali_pipes.cache import cache_folder, locked
from dali_pipes.errors import StoreError
from dali_pipes.store import manifest

#: The subfolders that hold stores: converted ones, and copies of those at URLs.
_OF_STORES = ("stores", "remote")


class Entry(NamedTuple):
    path: Path
    #: What it was made from, or else what it is for.
    source: str
    size: int
    #: When it was written, in seconds since 1970.
    written: float
    is_store: bool
    is_in_use: bool


def entries() -> list[Entry]:
    """Each store, and each other folder as a whole."""
    found = []
    for folder in sorted(cache_folder().glob("*")):
        paths = sorted(folder.glob("*")) if folder.name in _OF_STORES else [folder]
        for path in paths:
            with suppress(FileNotFoundError):  # another process has just removed it
                if path.is_dir():
                    found.append(_entry(path, may_be_store=folder.name in _OF_STORES))
    return found


def remove(entry: Entry) -> bool:
    """Remove a store, unless it has come into use."""
    with locked(entry.path):
        if _is_in_use(entry.path):
            return False
        # A half-deleted store must never stand under its name.
        doomed = entry.path.with_name(f".{entry.path.name}.removed")
        shutil.rmtree(doomed, ignore_errors=True)
        entry.path.rename(doomed)
        shutil.rmtree(doomed)
    return True


def _entry(path: Path, may_be_store: bool) -> Entry:
    size = sum(file.lstat().st_size for file in path.rglob("*") if not file.is_dir())
    is_store = may_be_store and not path.is_symlink() and manifest.is_store(path)
    source = ""
    if is_store:
        with suppress(StoreError):  # it is damaged, or from a later version
            origin = manifest.read(path).source
            source = " ".join(filter(None, [origin.name, origin.split, origin.root]))
    return Entry(path, source, size, path.stat().st_mtime, is_store, is_store and _is_in_use(path))


def _is_in_use(store: Path) -> bool:
    """An open store holds a shared lock on each file. Where locks do not work, it may be open."""
    for column in store.rglob("filename.offsets.npy"):
        try:
            with column.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return True
    return False
