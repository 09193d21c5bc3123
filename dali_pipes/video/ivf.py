"""IVF, the container of stored VP9: a header, and then one record a packet.

The header followed by any run of records that starts at a key frame is a whole file too. A clip is
therefore cut out by its offsets, and loading neither scans nor seeks. The packets of other codecs,
and of sound, are stored as the same records.
"""

import struct
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

#: Records that lie one after another.
Packets: TypeAlias = bytes | np.ndarray
#: Every frame whose number is a multiple of this is a key frame.
GROUP = 16
#: The nominal frame rate. Real times are in a column.
RATE = 30
HEADER_BYTES = 32
RECORD = struct.Struct("<Iq")
#: The number of a packet that shows no frame, such as one that an edit list hides.
NO_FRAME = -(2**63)


def header(width: int, height: int, frames: int = 0) -> bytes:
    return struct.pack(
        "<4sHH4sHHIIQ", b"DKIF", 0, HEADER_BYTES, b"VP90", width, height, RATE, 1, frames
    )


def record(packet: bytes, number: int) -> bytes:
    """`number` is the frame that the packet shows, or the sample at which its sound starts."""
    return RECORD.pack(len(packet), number) + packet


def records(data: Packets) -> Iterator[tuple[int, memoryview]]:
    """Each record's number and packet."""
    view = data.data if isinstance(data, np.ndarray) else memoryview(data)
    offset = 0
    while offset < len(view):
        length, number = RECORD.unpack_from(view, offset)
        offset += RECORD.size
        yield number, view[offset : offset + length]
        offset += length
