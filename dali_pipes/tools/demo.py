"""The demo: generate a small dataset, convert it, and train a model on it."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from dali_pipes import transforms as T
from dali_pipes.shortcuts import loaders
from dali_pipes.tools import generated, tiny_model
from dali_pipes.tools.preview.grid import save_batch

_SAMPLES = {"train": 2000, "val": 500}


def run(picture: Path, epochs: int, device: str, say: Callable[[str], None]) -> tiny_model.Result:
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
            return tiny_model.train(train, val, epochs, say)
