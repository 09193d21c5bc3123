"""The time of one call of `dp.preprocessor`, against torchvision's transforms on Pillow.

python -m benchmarks.serving PHOTOS
"""

import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from PIL import Image
from torchvision import transforms

import dali_pipes as dp
from dali_pipes.tools.bench.workloads import MEAN, STD

_ROUNDS = 7


def milliseconds(prepare: Callable[[Path], object], photos: Sequence[Path]) -> float:
    start = time.perf_counter()
    for photo in photos:
        prepare(photo)
    return (time.perf_counter() - start) / len(photos) * 1000


def main(folder: str) -> None:
    torch.set_num_threads(1)
    photos = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    geometry = [transforms.Resize(256), transforms.CenterCrop(224)]
    recipe = transforms.Compose([*geometry, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    ours = dp.preprocessor(recipe)

    def theirs(photo: Path) -> object:
        return recipe(Image.open(photo).convert("RGB"))

    milliseconds(ours, photos)  # builds the pipelines
    rounds = [(milliseconds(ours, photos), milliseconds(theirs, photos)) for _ in range(_ROUNDS)]
    ratios = sorted(our_time / their_time for our_time, their_time in rounds)
    print(f"{statistics.median(our_time for our_time, _ in rounds):.2f} ms a call")
    median = statistics.median(ratios)
    print(f"{median:.2f} of torchvision's time ({ratios[0]:.2f} to {ratios[-1]:.2f})")


if __name__ == "__main__":
    main(*sys.argv[1:])
