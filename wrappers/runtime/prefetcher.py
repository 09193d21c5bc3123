"""Prefetches batches in order, and restarts when the caller asks for a different one."""

import atexit
import ctypes
import itertools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from queue import SimpleQueue
from typing import Any

from dali_pipes.graph.runner import Runner
from dali_pipes.graph.sizes import check_sizes
from dali_pipes.graph.stage import BatchParams
from dali_pipes.sampling import Cursor, Sharding, Step, Steps
from dali_pipes.store import bus_errors
from dali_pipes.store.fetcher import gives_up
from dali_pipes.wrappers.config import Config
from dali_pipes.wrappers.generators import users_code
from dali_pipes.wrappers.ladder import gpu_work, ruined_context
from dali_pipes.wrappers.runtime import devices
from dali_pipes.wrappers.runtime.collator import Collator, record_stream
from dali_pipes.wrappers.runtime.pixels import pixels_from
from dali_pipes.wrappers.runtime.read_ahead import read_ahead
from dali_pipes.wrappers.runtime.self_check import check_first_batch
from dali_pipes.wrappers.runtime.timeline import Timeline
from dali_pipes.wrappers.runtime.video import clip_decoder

_Planned = tuple[Sequence[Step], BatchParams]
_CLOSED = "The loader was closed while a batch was awaited."
_prefetchers: "weakref.WeakSet[Prefetcher]" = weakref.WeakSet()
#: Buffers of ever-changing sizes fragment glibc's heap, which then grows from epoch to epoch
#: unless its free pages are handed back.
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", lambda padding: None)
#: A model on the CPU must then fault its own pages in again, so tiny epochs do not each trim.
_SAMPLES_A_TRIM = 256


class Prefetcher:
    """Its thread plans each batch, runs it through DALI and collates it.

    It holds no reference to its loader, so that a loader which is dropped can close it.
    """

    def __init__(self, config: Config, timeline: Timeline) -> None:
        self.config, self.process, self._span = config, os.getpid(), timeline.span
        #: The call of `take` that the thread is working towards.
        self._expected: tuple[Steps, Sharding, Cursor] | None = None
        self._taken: deque[tuple[Step, Any]] = deque()
        self._thread: threading.Thread | None = None
        self._running = threading.Lock()
        #: Closes DALI's pipelines. They are built by the first thread, and outlive restarts.
        self._resources: ExitStack | None = None
        #: The thread that is waiting for a batch, or for this one's thread to stop.
        self._waiting: int | None = None
        self._is_unchecked = config.path != "cpu"
        _prefetchers.add(self)

    def take(self, steps: Steps, sharding: Sharding, cursor: Cursor) -> tuple[Step, Any]:
        """The step at the cursor with its batch, or the error that making it raised."""
        expected, self._expected = self._expected, None  # and stays so after an error or Ctrl-C
        if expected != (steps, sharding, cursor):
            coming = steps.steps(sharding, cursor)
            if self.config.streams:  # which fetch nothing for an epoch that may never come
                coming = itertools.islice(coming, steps.count(sharding, cursor.position))
            self._start(grouped(coming, self.config))
        if not self._taken:
            with self._awaited():
                result = self._ready.get()
            if isinstance(result, BaseException):
                raise result
            self._room.put(None)
            self._taken.extend(result)
        step, batch = self._taken.popleft()
        more = steps.count(sharding, step.stop)
        cursor = Cursor(step.epoch, step.stop) if more else Cursor(step.epoch + 1)
        if more or not self.config.streams:
            self._expected = steps, sharding, cursor
        record_stream(batch, self.config.device)
        return step, batch

    def close(self) -> None:
        self._closing = True
        self._stop()
        if self._thread is None:
            self._release()

    def abandon(self) -> None:
        """For a forked child, which has neither the thread nor DALI's."""
        self._thread = self._resources = None

    @contextmanager
    def _awaited(self) -> Iterator[None]:
        self._waiting = threading.get_ident()
        try:
            yield
        finally:
            self._waiting = None

    def _start(self, groups: Generator[Sequence[Step], None, None]) -> None:
        self._stop()
        self._stopping = self._closing = False
        # Simple queues, because unlike locks they are safe in finalizers and under Ctrl-C.
        self._ready: SimpleQueue[list[tuple[Step, Any]] | BaseException] = SimpleQueue()
        self._room: SimpleQueue[None] = SimpleQueue()
        for _ in range(self.config.prefetch - 1):
            self._room.put(None)
        # Stored before it starts, because Ctrl-C can end `start` with the thread already running.
        self._thread = threading.Thread(
            target=self._run, args=(groups, self._ready), name="dali-pipes", daemon=True
        )
        self._thread.start()

    def _stop(self) -> None:
        self._taken.clear()
        if self._thread is None:
            return
        self._stopping = True
        self._room.put(None)
        if self._thread is not threading.current_thread():  # garbage collection runs anywhere
            # Not `join` alone: under Ctrl-C it marks a running thread as ended, and the process
            # then exits while that thread is inside DALI.
            with self._awaited(), self._running:
                thread, self._thread = self._thread, None
            if thread and thread.is_alive():
                thread.join()
            self._ready = SimpleQueue()

    def _run(
        self, groups: Generator[Sequence[Step], None, None], ready: "SimpleQueue[Any]"
    ) -> None:
        with self._running:
            if self._thread is not threading.current_thread():  # stopped before it began
                return ready.put(RuntimeError(_CLOSED))
            try:
                devices.prepare_thread(self.config.device)
                gives_up.set(lambda: self._stopping)
                if self._resources is None:
                    self._build()
                devices.use_stream(self._stream)
                try:
                    self._produce(groups)
                except Exception:  # a damaged file is then the cause to name
                    self.config.source.check_unchanged(every_file=True)
                    raise
            except BaseException as error:
                explained = ruined_context(self.config, error)
                with suppress(Exception):  # after a CUDA error, closing fails as well
                    self._release()  # an error ends a DALI pipeline for good
                ready.put(explained or error)
            groups.close()
            if self._closing:
                self._release()
                ready.put(RuntimeError(_CLOSED))

    def _build(self) -> None:
        self._resources = resources = ExitStack()
        resources.callback(devices.release_memory, self.config.device)
        self._collator = Collator(self.config, self._span)
        with gpu_work(self.config):
            # torch caches memory by stream, so each new thread takes this same one.
            self._stream = devices.new_stream(self.config.device)
            self._clips = clip_decoder(self.config, resources)
            self._runner = Runner(self.config.pipeline, *self.config.dali_sizes)
        resources.callback(self._runner.close)

    def _produce(self, groups: Iterator[Sequence[Step]]) -> None:
        in_flight: deque[_Planned] = deque()
        failure, planned = None, self._planned(groups)
        while True:
            try:
                while len(in_flight) < self._runner.capacity and not (failure or self._stopping):
                    if (group := next(planned, None)) is None:
                        break
                    with self._span("feeding DALI"), gpu_work(self.config):
                        self._runner.submit(group[1])
                    in_flight.append(group)
            except Exception as error:  # the batches before it are still delivered
                failure = error
            if not in_flight:
                break
            self._ready.put(self._collect(*in_flight.popleft()))
            if not self._stopping:
                self._room.get()
        if failure:
            raise failure

    def _planned(self, groups: Iterator[Sequence[Step]]) -> Iterator[_Planned]:
        """Plans that DALI can be fed. The clips of later ones are being decoded meanwhile."""
        if self._clips is None:
            yield from map(self._plan, groups)
            return
        decoding: deque[tuple[_Planned, Callable[[], list[Any]]]] = deque()
        failure = None
        while True:
            try:
                for steps in itertools.islice(groups, self._clips.ahead + 1 - len(decoding)):
                    group = self._plan(steps)
                    decoding.append((group, self._clips.start(group[1].inputs.pop("clips"))))
            except Exception as error:  # the batches before it are still delivered
                failure, groups = error, iter(())
            if not decoding:
                break
            group, frames = decoding.popleft()
            params = group[1]
            with self._span("decoding clips"), gpu_work(self.config):
                params.inputs["images"] = frames()
            found = (frame.shape[:2] for frame in params.inputs["images"])
            stored = self.config.source.read_sizes(params.rows)
            check_sizes(self.config.source, "video", params.rows, found, stored)
            yield group
        if failure:
            raise failure

    def _plan(self, steps: Sequence[Step]) -> _Planned:
        with users_code(lambda: self._waiting), self._span("host preparation"):
            params = self.config.pipeline.plan(steps, self._span)
        if bus_errors.cut:  # DALI must not be given a plan that was made from zeros
            self.config.source.check_unchanged()
        return steps, params

    def _collect(self, steps: Sequence[Step], params: BatchParams) -> list[tuple[Step, Any]]:
        with self._span("waiting for DALI"), gpu_work(self.config):
            outputs = self._runner.collect()
        with self._span("hand-over"):
            with gpu_work(self.config):
                pixels = pixels_from(self.config, params, outputs, self._span)
                if self._is_unchecked:
                    check_first_batch(self.config, steps[0], params, outputs, pixels)
                    self._is_unchecked = False
            with users_code(lambda: self._waiting):
                batches = self._collator.batches(steps, params, pixels)
            self.config.source.check_unchanged()
        return list(zip(steps, batches, strict=True))

    def _release(self) -> None:
        resources, self._resources = self._resources, None
        if resources:
            resources.close()


def grouped(steps: Iterator[Step], config: Config) -> Generator[list[Step], None, None]:
    """The steps that pass through DALI as one. No group spans two epochs."""
    size, samples = config.group_size, 0
    steps = read_ahead(steps, config) if config.streams else steps
    for _, epoch in itertools.groupby(steps, lambda step: step.epoch):
        while group := list(itertools.islice(epoch, size)):
            samples += sum(len(step.rows) for step in group)
            yield group
        if samples >= _SAMPLES_A_TRIM:
            _trim_heap(0)
            samples = 0


def _close_all() -> None:
    for prefetcher in list(_prefetchers):
        prefetcher.close()


def _abandon_all() -> None:
    for prefetcher in _prefetchers:
        prefetcher.abandon()


atexit.register(_close_all)  # runs before DALI's own handler, which was registered earlier
os.register_at_fork(after_in_child=_abandon_all)
