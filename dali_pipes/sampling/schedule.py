"""Batch schedules, which say what rows form each step of a rank."""

import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np

from dali_pipes.aliases import JsonObject
from dali_pipes.errors import OptionError
from dali_pipes.sampling.blocks import Blocks
from dali_pipes.sampling.order import Order, Sharding, Step, generator
from dali_pipes.sampling.progress import Cursor
from dali_pipes.store import Mixture


class Steps(Protocol):
    """Steps that the prefetch thread can list by itself, without running a user's code."""

    def count(self, sharding: Sharding, position: int = 0) -> int:
        """How many steps a rank has left in an epoch, from this position on."""

    def largest(self, sharding: Sharding) -> int:
        """The most samples that one of its steps has."""

    def steps(self, sharding: Sharding, cursor: Cursor) -> Iterator[Step]:
        """The rest of the cursor's epoch, and then any later epochs that are already known."""


class Schedule(Protocol):
    """The order of all epochs."""

    @property
    def epoch_length(self) -> int:
        """How many samples all ranks together get in an epoch."""

    @property
    def shard(self) -> tuple[int, int] | None:
        """The (rank, world size), where the schedule itself fixes them."""

    def count(self, sharding: Sharding) -> int:
        """How many steps a rank has in a whole epoch."""

    def begin(self, cursor: Cursor) -> tuple[Steps, Cursor]:
        """Called on the user's thread when a pass starts: its steps, and where it really starts."""

    def state(self) -> JsonObject:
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
    #: Set for a block shuffle.
    blocks: Blocks | None = field(default=None, kw_only=True)
    shard = None

    @property
    def epoch_length(self) -> int:
        return (self.length if self.indices is None else len(self.indices)) * self.repeats

    def order(self, epoch: int) -> Order:
        if self.indices is None and self.repeats == 1 and not self.shuffle:
            return Order(self.length)
        narrow = np.min_scalar_type(self.length)
        rows = np.arange(self.length, dtype=narrow) if self.indices is None else self.indices
        rows = np.tile(rows.astype(narrow, copy=False), self.repeats)
        return Order(len(rows), self._shuffled(rows, epoch) if self.shuffle else rows)

    def count(self, sharding: Sharding, position: int = 0) -> int:
        return sharding.count(self.epoch_length, position)

    def largest(self, sharding: Sharding) -> int:
        return sharding.batch_size

    def begin(self, cursor: Cursor) -> tuple[Steps, Cursor]:
        return self, cursor

    def steps(self, sharding: Sharding, cursor: Cursor) -> Iterator[Step]:
        yield from self.order(cursor.epoch).steps(sharding, cursor)
        for epoch in itertools.count(cursor.epoch + 1):
            yield from self.order(epoch).steps(sharding, Cursor(epoch))

    def state(self) -> JsonObject:
        return {
            "shuffle": "blocks" if self.blocks else self.shuffle,
            "repeats": self.repeats,
            "indices": self._indices_digest,
        }

    def copy(self) -> "ShuffleSchedule":
        return self

    @cached_property
    def _indices_digest(self) -> str | None:
        return digest_of(self.indices)

    def _shuffled(self, rows: np.ndarray, epoch: int) -> np.ndarray:
        random = generator("order", self.seed, epoch)
        if self.blocks:
            return self.blocks.shuffled(rows, random)
        random.shuffle(rows)
        return rows


@dataclass(frozen=True, eq=False)
class MixSchedule(ShuffleSchedule):
    """An epoch of the usual length, in which each part of a mixture has its share.

    A part's rows stand in a shuffled circle, and each epoch takes the next stretch of it. No row
    therefore comes again before all the others of its part have come.
    """

    mixture: Mixture

    def __post_init__(self) -> None:
        if not self._weights.sum():
            raise OptionError("The weights give none of these samples a share of the epoch.")

    def order(self, epoch: int) -> Order:
        ends = np.rint(np.cumsum(self._weights) / self._weights.sum() * self.epoch_length)
        quotas = np.diff(ends.astype(np.int64), prepend=0).tolist()
        stretches = [
            circle[(epoch * quota + np.arange(quota)) % len(circle)]
            for circle, quota in zip(self._circles, quotas, strict=True)
            if quota
        ]
        rows = np.concatenate(stretches)
        return Order(len(rows), self._shuffled(rows, epoch) if self.shuffle else np.sort(rows))

    def state(self) -> JsonObject:
        return {**super().state(), "weights": self.mixture.weights.tolist()}

    @cached_property
    def _weights(self) -> np.ndarray:
        parts, weights = self.mixture
        present = parts if self.indices is None else parts[self.indices]
        return np.asarray(weights * (np.bincount(present, minlength=len(weights)) > 0))

    @cached_property
    def _circles(self) -> list[np.ndarray]:
        rows = np.arange(self.length) if self.indices is None else self.indices
        random = generator("mixture", self.seed)
        rows = self.blocks.in_runs(rows, random) if self.blocks else random.permutation(rows)
        parts, rows = self.mixture.parts[rows], rows.astype(np.min_scalar_type(self.length))
        return [rows[parts == part] for part in range(len(self._weights))]


def check_position(steps: Steps, position: int) -> None:
    length = steps.count(Sharding(1, 0, 1, even=False, drop_last=False))
    if position > length:
        raise OptionError(
            f"The state's position, {position:,}, lies past the end of an epoch of {length:,}."
        )


def digest_of(indices: np.ndarray | None) -> str | None:
    return None if indices is None else hashlib.sha256(indices.data).hexdigest()[:16]
