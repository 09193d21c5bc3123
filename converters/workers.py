"""Preparing samples in parallel, in order, with bounded memory."""

import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack

from dali_pipes.converters.annotations import Encoded, encoded
from dali_pipes.converters.images import Prepared, Settings, prepare
from dali_pipes.converters.source import Sample, Span
from dali_pipes.errors import SourceError
from dali_pipes.store.manifest import Field

Result = tuple[Prepared, Encoded] | str

CHUNK = 16
#: Fewer files than this are done before processes would have started.
WORTH_PROCESSES = 1000


def prepared(
    samples: Iterable[Sample],
    fields: Mapping[str, Field],
    length: int | None,
    settings: Settings,
    workers: int | None,
    executor: Executor | None,
) -> Iterator[tuple[Sample, Result]]:
    """Each sample with its stored form, or with the reason why it has none."""
    workers = workers or len(os.sched_getaffinity(0))
    remaining = iter(samples)
    pending: deque[tuple[list[Sample], Future[list[Result]]]] = deque()
    with ExitStack() as stack:
        try:
            while True:
                while len(pending) < 4 * workers and (
                    chunk := list(itertools.islice(remaining, CHUNK))
                ):
                    executor = executor or stack.enter_context(_pool(chunk[0], length, workers))
                    pending.append((chunk, executor.submit(_prepare_all, chunk, fields, settings)))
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


def _prepare_all(
    samples: list[Sample], fields: Mapping[str, Field], settings: Settings
) -> list[Result]:
    results: list[Result] = []
    annotated = any(field.annotated for field in fields.values())
    for _, source, targets in samples:
        try:
            image = prepare(source, settings)
            if isinstance(targets, Exception):
                raise targets
            values = targets(image.original) if annotated and callable(targets) else targets
            results.append((image, encoded(values, fields, image.original, image.size)))
        except MemoryError:
            raise
        except Exception as error:  # decoders raise all sorts on bad bytes
            reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
            results.append(reason.rstrip("."))
    return results
