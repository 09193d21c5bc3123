"""Timing the network and the cache of a streamed store."""

from collections.abc import Iterator

import numpy as np

from dali_pipes.sampling import Step
from dali_pipes.store.stream_cache import LONGEST
from dali_pipes.tools.profiling.figures import StageKind, StageTime
from dali_pipes.wrappers.config import Config
from dali_pipes.wrappers.runtime.read_ahead import Stretches
from dali_pipes.wrappers.runtime.timeline import Timeline

#: The most samples whose places are listed, and the most regions of the store that are fetched.
_SAMPLES, _REGIONS = 50_000, 96


def time_streaming(config: Config, timeline: Timeline, steps: Iterator[Step]) -> list[StageTime]:
    """Fetch parts of a stretch of full length, and then read them again from the cache.

    An epoch's first batches would not do: they need a request a sample, and later ones far fewer.
    """
    taken, places = Stretches(steps, config).take(-(-_SAMPLES // config.batch_size))
    regions = (places[:, 0] << 40) + places[:, 1] // LONGEST
    chosen = np.random.default_rng(0).permutation(np.unique(regions))[:_REGIONS]
    part = places[np.isin(regions, chosen)]
    samples = sum(len(step.rows) for step in taken)

    def timed(stage: StageKind) -> StageTime:
        with timeline.span(stage):
            config.source.read_bytes(part)
        seconds = timeline.events[-1].seconds * float(places[:, 2].sum() / part[:, 2].sum())
        return StageTime(stage, stage, seconds / len(taken) * 1000, samples / seconds)

    return [timed("network"), timed("cache")]
