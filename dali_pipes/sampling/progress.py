"""A loader's progress through its epochs, and saving and restoring it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from dali_pipes.errors import OptionError, whole_number

_STATE_VERSION = 1


class Cursor(NamedTuple):
    """An epoch, and how many of its samples all ranks together have been given."""

    epoch: int
    position: int = 0


_BEGINNING = Cursor(0)


@dataclass
class Progress:
    """`upcoming` is where the next pass starts, and `delivered` where a restored one would.

    The two differ after a `break`: the loader moves on to the next epoch, but its state still
    points at the samples that were left.
    """

    upcoming: Cursor = _BEGINNING
    delivered: Cursor = _BEGINNING
    #: Whether `set_epoch` has named the upcoming epoch, and no pass has begun since.
    is_named: bool = False
    #: The epoch at whose end a restored state stands, until a pass begins.
    ended: int | None = None
    #: How many passes in a row have begun at `upcoming`, without using it up.
    looks: int = 0

    @property
    def has_ended(self) -> bool:
        """Whether the upcoming epoch has no sample left."""
        return self.upcoming.epoch == self.ended

    def set_epoch(self, epoch: int) -> None:
        """Name the next pass's epoch. A position restored in that epoch, or at its end, is kept."""
        if whole_number("epoch", epoch, 0) != self.upcoming.epoch:
            self.upcoming = Cursor(int(epoch))
        self.delivered = Cursor(int(epoch) + 1) if self.has_ended else self.upcoming
        self.is_named, self.looks = True, 0

    def begin(self) -> None:
        """Note that a pass starts."""
        self.is_named, self.ended = False, None
        self.looks += 1

    def finish(self, epoch: int) -> None:
        """Make the next pass start the epoch after this one."""
        if self.upcoming.epoch == epoch:  # unless `set_epoch` has named another since
            self.upcoming = Cursor(epoch + 1)
        self.looks = 0

    def state(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return {"version": _STATE_VERSION, **self.delivered._asdict(), **settings}

    def restore(self, state: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
        """`settings` decide an epoch's order, and must be those that the state was saved with."""
        wanted = ("version", *Cursor._fields)
        if not isinstance(state, Mapping) or any(key not in state for key in wanted):
            raise OptionError(f"This is not the result of Loader.state_dict(): {state!r:.200}.")
        if state["version"] != _STATE_VERSION:
            raise OptionError(
                f"The state has version {state['version']!r}, but this dali-pipes reads version "
                f"{_STATE_VERSION}; upgrade dali-pipes."
            )
        differences = [
            f"{key} is {state.get(key)!r} in the state but {value!r} in this loader"
            for key, value in settings.items()
            if state.get(key) != value
        ]
        if differences:
            raise OptionError(f"The state belongs to another loader: {'; '.join(differences)}.")
        place = Cursor(
            *(whole_number(f"The state's {key}", state[key], 0) for key in Cursor._fields)
        )
        # A state from an epoch's last step names the start of the next one.
        self.ended = None if place.position else place.epoch - 1
        self.delivered, self.looks = place, 0
        self.upcoming = Cursor(place.epoch - 1) if self.is_named and self.has_ended else place
