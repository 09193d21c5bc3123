"""`loader.stats`: running figures, from two readings of the clock a batch."""

from collections import deque

import numpy as np

#: How many of the latest waits the percentiles cover.
_WINDOW = 1000


class Stats:
    """What a loader has delivered since it was made, or since `reset()`.

    `seconds` is the time within passes, and `wait_seconds` the part of it spent in the loader.
    The time between passes, as for validation, does not count.

    `path` says what makes the batches: `"kernel"`, `"operators"`, `"whole-images"` or `"cpu"`.
    `step_downs` holds the warning for each GPU path that has failed. `reset()` keeps both.
    """

    path = "cpu"
    step_downs: tuple[str, ...] = ()

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Start counting again."""
        self.batches = self.samples = 0
        self.seconds = self.wait_seconds = 0.0
        self._waits: deque[float] = deque(maxlen=_WINDOW)

    @property
    def samples_per_second(self) -> float:
        return self.samples / self.seconds if self.seconds else 0.0

    @property
    def wait_fraction(self) -> float:
        """The share of the time that the loop has spent waiting for a batch."""
        return self.wait_seconds / self.seconds if self.seconds else 0.0

    def to_dict(self) -> dict[str, float]:
        """All figures, with percentiles of the latest waits."""
        p50, p99 = np.percentile(list(self._waits) or [0.0], (50, 99)).tolist()
        return {
            "batches": self.batches,
            "samples": self.samples,
            "seconds": self.seconds,
            "samples_per_second": self.samples_per_second,
            "wait_seconds": self.wait_seconds,
            "wait_fraction": self.wait_fraction,
            "p50_ms": p50 * 1000,
            "p99_ms": p99 * 1000,
        }

    def __repr__(self) -> str:
        return (
            f"{self.batches:,} batches, {self.samples_per_second:,.0f} samples a second, "
            f"{self.wait_fraction:.0%} of the time waiting for data, on the path {self.path!r}"
        )

    def add_batch(self, samples: int, waited: float) -> None:
        self.batches += 1
        self.samples += samples
        self.seconds += waited
        self.wait_seconds += waited
        self._waits.append(waited)
