"""Preparing samples in parallel, in order, with bounded memory."""

import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from dali_pipes.converters.images import Prepared, Settings, prepare
from dali_pipes.converters.source import Sample, Span
from dali_pipes.errors import SourceError

CHUNK = 16
#: Fewer files than this are done before processes would have started.
WORTH_PROCESSES = 1000


def prepared(
    samples: Iterable[Sample],
    length: int | None,
    settings: Settings,
    workers: int | None,
    executor: Executor | None,
) -> Iterator[tuple[Sample, Prepared | str]]:
    """Each sample with its stored form, or with the reason why it has none."""
    workers = workers or len(os.sched_getaffinity(0))
    remaining = iter(samples)
    pending: deque[tuple[list[Sample], Future[list[Prepared | str]]]] = deque()
    with ExitStack() as stack:
        try:
            while True:
                while len(pending) < 4 * workers and (
                    chunk := list(itertools.islice(remaining, CHUNK))
                ):
                    executor = executor or stack.enter_context(_pool(chunk[0], length, workers))
                    images = [sample.image for sample in chunk]
                    pending.append((chunk, executor.submit(_prepare_all, images, settings)))
                if not pending:
                    return
                yield from zip(pending[0][0], pending[0][1].result(), strict=True)
                pending.popleft()
        except BrokenExecutor as error:
            near = f" at or after {pending[0][0][0].name}" if pending else ""
            raise SourceError(
                f"A conversion worker died{near}, perhaps for lack of memory; "
                "try again with fewer workers."
            ) from error
        finally:
            for _, future in pending:
                future.cancel()


def _pool(first: Sample, length: int | None, workers: int) -> Executor:
    if workers > 1 and isinstance(first.image, Span) and (length or 0) >= WORTH_PROCESSES:
        # loky starts fresh interpreters, as a fork hangs beside a DALI pipeline, and unlike
        # multiprocessing's spawn it does not run the user's script again in each.
        from loky import ProcessPoolExecutor

        pool: Executor = ProcessPoolExecutor(workers, env={"OMP_NUM_THREADS": "1"})
        return pool
    return ThreadPoolExecutor(workers)  # Pillow's codecs release the GIL


def _prepare_all(images: list[Any], settings: Settings) -> list[Prepared | str]:
    results: list[Prepared | str] = []
    for image in images:
        try:
            results.append(prepare(image, settings))
        except MemoryError:
            raise
        except Exception as error:  # decoders raise all sorts on bad bytes
            results.append(getattr(error, "strerror", None) or str(error) or type(error).__name__)
    return results
