"""The thread that keeps batches ready."""

import atexit
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import torch

from dali_pipes.ordering import Step
from dali_pipes.wrappers.batches import BatchMaker, prepare_thread

_CLOSED = "The loader was closed while a batch was awaited."
_prefetchers: "weakref.WeakSet[Prefetcher]" = weakref.WeakSet()


class Prefetcher:
    """Makes the batches of a sequence of steps ahead of time, and starts over when told to.

    Steps come in groups that are made together, and `ready` finished groups wait for the caller.
    It holds no reference to its loader, so a loader that is dropped gets closed.
    """

    def __init__(self, build: Callable[[], BatchMaker], ready: int, device: torch.device) -> None:
        self._build, self._most_ready, self._device = build, ready, device
        self._taken: deque[tuple[Step, Any]] = deque()
        self._thread: threading.Thread | None = None
        self._running = threading.Lock()
        self._maker: BatchMaker | None = None
        _prefetchers.add(self)

    def start(self, groups: Iterator[Sequence[Step]]) -> None:
        self._stop()
        self._stopping = self._closing = False
        # Simple queues, because unlike locks they are safe in finalizers and under Ctrl-C.
        self._ready: SimpleQueue[list[tuple[Step, Any]] | BaseException] = SimpleQueue()
        self._room: SimpleQueue[None] = SimpleQueue()
        for _ in range(self._most_ready - 1):
            self._room.put(None)
        # Known before it starts, because Ctrl-C can end `start` with the thread already running.
        self._thread = threading.Thread(
            target=self._run, args=(groups, self._ready), name="dali-pipes", daemon=True
        )
        self._thread.start()

    def take(self) -> tuple[Step, Any]:
        """The next step with its batch, or the error that making it raised."""
        if not self._taken:
            result = self._ready.get()
            if isinstance(result, BaseException):
                raise result
            self._room.put(None)
            self._taken.extend(result)
        return self._taken.popleft()

    def close(self) -> None:
        self._closing = True
        self._stop()
        if self._thread is None:
            self._drop_maker()

    def _stop(self) -> None:
        self._taken.clear()
        if self._thread is None:
            return
        self._stopping = True
        self._room.put(None)
        if self._thread is not threading.current_thread():  # garbage collection runs anywhere
            # Not `join` alone: under Ctrl-C it marks a running thread as ended, and the process
            # then exits while that thread is inside DALI.
            with self._running:
                thread, self._thread = self._thread, None
            if thread and thread.is_alive():
                thread.join()
            self._ready = SimpleQueue()

    def _run(self, groups: Iterator[Sequence[Step]], ready: "SimpleQueue[Any]") -> None:
        with self._running:
            if self._thread is threading.current_thread():
                self._serve(groups)
            else:  # stopped before it began
                ready.put(RuntimeError(_CLOSED))

    def _serve(self, groups: Iterator[Sequence[Step]]) -> None:
        try:
            prepare_thread(self._device)
            self._maker = self._maker or self._build()
            self._produce(self._maker, groups)
        except BaseException as error:
            with suppress(Exception):  # after a CUDA error, closing fails as well
                self._drop_maker()  # an error ends a DALI pipeline for good
            self._ready.put(error)
        if self._closing:
            self._drop_maker()
            self._ready.put(RuntimeError(_CLOSED))

    def _produce(self, maker: BatchMaker, groups: Iterator[Sequence[Step]]) -> None:
        flying: deque[tuple[Sequence[Step], Any]] = deque()
        failure = None
        while True:
            try:
                while len(flying) < maker.capacity and not (failure or self._stopping):
                    if (steps := next(groups, None)) is None:
                        break
                    flying.append((steps, maker.submit(steps)))
            except Exception as error:  # the batches before it are still delivered
                failure = error
            if not flying:
                break
            steps, plan = flying.popleft()
            self._ready.put(list(zip(steps, maker.collect(steps, plan), strict=True)))
            if not self._stopping:
                self._room.get()
        if failure:
            raise failure

    def _drop_maker(self) -> None:
        maker, self._maker = self._maker, None
        if maker:
            maker.close()

    def _forget(self) -> None:
        self._thread = self._maker = None


def _close_all() -> None:
    for prefetcher in list(_prefetchers):
        prefetcher.close()


def _forget_all() -> None:
    for prefetcher in _prefetchers:
        prefetcher._forget()


atexit.register(_close_all)  # runs before DALI's own handler, which was registered earlier
os.register_at_fork(after_in_child=_forget_all)
