"""Limits on input. They lie well above what real datasets need."""

import os
import stat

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


def check_size(name: object, size: int, most: int | None = None) -> None:
    most = most or BYTES
    if size > most:
        raise SourceError(f"{name} has {size:,} bytes, more than the limit of {most:,}")


def check_pixels(height: int, width: int) -> None:
    if height * width > PIXELS:
        raise SourceError(f"it has {width:,} × {height:,} pixels, over the limit of {PIXELS:,}")


def file_size(path: StrPath, name: object) -> int:
    """It refuses a pipe or a device, which could be read for ever."""
    status = os.stat(path)
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        raise SourceError(f"{name} is a pipe or a device, not a file")
    return status.st_size
