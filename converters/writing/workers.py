"""Preparing samples in parallel, in order, with bounded memory."""

import errno
import itertools
import os
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, Generic, TypeVar

from PIL import Image

from dali_pipes.converters import limits
from dali_pipes.converters.source import Sample, Span
from dali_pipes.converters.writing.shared_destination import Spool
from dali_pipes.errors import BUGS, DaliPipesError, SourceError, ignore_pillow_warnings, is_bug
from dali_pipes.processes import die_with_parent

_Result = TypeVar("_Result")

ATTEMPTS = 3
#: How many images, or videos, go to a worker at once.
CHUNK = {False: 32, True: 1}
#: A task on a cluster costs the caller milliseconds, so there it has up to this many files.
_LARGEST_CHUNK = 512
#: For fewer images, or videos, starting processes takes longer than it saves.
WORTH_PROCESSES = {False: 1000, True: 20}


def prepared(
    prepare: Callable[[Sample, Spool], _Result],
    samples: Iterable[Sample],
    length: int | None,
    videos: bool,
    workers: int,
    executor: Executor | None,
    spool: Callable[[], AbstractContextManager[Spool]],
) -> Iterator[tuple[Sample, _Result | str]]:
    """Each sample with its stored form, or with the reason why it has none."""
    remaining = iter(samples)
    work = partial(_prepare_all, prepare, spool, _pillow_plugins(), limits.raised_limit())
    is_large = length is None or length >= WORTH_PROCESSES[videos]
    chunk_size = size_for_files = CHUNK[videos]
    if executor and length and not videos:
        size_for_files = max(min(_LARGEST_CHUNK, length // (8 * workers)), chunk_size)

    pending: deque[tuple[list[Sample], Future[list[_Result | str]]]] = deque()
    with ExitStack() as stack:
        try:
            while True:
                while len(pending) < 4 * workers:
                    chunk = list(itertools.islice(remaining, chunk_size))
                    if not chunk:
                        break
                    on_disk = videos or isinstance(chunk[0].image, Span)
                    if on_disk:
                        chunk_size = size_for_files
                    if executor is None:
                        executor = stack.enter_context(_pool(workers, is_large and on_disk))
                    oldest_chunk = pending[0][0] if pending else chunk
                    with naming_a_death(oldest_chunk[0].name):
                        pending.append((chunk, submit(executor, partial(work, chunk))))
                if not pending:
                    return
                assert executor
                chunk, future = pending[0]
                with naming_a_death(chunk[0].name):
                    results = result(future, partial(submit, executor, partial(work, chunk)))
                yield from zip(chunk, results, strict=True)
                pending.popleft()
        finally:
            for _, future in pending:
                future.cancel()


def submit(executor: Executor, task: Callable[[], _Result]) -> Future[_Result]:
    return executor.submit(_run, _Task(task))


def result(future: Future[_Result], again: Callable[[], Future[_Result]]) -> _Result:
    """A bad sample is a result. Other errors may be the executor's, as when Dask loses a task."""
    for _ in range(ATTEMPTS - 1):
        try:
            return future.result()
        except (BrokenExecutor, DaliPipesError, MemoryError, OSError, *BUGS):
            raise
        except Exception:
            future = again()
    try:
        return future.result()
    except Exception as error:
        raise BrokenExecutor(repr(error)) from error


@contextmanager
def naming_a_death(name: str) -> Iterator[None]:
    try:
        yield
    except BrokenExecutor as error:
        raise SourceError(
            f"A conversion worker died at or after {name} ({str(error).strip()[:120]}); "
            "run the same command again, with fewer workers, to go on."
        ) from error


class _Task(Generic[_Result]):
    """Hides the samples from Dask, which would search and hash them at the caller's expense."""

    def __init__(self, function: Callable[[], _Result]) -> None:
        self.function = function

    def __dask_tokenize__(self) -> str:
        return uuid.uuid4().hex


def _run(task: _Task[_Result]) -> _Result:
    return task.function()


def _pool(workers: int, processes: bool) -> Executor:
    if workers > 1 and processes:
        # loky starts fresh interpreters, as a fork hangs beside a DALI pipeline, and unlike
        # multiprocessing's spawn it does not run the user's script again in each.
        from loky import ProcessPoolExecutor

        pool: Executor = ProcessPoolExecutor(
            workers,
            initializer=die_with_parent,
            initargs=(os.getpid(),),
            env={"OMP_NUM_THREADS": "1"},
        )
        return pool
    return ThreadPoolExecutor(workers)  # Pillow's codecs release the GIL


def _pillow_plugins() -> dict[str, Any]:
    """The readers that the user has registered, such as pillow-heif's. A new process has none."""
    return {
        name: opener
        for name, opener in Image.OPEN.items()
        if not getattr(opener[0], "__module__", "").startswith("PIL.")
    }


def _prepare_all(
    prepare: Callable[[Sample, Spool], _Result],
    spool: Callable[[], AbstractContextManager[Spool]],
    plugins: dict[str, Any],
    max_pixels: int | None,
    samples: list[Sample],
) -> list[_Result | str]:
    ignore_pillow_warnings()
    for name in plugins.keys() - Image.OPEN.keys():
        Image.register_open(name, *plugins[name])
    with spool() as opened, limits.pixel_limit(max_pixels):
        return [_attempt(prepare, sample, opened) for sample in samples]


def _attempt(
    prepare: Callable[[Sample, Spool], _Result], sample: Sample, spool: Spool
) -> _Result | str:
    try:
        return prepare(sample, spool)
    except MemoryError:
        raise
    except Exception as error:  # decoders raise all sorts on bad bytes
        disk_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        if disk_full or is_bug(error):  # no fault of the file
            raise
        reason = getattr(error, "strerror", None) or str(error)
        return reason.rstrip(".") if reason else type(error).__name__
