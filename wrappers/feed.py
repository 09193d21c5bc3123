"""Serving the batch at any place, by guessing that the one after it is wanted next."""

import ctypes
import functools
import itertools
import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from dali_pipes.ordering import Order, Sharding, Shuffler, Step
from dali_pipes.wrappers.batches import BatchMaker, Recipe, claim
from dali_pipes.wrappers.epochs import Place
from dali_pipes.wrappers.prefetch import Prefetcher

#: Buffers of ever-changing sizes fragment glibc's heap, which then grows from epoch to epoch
#: unless its free pages are handed back.
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", lambda padding: None)


class Feed:
    """A wrong guess, as after a `break` or a peek, only costs the batches made in vain."""

    def __init__(
        self, recipe: Recipe, batch_size: int, num_threads: int, device: torch.device
    ) -> None:
        self.device, self.process = device, os.getpid()
        build = functools.partial(BatchMaker, recipe, batch_size, num_threads, device)
        self._prefetcher = Prefetcher(build)
        self._source: Shuffler | Order | None = None
        self._guess: tuple[Sharding, Place] | None = None
        self.close = weakref.finalize(self, self._prefetcher.close)

    def take(self, source: Shuffler | Order, sharding: Sharding, place: Place) -> tuple[Step, Any]:
        guess, self._guess = self._guess, None  # so it stays after an error or Ctrl-C below
        if source is not self._source or guess != (sharding, place):
            self._source = source
            self._prefetcher.start(_steps(source, sharding, place))
        step, batch = self._prefetcher.take()
        if sharding.count(len(source), step.stop):
            self._guess = sharding, Place(step.epoch, step.stop)
        elif isinstance(source, Shuffler):
            self._guess = sharding, Place(step.epoch + 1)
        claim(batch, self.device)
        return step, batch


def _steps(source: Shuffler | Order, sharding: Sharding, place: Place) -> Iterator[Step]:
    """The rest of an epoch and, where their order is known, all later ones."""
    if isinstance(source, Order):
        yield from sharding.steps(source, *place)
        _trim_heap(0)
        return
    for epoch in itertools.count(place.epoch):
        start = place.position if epoch == place.epoch else 0
        yield from sharding.steps(source.order(epoch), epoch, start)
        _trim_heap(0)
