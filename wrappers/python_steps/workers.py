"""The worker processes.

They are forked, as a `DataLoader`'s are. So they start at once, share the dataset's memory, and
can call any function, whether or not it can be pickled.
"""

import gc
import hashlib
import multiprocessing
import os
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import cloudpickle
import torch

from dali_pipes.errors import DaliPipesError
from dali_pipes.processes import die_with_parent
from dali_pipes.store.bus_errors import LIBC
from dali_pipes.wrappers.python_steps.transport import Channel

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")
_Forked = tuple[multiprocessing.process.BaseProcess, Channel]

#: What the name of each thread that serves the workers starts with.
THREAD_NAME = "dali-pipes python"
#: How often a thread that waits for a worker looks whether it is alive.
_PATIENCE_SECONDS = 1.0
#: A worker that has not started by then is stuck in what a library does after a fork.
_START_SECONDS = 60.0
#: Larger objects take longer to compare than workers take to start.
_MOST_COMPARED_BYTES = 2**20


class WorkerError(Exception):
    """Its text says what the process did in place of answering."""


class Workers(Generic[_Task, _Result]):
    """Each process calls `work` on one task at a time. `state` is what `work` depends on."""

    def __init__(self, count: int, work: Callable[[_Task], _Result], state: object) -> None:
        self._work, self._state, self._fingerprint = work, state, _fingerprint(state)
        #: None tells one thread to end.
        self._tasks: SimpleQueue[tuple[_Task, Future[_Result]] | None] = SimpleQueue()
        self._processes: list[multiprocessing.process.BaseProcess] = []
        self._threads: list[threading.Thread] = []
        self._is_closed = self._has_lost_one = False
        try:
            for _ in range(count):
                self._add_worker()
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return len(self._threads)

    def are_current(self) -> bool:
        """Whether they live, and the state is surely the one that they were forked with."""
        if self._has_lost_one or self._fingerprint is None:
            return False
        return self._fingerprint == _fingerprint(self._state)

    def submit(self, task: _Task) -> Future[_Result]:
        future: Future[_Result] = Future()
        self._tasks.put((task, future))
        if self._is_closed:  # by another thread, so the task may never be taken
            raise WorkerError("was stopped")
        return future

    def close(self, wait: bool = True) -> None:
        """Kill the processes, whatever they are doing. Tasks that are under way fail."""
        self._is_closed = True
        for process in self._processes:
            process.kill()
        for _ in self._threads:
            self._tasks.put(None)
        if wait:
            for thread in self._threads:
                thread.join()

    def _add_worker(self) -> None:
        """The caller waits, so that no fork sees its objects while they change.

        Linux kills a worker when the thread that forked it ends, so that must be a lasting one. The
        main thread is best: a child frees the locals of all other threads, which may hang.
        """
        is_main = threading.current_thread() is threading.main_thread()
        started: Future[None] = Future()
        arguments = [started, self._fork() if is_main else None]
        thread = threading.Thread(target=self._serve, args=arguments, name=THREAD_NAME, daemon=True)
        self._threads.append(thread)
        thread.start()
        started.result()

    def _serve(self, started: Future[None], forked: _Forked | None) -> None:
        """A thread's whole life."""
        try:
            process, channel = forked or self._fork()
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(None)
        with closing(channel):
            while request := self._tasks.get():
                task, future = request
                try:
                    future.set_result(self._ask(process, channel, task))
                except Exception as error:
                    future.set_exception(error)
                del request, task, future  # which hold a batch's pixels
        process.kill()
        process.join()

    def _fork(self) -> _Forked:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        process = multiprocessing.get_context("fork").Process(
            target=_work_for_ever, args=(theirs, os.getpid(), self._work), daemon=True
        )
        with theirs, warnings.catch_warnings():
            # Python warns of forking beside other threads. The worker uses nothing of theirs.
            warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
            process.start()
        self._processes.append(process)
        ours.settimeout(_START_SECONDS)
        try:
            ours.recv(1)
        except TimeoutError:
            ours.close()
            raise DaliPipesError(
                "A worker process hangs after its fork, in a library that another thread uses. "
                "Start this loader on the main thread, before other threads."
            ) from None
        ours.settimeout(_PATIENCE_SECONDS)
        return process, Channel(ours)

    def _ask(
        self, process: multiprocessing.process.BaseProcess, channel: Channel, task: _Task
    ) -> Any:
        try:
            channel.send(task)
            while True:
                try:
                    answer = channel.receive()
                    break
                except TimeoutError:  # a child of the worker may keep its socket open
                    if not process.is_alive():
                        raise EOFError from None
        except (EOFError, ConnectionError):
            self._has_lost_one = True
            process.join()
            raise WorkerError(_ending(process.exitcode)) from None
        if isinstance(answer, WorkerError):
            raise answer
        return answer


def _ending(exit_code: int | None) -> str:
    if exit_code is None or exit_code >= 0:
        return f"ended with the exit code {exit_code}"
    cause = ", which may mean that the memory is full" if exit_code == -signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-exit_code).name}{cause}"


def _work_for_ever(connection: socket.socket, parent: int, work: Callable[[Any], object]) -> None:
    die_with_parent(parent)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then kills this
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    gc.freeze()  # the parent's garbage may own things, such as GPU memory, that only it can free
    _keep_freed_memory()
    torch.set_num_threads(1)
    if "cv2" in sys.modules:
        sys.modules["cv2"].setNumThreads(0)
    connection.send(b"1")  # it has started
    channel = Channel(connection)
    while True:
        result = work(channel.receive())
        for stream in (sys.stdout, sys.stderr):  # a kill would lose what a user has printed
            if stream:
                stream.flush()
        try:
            channel.send(result)
        except Exception as error:  # pickling runs the user's code
            channel.send(WorkerError(f"cannot send its result: {error}"))
        del result


def _keep_freed_memory() -> None:
    """glibc would hand each task's memory back, and fault every page in again for the next."""
    trim_threshold, mmap_threshold = -1, -3  # from malloc.h
    LIBC.mallopt(trim_threshold, 128 * 2**20)
    LIBC.mallopt(mmap_threshold, 32 * 2**20)


class _Digest:
    """A file that only hashes what is written, and refuses much."""

    def __init__(self) -> None:
        self.hash, self._length = hashlib.sha256(), 0

    def write(self, data: bytes) -> None:
        self._length += memoryview(data).nbytes
        if self._length > _MOST_COMPARED_BYTES:
            raise OverflowError
        self.hash.update(data)


def _fingerprint(state: object) -> bytes | None:
    """A digest of an object, or None where it is large or cannot be pickled."""
    digest = _Digest()
    try:
        cloudpickle.dump(state, digest)
    except Exception:  # pickling runs the user's code
        return None
    return digest.hash.digest()
