"""An upper bound on what `loader.stats` costs, on the quickest batches: CIFAR-size ones of 128.

python -m benchmarks.stats_cost

Too small to show in a loader's rate, the cost is timed as all that iterating does around a
prefetcher that has each batch at hand.
"""

import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import dali_pipes as dp
from dali_pipes import transforms as T
from dali_pipes.tools import generated
from dali_pipes.wrappers.runtime.prefetcher import Prefetcher


def microseconds(loader: dp.Loader) -> float:
    start = time.perf_counter()
    count = sum(1 for _ in range(10) for _ in loader)
    return (time.perf_counter() - start) / count * 1e6


def main() -> None:
    recipe = [T.RandomCrop(32, 4), T.RandomHorizontalFlip(), T.Normalize([0.5], [0.25])]
    with tempfile.TemporaryDirectory() as scratch:
        generated.cifar10(Path(scratch, "files"), 50_000)
        store = dp.convert("cifar10", f"{scratch}/files", f"{scratch}/store")
        with dp.Loader(store, 128, train=True, transforms=recipe, device="cpu") as loader:
            next(iter(loader))
            whole = microseconds(loader)
        idle = dp.Loader(store, 128, device="cpu")
        ready = SimpleNamespace(stop=128, rows=range(128)), None
        with mock.patch.object(Prefetcher, "take", lambda *arguments: ready):
            around = microseconds(idle)
    print(f"{around:.1f} of {whole:.0f} microseconds a batch: {around / whole:.2%}")


if __name__ == "__main__":
    main()
