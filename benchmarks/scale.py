"""Time and private memory from opening a large store to its first batch.

python -m benchmarks.scale [SAMPLES ...]
"""

import json
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import dali_pipes as dp
from dali_pipes.tools.profiling.usage import private_megabytes

SIDE = 8


def generate(folder: Path, count: int) -> Path:
    random = np.random.default_rng(0)
    for name, shape, high in (("images", (count, SIDE, SIDE), 256), ("labels", (count,), 10)):
        with (folder / name).open("wb") as file:
            file.write(struct.pack(f">{len(shape) + 1}I", 0x800 + len(shape), *shape))
            random.integers(0, high, shape, np.uint8).tofile(file)
    images, labels = folder / "images", folder / "labels"
    return dp.convert("mnist", out=folder / "store", image_path=images, label_path=labels).path


def measure(store: str) -> dict[str, float]:
    loader_class = dp.Loader  # imports torch and DALI
    before, start = private_megabytes(), time.perf_counter()
    with loader_class(store, 256, train=True, rank=3, world_size=8, device="cpu") as loader:
        next(iter(loader))
        return {"seconds": time.perf_counter() - start, "megabytes": private_megabytes() - before}


def main(counts: list[int]) -> None:
    for count in counts:
        with tempfile.TemporaryDirectory() as scratch:
            store = str(generate(Path(scratch), count))
            command = [sys.executable, "-m", __spec__.name, "--measure", store]
            result = json.loads(subprocess.check_output(command))
        print(f"{count:>12,} samples: {result['seconds']:.2f} s, {result['megabytes']:.0f} MB")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(sys.argv[2])))
    else:
        main([int(count) for count in sys.argv[1:]] or [1_000_000, 3_000_000, 10_000_000])
