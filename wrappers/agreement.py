"""Telling ranks that their loaders differ, without any call that waits for another rank."""

import hashlib
import json
import os
import traceback
from collections import Counter
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from dali_pipes.aliases import JsonObject
from dali_pipes.errors import OptionError
from dali_pipes.sampling import Cursor
from dali_pipes.wrappers.config import Config

#: How many loaders each call stack has made.
_loaders_made: Counter[str] = Counter()
#: For each name from `_name_in_lockstep`, how many loaders of this rank have had it.
_lockstep_names: Counter[str] = Counter()


class Agreement:
    """One loader's comparisons. The first rank to reach one leaves its facts in the group's store.

    A rank may make loaders and take passes that the others do not, such as a look at a few batches,
    so counting cannot tell which belong together. These are taken to be twins:

    - Loaders that the same lines of code have made.
    - Their passes that run to the end, in that order.
    - Passes with the same collectives between their steps, as under DDP. This holds for loaders of
      one store wherever they were made.
    """

    def __init__(self) -> None:
        self._name = _name_from_call_stack()
        self._is_new = True
        #: The facts of each pass that has run to its end, without repeats.
        self._completed: list[JsonObject] = []
        #: Those of the current pass, until they have been compared.
        self._facts: JsonObject | None = None
        self._collectives_before_pass = 0

    def begin(self, config: Config, cursor: Cursor, steps: int) -> None:
        """A pass starts at the cursor. `steps` is their number on rank 0."""
        was_new, self._is_new = self._is_new, False
        self._facts = None
        if not _spans_the_group(config):
            return
        settings = _settings(config)
        if was_new:
            _compare(f"{self._name}/settings", config, settings)
        self._facts = {"the position": cursor.position, **settings}
        if config.epochs_differ:
            self._facts["the epoch"] = cursor.epoch
        if config.batching.train:
            self._facts["the number of steps"] = steps
        self._collectives_before_pass = _collectives()

    def check(self, config: Config, is_last_step: bool = False) -> None:
        """Called before each step, and after the last."""
        facts = self._facts
        if facts is None:
            return
        before, now = self._collectives_before_pass, _collectives()
        if now != before:
            self._facts = None
            _compare(f"{self._name}/collective {now}", config, facts)
            _compare(_name_in_lockstep(config, before, now), config, facts)
        elif is_last_step and config.epochs_differ and facts not in self._completed:
            self._completed.append(facts)
            _compare(f"{self._name}/pass {len(self._completed)}", config, facts)


def _compare(occasion: str, config: Config, facts: JsonObject) -> None:
    """Raise if a rank that came to this occasion earlier had other facts."""
    rank, title = config.sharding().rank, config.source.title
    ours = json.dumps({"rank": rank, "path": title, "facts": facts})
    group_store = dist.distributed_c10d._get_default_store()  # noqa: SLF001 (it has no public name)
    first = json.loads(group_store.compare_set(f"dali-pipes/{occasion}", "", ours))
    differences = []
    for key, value in facts.items():
        theirs = first["facts"].get(key)
        if value == theirs:
            continue
        if key == "store":
            differences.append(f"the store is {title} against {first['path']}, with other contents")
        else:
            differences.append(f"{key} is {value!r} against {theirs!r}")
    if differences:
        raise OptionError(
            f"Rank {rank} disagrees with rank {first['rank']}: {'; '.join(differences)}. Ranks "
            "share out one epoch, so give all the same store, seed, order and state, and call "
            "set_epoch on all after one has taken batches alone. For a loader that is one "
            "rank's alone, pass world_size=1."
        )


def _spans_the_group(config: Config) -> bool:
    if not (dist.is_available() and dist.is_initialized()):
        return False
    return 1 < config.sharding().world_size == dist.get_world_size()


def _settings(config: Config) -> JsonObject:
    state, batching = config.state(), config.batching
    if config.schedule.shard is not None:  # the sampler shares the epoch out
        return {"store": state["store"]}
    return {
        **state,
        "seed": state["seed"] if state["shuffle"] else None,
        "batch_size": batching.batch_size,
        "train": batching.train,
        "drop_last": batching.drop_last,
        "even_batches": batching.even_batches,
    }


def _collectives() -> int:
    """How many this rank has started in the default group. Not every back end counts them."""
    with suppress(AttributeError, RuntimeError):
        world: Any = dist.group.WORLD
        return int(world._get_sequence_number_for_group())  # noqa: SLF001 (it has no public name)
    return 0


def _name_from_call_stack() -> str:
    """The lines that make a new loader, and how often they have.

    A loader that only some ranks make therefore shifts no other's name.
    """
    frames = traceback.walk_stack(None)
    lines = [(os.path.basename(frame.f_code.co_filename), line) for frame, line in frames]
    stack = hashlib.sha256(ascii(lines).encode()).hexdigest()[:16]
    _loaders_made[stack] += 1
    return f"{stack}/{_loaders_made[stack]}"


def _name_in_lockstep(config: Config, before: int, now: int) -> str:
    """A pass by its store and the collectives around it. Loaders in one `zip` are numbered."""
    name = f"{config.source.identity}/{config.batching.train}/{before} to {now}"
    _lockstep_names[name] += 1
    return f"{name}/{_lockstep_names[name]}"
