"""Batch schedules, which say what rows form each step of a rank."""

import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from dali_pipes.sampling.order import Order, Sharding, Step, generator
from dali_pipes.sampling.progress import Cursor


class Steps(Protocol):
    """Steps that the prefetch thread can list by itself, without running a user's code."""

    def count(self, sharding: Sharding, position: int = 0) -> int:
        """How many steps a rank has left in an epoch, from this position on."""

    def steps(self, sharding: Sharding, cursor: Cursor) -> Iterator[Step]:
        """The rest of the cursor's epoch, and then any later epochs that are already known."""


class Schedule(Protocol):
    """The order of all epochs. `ShuffleSchedule` and `SamplerSchedule` implement it."""

    @property
    def shard(self) -> tuple[int, int] | None:
        """The (rank, world size), where the schedule itself fixes them."""

    def count(self, sharding: Sharding) -> int:
        """How many steps a rank has in a whole epoch."""

    def begin(self, cursor: Cursor) -> tuple[Steps, Cursor]:
        """Called on the user's thread when a pass starts: its steps, and where it really starts."""

    def state(self) -> dict[str, Any]:
        """The settings that a checkpoint must share to be resumed."""

    def copy(self) -> "Schedule":
        """A schedule that can be used without changing this one."""


@dataclass(frozen=True, eq=False)
class ShuffleSchedule:
    """All `length` rows or only `indices`, `repeats` times an epoch, shuffled or in order."""

    length: int
    indices: np.ndarray | None
    repeats: int
    shuffle: bool
    seed: int
    shard = None

    def order(self, epoch: int) -> Order:
        if self.indices is None and self.repeats == 1 and not self.shuffle:
            return Order(self.length)
        narrow = np.min_scalar_type(self.length)
        rows = np.arange(self.length, dtype=narrow) if self.indices is None else self.indices
        rows = np.tile(rows.astype(narrow, copy=False), self.repeats)
        if self.shuffle:
            generator("order", self.seed, epoch).shuffle(rows)
        return Order(len(rows), rows)

    def count(self, sharding: Sharding, position: int = 0) -> int:
        distinct = self.length if self.indices is None else len(self.indices)
        return sharding.count(distinct * self.repeats, position)

    def begin(self, cursor: Cursor) -> tuple[Steps, Cursor]:
        return self, cursor

    def steps(self, sharding: Sharding, cursor: Cursor) -> Iterator[Step]:
        yield from self.order(cursor.epoch).steps(sharding, cursor)
        for epoch in itertools.count(cursor.epoch + 1):
            yield from self.order(epoch).steps(sharding, Cursor(epoch))

    def state(self) -> dict[str, Any]:
        return {
            "shuffle": self.shuffle,
            "repeats": self.repeats,
            "indices": digest_of(self.indices),
        }

    def copy(self) -> "ShuffleSchedule":
        return self


def digest_of(indices: np.ndarray | None) -> str | None:
    return None if indices is None else hashlib.sha256(indices.data).hexdigest()[:16]
