"""Choosing a loader's schedule, and the two that take their order from torch's samplers."""

import copy
from collections.abc import Iterable, Iterator, Sized
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from dali_pipes.aliases import JsonObject
from dali_pipes.errors import OptionError, one_of, whole_number
from dali_pipes.sampling import (
    BatchOrder,
    Blocks,
    Cursor,
    MixSchedule,
    Order,
    Parts,
    Schedule,
    Sharding,
    ShuffleSchedule,
    Steps,
)
from dali_pipes.sampling.rng import digest
from dali_pipes.sampling.schedule import digest_of
from dali_pipes.store import DataSource
from dali_pipes.store.views import checked_rows
from dali_pipes.wrappers import generators


@dataclass(frozen=True, eq=False)
class Ordering:
    """The arguments of `Loader` that decide which samples come when."""

    shuffle: bool | str | None
    sampler: Iterable[int] | None
    batch_sampler: Iterable[Iterable[int]] | None
    indices: np.ndarray | None
    repeats: int
    seed: int

    def schedule(
        self, source: DataSource, parts: Parts | None, train: bool, is_streamed: bool
    ) -> Schedule:
        """The schedule that they ask for. With `parts`, it orders those in place of rows."""
        length, indices = len(source), self.indices
        if parts:
            length = len(parts)
            indices = None if indices is None else parts.of_rows(indices)
        repeats = whole_number("repeats", self.repeats)
        mixture = source.mixture() if train else None
        self._check_one_order(is_mixture=mixture is not None)
        if self.sampler is not None:
            return SamplerSchedule(self.sampler, length, indices, repeats, self.seed)
        if self.batch_sampler is not None:
            return BatchSamplerSchedule(self.batch_sampler, length, indices, repeats, self.seed)

        shuffle = self.shuffle
        if shuffle is None:
            shuffle = "blocks" if train and is_streamed else train
        blocks = Blocks.of(source, parts) if shuffle == "blocks" else None
        if mixture is None:
            return ShuffleSchedule(
                length, indices, repeats, bool(shuffle), self.seed, blocks=blocks
            )
        if parts:
            mixture = mixture._replace(parts=mixture.parts[parts.rows()])
        return MixSchedule(
            length, indices, repeats, bool(shuffle), self.seed, mixture, blocks=blocks
        )

    def _check_one_order(self, is_mixture: bool) -> None:
        if isinstance(self.shuffle, str):
            one_of("shuffle", self.shuffle, (True, False, "blocks"))
        deciders = {
            "sampler": self.sampler is not None,
            "batch_sampler": self.batch_sampler is not None,
            f"shuffle={self.shuffle!r}": self.shuffle and not is_mixture,
            "the weights of concat": is_mixture,
        }
        given = [name for name, is_given in deciders.items() if is_given]
        if len(given) > 1:
            raise OptionError(f"{given[0]} and {given[1]} both decide the order; drop one.")


@dataclass(frozen=True, eq=False)
class SamplerSchedule:
    """A sampler's values count along `indices` where those are given, as in a torch `Subset`."""

    sampler: Any
    length: int
    indices: np.ndarray | None
    repeats: int
    seed: int

    def __post_init__(self) -> None:
        if not isinstance(self.sampler, Sized):
            raise OptionError(
                f"The sampler, a {type(self.sampler).__name__}, has no length, and the loader's "
                "length depends on it; give it __len__, or pass a list."
            )

    @property
    def epoch_length(self) -> int:
        return len(self.sampler) * self.repeats * self._stride

    @property
    def shard(self) -> tuple[int, int] | None:
        """The (rank, world size) of a sampler that shards by itself, as `DistributedSampler`."""
        for sampler in self._samplers:
            rank = getattr(sampler, "rank", None)
            world_size = getattr(sampler, "num_replicas", None)
            if rank is not None and world_size is not None:
                return rank, world_size
        return None

    def copy(self) -> "SamplerSchedule":
        """With a copy of the sampler, which may keep a state, but not of its dataset."""
        names = ("data_source", "dataset")
        datasets = [getattr(sampler, name, None) for sampler in self._samplers for name in names]
        try:
            sampler = copy.deepcopy(self.sampler, memo={id(kept): kept for kept in datasets})
        except Exception:  # it holds a lock or an open file
            sampler = copy.copy(self.sampler)
        return replace(self, sampler=sampler)

    def count(self, sharding: Sharding) -> int:
        return sharding.count(self.epoch_length)

    def state(self) -> JsonObject:
        return {"shuffle": "sampler", "repeats": self.repeats, "indices": self._indices_digest}

    def begin(self, cursor: Cursor) -> tuple[Steps, Cursor]:
        """A sampler is the user's code, so it runs now, and for this epoch only."""
        epoch, position = cursor
        with self._drawing(epoch):
            passes = [
                checked_rows("sampler", self.sampler, self._limit) for _ in range(self.repeats)
            ]
        rows = np.concatenate(passes)
        if len(rows) != len(self.sampler) * self.repeats:
            raise OptionError(
                f"The sampler gave {len(passes[-1]):,} indices, but its length is "
                f"{len(self.sampler):,}; the two must agree for every rank to take the same steps."
            )
        rows = rows if self.indices is None else self.indices[rows]
        order = Order(len(rows) * self._stride, rows, self._stride)
        return order, Cursor(epoch, position - position % self._stride)

    def _drawing(self, epoch: int) -> AbstractContextManager[None]:
        for sampler in self._samplers:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
                break
        return _seeded(self._samplers, self.seed, epoch)

    @cached_property
    def _indices_digest(self) -> str | None:
        return digest_of(self.indices)

    @property
    def _samplers(self) -> list[object]:
        return [self.sampler]

    @property
    def _limit(self) -> int:
        return self.length if self.indices is None else len(self.indices)

    @property
    def _stride(self) -> int:
        """A sampler that shards by itself gives only every n-th position of the epoch."""
        return self.shard[1] if self.shard else 1


@dataclass(frozen=True, eq=False)
class BatchSamplerSchedule(SamplerSchedule):
    """Here `sampler` gives lists of rows. Ranks share those out whole."""

    def __post_init__(self) -> None:
        if not isinstance(self.sampler, Iterable) or isinstance(self.sampler, Iterator):
            raise OptionError(
                f"batch_sampler is a {type(self.sampler).__name__}, which cannot give batches for "
                "every epoch; pass a batch sampler, or a list of lists."
            )

    @property
    def epoch_length(self) -> int:
        """All samples, as for a `DataLoader`: only a pass can tell what the batches hold."""
        return self._limit * self.repeats

    def count(self, sharding: Sharding) -> int:
        batches = len(self.sampler) * self.repeats * self._stride
        return replace(sharding, batch_size=1).count(batches)

    def state(self) -> JsonObject:
        return {**super().state(), "shuffle": "batch_sampler"}

    def begin(self, cursor: Cursor) -> tuple[Steps, Cursor]:
        epoch, position = cursor
        with self._drawing(epoch):
            batches = [
                checked_rows("Each batch of batch_sampler", batch, self._limit)
                for _ in range(self.repeats)
                for batch in self.sampler
            ]
        lengths = list(map(len, batches))
        if 0 in lengths:
            raise OptionError(f"Batch {lengths.index(0):,} of batch_sampler is empty.")
        rows = np.concatenate([np.zeros(0, np.int64), *batches])
        rows = rows if self.indices is None else self.indices[rows]
        order = BatchOrder(rows, np.cumsum([0, *lengths]), self._stride)
        return order, Cursor(epoch, position - position % self._stride)

    @property
    def _samplers(self) -> list[object]:
        """With the sampler that it draws from, as torch's `BatchSampler` has one."""
        return [self.sampler, getattr(self.sampler, "sampler", None)]


def _seeded(samplers: list[object], seed: int, epoch: int) -> AbstractContextManager[None]:
    """Make a sampler's draws a function of the epoch, the same on all ranks and after a restart."""
    seeds = {}
    for sampler in samplers:
        generator = getattr(sampler, "generator", None)
        if isinstance(generator, torch.Generator) and generator is not torch.default_generator:
            first_seed = generator.initial_seed()
            seeds[generator] = digest(first_seed, epoch) if epoch else first_seed
    return generators.seeded(digest("sampler", seed, epoch), seeds)
