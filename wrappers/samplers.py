"""The batch schedule that takes each epoch's order from a torch sampler."""

import copy
import random
from collections.abc import Iterator, Sized
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from dali_pipes.errors import OptionError
from dali_pipes.sampling import Cursor, Order, Sharding, Steps, checked_rows
from dali_pipes.sampling.rng import digest
from dali_pipes.sampling.schedule import digest_of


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
    def shard(self) -> tuple[int, int] | None:
        """The (rank, world size) of a sampler that shards by itself, as `DistributedSampler`."""
        rank, world_size = (getattr(self.sampler, name, None) for name in ("rank", "num_replicas"))
        return None if rank is None or world_size is None else (rank, world_size)

    def copy(self) -> "SamplerSchedule":
        """With a copy of the sampler, which may keep a state, but not of its dataset."""
        shared = (getattr(self.sampler, name, None) for name in ("data_source", "dataset"))
        try:
            sampler = copy.deepcopy(self.sampler, {id(value): value for value in shared})
        except Exception:  # it holds a lock or an open file
            sampler = copy.copy(self.sampler)
        return replace(self, sampler=sampler)

    def count(self, sharding: Sharding) -> int:
        return sharding.count(len(self.sampler) * self.repeats * self._stride)

    def state(self) -> dict[str, Any]:
        return {"shuffle": "sampler", "repeats": self.repeats, "indices": digest_of(self.indices)}

    def begin(self, cursor: Cursor) -> tuple[Steps, Cursor]:
        """A sampler is the user's code, so it runs now, and for this epoch only."""
        epoch, position = cursor
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)
        limit = self.length if self.indices is None else len(self.indices)
        with _seeded(self.sampler, self.seed, epoch):
            passes = [checked_rows("sampler", self.sampler, limit) for _ in range(self.repeats)]
        rows = np.concatenate(passes)
        if len(rows) != len(self.sampler) * self.repeats:
            raise OptionError(
                f"The sampler gave {len(passes[-1]):,} indices, but its length is "
                f"{len(self.sampler):,}; the two must agree for every rank to take the same steps."
            )
        rows = rows if self.indices is None else self.indices[rows]
        order = Order(len(rows) * self._stride, rows, self._stride)
        return order, Cursor(epoch, position - position % self._stride)

    @property
    def _stride(self) -> int:
        return self.shard[1] if self.shard else 1


@contextmanager
def _seeded(sampler: Any, seed: int, epoch: int) -> Iterator[None]:
    """Make a sampler's draws a function of the epoch, the same on all ranks and after a restart.

    Every generator that it might use is seeded for the moment, and then put back as it was.
    """
    key = digest("sampler", seed, epoch)
    seeds = {torch.default_generator: key}
    own = getattr(sampler, "generator", None)
    if isinstance(own, torch.Generator) and own is not torch.default_generator:
        seeds[own] = digest(own.initial_seed(), epoch) if epoch else own.initial_seed()
    with ExitStack() as restore:
        for generator, value in seeds.items():
            restore.callback(generator.set_state, generator.get_state())
            generator.manual_seed(value)
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        random.seed(key)
        np.random.seed(key % 2**32)
        yield
