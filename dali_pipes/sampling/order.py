"""Which samples come when, and on which rank.

An epoch is one sequence of store rows, the same on all ranks. Ranks take turns along it: of a
global batch that starts at position `s`, rank `r` of `w` takes `s + r`, `s + r + w`, and so on.
One number therefore says how far all ranks have come, whatever their count and batch size.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dali_pipes.errors import OptionError, whole_number
from dali_pipes.sampling.progress import Cursor
from dali_pipes.sampling.rng import BatchRng, digest


class Step(NamedTuple):
    """One rank's share of the global batch that spans positions `start` to `stop`."""

    epoch: int
    start: int
    stop: int
    positions: np.ndarray
    rows: np.ndarray
    #: The epoch from which its samples take their partners, as for a mosaic.
    order: "Order | None" = None


@dataclass(frozen=True)
class Sharding:
    """How one rank cuts an epoch into batches. `even` gives all ranks as many steps.

    With `padded`, as accelerate needs it, ranks take whole batches in turn, and the epoch wraps
    around until the last of them are full.
    """

    batch_size: int
    rank: int
    world_size: int
    even: bool
    drop_last: bool
    padded: bool = False

    def count(self, length: int, start: int = 0) -> int:
        """How many batches this rank gets from position `start` on."""
        full, rest = divmod(max(length - start, 0), self.batch_size * self.world_size)
        if self.drop_last or rest == 0:
            return full
        has_last_batch = self.even or self.padded or rest > self.rank
        return full + 1 if has_last_batch else full

    def positions(self, start: int, stop: int) -> np.ndarray:
        """This rank's share of a global batch. Positions past the epoch's end wrap around."""
        if self.padded:
            return start + self.rank * self.batch_size + np.arange(self.batch_size)
        first = start + self.rank
        return np.arange(first, max(stop, first + 1), self.world_size)

    def samples(self, length: int) -> int:
        """How many samples this rank gets in an epoch, counting those that `drop_last` drops."""
        full, rest = divmod(length, self.batch_size * self.world_size)
        has_last = replace(self, drop_last=False).count(rest)
        return full * self.batch_size + has_last * len(self.positions(0, rest))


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

    def partners(self, random: BatchRng) -> np.ndarray:
        """A random row for each sample. It is one of the epoch's, and so never a held-out one."""
        return self.at(random.integers(0, self.length))

    def count(self, sharding: Sharding, position: int = 0) -> int:
        return sharding.count(self.length, position)

    def largest(self, sharding: Sharding) -> int:
        return sharding.batch_size

    def steps(self, sharding: Sharding, cursor: Cursor) -> Iterator[Step]:
        epoch, start = cursor
        for _ in range(self.count(sharding, start)):
            stop = min(start + sharding.batch_size * sharding.world_size, self.length)
            positions = sharding.positions(start, stop)
            yield Step(epoch, start, stop, positions, self.at(positions), self)
            start = stop


@dataclass(frozen=True, eq=False)
class BatchOrder:
    """An epoch of whole batches, of which batch `n` is `rows[offsets[n]:offsets[n + 1]]`.

    Ranks take turns along the batches, so here a cursor's position counts batches. `stride` is as
    for `Order`.
    """

    rows: np.ndarray
    offsets: np.ndarray
    stride: int = 1

    def count(self, sharding: Sharding, position: int = 0) -> int:
        return self._numbers.count(replace(sharding, batch_size=1), position)

    def largest(self, sharding: Sharding) -> int:
        return int(np.diff(self.offsets).max(initial=1))

    def steps(self, sharding: Sharding, cursor: Cursor) -> Iterator[Step]:
        for step in self._numbers.steps(replace(sharding, batch_size=1), cursor):
            laps, number = divmod(int(step.positions[0]), len(self._numbers))
            number, turn = divmod(number, self.stride)
            indices = np.arange(*self.offsets[number : number + 2])
            positions = (indices + laps * len(self.rows)) * self.stride + turn
            order = Order(len(self.rows), self.rows)
            yield step._replace(positions=positions, rows=self.rows[indices], order=order)

    @property
    def _numbers(self) -> Order:
        return Order((len(self.offsets) - 1) * self.stride)


def balanced(labels: ArrayLike, seed: int = 4711) -> np.ndarray:
    """Sorted indices with at most the mean class size from each class.

    They are drawn without replacement, and smaller classes stay whole. Unlabelled samples (-1)
    belong to no class and are left out.

    Args:
        labels: A class number for each sample, such as `store.labels`.
        seed: Chooses which samples of the larger classes are kept.

    Examples:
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
    rank_in_class = np.arange(len(rows)) - np.repeat(starts, counts)
    return np.sort(rows[rank_in_class < len(rows) // len(counts)])


def generator(*key: object) -> np.random.RandomState:
    # NumPy keeps this generator's streams fixed across versions, so checkpoints outlive upgrades.
    return np.random.RandomState(divmod(digest(*key), 2**32))
