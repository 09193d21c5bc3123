"""Named spans of time, for Nsight, `torch.profiler` and the profiler's trace."""

import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import nvtx
from torch.autograd import profiler as torch_profiler

_DOMAIN = "dali-pipes"
_NOTHING = nullcontext()


class TraceEvent(NamedTuple):
    name: str
    thread: str
    start: float
    seconds: float


class Timeline:
    """Keeps its `events` only if told to `record`, and costs next to nothing while unwatched."""

    def __init__(self, record: bool = False) -> None:
        self.events: list[TraceEvent] = []
        # NVTX hands out a stand-in domain unless a tool such as Nsight has started the process.
        self._watched = record or isinstance(nvtx.get_domain(_DOMAIN), nvtx.Domain)
        self._record = record

    def __reduce__(self) -> tuple[object, ...]:
        return Timeline, (self._record,)

    def span(self, name: str) -> AbstractContextManager[object]:
        if self._watched or _torch_is_profiling():
            return self._span(name)
        return _NOTHING

    @contextmanager
    def _span(self, name: str) -> Iterator[None]:
        in_torch: AbstractContextManager[object] = _NOTHING
        if _torch_is_profiling():
            in_torch = torch_profiler.record_function(f"{_DOMAIN}: {name}")
        with nvtx.annotate(name, domain=_DOMAIN), in_torch:
            start = time.perf_counter()
            yield
            if self._record:
                seconds = time.perf_counter() - start
                self.events.append(
                    TraceEvent(name, threading.current_thread().name, start, seconds)
                )


def _torch_is_profiling() -> bool:
    """torch has no public way to ask. Should this flag go, its profiler only lacks our spans."""
    return getattr(torch_profiler, "_is_profiler_enabled", False)
