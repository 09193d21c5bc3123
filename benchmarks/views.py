"""How long views of ten million rows take to open, and how fast a concatenation loads.

python -m benchmarks.views PHOTOS
"""

import itertools
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import dali_pipes as dp
from benchmarks import scale
from benchmarks.host_ceiling import RECIPES
from dali_pipes.aliases import Keywords
from dali_pipes.tools import generated

ROWS, TURNS = 10_000_000, 41


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def opening(store: dp.Store) -> None:
    rows, weights = np.random.default_rng(0).permutation(ROWS), np.ones(ROWS)
    calls: dict[str, Callable[[], object]] = {
        "select by a mask": lambda: store.select(store.labels > 0),
        "select by row numbers": lambda: store.select(rows),
        "with_columns": lambda: store.with_columns(weight=weights),
        "concat": lambda: dp.concat([store, store], weights=[1, 2]),
        "split": lambda: store.split(0.1),
        "split, stratified": lambda: store.split(0.1, stratify="label"),
    }
    for name, call in calls.items():
        print(f"{name}: {statistics.median(seconds(call) for _ in range(3)):.2f} s", flush=True)


def loading(name: str, store: dp.Store, batch_size: int, count: int) -> None:
    """The store takes turns with its first half followed by its second, which are the same rows."""
    halves = np.array_split(np.arange(len(store)), 2)
    options: Keywords = {"train": True, "transforms": RECIPES[name], "device": "cpu"}
    options["repeats"] = math.ceil(200_000 / len(store))
    sources = [store, dp.concat([store.select(half) for half in halves])]
    loaders = [dp.Loader(source, batch_size, **options) for source in sources]
    streams = [itertools.chain.from_iterable(itertools.repeat(loader)) for loader in loaders]

    def turn(batches: Iterator[Any]) -> float:
        for _ in range(count // 2):  # which uses up what was prefetched
            next(batches)
        taken = seconds(lambda: [next(batches) and None for _ in range(count)])
        time.sleep(taken / 2)  # until its prefetching has stopped
        return taken

    ratios = [turn(streams[0]) / turn(streams[1]) for _ in range(TURNS)]
    low, middle, high = statistics.quantiles(ratios)
    print(f"{name}: {middle:.2f} of a plain store (quartiles {low:.2f} and {high:.2f})", flush=True)


def main(photos: str, scratch: Path) -> None:
    opening(dp.Store(scale.generate(scratch, ROWS)))
    loading("ImageNet training", dp.convert("folder", photos, scratch / "photos"), 16, 16)
    generated.cifar10(scratch / "files", 50_000)
    loading("CIFAR", dp.convert("cifar10", scratch / "files", scratch / "cifar"), 128, 192)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], Path(folder))
