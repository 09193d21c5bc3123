"""Telling ranks that their loaders differ, without any call that waits for another rank."""

import hashlib
import json
import os
import traceback
from collections import Counter
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from dali_pipes.errors import OptionError
from dali_pipes.sampling import Cursor
from dali_pipes.wrappers.config import Config

_made: Counter[str] = Counter()


class Agreement:
    """One loader's comparisons. The first rank to reach one leaves its facts in the group's store.

    A rank may take passes that the others do not, such as a look at a few batches, so counting
    passes cannot tell which belong together. Two things can. Where a loop has collectives, the
    number of collectives so far is the same on all ranks. Where it has none, the passes that run
    to their end come in the same order.
    """

    def __init__(self) -> None:
        self._name, self._is_new = _loader_name(), True
        #: The facts of each pass that has run to its end, without repeats.
        self._completed: list[dict[str, Any]] = []
        #: Those of the current pass until they are compared, and the collectives before it.
        self._facts: dict[str, Any] | None = None
        self._collectives = 0

    def begin(self, config: Config, cursor: Cursor, steps: int) -> None:
        """A pass starts at the cursor. `steps` is their number on rank 0."""
        is_new, self._is_new, self._facts = self._is_new, False, None
        joined = dist.is_available() and dist.is_initialized()
        if not joined or not 1 < config.sharding().world_size == dist.get_world_size():
            return
        facts = _settings(config)
        if is_new:
            self._compare("settings", config, facts)
        self._facts = {"the position": cursor.position, **facts}
        if config.epochs_differ:
            self._facts["the epoch"] = cursor.epoch
        if config.train:
            self._facts["the number of steps"] = steps
        self._collectives = _collectives()

    def check(self, config: Config, is_last_step: bool = False) -> None:
        """Called before each step, and after the last."""
        facts = self._facts
        if facts is None:
            return
        if (collectives := _collectives()) != self._collectives:
            self._facts = None
            self._compare(f"collective {collectives}", config, facts)
        elif is_last_step and config.epochs_differ and facts not in self._completed:
            self._completed.append(facts)
            self._compare(f"pass {len(self._completed)}", config, facts)

    def _compare(self, occasion: str, config: Config, facts: dict[str, Any]) -> None:
        rank, title = config.sharding().rank, config.source.title
        mine = json.dumps({"rank": rank, "path": title, "facts": facts})
        board = dist.distributed_c10d._get_default_store()  # noqa: SLF001 (it has no public name)
        first = json.loads(board.compare_set(f"{self._name}/{occasion}", "", mine))
        differences = [
            f"the store is {title} against {first['path']}, with other contents"
            if key == "store"
            else f"{key} is {value!r} against {first['facts'].get(key)!r}"
            for key, value in facts.items()
            if value != first["facts"].get(key)
        ]
        if differences:
            raise OptionError(
                f"Rank {rank} disagrees with rank {first['rank']}: {'; '.join(differences)}. Ranks "
                "share out one epoch, so give all the same store, seed, order and state, and call "
                "set_epoch on all after one has taken batches alone. For a loader that is one "
                "rank's alone, pass world_size=1."
            )


def _settings(config: Config) -> dict[str, Any]:
    if config.schedule.shard is not None:  # the sampler shares the epoch out
        return {"store": config.state["store"]}
    return {
        **config.state,
        "seed": config.seed if config.state["shuffle"] else None,
        "batch_size": config.batch_size,
        "train": config.train,
        "drop_last": config.drop_last,
        "even_batches": config.even_batches,
    }


def _collectives() -> int:
    """How many this rank has started in the default group. Not every back end counts them."""
    with suppress(AttributeError, RuntimeError):
        world: Any = dist.group.WORLD
        return int(world._get_sequence_number_for_group())  # noqa: SLF001 (it has no public name)
    return 0


def _loader_name() -> str:
    """A name that a new loader has on every rank: the lines that make it, and how often they have.

    A loader that only some ranks make therefore shifts no other's name.
    """
    frames = traceback.walk_stack(None)
    lines = [(os.path.basename(frame.f_code.co_filename), line) for frame, line in frames]
    place = hashlib.sha256(ascii(lines).encode()).hexdigest()[:16]
    _made[place] += 1
    return f"dali-pipes/{place}/{_made[place]}"
