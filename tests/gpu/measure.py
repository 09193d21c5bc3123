"""The measurements of `make gpu-check` that are no races. Each prints its figures as JSON.

python -m tests.gpu.measure resnet50|sweep DEVICE
"""

import itertools
import json
import sys
import tempfile
from pathlib import Path

import torch

import dali_pipes as dp
from dali_pipes import transforms as T
from dali_pipes.tools import generated
from dali_pipes.tools.bench.workloads import MEAN, STD
from dali_pipes.tools.profiling.loops import Loop
from dali_pipes.wrappers.runtime.devices import own_cores


def training(store, device, **options):
    """ImageNet training, in small batches where it is only rehearsed."""
    recipe = [T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.Normalize(MEAN, STD)]
    options |= {"train": True, "repeats": 2000, "drop_last": True, "channels_last": True}
    return dp.Loader(
        store, 256 if device == "cuda" else 2, transforms=recipe, device=device, **options
    )


def resnet50(store, device):
    """The profile of training with mixed precision. `wait_fraction` is the time lost to data."""
    from torchvision import models

    torch.backends.cudnn.benchmark = True
    model = models.resnet50().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def step(batch):
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = torch.nn.functional.cross_entropy(model(batch[0]), batch[1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    with training(store, device) as loader:
        return dp.profile(loader, step, batches=40 if device == "cuda" else 2).to_dict()


def sweep(store, device):
    """The loader's speed alone, for each share of the hardware decoder and number of threads."""
    threads = sorted({max(own_cores() // part, 1) for part in (4, 2, 1)})
    shares = [0, 0.5, 0.65, 0.8, 0.9, 1] if device == "cuda" else [0]
    settings = [
        {"hw_decoder_load": share, "num_threads": count}
        for share, count in itertools.product(shares, threads)
    ]
    trials = []
    for options in [*settings, {"region_decoding": False}]:
        with Loop(training(store, device, **options), 20) as loop:
            trials.append({**options, "samples_per_second": loop.alone().samples_per_second})
    return {"trials": trials, "best": max(trials, key=lambda trial: trial["samples_per_second"])}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        generated.photos(Path(scratch, "files"), 120)
        photos = dp.convert("folder", f"{scratch}/files", f"{scratch}/store")
        print(json.dumps({"resnet50": resnet50, "sweep": sweep}[sys.argv[1]](photos, sys.argv[2])))
