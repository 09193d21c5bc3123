"""The accuracy of one small model on MNIST's digits, through dali-pipes and through a DataLoader.

python -m benchmarks.accuracy IMAGES.gz LABELS.gz

The last fifth of the two IDX files is held out. Each side reads the files by itself, and both
start from the same weights.
"""

import gzip
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import dali_pipes as dp
from dali_pipes.aliases import Keywords
from dali_pipes.tools import tiny_model
from dali_pipes.tools.bench.workloads import BASELINE, OURS

_BATCH, _EPOCHS, _SEEDS = 64, 5, 5
_ENDING = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.1307], [0.3081])]
_EVALUATION = v2.Compose(_ENDING)
_TRAINING = v2.Compose([v2.RandomRotation(10), v2.RandomCrop(28, padding=2), *_ENDING])


class _Digits(torch.utils.data.Dataset[Any]):
    def __init__(self, images: Path, labels: Path, rows: range, transform: Any) -> None:
        self.images = np.frombuffer(gzip.decompress(images.read_bytes()), np.uint8, offset=16)
        self.labels = gzip.decompress(labels.read_bytes())[8:]
        self.rows, self.transform = rows, transform

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        row = self.rows[index]
        image = Image.fromarray(self.images.reshape(-1, 28, 28)[row])
        return self.transform(image), self.labels[row]


def accuracies(images: Path, labels: Path, epochs: int, seed: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        store = dp.convert("mnist", out=f"{scratch}/store", image_path=images, label_path=labels)
        first, last = range(len(store) * 4 // 5), range(len(store) * 4 // 5, len(store))
        options: Keywords = {"batch_size": _BATCH, "seed": seed, "device": "cpu"}
        sides: Keywords = {
            OURS: (
                dp.Loader(store.select(first), train=True, transforms=_TRAINING, **options),
                dp.Loader(store.select(last), transforms=_EVALUATION, **options),
            ),
            BASELINE: (
                DataLoader(_Digits(images, labels, first, _TRAINING), _BATCH, shuffle=True),
                DataLoader(_Digits(images, labels, last, _EVALUATION), _BATCH),
            ),
        }
        found = {}
        for name, (training, validation) in sides.items():
            torch.manual_seed(seed)
            model = tiny_model.network(1, 10)
            list(tiny_model.train(model, training, epochs))
            found[name] = tiny_model.accuracy(model, validation)
        return found


if __name__ == "__main__":
    runs = [accuracies(Path(sys.argv[1]), Path(sys.argv[2]), _EPOCHS, n) for n in range(_SEEDS)]
    for side in (OURS, BASELINE):
        scores = [run[side] for run in runs]
        print(f"{side}: {statistics.mean(scores):.2%}, from {min(scores):.2%} to {max(scores):.2%}")
