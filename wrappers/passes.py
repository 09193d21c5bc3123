"""Passes over a loader: each `for` loop's way through an epoch, and what others must know of it."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from dali_pipes.errors import OptionError, warn
from dali_pipes.sampling import Cursor, Progress, Step
from dali_pipes.sampling.order import Sharding
from dali_pipes.sampling.schedule import check_position
from dali_pipes.wrappers.agreement import Agreement
from dali_pipes.wrappers.class_mix import warn_of_few_classes
from dali_pipes.wrappers.config import Config

if TYPE_CHECKING:
    from accelerate.data_loader import DataLoaderStateMixin

#: So many looks in a row at an epoch's first batch are more likely a training loop.
_MANY_LOOKS = 4


class Passes:
    """The passes of one loader. `agreement` compares them with those of the other ranks."""

    def __init__(self, agreement: Agreement | None) -> None:
        self.agreement = agreement
        #: Those that have begun and not ended, oldest first.
        self.under_way: list[Pass] = []
        #: The share of the batches whose mix of classes has been looked at.
        self.checked_sharding: Sharding | None = None

    @contextmanager
    def open(self, config: Config, progress: Progress) -> Iterator["Pass"]:
        """Begin a pass where `progress` stands."""
        new = Pass(self, config, progress)
        with ExitStack() as ending:
            new.accelerate = _tell_accelerate(config, ending)
            self.under_way.append(new)
            ending.callback(self.under_way.remove, new)
            yield new


class Pass:
    """It keeps the loader's progress up to date as its steps are taken."""

    def __init__(self, passes: Passes, config: Config, progress: Progress) -> None:
        self._passes, self._config, self._progress = passes, config, progress
        self.accelerate: DataLoaderStateMixin | None = None
        self.sharding = config.sharding()
        self.steps, self.cursor = config.schedule.begin(progress.upcoming)
        check_position(self.steps, self.cursor.position)
        self.largest_batch = self.steps.largest(self.sharding)
        #: How many steps this rank takes. In evaluation the first rank may take one more.
        self.length = self._count(self.sharding)
        self._length_on_first_rank = self._count(replace(self.sharding, rank=0))
        self._taken = 0

        if passes.agreement:
            passes.agreement.begin(config, self.cursor, self._length_on_first_rank)
        if passes.checked_sharding != self.sharding:
            passes.checked_sharding = self.sharding
            warn_of_few_classes(config, self.steps, self.sharding, self.cursor)
        progress.begin()
        if progress.looks == _MANY_LOOKS and config.epochs_differ:
            warn(
                f"This loader has begun with the same batch {_MANY_LOOKS} times, since a look at "
                "one batch uses up no epoch. To train on next(iter(loader)), keep one iterator, or "
                "call set_epoch before each."
            )

    def before_step(self) -> None:
        self._check_is_alone()
        is_last = self._taken + 1 == self.length
        if self.accelerate:
            self.accelerate.end_of_dataloader = is_last
        if self._passes.agreement:
            self._passes.agreement.check(self._config, is_last_step=is_last)

    def after_step(self, step: Step) -> None:
        epoch = self.cursor.epoch
        self.cursor = Cursor(epoch, step.stop)
        self._taken += 1
        is_epoch_over = self._taken == self._length_on_first_rank
        self._progress.delivered = Cursor(epoch + 1) if is_epoch_over else self.cursor
        if self._taken == 2:  # taking one batch, as `next(iter(loader))` does, uses up no epoch
            self._progress.finish(epoch)

    def finish(self) -> None:
        """Called if the loop has run to its end."""
        if self._passes.agreement:
            self._passes.agreement.check(self._config)
        self._progress.finish(self.cursor.epoch)
        self._progress.delivered = self._progress.upcoming

    def _count(self, sharding: Sharding) -> int:
        return 0 if self._progress.has_ended else self.steps.count(sharding, self.cursor.position)

    def _check_is_alone(self) -> None:
        under_way = self._passes.under_way
        later = under_way[under_way.index(self) + 1 :]
        has_twin = any(other.cursor.epoch == self.cursor.epoch for other in later)
        if has_twin and self._config.epochs_differ:
            raise OptionError(
                "Two passes over one loader are under way, as in zip(loader, loader), and would "
                "give the same samples; make a second loader with another seed."
            )


def _tell_accelerate(config: Config, ending: ExitStack) -> "DataLoaderStateMixin | None":
    """Where a program has an `Accelerator`, announce the pass as its own loaders do.

    `accumulate` then steps at the epoch's last batch, and `gather_for_metrics` drops the samples
    with which `even_batches` filled it.
    """
    is_initialized = getattr(sys.modules.get("accelerate.state"), "is_initialized", None)
    if is_initialized is None or not is_initialized():
        return None
    from accelerate.data_loader import DataLoaderStateMixin
    from accelerate.state import GradientState

    state = DataLoaderStateMixin()
    state.gradient_state = GradientState()
    state.begin()
    ending.callback(state.end)
    batching = config.batching
    if batching.even_batches and not batching.drop_last:
        global_batch = batching.batch_size * config.sharding().world_size
        state.remainder = config.schedule.epoch_length % global_batch
    return state
