"""One contender's process: each line on standard input starts a turn, answered in JSON."""

import gc
import json
import math
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from dali_pipes.aliases import JsonObject
from dali_pipes.cores import usable_cores
from dali_pipes.errors import DaliPipesError
from dali_pipes.store import Store
from dali_pipes.tools.bench.contenders import CONTENDERS
from dali_pipes.tools.bench.race_setup import Batch, Epoch, Race
from dali_pipes.tools.bench.workloads import WORKLOADS
from dali_pipes.wrappers.runtime.devices import with_index

#: Small sets are repeated to epochs of this length, so that no side is timed on restarting.
EPOCH = 200_000
#: Long enough to empty, or to refill, any contender's queue of prefetched tiny batches.
_SETTLING_SECONDS = 0.2


def counted(epoch: Epoch, expected: int) -> Iterator[Batch]:
    """Pass an epoch on, and refuse a contender that loses samples or makes them up."""
    count = 0
    for images, targets in epoch:
        first = images if len(images) == len(targets) else images[0]  # the first of several views
        count += min(len(first), len(targets))
        yield images, targets
    if count != expected:
        raise DaliPipesError(f"An epoch of {expected:,} samples delivered {count:,}.")


def kind_of_batch(contender: str, race: Race) -> str:
    """Count a short epoch, which ends in a part of a batch, and describe its first batch."""
    short = replace(race, rows=race.rows[: race.work.batch_size + 5])
    (images, _), *_ = counted(CONTENDERS[contender](short), len(short.rows))
    gc.collect()  # with the loader, its workers go
    parts = [images] if isinstance(images, torch.Tensor) else images  # views, or ragged images
    tensors = (part for part in parts if isinstance(part, torch.Tensor))
    return str([(part.shape[1:] if part.ndim > 3 else len(part), part.dtype) for part in tensors])


def epochs(contender: str, race: Race, cold: bool) -> Iterator[Batch]:
    loader = CONTENDERS[contender](race)
    while True:
        yield from counted(loader, len(race.rows))
        if cold:
            raise DaliPipesError("A cold run has read every file; give more, or fewer --rounds.")


def turn(batches: Iterator[Batch], race: Race, seconds: float, step: float) -> dict[str, float]:
    # Workers and pipelines finish in waves of one batch each, so only whole waves count.
    stock, wave = max(2 * race.cores, 8), math.lcm(race.cores, 2)
    _run(batches, stock + race.cores, _SETTLING_SECONDS, 0)  # made while the others ran
    if step:
        _run(batches, 2 * wave, 0, step)
    start, read = _now(race), _megabytes_read()
    count, waited = _run(batches, wave, seconds, step)
    took, read = _now(race) - start, _megabytes_read() - read
    # Wait until prefetching has stopped, so that the next contender has the cores to itself.
    time.sleep(max(stock * race.work.batch_size * took / count, _SETTLING_SECONDS))
    return {
        "samples_per_second": count / took,
        "wait_fraction": waited / took,
        "disk_mb_per_second": read / took,
    }


def _run(batches: Iterator[Batch], wave: int, seconds: float, step: float) -> tuple[int, float]:
    """The samples taken and the seconds waited. A `step` is Python code, and so holds the GIL."""
    taken, count, waited, end = 0, 0, 0.0, time.perf_counter() + seconds

    def goes_on() -> bool:
        if taken < wave:
            return True
        is_mid_wave = taken % wave != 0 and not step
        return seconds > 0 and (time.perf_counter() < end or is_mid_wave)

    while goes_on():
        asked = time.perf_counter()
        count, taken = count + len(next(batches)[1]), taken + 1
        given = time.perf_counter()
        waited += given - asked
        while time.perf_counter() < given + step:
            pass
    return count, waited


def _now(race: Race) -> float:
    if race.device.type == "cuda":
        torch.cuda.current_stream().synchronize()
    return time.perf_counter()


def _megabytes_read() -> float:
    """What the whole machine has read from disks, or 0 where the kernel does not tell."""
    path = Path("/proc/vmstat")
    counters = dict(map(str.split, path.read_text().splitlines())) if path.exists() else {}
    return int(counters.get("pgpgin", 0)) / 1024


def main(contender: str, job: JsonObject) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # keeps a contender's own printing out of the answers
    store = Store(job["store"])
    race = Race(
        WORKLOADS[job["workload"]],
        Path(job["root"]),
        store,
        np.tile(np.arange(len(store)), 1 if job["cold"] else math.ceil(EPOCH / len(store))),
        with_index(torch.device(job["device"])),
        usable_cores(),
        Path(job["scratch"]),
    )
    sys.stdin.readline()
    kind = kind_of_batch(contender, race)
    batches = epochs(contender, race, job["cold"])
    turn(batches, race, 0, 0)  # to warm up
    print(json.dumps({"batch": kind, **race.conversion}), file=answers, flush=True)
    for _ in sys.stdin:
        result = turn(batches, race, job["seconds"], job["step_ms"] / 1000)
        print(json.dumps(result), file=answers, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
