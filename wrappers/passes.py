"""The passes over one loader that are under way, and what accelerate needs to know of them."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from dali_pipes.errors import OptionError
from dali_pipes.wrappers.config import Config


@dataclass(eq=False)
class Pass:
    #: The passes of the loader that have begun and not ended, oldest first.
    others: list["Pass"]
    #: None where every epoch has the same order, so that two passes are meant to be alike.
    epoch: int | None
    accelerate: Any

    def advance(self, last: bool) -> None:
        """Called before each batch."""
        later = self.others[self.others.index(self) + 1 :]
        if self.epoch is not None and any(other.epoch == self.epoch for other in later):
            raise OptionError(
                "Two passes over one loader are under way, as in zip(loader, loader), and would "
                "give the same samples; make a second loader with another seed."
            )
        if self.accelerate:
            self.accelerate.end_of_dataloader = last


class Passes:
    def __init__(self) -> None:
        self._open: list[Pass] = []

    @contextmanager
    def open(self, epoch: int, config: Config) -> Iterator[Pass]:
        with ExitStack() as ending:
            accelerate = _tell_accelerate(config, ending)
            this = Pass(self._open, epoch if config.epochs_differ else None, accelerate)
            self._open.append(this)
            ending.callback(self._open.remove, this)
            yield this


def _tell_accelerate(config: Config, ending: ExitStack) -> Any:
    """Where a program has an `Accelerator`, announce the pass as its own loaders do.

    `accumulate` then steps at the epoch's last batch, and `gather_for_metrics` drops the samples
    with which `even_batches` filled it.
    """
    if not getattr(sys.modules.get("accelerate.state"), "is_initialized", bool)():
        return None
    from accelerate.data_loader import DataLoaderStateMixin
    from accelerate.state import GradientState

    state = DataLoaderStateMixin()
    state.gradient_state = GradientState()
    state.begin()
    ending.callback(state.end)
    if config.even_batches and not config.drop_last:
        state.remainder = config.schedule.epoch_length % (
            config.batch_size * config.sharding().world_size
        )
    return state
