"""The demo: generate a small dataset, convert it, and train a model on it."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from dali_pipes import transforms as T
from dali_pipes.shortcuts import loaders
from dali_pipes.tools import generated, tiny_model
from dali_pipes.tools.preview.grid import save_batch
from dali_pipes.wrappers.loader import Loader

_SAMPLES = {"train": 2000, "val": 500}


class Result(NamedTuple):
    accuracy: float
    images_per_second: float
    loader_images_per_second: float


def run(picture: Path, epochs: int, device: str, say: Callable[[str], None]) -> Result:
    """`picture` gets a batch, and `say` each line of progress."""
    with tempfile.TemporaryDirectory(prefix="dali-pipes-demo-") as scratch:
        root = Path(scratch) / "shapes"
        for seed, (split, count) in enumerate(_SAMPLES.items()):
            generated.shapes(root, split, count, seed)
        say(
            f"Generated {sum(_SAMPLES.values()):,} JPEGs of shapes in class folders (made-up data)."
        )
        normalize = T.Normalize([0.3] * 3, [0.25] * 3)
        made = loaders(
            "folder",
            root,
            out=Path(scratch) / "stores",
            train_transforms=[
                T.RandomResizedCrop(32, (0.6, 1)),
                T.RandomHorizontalFlip(),
                normalize,
            ],
            eval_transforms=[T.Resize(36), T.CenterCrop(32), normalize],
            batch_size=64,
            device=device,
        )
        with made["train"] as train, made["val"] as val:
            say(f"Converted them into two stores; training on {train.device}.")
            save_batch(train, picture)
            return _train(train, val, epochs, say)


def _train(train: Loader, val: Loader, epochs: int, say: Callable[[str], None]) -> Result:
    torch.manual_seed(0)
    model = tiny_model.network(3, len(train.store.classes)).to(train.device)
    start = time.perf_counter()
    for epoch, loss in enumerate(tiny_model.train(model, train, epochs), 1):
        say(f"Epoch {epoch}: loss {loss:.3f}")
    rate = epochs * len(train.store) / (time.perf_counter() - start)
    accuracy, start = tiny_model.accuracy(model, val), time.perf_counter()
    loaded = sum(len(labels) for _ in range(epochs) for _, labels in train)
    return Result(accuracy, rate, loaded / (time.perf_counter() - start))
