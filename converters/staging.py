"""Building a store beside its destination, and moving it into place when it is whole."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dali_pipes.errors import StoreError
from dali_pipes.store import manifest


def holds_store(out: Path) -> bool:
    """Whether `out` is a store. Anything else that is there, and not empty, is an error."""
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return False
    if not manifest.is_store(out):
        raise StoreError(
            f"{out} exists and is not a store, so it is never overwritten; choose another out=."
        )
    return True


@contextmanager
def workspace(out: Path) -> Iterator[Path]:
    """An empty folder beside `out`, which one process holds at a time and none leaves behind."""
    out.parent.mkdir(parents=True, exist_ok=True)
    folder = out.with_name(f".{out.name}.partial")
    with _locked(out.with_name(f".{out.name}.lock")):
        try:
            _clear(folder, out)
            folder.mkdir()
            yield folder
        finally:
            _clear(folder, out)


def publish(built: Path, out: Path) -> None:
    """Replace `out` by the finished store in a workspace."""
    for path in (*built.iterdir(), built):
        _flush(path)
    if holds_store(out):
        out.rename(built.with_name("replaced"))
    built.rename(out)
    _flush(out.parent)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Like `filelock`, but the file goes again, so a waiter may have to lock its successor."""
    while True:
        with path.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if _is_at(file.fileno(), path):
                try:
                    yield
                finally:
                    path.unlink()
                return


def _clear(folder: Path, out: Path) -> None:
    replaced = folder / "replaced"
    if replaced.exists() and not out.exists():  # stopped between the two renames of `publish`
        replaced.rename(out)
    shutil.rmtree(folder, ignore_errors=True)


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
