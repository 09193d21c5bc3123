"""Checking that images really have the sizes for which their batch was planned.

A plan rests on the store's column of sizes, but DALI goes by each file's own header. The two
differ only in a damaged store.
"""

import re
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from dali_pipes.errors import StoreError
from dali_pipes.fields import Size
from dali_pipes.store import DataSource

_SEGMENT, _JPEG_SIZE, _PNG_SIZE = map(struct.Struct, (">BBH", ">HH", ">II"))
_JPEG_FRAMES = (0xC0, 0xC1, 0xC2)
_PPM_SIZE = re.compile(rb"P[56]\s(?P<width>\d+)\s(?P<height>\d+)\s")
_NPY_SIZE = re.compile(rb"'shape': \((?P<height>\d+), (?P<width>\d+),")


class PlannedFiles(NamedTuple):
    """One field's files in a batch, each with its row and its planned (height, width)."""

    field: str
    rows: np.ndarray
    files: Sequence[np.ndarray]
    sizes: np.ndarray
    #: Whether DALI's image decoder reads them.
    are_encoded: bool = True


def check_headers(source: DataSource, planned: PlannedFiles) -> None:
    """Call it once the files have been read, so that it never waits for a disk."""
    check_sizes(source, planned.field, planned.rows, map(_size_in, planned.files), planned.sizes)


def check_sizes(
    source: DataSource,
    field: str,
    rows: np.ndarray,
    found: Iterable[Sequence[int] | None],
    planned: np.ndarray,
) -> None:
    """`found` has each row's real (height, width), or None where that is unknown."""
    for row, size, (height, width) in zip(rows.tolist(), found, planned.tolist(), strict=True):
        if size is None:
            raise damaged(source, row, f"its {field} cannot be decoded")
        if size != (height, width):
            cause = f"its {field} has {size[0]}×{size[1]} pixels, but is listed as {height}×{width}"
            raise damaged(source, row, cause)


def damaged(source: DataSource, row: int, cause: str) -> StoreError:
    if getattr(source, "is_live", False):
        return StoreError(f"{source.filename(row)}: {cause}.")
    return StoreError(
        f"{source.filename(row)} (sample {row} of {source.title}): {cause}, so the store has been "
        "damaged; Store.verify() names the files."
    )


def _size_in(file: np.ndarray) -> Size | None:
    """The size that the header of a stored JPEG, PNG, PPM or NumPy file states."""
    data = file.data
    try:
        if data[0] == 0xFF:
            return _jpeg_size(data)
        if data[0] == 0x89:
            width, height = _PNG_SIZE.unpack_from(data, 16)
            return height, width
    except (IndexError, struct.error):
        return None
    head = bytes(data[:128])
    found = _PPM_SIZE.match(head) or _NPY_SIZE.search(head)
    return (int(found["height"]), int(found["width"])) if found else None


def _jpeg_size(data: memoryview) -> Size | None:
    offset = 2
    while True:
        start, marker, length = _SEGMENT.unpack_from(data, offset)
        if start != 0xFF:
            return None
        if marker in _JPEG_FRAMES:
            height, width = _JPEG_SIZE.unpack_from(data, offset + 5)
            return height, width
        offset += 2 + length
