"""Limits on input. They lie well above what real datasets need."""

from dali_pipes.errors import SourceError

#: The most pixels in one image. Pillow's own default limit lies just above.
PIXELS = 175_000_000
#: How deep archives may be nested.
NESTING = 4
#: The most bytes in a file that is read whole: an image, an annotation file, or an IDX file's data.
BYTES = 2 << 30


def check_size(name: object, size: int) -> None:
    if size > BYTES:
        raise SourceError(f"{name} has {size:,} bytes, more than the limit of {BYTES:,}")
