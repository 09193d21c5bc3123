"""What makes a loader's batches: its compiled recipe, its prefetcher, and a GPU's second tries."""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from dali_pipes.errors import warn
from dali_pipes.sampling import Cursor, Step, Steps
from dali_pipes.sampling.order import Sharding
from dali_pipes.wrappers import ladder
from dali_pipes.wrappers.compiler import CompiledRecipe
from dali_pipes.wrappers.config import Config, compile_config
from dali_pipes.wrappers.python_steps.results import WrongGuessError
from dali_pipes.wrappers.runtime import devices
from dali_pipes.wrappers.runtime.collator import FinishedBatch
from dali_pipes.wrappers.runtime.prefetcher import Prefetcher
from dali_pipes.wrappers.runtime.timeline import Timeline
from dali_pipes.wrappers.stats import Stats


class Engine:
    """It compiles when the recipe is first needed, and starts a prefetcher at the first batch."""

    def __init__(self, config: Config, stats: Stats, timeline: Timeline) -> None:
        self.config, self.stats, self.timeline = config, stats, timeline
        self._compiled: CompiledRecipe | None = None
        self._prefetcher: Prefetcher | None = None
        self._passes = 0
        #: Closes the prefetcher. It is also called when this engine is dropped.
        self._close_prefetcher: Callable[[], object] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return Engine, (self.config, self.stats, self.timeline)

    @property
    def compiled(self) -> CompiledRecipe:
        if self._compiled is None:
            self._compiled = compile_config(self.config)
        return self._compiled

    @property
    def device(self) -> torch.device:
        """A GPU's index is settled when the prefetcher starts."""
        config = self._prefetcher.config if self._prefetcher else self.config
        return devices.with_index(config.hardware.device)

    def configure(self, config: Config, compiled: CompiledRecipe) -> None:
        """Use other settings from the next batch on."""
        self.stop()
        self.config, self._compiled = config, compiled
        self.stats.path = ladder.path_taken(config.hardware, compiled.pipeline)

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        """Workers see a dataset as it is when a pass starts, and do not outlive a `break`."""
        if self._prefetcher and not self._prefetcher.is_current():
            self.stop()
        self._passes += 1
        number = self._passes
        try:
            yield
        except BaseException:
            if self.compiled.runs and number == self._passes:  # else a later pass needs them
                self.stop()
            raise

    def take(
        self, steps: Steps, sharding: Sharding, cursor: Cursor, batch_size: int
    ) -> tuple[Step, FinishedBatch]:
        """The batch at the cursor. If a GPU fails on it, it is made again, so none is lost."""
        has_freed_memory, guesses = False, 0
        while True:
            try:
                return self._running_prefetcher(batch_size).take(steps, sharding, cursor)
            except WrongGuessError as wrong:
                guesses += 1
                wrong.check_count(guesses, len(self.compiled.python_steps))
                config = self.config.with_arrivals(wrong.arrivals)
                self.configure(config, compile_config(config))
                continue
            except ladder.GpuFault as fault:
                self.stop()
                if not ladder.is_out_of_memory(fault):
                    self._step_down(fault)
                    continue
                if has_freed_memory:
                    raise ladder.out_of_memory(str(fault)) from fault.error
            # Only here is the error gone, whose traceback holds the failed batch's tensors.
            ladder.free_torchs_cache()
            has_freed_memory = True

    def stop(self) -> None:
        """Release the thread and DALI's pipelines. The next batch starts them again."""
        self._prefetcher = None
        if self._close_prefetcher:
            self._close_prefetcher()

    def _running_prefetcher(self, batch_size: int) -> Prefetcher:
        """A prefetcher of this process, whose pipelines take batches of this size."""
        if self._prefetcher and self._prefetcher.config.batching.batch_size < batch_size:
            self.stop()
        if self._prefetcher is None or self._prefetcher.process != os.getpid():
            config = self.config.with_batching(batch_size=batch_size)
            config = config.with_hardware(device=self.device, num_threads=config.hardware.threads)
            prefetcher = Prefetcher(config, self.compiled, self.timeline)
            self._close_prefetcher = weakref.finalize(self, prefetcher.close)
            self._prefetcher = prefetcher
        return self._prefetcher

    def _step_down(self, fault: ladder.GpuFault) -> None:
        hardware, pipeline = self.config.hardware, self.compiled.pipeline
        lower = ladder.lower_path(hardware, pipeline)
        if lower is None:
            raise fault.error from fault.error.__cause__
        message = ladder.step_down_warning(ladder.path_taken(hardware, pipeline), lower, str(fault))
        config = self.config.with_hardware(gpu_path=lower)
        self.configure(config, compile_config(config))
        self.stats.step_downs += (message,)
        warn(message)
