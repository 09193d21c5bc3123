"""Memory maps of a store's files."""

import mmap
import resource
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dali_pipes.errors import StoreError, is_bug


def map_column(path: Path, rows: int | None) -> np.ndarray:
    """A read-only `.npy` column, which must have `rows` rows where that is known."""
    try:
        # A plain view, because slicing the `memmap` subclass costs microseconds each time.
        column = np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    except Exception as error:  # NumPy's header parser raises half a dozen types
        if is_bug(error):
            raise
        raise StoreError(f"{path} cannot be read: {error}. Convert again.") from None
    if rows is not None and column.shape[:1] != (rows,):
        raise StoreError(f"{path} has shape {column.shape}, not {rows:,} rows. Convert again.")
    return column


def spans(offsets: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ranges from `offsets[row]` up to `offsets[row + 1]`, joined, and their lengths."""
    starts = offsets[rows]
    lengths = offsets[rows + 1] - starts
    jumps = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    return jumps + np.arange(len(jumps)), lengths


class Shards:
    """The tar shards, whose members are found by (shard, offset, length)."""

    def __init__(self, paths: Sequence[Path]) -> None:
        _allow_open_files(len(paths))
        self._maps = []
        for path in paths:
            try:
                with path.open("rb") as file:
                    self._maps.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            except (OSError, ValueError) as error:
                raise StoreError(f"{path} cannot be mapped: {error}.") from None
        self._bytes = [np.frombuffer(mapped, np.uint8) for mapped in self._maps]

    def read(self, places: np.ndarray) -> list[np.ndarray]:
        """Views of these byte ranges. The kernel starts to read them in the background."""
        views = []
        for shard, offset, length in places.tolist():
            slack = offset % mmap.PAGESIZE
            self._maps[shard].madvise(mmap.MADV_WILLNEED, offset - slack, length + slack)
            views.append(self._bytes[shard][offset : offset + length])
        return views


def _allow_open_files(count: int) -> None:
    """Raise the limit on open files, often about a thousand. Each map keeps one open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if count > 100 and 0 < soft < hard:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + count, hard), hard))
