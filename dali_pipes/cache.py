"""The user's cache folder, and the lock by which processes take turns at a folder."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

#: What `flock` gives on Lustre without that mount option, and on NFS without its lock service.
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def cache_folder() -> Path:
    """Where stores and downloads go when the user names no place."""
    if chosen := os.environ.get("DALI_PIPES_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dali-pipes"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock a folder or a file. The lock file is deleted afterwards, so waiters must retry.

    Without `flock` it is a lease, which its holder renews and which others take once it has lapsed.
    """
    folder.parent.mkdir(parents=True, exist_ok=True)
    path = folder.with_name(f".{folder.name}.lock")
    while True:
        with path.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX)
                if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    continue
            except OSError as error:
                if error.errno in _NO_FLOCK:
                    break
                if error.errno in (errno.ENOENT, errno.ESTALE):  # its last holder has deleted it
                    continue
                raise
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
                fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough after a fork
            return
    from filelock import SoftFileLease

    path.unlink(missing_ok=True)
    with SoftFileLease(path.with_suffix(".lease"), lease_duration=60):
        yield


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of files, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
