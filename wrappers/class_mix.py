"""Noticing that a block shuffle leaves the batches short of classes."""

import itertools

import numpy as np

from dali_pipes.errors import warn
from dali_pipes.sampling import Cursor, ShuffleSchedule
from dali_pipes.sampling.order import Sharding
from dali_pipes.sampling.schedule import Steps
from dali_pipes.store import kind_in
from dali_pipes.wrappers.config import Config

_BATCHES_LOOKED_AT = 8
#: The share of a full shuffle's classes below which training may suffer.
_LEAST_SHARE = 0.6


def warn_of_few_classes(config: Config, steps: Steps, sharding: Sharding, cursor: Cursor) -> None:
    """It compares this rank's first batches with as many samples from all over the store."""
    schedule, source = config.schedule, config.source
    if not (isinstance(schedule, ShuffleSchedule) and schedule.blocks) or config.recipe.parts:
        return
    main = kind_in(source, source.default_target[0])
    batches = list(itertools.islice(steps.steps(sharding, cursor), _BATCHES_LOOKED_AT))
    if not (main.is_class and main.field.annotated and batches):
        return

    def count_classes(rows: np.ndarray) -> int:
        return len(np.unique(source.read_column(main.stem, rows)))

    random = np.random.default_rng(0)
    pool = len(source) if schedule.indices is None else schedule.indices
    found = np.mean([count_classes(step.rows) for step in batches])
    usual = np.mean([count_classes(random.choice(pool, len(step.rows))) for step in batches])
    if found < _LEAST_SHARE * usual:
        warn(
            f"A batch has about {found:.0f} classes where a full shuffle would give {usual:.0f}, "
            f"since {source.title} is sorted by class and is read in blocks. Stream a copy from "
            "store.save(out, shuffle=True)."
        )
