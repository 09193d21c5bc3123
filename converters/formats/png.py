"""Writing PNGs that decode quickly."""

import struct
import zlib

import numpy as np

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_UP = 2


def quick_png(pixels: np.ndarray) -> bytes:
    """`H×W×C` uint8, with each row as its difference from the one above.

    Usual encoders choose the Paeth filter for photos, which a decoder must undo byte by byte.
    Pillow has no option for the filter.
    """
    height, width, channels = pixels.shape
    rows = pixels.reshape(height, -1)
    lines = np.full((height, 1 + width * channels), _UP, np.uint8)
    lines[:, 1:] = rows
    lines[1:, 1:] -= rows[:-1]
    packer = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
    chunks = [
        b"IHDR" + struct.pack(">IIBB3x", width, height, 8, 2 if channels == 3 else 0),
        b"IDAT" + packer.compress(lines.data) + packer.flush(),
        b"IEND",
    ]
    framed = (
        (len(c) - 4).to_bytes(4, "big") + c + zlib.crc32(c).to_bytes(4, "big") for c in chunks
    )
    return _SIGNATURE + b"".join(framed)
