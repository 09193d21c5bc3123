"""Preparing samples in parallel, in order, with bounded memory."""

import ctypes
import errno
import itertools
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

from PIL import Image

from dali_pipes.converters.source import Sample, Span
from dali_pipes.errors import BUGS, SourceError, ignore_pillow_warnings, is_bug

_Result = TypeVar("_Result")

ATTEMPTS = 3
#: How many images, or videos, go to a worker at once.
CHUNK = {False: 32, True: 1}
#: For fewer images, or videos, starting processes takes longer than it saves.
WORTH_PROCESSES = {False: 1000, True: 20}


def prepared(
    prepare: Callable[[Sample], _Result],
    samples: Iterable[Sample],
    length: int | None,
    videos: bool,
    workers: int | None,
    executor: Executor | None,
) -> Iterator[tuple[Sample, _Result | str]]:
    """Each sample with its stored form, or with the reason why it has none."""
    workers = workers or max(len(os.sched_getaffinity(0)), 16 if executor else 1)
    many = length is None or length >= WORTH_PROCESSES[videos]
    remaining, work = iter(samples), partial(_prepare_all, prepare, _pillow_plugins())
    pending: deque[tuple[list[Sample], Future[list[_Result | str]]]] = deque()
    with ExitStack() as stack:
        try:
            while True:
                while len(pending) < 4 * workers and (
                    chunk := list(itertools.islice(remaining, CHUNK[videos]))
                ):
                    on_disk = isinstance(chunk[0].image, Span)
                    executor = executor or stack.enter_context(_pool(workers, many and on_disk))
                    pending.append((chunk, executor.submit(work, chunk)))
                if not pending:
                    return
                assert executor
                chunk, future = pending[0]
                again = partial(executor.submit, work, chunk)
                yield from zip(chunk, _result(future, again), strict=True)
                pending.popleft()
        except BrokenExecutor as error:
            near = f" at or after {pending[0][0][0].name}" if pending else ""
            raise SourceError(
                f"A conversion worker died{near} ({str(error).strip()[:120]}); "
                "run the same command again, with fewer workers, to go on."
            ) from error
        finally:
            for _, future in pending:
                future.cancel()


def _result(future: Future[_Result], again: Callable[[], Future[_Result]]) -> _Result:
    """A bad sample is a result. Other errors may be the executor's, as when Dask loses a task."""
    for _ in range(ATTEMPTS - 1):
        try:
            return future.result()
        except (BrokenExecutor, MemoryError, OSError, *BUGS):
            raise
        except Exception:
            future = again()
    try:
        return future.result()
    except Exception as error:
        raise BrokenExecutor(repr(error)) from error


def _pool(workers: int, processes: bool) -> Executor:
    if workers > 1 and processes:
        # loky starts fresh interpreters, as a fork hangs beside a DALI pipeline, and unlike
        # multiprocessing's spawn it does not run the user's script again in each.
        from loky import ProcessPoolExecutor

        pool: Executor = ProcessPoolExecutor(
            workers, initializer=_die_with_parent, env={"OMP_NUM_THREADS": "1"}
        )
        return pool
    return ThreadPoolExecutor(workers)  # Pillow's codecs release the GIL


def _die_with_parent() -> None:
    set_parent_death_signal = 1
    ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)


def _pillow_plugins() -> dict[str, Any]:
    """The readers that the user has registered, such as pillow-heif's. A new process has none."""
    return {
        name: opener
        for name, opener in Image.OPEN.items()
        if not getattr(opener[0], "__module__", "").startswith("PIL.")
    }


def _prepare_all(
    prepare: Callable[[Sample], _Result], plugins: dict[str, Any], samples: list[Sample]
) -> list[_Result | str]:
    ignore_pillow_warnings()
    for name in plugins.keys() - Image.OPEN.keys():
        Image.register_open(name, *plugins[name])
    results: list[_Result | str] = []
    for sample in samples:
        try:
            results.append(prepare(sample))
        except MemoryError:
            raise
        except Exception as error:  # decoders raise all sorts on bad bytes
            disk_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            if disk_full or is_bug(error):  # no fault of the file
                raise
            reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
            results.append(reason.rstrip("."))
    return results
