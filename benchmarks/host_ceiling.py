"""How fast one core can feed a GPU, for the usual recipes. It needs no GPU.

    python -m benchmarks.host_ceiling PHOTOS

The recipes take turns, because a machine's speed drifts.
"""

import math
import os
import statistics
import sys
import tempfile
from pathlib import Path

import dali_pipes as dp
from dali_pipes import transforms as T
from dali_pipes.aliases import Keywords
from dali_pipes.tools import generated
from dali_pipes.tools.bench.contenders import our_recipe
from dali_pipes.tools.bench.workloads import MEAN, STD, WORKLOADS
from dali_pipes.tools.profiling.ceiling import HostCosts, host_costs
from dali_pipes.tools.profiling.loops import Loop

NORMALIZE = T.Normalize(MEAN, STD)
CROP = [T.RandomResizedCrop(224), T.RandomHorizontalFlip()]
RECIPES = {
    "ImageNet training": our_recipe(WORKLOADS["imagenet-train"]),
    "with RandAugment": our_recipe(WORKLOADS["randaugment"]),
    "with ColorJitter": [*CROP, T.ColorJitter(0.4, 0.4, 0.4, 0.1), NORMALIZE],
    "with ElasticTransform": [*CROP, T.ElasticTransform(), NORMALIZE],
    "timm's RandAugment and erasing": our_recipe(WORKLOADS["timm"]),
    "SimCLR, two views": our_recipe(WORKLOADS["simclr"]),
    "AugMix, three views": our_recipe(WORKLOADS["augmix-3-views"]),
    "CIFAR": our_recipe(WORKLOADS["cifar"]),
    "CIFAR with erasing": [*our_recipe(WORKLOADS["cifar"]), T.RandomErasing()],
}
_TURNS, _ROUNDS = 7, 9


def costs(loader: dp.Loader, path: str) -> HostCosts:
    with Loop(loader, None) as loop:
        return host_costs(loop.config.with_hardware(gpu_path=path), loop.unread(), _ROUNDS)


def row(name: str, loader: dp.Loader, kernel: list[HostCosts], operators: list[HostCosts]) -> str:
    graph = dp.explain(loader, "cuda")
    ceilings = [turn.ceiling for turn in kernel]
    cells = [
        name,
        f"{statistics.median(ceilings):,.0f}",
        f"{min(ceilings):,.0f} to {max(ceilings):,.0f}",
        f"{statistics.median(1 / turn.python for turn in kernel):,.0f}",
        f"{statistics.median(turn.ceiling for turn in operators):,.0f}",
        str(len(graph.operators)),
        str(len(graph.uploads)),
    ]
    return f"| {' | '.join(cells)} |"


def main(photos: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        generated.cifar10(Path(scratch, "files"), 50_000)
        cifar = dp.convert("cifar10", f"{scratch}/files", f"{scratch}/cifar")
        imagenet = dp.convert("folder", photos, f"{scratch}/photos", exif="ignore")
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # DALI's threads inherit it
        loaders = {}
        for name, recipe in RECIPES.items():
            store = cifar if name.startswith("CIFAR") else imagenet
            options: Keywords = {"train": True, "repeats": math.ceil(50_000 / len(store))}
            loaders[name] = dp.Loader(store, 256, transforms=recipe, device="cpu", **options)
        turns: dict[tuple[str, str], list[HostCosts]] = {}
        for _ in range(_TURNS):
            for name, loader in loaders.items():
                for path in ("kernel", "operators"):
                    turns.setdefault((name, path), []).append(costs(loader, path))
    print("| Recipe | Ceiling | Range | Python alone | Without the kernel | Operators | Uploads |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, loader in loaders.items():
        print(row(name, loader, turns[name, "kernel"], turns[name, "operators"]))


if __name__ == "__main__":
    main(sys.argv[1])
