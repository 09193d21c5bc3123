"""Which samples come when, and on which rank.

An epoch is one sequence of store rows, the same on all ranks. Ranks take turns along it: of a
global batch that starts at position `s`, rank `r` of `w` takes `s + r`, `s + r + w`, and so on.
One number therefore says how far all ranks have come, whatever their count and batch size.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dali_pipes.errors import OptionError, whole_number
from dali_pipes.sampling.progress import Cursor
from dali_pipes.sampling.rng import digest


class Step(NamedTuple):
    """One rank's share of the global batch that spans positions `start` to `stop`."""

    epoch: int
    start: int
    stop: int
    positions: np.ndarray
    rows: np.ndarray


@dataclass(frozen=True)
class Sharding:
    """How one rank cuts an epoch into batches. `even` gives all ranks as many steps."""

    batch_size: int
    rank: int
    world_size: int
    even: bool
    drop_last: bool

    def count(self, length: int, start: int = 0) -> int:
        """How many batches this rank gets from position `start` on."""
        full, rest = divmod(max(length - start, 0), self.batch_size * self.world_size)
        return full + (not self.drop_last and rest > (0 if self.even else self.rank))


@dataclass(frozen=True, eq=False)
class Order:
    """An epoch's sequence. Position `p` holds `rows[p // stride]`, or row `p` without `rows`.

    `stride` is the world size for a sampler that gives only this rank's turns, and otherwise 1.
    """

    length: int
    rows: np.ndarray | None = None
    stride: int = 1

    def __len__(self) -> int:
        return self.length

    def at(self, positions: np.ndarray) -> np.ndarray:
        wrapped = positions % self.length
        return wrapped if self.rows is None else self.rows[wrapped // self.stride].astype(np.int64)

    def count(self, sharding: Sharding, position: int = 0) -> int:
        return sharding.count(self.length, position)

    def steps(self, sharding: Sharding, cursor: Cursor) -> Iterator[Step]:
        epoch, start = cursor
        for _ in range(self.count(sharding, start)):
            stop = min(start + sharding.batch_size * sharding.world_size, self.length)
            # A rank that the last batch leaves empty runs past the end, which wraps around.
            first = start + sharding.rank
            positions = np.arange(first, max(stop, first + 1), sharding.world_size)
            yield Step(epoch, start, stop, positions, self.at(positions))
            start = stop


def checked_rows(name: str, values: Any, store_length: int) -> np.ndarray:
    """A user's row numbers as a flat int64 array."""
    try:
        rows = np.asarray(values if hasattr(values, "__array__") else list(values))
    except (TypeError, ValueError):
        raise OptionError(f"{name} must give single row numbers, not {values!r:.80}.") from None
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        hint = "; for a mask, use np.flatnonzero(mask)" if rows.dtype == bool else ""
        raise OptionError(
            f"{name} must give single row numbers, not {rows.dtype} of shape {rows.shape}{hint}."
        )
    if (outside := rows[(rows < 0) | (rows >= store_length)]).size:
        raise OptionError(
            f"{name} gives the row {outside[0]:,}, but the store has {store_length:,} samples."
        )
    return rows.astype(np.int64)


def balanced(labels: Any, seed: int = 4711) -> np.ndarray:
    """Sorted indices with at most the mean class size from each class.

    They are drawn without replacement, and smaller classes stay whole. Unlabelled samples (-1)
    belong to no class and are left out.

    Args:
        labels: A class number for each sample, such as `store.labels`.
        seed: Chooses which samples of the larger classes are kept.

    Example:
        >>> loader = dp.Loader(store, train=True, indices=dp.balanced(store.labels))
    """
    labels = np.asarray(labels)
    if labels.ndim != 1 or (labels.size and labels.dtype.kind not in "iu"):
        raise OptionError(f"labels must be integers, not {labels.dtype} of shape {labels.shape}.")
    rows = np.flatnonzero(labels >= 0)
    if not rows.size:
        raise OptionError("There is nothing to balance: no sample has a label.")
    generator("balanced", whole_number("seed", seed, None)).shuffle(rows)
    rows = rows[np.argsort(labels[rows], kind="stable")]
    _, starts, counts = np.unique(labels[rows], return_index=True, return_counts=True)
    place_in_class = np.arange(len(rows)) - np.repeat(starts, counts)
    return np.sort(rows[place_in_class < len(rows) // len(counts)])


def generator(*key: object) -> np.random.RandomState:
    # NumPy keeps this generator's streams fixed across versions, so checkpoints outlive upgrades.
    return np.random.RandomState(divmod(digest(*key), 2**32))
