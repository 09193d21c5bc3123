"""The IDX format of the MNIST family, gzipped or not."""

import gzip
import io
import math
import struct
import zlib

import numpy as np

from dali_pipes.converters import limits
from dali_pipes.converters.formats.sniff import really
from dali_pipes.errors import SourceError

_UNSIGNED_BYTES = 0x800


def parse(data: bytes, name: str, dimensions: int) -> np.ndarray:
    """The uint8 array in an IDX file that must have this many dimensions."""
    if data.startswith(b"\x1f\x8b"):
        data = _unzipped(data, name, dimensions)
    header = 4 + 4 * dimensions
    magic, expected = int.from_bytes(data[:4], "big"), _UNSIGNED_BYTES + dimensions
    if len(data) >= 4 and magic != expected:
        kind = "images" if dimensions == 3 else "labels"
        raise SourceError(
            f"{name} starts with the magic number {magic}, but IDX {kind} start with {expected}"
            f"{really(data)}; check that it is the right file."
        )
    if len(data) < header:
        raise SourceError(
            f"{name} has {len(data)} bytes, but its IDX header alone needs {header}; get it again."
        )
    shape = struct.unpack_from(f">{dimensions}I", data, 4)
    promised, found = math.prod(shape), len(data) - header
    described = " × ".join(f"{side:,}" for side in shape)
    if promised != found:
        raise SourceError(
            f"{name} holds {found:,} bytes of data, but its header ({described}) promises "
            f"{promised:,}; get it again."
        )
    if not promised:
        raise SourceError(f"{name} is empty: its header says {described}.")
    return np.frombuffer(data, np.uint8, offset=header).reshape(shape)


def _unzipped(data: bytes, name: str, dimensions: int) -> bytes:
    """Unpack only as much as the header announces, to be safe from a gzip bomb."""
    try:
        with gzip.open(io.BytesIO(data)) as file:
            header = file.read(4 + 4 * dimensions)
            magic = (_UNSIGNED_BYTES + dimensions).to_bytes(4, "big")
            if not header.startswith(magic) or len(header) < 4 + 4 * dimensions:
                return header + file.read(256)
            promised = math.prod(struct.unpack_from(f">{dimensions}I", header, 4))
            limits.check_size(f"{name}, by its header,", promised)
            return header + file.read(promised + (1 << 24))
    except (OSError, EOFError, zlib.error) as error:
        raise SourceError(f"{name} is a broken gzip file: {error}; get it again.") from None
