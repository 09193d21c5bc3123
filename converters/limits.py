"""Limits on input. They lie well above what real datasets need."""

import os
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image

from dali_pipes.aliases import StrPath
from dali_pipes.errors import SourceError

#: The most pixels in one image. Pillow's own default limit lies just above.
PIXELS = 175_000_000
#: How deep archives may be nested.
NESTING = 4
#: The most bytes in a file that is read whole: an image, an annotation file, or an IDX file's data.
BYTES = 2 << 30
#: The same for a CSV file. Open Images' table of boxes has 2.3 GB.
TABLE_BYTES = 4 << 30


#: The limits that conversions under way have been given, and Pillow's own from before the first.
_raised: list[int] = []
_pillows_own: list[int | None] = []
_lock = threading.Lock()


def most_pixels() -> int:
    return max(_raised, default=PIXELS)


def raised_limit() -> int | None:
    """What a worker process must pass to `pixel_limit` to have this one's limit."""
    return max(_raised, default=None)


@contextmanager
def pixel_limit(most: int | None) -> Iterator[None]:
    """Set the limit for this whole process, since Pillow has only one. None leaves it alone."""
    if most is None:
        yield
        return
    with _lock:
        if not _raised:
            _pillows_own.append(Image.MAX_IMAGE_PIXELS)
        _raised.append(most)
        Image.MAX_IMAGE_PIXELS = None
    try:
        yield
    finally:
        with _lock:
            _raised.remove(most)
            if not _raised:
                Image.MAX_IMAGE_PIXELS = _pillows_own.pop()


def check_size(name: object, size: int, most: int | None = None) -> None:
    most = most or BYTES
    if size > most:
        raise SourceError(f"{name} has {size:,} bytes, more than the limit of {most:,}")


def check_pixels(height: int, width: int) -> None:
    if height * width > most_pixels():
        raise SourceError(
            f"it has {width:,} × {height:,} pixels, over the limit of {most_pixels():,}; "
            "for files that you trust, raise it with max_pixels="
        )


def file_size(path: StrPath, name: object) -> int:
    """It refuses a pipe or a device, which could be read for ever."""
    status = os.stat(path)
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        raise SourceError(f"{name} is a pipe or a device, not a file")
    return status.st_size
