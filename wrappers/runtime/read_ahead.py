"""Telling a store that is streamed or in place which bytes the coming steps will read.

A stream's steps are taken in stretches, and one is fetched while the one before it is used. The
longer a stretch, the longer its runs of bytes, and the fewer the requests. The first ones are
short, so that the first batch waits for little more than its own samples.
"""

import itertools
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from dali_pipes.graph.pipeline import CompiledPipeline
from dali_pipes.sampling import ShuffleSchedule, Step
from dali_pipes.store.fetcher import runs
from dali_pipes.wrappers.config import Config
from dali_pipes.wrappers.runtime import devices

_FIRST_STEPS, _GROWTH = 4, 4
#: How many steps ahead the images in place are read.
_STEPS_OF_FILES = 3
#: The most bytes in a stretch of all ranks together, unless that leaves a rank less than the least.
_MOST_BYTES, _LEAST_BYTES = 4 << 30, 256 << 20
#: Each run is a memory map, of which Linux allows a process 65,530.
_MOST_RUNS = 8192
#: The stretches that the cache holds for each rank: two, and the one that they share blocks with.
_HELD = 3
#: With less than this for each lane of a block shuffle, requests would be too many to keep up.
_LEAST_RUN = 256 << 10


class Stretches:
    """Cuts steps into stretches that the cache has room for."""

    def __init__(self, steps: Iterator[Step], config: Config, pipeline: CompiledPipeline) -> None:
        kinds, world_size = config.recipe.targets.kinds, config.sharding().world_size
        room = min(stream.room for stream in config.streams) // (_HELD * _ranks_here(config))
        wanted = max(_MOST_BYTES // world_size, _LEAST_BYTES)
        self._most_bytes = max(min(wanted, room), 1)
        self._coming = ((step, pipeline.places(step, kinds)) for step in steps)
        #: The steps whose places have been worked out, and that no stretch has yet.
        self._listed: list[tuple[Step, np.ndarray]] = []

    def take(self, count: int) -> tuple[list[Step], np.ndarray]:
        """At most `count` steps, and each (shard, offset, length) that they read."""
        listed = self._listed
        listed.extend(itertools.islice(self._coming, max(count - len(listed), 0)))
        count = min(count, len(listed))
        if not count:
            return [], np.zeros((0, 3), np.int64)
        while True:
            places = np.concatenate([places for _, places in listed[:count]])
            _, starts, stops = runs(places).T
            excess = max((stops - starts).sum() / self._most_bytes, len(starts) / _MOST_RUNS)
            if excess <= 1 or count == 1:
                break
            count = max(int(count / excess * 0.95), 1)
        chosen, self._listed = listed[:count], listed[count:]
        return [step for step, _ in chosen], places


class _Fetching(NamedTuple):
    steps: list[Step]
    #: The fetched bytes stay in the cache while this lives.
    held: object


def read_ahead(steps: Iterator[Step], config: Config, pipeline: CompiledPipeline) -> Iterator[Step]:
    """The same steps. Closing the iterator drops whatever has not been fetched yet."""
    stretches = Stretches(steps, config, pipeline)

    def stretch(count: int) -> _Fetching:
        taken, places = stretches.take(count)
        return _Fetching(taken, config.source.fetch_ahead(places) if taken else None)

    with ThreadPoolExecutor(1, "dali-pipes read-ahead") as helper:
        current = stretch(_FIRST_STEPS)
        yield from current.steps
        current = stretch(2 * _FIRST_STEPS)
        steps_before_fetching = _FIRST_STEPS  # so a look at one batch fetches little
        while current.steps:
            yield from current.steps[:steps_before_fetching]
            coming = helper.submit(stretch, _GROWTH * len(current.steps))
            yield from current.steps[steps_before_fetching:]
            current, steps_before_fetching = coming.result(), 0


def read_files_ahead(
    steps: Iterator[Step], config: Config, pipeline: CompiledPipeline
) -> Iterator[Step]:
    """The same steps, for images in place. Each one's files are read a few steps earlier."""
    kinds = config.recipe.targets.kinds
    coming: deque[Step] = deque()
    # A step may be planned a little after it is given, so its bytes are held for longer.
    held: deque[object] = deque(maxlen=2 * _STEPS_OF_FILES + 1)
    for step in steps:
        held.append(config.source.fetch_ahead(pipeline.places(step, kinds)))
        coming.append(step)
        if len(coming) > _STEPS_OF_FILES:
            yield coming.popleft()
    yield from coming


def check_cache(config: Config) -> None:
    """Refuse a `cache_limit` within which the order cannot be read ahead."""
    sharding, schedule = config.sharding(), config.schedule
    blocks = schedule.blocks if isinstance(schedule, ShuffleSchedule) else None
    share = _ranks_here(config) / sharding.world_size
    for stream in config.streams:
        sample_bytes = stream.size / len(stream)
        if clips := config.recipe.clips:
            sample_bytes *= min(clips.frames / stream.read_lengths("video.place").mean(), 1)
        stretch = sample_bytes * sharding.batch_size * _ranks_here(config)
        purpose = "these batches"
        if blocks:
            count, purpose = schedule.epoch_length, "the block shuffle"
            run = min(blocks.block_length(count) * blocks.sample_bytes / 12, _LEAST_RUN)
            stretch = max(stretch, blocks.lanes(count) * run * share)
        stream.check_room(int(min(_HELD * stretch, stream.size)), purpose)


def _ranks_here(config: Config) -> int:
    return min(devices.local_ranks(), config.sharding().world_size)
