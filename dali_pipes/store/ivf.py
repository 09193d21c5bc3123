"""IVF, the container of stored VP9: a header, and then one record a frame.

The header followed by any run of records that starts at a key frame is a whole file too. A clip is
therefore cut out by its offsets, and loading neither scans nor seeks.
"""

import struct

#: Every frame whose number is a multiple of this is a key frame.
GROUP = 16
#: The nominal frame rate. Real times are in a column.
RATE = 30
HEADER_BYTES = 32


def header(width: int, height: int, frames: int = 0) -> bytes:
    return struct.pack(
        "<4sHH4sHHIIQ", b"DKIF", 0, HEADER_BYTES, b"VP90", width, height, RATE, 1, frames
    )


def record(packet: bytes, number: int) -> bytes:
    return struct.pack("<IQ", len(packet), number) + packet
