"""Prefetches batches in order, and restarts when the caller asks for a different one."""

import atexit
import itertools
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from queue import SimpleQueue

from dali_pipes.sampling import Cursor, Step, Steps
from dali_pipes.sampling.order import Sharding
from dali_pipes.store import bus_errors
from dali_pipes.wrappers.compiler import CompiledRecipe
from dali_pipes.wrappers.config import Config
from dali_pipes.wrappers.ladder import ruined_context
from dali_pipes.wrappers.python_steps.producer import PythonProducer
from dali_pipes.wrappers.python_steps.workers import THREAD_NAME
from dali_pipes.wrappers.runtime.collator import FinishedBatch, record_stream
from dali_pipes.wrappers.runtime.producer import FinishedGroup, Producer
from dali_pipes.wrappers.runtime.timeline import Timeline

_CLOSED = "The loader was closed while a batch was awaited."
_prefetchers: "weakref.WeakSet[Prefetcher]" = weakref.WeakSet()


class _Request:
    """Asks the thread for the batches of some steps, in their order.

    It uses simple queues because, unlike locks, they are safe in finalizers and under Ctrl-C.
    """

    def __init__(self, steps: Iterator[Step], prefetch: int) -> None:
        self.steps = steps
        self.is_cancelled = False
        #: Groups of finished batches. The last item is always an error.
        self.ready: SimpleQueue[FinishedGroup | BaseException] = SimpleQueue()
        #: One item for each further group that the thread may finish.
        self.room: SimpleQueue[None] = SimpleQueue()
        for _ in range(prefetch - 1):
            self.room.put(None)

    def cancel(self) -> None:
        self.is_cancelled = True
        self.room.put(None)  # wakes the thread


class Prefetcher:
    """One thread, which lives from here until `close` and serves one request at a time.

    `take` cancels the current request and makes a new one, unless it wants the batch that comes
    next anyway. A request ends when it is cancelled, runs out of steps, or fails. `close` cancels
    it and waits for the thread, which shuts DALI down on its way out. Exit closes all prefetchers.

    It holds no reference to its loader, so that a loader which is dropped can close it.
    """

    def __init__(self, config: Config, compiled: CompiledRecipe, timeline: Timeline) -> None:
        self.config, self.process = config, os.getpid()
        self._pipeline = compiled.pipeline
        producer_type = PythonProducer if compiled.runs else Producer
        self._producer = producer_type(config, compiled, timeline.span)
        #: None tells the thread to end.
        self._requests: SimpleQueue[_Request | None] = SimpleQueue()
        self._request: _Request | None = None
        #: The arguments of the `take` that the current request will serve next.
        self._expected: tuple[Steps, Sharding, Cursor] | None = None
        #: The batches of the latest group that have not been taken yet.
        self._batches: deque[tuple[Step, FinishedBatch]] = deque()
        self._is_closed = False
        self._has_ended = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="dali-pipes", daemon=True)
        self._thread.start()
        _prefetchers.add(self)

    def take(self, steps: Steps, sharding: Sharding, cursor: Cursor) -> tuple[Step, FinishedBatch]:
        """The step at the cursor with its batch, or the error that making it raised."""
        request = self._request
        is_expected = self._expected == (steps, sharding, cursor)
        self._expected = None  # so that the call after an error or Ctrl-C starts afresh
        if request is None or not is_expected:
            request = self._new_request(steps, sharding, cursor)
        if not self._batches:
            self._batches.extend(self._next_group(request))
        step, batch = self._batches.popleft()

        if steps.count(sharding, step.stop):
            self._expected = steps, sharding, Cursor(step.epoch, step.stop)
        elif not self.config.streams:
            self._expected = steps, sharding, Cursor(step.epoch + 1)
        record_stream(batch, self.config.hardware.device)
        return step, batch

    def close(self) -> None:
        if self.process != os.getpid():  # a forked child has neither this thread nor DALI's
            return
        self._is_closed = True
        self._cancel()
        self._requests.put(None)
        self._producer.interrupt()
        current = threading.current_thread()
        if current is self._thread or current.name == THREAD_NAME:
            return  # garbage collection runs on any thread, also one that this would wait for
        # Not `join` alone: under Ctrl-C it marks a running thread as ended, and the process then
        # exits while that thread is inside DALI.
        with self._waiting():
            self._has_ended.wait()
        self._thread.join()
        self._producer.interrupt(wait=True)

    def is_current(self) -> bool:
        """Whether what it has made ahead, and its workers, are still good for a new pass."""
        return self.process != os.getpid() or self._producer.is_current()

    def _new_request(self, steps: Steps, sharding: Sharding, cursor: Cursor) -> _Request:
        self._cancel()
        self._batches.clear()
        coming = steps.steps(sharding, cursor)
        if self.config.streams:  # nothing is fetched for an epoch that may never come
            coming = itertools.islice(coming, steps.count(sharding, cursor.position))
        request = self._request = _Request(coming, self.config.hardware.prefetch)
        self._requests.put(request)
        if self._is_closed:  # by another thread, so the request may never be served
            request.cancel()
            raise RuntimeError(_CLOSED)
        return request

    def _next_group(self, request: _Request) -> FinishedGroup:
        with self._waiting():
            group = request.ready.get()
        if isinstance(group, BaseException):
            raise group
        request.room.put(None)
        return group

    def _cancel(self) -> None:
        if request := self._request:
            request.cancel()
        self._request = None

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        self._producer.waiting_thread = threading.get_ident()
        try:
            yield
        finally:
            self._producer.waiting_thread = None

    def _serve(self) -> None:
        """The thread's whole life."""
        try:
            while request := self._requests.get():
                with bus_errors.handled():
                    request.ready.put(self._fulfil(request))
            self._producer.close()
        finally:
            self._has_ended.set()

    def _fulfil(self, request: _Request) -> BaseException:
        """Make a request's batches. What it returns is the error that ends them."""
        try:
            groups = self._producer.finished_groups(request.steps, lambda: request.is_cancelled)
            with closing(groups):
                for group in groups:
                    request.ready.put(group)
                    del group  # so that the caller decides when a batch's memory is freed
                    if not request.is_cancelled:
                        request.room.get()
        except BaseException as error:
            explained = ruined_context(self.config.hardware, self._pipeline, error)
            with suppress(Exception):  # after a CUDA error, closing fails as well
                self._producer.close()  # an error ends a DALI pipeline for good
            return explained or error
        return RuntimeError(_CLOSED)


@atexit.register  # runs before DALI's own handler, which was registered earlier
def _close_all() -> None:
    for prefetcher in list(_prefetchers):
        prefetcher.close()
