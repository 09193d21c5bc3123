"""A loader's progress through its epochs, and saving and restoring it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from dali_pipes.aliases import JsonObject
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

    def state(self, settings: JsonObject) -> JsonObject:
        return {"version": _STATE_VERSION, **self.delivered._asdict(), **settings}

    def restore(self, cursor: Cursor) -> None:
        """Go on from a saved cursor."""
        # A state from an epoch's last step names the start of the next one.
        self.ended = None if cursor.position else cursor.epoch - 1
        self.delivered, self.looks = cursor, 0
        if self.is_named and self.has_ended:  # `set_epoch` has named the epoch that is over
            self.upcoming = Cursor(cursor.epoch - 1)
        else:
            self.upcoming = cursor


def saved_cursor(state: object, settings: JsonObject) -> Cursor:
    """The cursor in a state. `settings` decide the order, and must be those it was saved with."""
    required = ("version", "epoch", "position")
    if not isinstance(state, Mapping) or any(key not in state for key in required):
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
    return Cursor(
        whole_number("The state's epoch", state["epoch"], 0),
        whole_number("The state's position", state["position"], 0),
    )
