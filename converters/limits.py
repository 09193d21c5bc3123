"""Bounds on input, well above what real datasets need, past which it is refused at once."""

from dali_pipes.errors import SourceError

#: Of one image. Pillow's own default limit lies just above.
PIXELS = 175_000_000
#: Archives inside archives.
NESTING = 4
#: Of any one file that is read whole: an image, an annotation file, or an IDX file's data.
BYTES = 2 << 30


def check_size(name: object, size: int) -> None:
    if size > BYTES:
        raise SourceError(f"{name} has {size:,} bytes, more than the limit of {BYTES:,}")
