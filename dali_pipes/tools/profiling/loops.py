"""Timing a copy of the loader as a whole, alone and under a training step."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

from dali_pipes.graph.pipeline import DEPTH
from dali_pipes.sampling import Cursor, Step
from dali_pipes.tools.profiling.figures import Pace
from dali_pipes.wrappers.config import Config
from dali_pipes.wrappers.loader import Loader, copy_of
from dali_pipes.wrappers.runtime.producer import grouped
from dali_pipes.wrappers.runtime.sizing import group_size
from dali_pipes.wrappers.runtime.timeline import Timeline

TrainingStep = Callable[[Any], object]

#: Untimed steps, and the least time for which a loader without a step is timed.
_WARM_UP, _LEAST_SECONDS = 3, 0.5


class Loop:
    """Runs a copy of the user's loader, from its next position on and through any epoch's end.

    The number of calls to a step never depends on the clock, so ranks stay together.
    """

    def __init__(self, loader: Loader, batches: int | None, **hardware: object) -> None:
        """`hardware` changes settings of that group, such as `num_threads`."""
        self.timeline = Timeline(record=True)
        self.loader = copy_of(loader, loader.frozen_config.with_hardware(**hardware), self.timeline)
        config = self.loader.frozen_config
        steps, _ = config.schedule.copy().begin(self.loader.sampler.progress.delivered)
        self._largest_batch = steps.largest(config.sharding())
        #: How many steps pass through DALI as one.
        self.group = group_size(self.config, self.loader.compiled_recipe.pipeline)
        self.count = batches or max(30, 4 * self.group)
        #: The most groups that can be under way or ready.
        self._ahead = 2 * DEPTH + config.hardware.prefetch
        self._batches = itertools.chain.from_iterable(itertools.repeat(self.loader))
        self._latest: deque[object] = deque(maxlen=4)

    @property
    def config(self) -> Config:
        """The settings by which it runs now: a GPU may have stepped down to another path."""
        return self.loader.frozen_config.with_batching(batch_size=self._largest_batch)

    def __enter__(self) -> "Loop":
        return self

    def __exit__(self, *exception: object) -> None:
        self.loader.close()

    def start(self) -> float:
        """The seconds to the first batch."""
        start = time.perf_counter()
        next(self._batches)
        return time.perf_counter() - start

    def alone(self) -> Pace:
        self._drain()
        self._start_clocks()
        stats = self.loader.stats
        while stats.batches < self.count or stats.seconds < _LEAST_SECONDS:
            self._skip(2 * self.group)  # batches finish in waves of one group a pipeline
        return self._pace()

    def training(self, step: TrainingStep) -> Pace:
        self._train(step, _WARM_UP)  # a model's first steps are slow, and batches pile up
        self._drain()
        self._train(step, _WARM_UP)
        self._start_clocks()
        self._train(step, self.count)
        return self._pace()

    def replayed(self, step: TrainingStep) -> float:
        """The milliseconds of a step on batches that are at hand, with the loader stopped."""
        self.loader.close()
        count, start = min(self.count, 30), time.perf_counter()
        for batch in itertools.islice(itertools.cycle(self._latest), count):
            with self.timeline.span("step without the loader"):
                self._finish(step, batch)
        return (time.perf_counter() - start) / count * 1000

    def unread(self) -> Iterator[list[Step]]:
        """The steps after those that the loader has touched, whose files may not be cached."""
        self.loader.close()
        groups = grouped(self._steps(), self.config, self.loader.compiled_recipe.pipeline)
        return itertools.islice(groups, self._ahead, None)

    def next_epoch(self) -> Iterator[Step]:
        """The steps of the following epoch."""
        sharding, epoch = self.config.sharding(), self.loader.sampler.progress.delivered.epoch
        steps, cursor = self.config.schedule.begin(Cursor(epoch + 1))
        return itertools.islice(steps.steps(sharding, cursor), steps.count(sharding))

    def _steps(self) -> Iterator[Step]:
        cursor = self.loader.sampler.progress.delivered
        while True:
            steps, cursor = self.config.schedule.begin(cursor)
            yield from steps.steps(self.config.sharding(), cursor)
            cursor = Cursor(cursor.epoch + 1)

    def _train(self, step: TrainingStep, count: int) -> None:
        for batch in itertools.islice(self._batches, count):
            with self.timeline.span("step"):
                self._finish(step, batch)
            self._latest.append(batch)

    def _finish(self, step: TrainingStep, batch: object) -> None:
        """Wait for the step's own stream. The whole device would include DALI's work ahead."""
        step(batch)
        if torch.cuda.is_initialized():
            device = self.loader.device
            torch.cuda.current_stream(device if device.type == "cuda" else None).synchronize()

    def _drain(self) -> None:
        """Use up prefetched batches, which would make the loader look faster than it is."""
        self._skip(self._ahead * self.group)

    def _skip(self, count: int) -> None:
        deque(itertools.islice(self._batches, count), maxlen=0)

    def _start_clocks(self) -> None:
        self.loader.stats.reset()
        self.timed_from = time.perf_counter()
        self._cpu_time_before = time.process_time()

    def _pace(self) -> Pace:
        seconds = time.perf_counter() - self.timed_from
        busy = time.process_time() - self._cpu_time_before
        stats = self.loader.stats.to_dict()
        return Pace(
            batches=self.loader.stats.batches,
            samples_per_second=stats["samples"] / seconds,
            ms_per_batch=seconds / stats["batches"] * 1000,
            wait_fraction=stats["wait_seconds"] / seconds,
            p50_ms=stats["p50_ms"],
            p99_ms=stats["p99_ms"],
            cpu_cores_used=busy / seconds,
        )
