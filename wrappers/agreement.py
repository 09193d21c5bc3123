"""Telling ranks that their loaders differ, without any call that waits for another rank."""

import hashlib
import json
import os
import traceback
from collections import Counter
from typing import Any

import torch.distributed as dist

from dali_pipes.errors import OptionError
from dali_pipes.wrappers.config import Config

_made: Counter[str] = Counter()


def loader_name() -> str:
    """A name that a new loader has on every rank: the lines that make it, and how often they have.

    A loader that only some ranks make therefore shifts no other's name.
    """
    frames = traceback.walk_stack(None)
    lines = [(os.path.basename(frame.f_code.co_filename), line) for frame, line in frames]
    place = hashlib.sha256(ascii(lines).encode()).hexdigest()[:16]
    _made[place] += 1
    return f"dali-pipes/{place}/{_made[place]}"


def check_agreement(name: str, config: Config) -> None:
    """The first rank to come leaves its settings in the process group's store, for the rest."""
    sharding, joined = config.sharding(), dist.is_available() and dist.is_initialized()
    if not joined or not 1 < sharding.world_size == dist.get_world_size():
        return
    own: dict[str, Any] = {"store": config.state["store"]}
    if config.schedule.shard is None:  # or else the sampler shares the epoch out
        own = {**config.state, "batch_size": config.batch_size}
        own["seed"] = own["seed"] if own["shuffle"] else None
    mine = json.dumps({"rank": sharding.rank, "path": config.source.title, "settings": own})
    board = dist.distributed_c10d._get_default_store()  # noqa: SLF001 (it has no public name)
    first = json.loads(board.compare_set(name, "", mine))
    differences = [
        f"the store is {config.source.title} against {first['path']}, with other contents"
        if key == "store"
        else f"{key} is {value!r} against {first['settings'].get(key)!r}"
        for key, value in own.items()
        if value != first["settings"].get(key)
    ]
    if differences:
        raise OptionError(
            f"Rank {sharding.rank} disagrees with rank {first['rank']}: {'; '.join(differences)}. "
            "Ranks share out one epoch, so give all the same store, seed and order. For a loader "
            "that is one rank's alone, pass world_size=1."
        )
