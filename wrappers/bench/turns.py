"""One contender's process: each line on standard input starts a turn, answered in JSON."""

import itertools
import json
import math
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from dali_pipes.wrappers.bench.contenders import CONTENDERS, Race
from dali_pipes.wrappers.bench.workloads import WORKLOADS


def turn(batches: Iterator[Any], race: Race, seconds: float) -> dict[str, Any]:
    # Batches that were prefetched while the others ran must not count.
    stock = max(2 * race.cores, 6)
    for _ in range(stock + race.cores):
        images, _ = next(batches)
    parts = [images] if isinstance(images, torch.Tensor) else images  # views, or ragged images
    kind = str([(part.shape[1:] if part.ndim > 3 else len(part), part.dtype) for part in parts])

    start, count = _now(race), 0
    while not count or time.perf_counter() - start < seconds:
        # Workers and pipelines finish in waves of one batch each, so only whole waves count.
        count += sum(len(next(batches)[1]) for _ in range(math.lcm(race.cores, 2)))
    rate = count / (_now(race) - start)
    time.sleep(stock * race.work.batch_size / rate)  # until prefetching leaves the cores alone
    return {"rate": rate, "batch": kind}


def _now(race: Race) -> float:
    if race.device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def main(contender: str, job: dict[str, Any]) -> None:
    race = Race(
        WORKLOADS[job["workload"]],
        Path(job["root"]),
        Path(job["store"]),
        torch.device(job["device"]),
        len(os.sched_getaffinity(0)),
    )
    batches = itertools.chain.from_iterable(itertools.repeat(CONTENDERS[contender](race)))
    for _ in sys.stdin:
        print(json.dumps(turn(batches, race, job["seconds"])), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
