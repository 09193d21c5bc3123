"""What the profiler measures. The field names are the keys of `Profile.to_dict()`."""

from dataclasses import dataclass, field
from typing import Literal

from dali_pipes.wrappers.runtime.timeline import TraceEvent

StageKind = Literal[
    "network",
    "cache",
    "reading",
    "preparation",
    "decoding",
    "transform",
    "python",
    "hand-over",
    "batch_transform",
    "model",
]


@dataclass(frozen=True)
class StageTime:
    """One stage by itself. `fused` names transforms of which it does a part or all.

    `host_ms` is the stage's share of the host preparation, and not part of `ms_per_batch`.
    """

    name: str
    kind: StageKind
    ms_per_batch: float
    samples_per_second: float
    fused: list[str] = field(default_factory=list)
    host_ms: float = 0.0


@dataclass(frozen=True)
class Pace:
    """A loop over the loader. The percentiles are of the wait for a batch."""

    batches: int
    samples_per_second: float
    ms_per_batch: float
    wait_fraction: float
    p50_ms: float
    p99_ms: float
    cpu_cores_used: float


@dataclass(frozen=True)
class Memory:
    """In megabytes: all that is in use, and how much that rose when the loader started."""

    host: float
    host_loader: float
    gpu: float | None
    gpu_loader: float | None


@dataclass(frozen=True)
class Verdict:
    bottleneck: str
    kind: StageKind
    summary: str
    advice: list[str]


@dataclass(frozen=True)
class Trial:
    setting: str
    value: float
    samples_per_second: float


@dataclass(frozen=True)
class Tuning:
    """`best` holds arguments for `Loader`."""

    best: dict[str, float]
    trials: list[Trial]


@dataclass(frozen=True, repr=False)
class Figures:
    """All that one run of the profiler measured. `Profile` documents the fields."""

    store: str
    device: str
    batch_size: int
    num_threads: int
    prefetch: int
    cpu_cores: int
    startup_seconds: float
    loader: Pace
    training: Pace | None
    wait_fraction: float | None
    step_ms: float | None
    speedup: float | None
    stages: list[StageTime]
    host_ceiling: float | None
    memory_mb: Memory
    verdict: Verdict
    tuning: Tuning | None
    #: For the trace and the page: what each thread did when, and when the last loop began.
    events: list[TraceEvent] = field(compare=False)
    timed_from: float = field(compare=False)
