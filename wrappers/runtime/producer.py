"""Making batches: each is planned on the host, run through DALI, and collated."""

import ctypes
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from typing import NamedTuple

from dali_pipes.graph.dali_internals import DaliBatch
from dali_pipes.graph.pipeline import CompiledPipeline, Trace
from dali_pipes.graph.runner import Runner
from dali_pipes.graph.sizes import check_sizes
from dali_pipes.graph.stage import BatchParams
from dali_pipes.sampling import Step
from dali_pipes.store import bus_errors
from dali_pipes.store.fetcher import gives_up
from dali_pipes.wrappers.compiler import CompiledRecipe
from dali_pipes.wrappers.config import Config
from dali_pipes.wrappers.generators import users_code
from dali_pipes.wrappers.ladder import gpu_work, path_taken
from dali_pipes.wrappers.runtime import devices
from dali_pipes.wrappers.runtime.collator import Collator, FinishedBatch
from dali_pipes.wrappers.runtime.nvdec import PendingFrames
from dali_pipes.wrappers.runtime.pixels import pixels_from
from dali_pipes.wrappers.runtime.read_ahead import read_ahead, read_files_ahead
from dali_pipes.wrappers.runtime.self_check import check_first_batch
from dali_pipes.wrappers.runtime.sizing import group_size, pipeline_size
from dali_pipes.wrappers.runtime.video import ClipDecoder, clip_decoder

#: The steps that passed through DALI as one, each with its batch.
FinishedGroup = list[tuple[Step, FinishedBatch]]
#: Buffers of ever-changing sizes fragment glibc's heap, which then grows from epoch to epoch
#: unless its free pages are handed back.
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", lambda padding: None)
#: A model on the CPU must then fault its own pages in again, so tiny epochs do not each trim.
_SAMPLES_BETWEEN_TRIMS = 256


class _PlannedGroup(NamedTuple):
    steps: Sequence[Step]
    params: BatchParams


class Producer:
    """One thread uses it. DALI's pipelines are built at the first batch, and last until `close`."""

    def __init__(self, config: Config, compiled: CompiledRecipe, trace: Trace) -> None:
        self._config, self._compiled, self._trace = config, compiled, trace
        self._pipeline, self._hardware = compiled.pipeline, config.hardware
        self._collator = Collator(compiled, config.delivery, config.hardware.device, trace)
        self._resources: ExitStack | None = None
        self._needs_self_check = path_taken(config.hardware, compiled.pipeline) != "cpu"
        #: The thread that is waiting for this one, if any. See `generators.users_code`.
        self.waiting_thread: int | None = None

    def finished_groups(
        self, steps: Iterator[Step], is_cancelled: Callable[[], bool]
    ) -> Generator[FinishedGroup, None, None]:
        """The steps' batches. An error is raised after all batches that come before it."""
        gives_up.set(is_cancelled)
        if self._resources is None:
            self._build()
        try:
            with closing(grouped(steps, self._config, self._pipeline)) as groups:
                yield from self._made(groups, is_cancelled)
        except Exception:  # if a file has been damaged, that is the cause to name
            self._config.source.check_unchanged(every_file=True)
            raise

    def is_current(self) -> bool:
        """Whether a new pass can go on with it."""
        return True

    def interrupt(self, wait: bool = False) -> None:
        """Any thread may call this, to end work that `close` would have to wait for."""

    def close(self) -> None:
        resources, self._resources = self._resources, None
        if resources:
            resources.close()

    def _build(self) -> None:
        device = self._hardware.device
        devices.prepare_thread(device)
        self._resources = resources = ExitStack()
        resources.callback(devices.release_memory, device)
        with gpu_work(self._hardware):
            self._stream = devices.new_stream(device)
            devices.use_stream(self._stream)
            self._build_pipelines(resources)

    def _build_pipelines(self, resources: ExitStack) -> None:
        self._clips = clip_decoder(self._config, self._pipeline, resources)
        self._runner = Runner(self._pipeline, pipeline_size(self._config, self._pipeline))
        resources.callback(self._runner.close)

    def _made(
        self, groups: Iterator[list[Step]], is_cancelled: Callable[[], bool]
    ) -> Iterator[FinishedGroup]:
        planned: Iterator[_PlannedGroup] = map(self._plan, groups)
        if self._clips:
            planned = self._with_frames(planned, self._clips)
        return self._through_dali(planned, is_cancelled)

    def _plan(self, steps: Sequence[Step]) -> _PlannedGroup:
        with self._users_code(), self._trace("host preparation"):
            params = self._pipeline.plan(steps, self._trace)
        if bus_errors.cut:  # DALI must not be given a plan that was made from zeros
            self._config.source.check_unchanged()
        return _PlannedGroup(steps, params)

    def _with_frames(
        self, planned: Iterator[_PlannedGroup], decoder: ClipDecoder
    ) -> Iterator[_PlannedGroup]:
        """Put frames in the place of each plan's clips. Later plans are being decoded meanwhile."""
        decoding: deque[tuple[_PlannedGroup, PendingFrames]] = deque()
        failure = None
        while True:
            try:
                for group in itertools.islice(planned, decoder.ahead + 1 - len(decoding)):
                    decoding.append((group, decoder.start(group.params.inputs.pop("clips"))))
            except Exception as error:  # the batches before it are still delivered
                failure, planned = error, iter(())
            if not decoding:
                break
            group, wait_for_frames = decoding.popleft()
            with self._trace("decoding clips"), gpu_work(self._hardware):
                frames = group.params.inputs["images"] = wait_for_frames()
            source, rows = self._config.source, group.params.rows
            sizes = (frame.shape[:2] for frame in frames)
            check_sizes(source, "video", rows, sizes, source.read_sizes(rows))
            yield group
        if failure:
            raise failure

    def _through_dali(
        self, planned: Iterator[_PlannedGroup], is_cancelled: Callable[[], bool]
    ) -> Iterator[FinishedGroup]:
        """Keep DALI's queue full. It is empty at the end, so the pipelines can be used again."""
        in_flight: deque[_PlannedGroup] = deque()
        failure = None
        while True:
            try:
                while len(in_flight) < self._runner.capacity and not is_cancelled():
                    group = next(planned, None)
                    if group is None:
                        break
                    with self._trace("feeding DALI"), gpu_work(self._hardware):
                        self._runner.submit(group.params)
                    in_flight.append(group)
            except Exception as error:  # the batches before it are still delivered
                failure, planned = error, iter(())
            if not in_flight:
                break
            yield self._collect(*in_flight.popleft())
        if failure:
            raise failure

    def _collect(self, steps: Sequence[Step], params: BatchParams) -> FinishedGroup:
        with self._trace("waiting for DALI"), gpu_work(self._hardware):
            outputs = self._runner.collect()
        return self._finished(steps, params, outputs)

    def _finished(
        self, steps: Sequence[Step], params: BatchParams, outputs: Sequence[DaliBatch]
    ) -> FinishedGroup:
        config, compiled = self._config, self._compiled
        with self._trace("hand-over"):
            with gpu_work(self._hardware):
                pixels = pixels_from(compiled, self._hardware.device, params, outputs, self._trace)
                if self._needs_self_check:
                    check_first_batch(config, compiled, steps[0], params, outputs, pixels)
                    self._needs_self_check = False
            with self._users_code():
                batches = self._collator.batches(steps, params, pixels)
            config.source.check_unchanged()
        return list(zip(steps, batches, strict=True))

    def _users_code(self) -> AbstractContextManager[None]:
        return users_code(lambda: self.waiting_thread)


def grouped(
    steps: Iterator[Step], config: Config, pipeline: CompiledPipeline
) -> Generator[list[Step], None, None]:
    """The steps that pass through DALI as one. No group spans two epochs."""
    size = group_size(config, pipeline)
    if config.streams:
        steps = read_ahead(steps, config, pipeline)
    elif config.has_images_in_place:
        steps = read_files_ahead(steps, config, pipeline)
    samples_since_trim = 0
    for _, epoch in itertools.groupby(steps, lambda step: step.epoch):
        while group := list(itertools.islice(epoch, size)):
            samples_since_trim += sum(len(step.rows) for step in group)
            yield group
        if samples_since_trim >= _SAMPLES_BETWEEN_TRIMS:
            _trim_heap(0)
            samples_since_trim = 0
