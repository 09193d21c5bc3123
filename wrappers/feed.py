"""Serving the batch at any place, by guessing that the one after it is wanted next."""

import ctypes
import functools
import itertools
import os
import weakref
from collections.abc import Iterator
from typing import Any

from dali_pipes.ordering import Order, Sharding, Shuffler, Step
from dali_pipes.wrappers.batches import BatchMaker, Setup
from dali_pipes.wrappers.epochs import Place
from dali_pipes.wrappers.handover import claim
from dali_pipes.wrappers.prefetch import Prefetcher
from dali_pipes.wrappers.recipe import Recipe

#: Buffers of ever-changing sizes fragment glibc's heap, which then grows from epoch to epoch
#: unless its free pages are handed back.
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", lambda padding: None)


class Feed:
    """A wrong guess, as after a `break` or a peek, only costs the batches made in vain."""

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        self.device, self.process = setup.device, os.getpid()
        self._group = recipe.group(setup.batch_size)
        build = functools.partial(BatchMaker, recipe, setup)
        self._prefetcher = Prefetcher(build, setup.prefetch, setup.device)
        self._source: Shuffler | Order | None = None
        self._guess: tuple[Sharding, Place] | None = None
        self.close = weakref.finalize(self, self._prefetcher.close)

    def take(self, source: Shuffler | Order, sharding: Sharding, place: Place) -> tuple[Step, Any]:
        guess, self._guess = self._guess, None  # so it stays after an error or Ctrl-C below
        if source is not self._source or guess != (sharding, place):
            self._source = source
            self._prefetcher.start(groups(source, sharding, place, self._group))
        step, batch = self._prefetcher.take()
        if sharding.count(len(source), step.stop):
            self._guess = sharding, Place(step.epoch, step.stop)
        elif isinstance(source, Shuffler):
            self._guess = sharding, Place(step.epoch + 1)
        claim(batch, self.device)
        return step, batch


def groups(
    source: Shuffler | Order, sharding: Sharding, place: Place, size: int
) -> Iterator[list[Step]]:
    """The rest of an epoch and, where their order is known, all later ones, `size` steps a time."""
    for epoch in [place.epoch] if isinstance(source, Order) else itertools.count(place.epoch):
        order = source if isinstance(source, Order) else source.order(epoch)
        steps = sharding.steps(order, epoch, place.position if epoch == place.epoch else 0)
        while group := list(itertools.islice(steps, size)):
            yield group
        del order, steps  # before the next epoch's order is made
        _trim_heap(0)
