"""How fast one Python thread can feed a GPU, for the usual recipes. It needs no GPU.

    python -m dali_pipes.tools.bench.host_ceiling PHOTOS

The recipes take turns, and each ratio is taken within a turn, because a machine's speed drifts.
"""

import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import dali_pipes as dp
from dali_pipes import transforms as T
from dali_pipes.tools import generated
from dali_pipes.tools.bench.workloads import TIMM
from dali_pipes.tools.profiling.ceiling import host_ceiling
from dali_pipes.tools.profiling.loops import Loop

NORMALIZE = T.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
CROP = [T.RandomResizedCrop(224), T.RandomHorizontalFlip()]
SHIFT = [T.RandomCrop(32, 4), T.RandomHorizontalFlip(), NORMALIZE]
RECIPES = {
    "ImageNet training": [*CROP, NORMALIZE],
    "with RandAugment": [*CROP, T.RandAugment(), NORMALIZE],
    "with ColorJitter": [*CROP, T.ColorJitter(0.4, 0.4, 0.4, 0.1), NORMALIZE],
    "timm's RandAugment and erasing": T.from_timm(**TIMM),
    "AugMix, three views": [*CROP, T.Views([], [T.AugMix()], [T.AugMix()]), NORMALIZE],
    "CIFAR": SHIFT,
    "CIFAR with erasing": [*SHIFT, T.RandomErasing()],
}


def rate(loader: dp.Loader) -> float:
    with Loop(loader, None) as loop:
        return host_ceiling(loop.config, loop.unread(), 15)


def main(photos: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        generated.cifar10(Path(scratch, "files"), 50_000)
        cifar = dp.convert("cifar10", f"{scratch}/files", f"{scratch}/cifar")
        store = dp.convert("folder", photos, f"{scratch}/photos", exif="ignore")
        loaders = {}
        for name, recipe in RECIPES.items():
            own = cifar if name.startswith("CIFAR") else store
            options: dict[str, Any] = {
                "train": True,
                "repeats": -(-50_000 // len(own)),
                "device": "cpu",
            }
            loaders[name] = dp.Loader(own, 256, transforms=recipe, **options)
        turns = [[rate(loader) for loader in loaders.values()] for _ in range(15)]
    print("| Recipe | Samples a second | Of the first | Inputs | GPU operators |")
    print("|---|--:|--:|--:|--:|")
    for place, (name, loader) in enumerate(loaders.items()):
        graph = dp.explain(loader, "cuda").to_dict()
        speed = statistics.median(turn[place] for turn in turns)
        ratio = statistics.median(turn[place] / turn[0] for turn in turns)
        operators = sum(operator["device"] == "gpu" for operator in graph["operators"])
        print(f"| {name} | {speed:,.0f} | {ratio:.2f} | {len(graph['inputs'])} | {operators} |")


if __name__ == "__main__":
    main(sys.argv[1])
