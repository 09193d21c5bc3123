"""Timing the network and the cache of a streamed store."""

import math
from collections.abc import Iterator

import numpy as np

from dali_pipes.graph.pipeline import CompiledPipeline
from dali_pipes.sampling import Step
from dali_pipes.store.stream_cache import LONGEST
from dali_pipes.tools.profiling.figures import StageKind, StageTime
from dali_pipes.wrappers.config import Config
from dali_pipes.wrappers.runtime.read_ahead import Stretches
from dali_pipes.wrappers.runtime.timeline import Timeline

#: The most samples whose places are listed, and the most regions of the store that are fetched.
_SAMPLES, _REGIONS = 50_000, 96


def time_streaming(
    config: Config, pipeline: CompiledPipeline, timeline: Timeline, steps: Iterator[Step]
) -> list[StageTime]:
    """Fetch parts of a stretch of full length, and then read them again from the cache.

    An epoch's first batches would not do: they need a request a sample, and later ones far fewer.
    """
    step_count = math.ceil(_SAMPLES / config.batching.batch_size)
    taken, places = Stretches(steps, config, pipeline).take(step_count)
    shards, offsets, lengths = places.T
    regions = (shards << 40) + offsets // LONGEST
    chosen = np.random.default_rng(0).permutation(np.unique(regions))[:_REGIONS]
    is_fetched = np.isin(regions, chosen)
    fetched, fetched_share = places[is_fetched], float(lengths[is_fetched].sum() / lengths.sum())
    samples = sum(len(step.rows) for step in taken)

    def timed(stage: StageKind) -> StageTime:
        with timeline.span(stage):
            config.source.read_bytes(fetched)
        seconds = timeline.events[-1].seconds / fetched_share
        return StageTime(stage, stage, seconds / len(taken) * 1000, samples / seconds)

    return [timed("network"), timed("cache")]
