"""Conversion against decoding alone, its growth with the file count, and SVHN's peak memory.

python -m benchmarks.conversion PHOTOS
"""

import io
import json
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import scipy.io
from PIL import Image

from dali_pipes.cores import usable_cores

CONVERT = """
import json, sys, time, dali_pipes as dp
convert, start = dp.convert, time.perf_counter()
convert(*sys.argv[1:4], overwrite=True, **json.loads(sys.argv[4]))
seconds = time.perf_counter() - start
print(seconds, open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


def convert(name: str, root: Path, **options: object) -> tuple[float, float]:
    """Seconds, and the converting process's peak megabytes."""
    arguments = name, root, f"{root}-store", json.dumps(options)
    output = subprocess.check_output([sys.executable, "-c", CONVERT, *arguments])
    return float(output.split()[0]), int(output.split()[1]) / 1024


def linked(root: Path, files: list[Path], count: int) -> Path:
    for number in range(count):
        folder = root / f"{number // 1000:04d}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number:08d}.jpg").symlink_to(files[number % len(files)])
    return root


def decode(path: Path) -> None:
    with Image.open(path) as image:
        image.load()


def decode_all(root: Path) -> float:
    start = time.perf_counter()
    with ProcessPoolExecutor(usable_cores()) as pool:
        list(pool.map(decode, sorted(root.glob("*/*")), chunksize=64))
    return time.perf_counter() - start


def main(photos: Path, scratch: Path) -> None:
    root = linked(scratch / "photos", sorted(photos.absolute().glob("*/*")), 8000)
    ratios = [convert("folder", root)[0] / decode_all(root) for _ in range(3)]
    print(f"8,000 photos: {statistics.median(ratios):.2f} times decoding alone", flush=True)

    small = io.BytesIO()
    Image.new("RGB", (16, 16)).save(small, "JPEG")
    (scratch / "small.jpg").write_bytes(small.getvalue())
    for count in (20_000, 200_000):
        seconds, peak = convert(
            "folder", linked(scratch / str(count), [scratch / "small.jpg"], count)
        )
        print(f"{count:,} small JPEGs: {seconds:.1f} s, {peak:.0f} MB", flush=True)

    images = np.ones((32, 32, 3, 531_131), np.uint8, "F")
    (scratch / "svhn").mkdir()
    scipy.io.savemat(
        scratch / "svhn/train_32x32.mat", {"X": images, "y": np.ones(531_131, np.uint8)}
    )
    peak = convert("svhn", scratch / "svhn")[1]
    print(f"SVHN's extra size: {peak:.0f} MB, {peak * 2**20 / images.nbytes:.2f} times its array")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder))
