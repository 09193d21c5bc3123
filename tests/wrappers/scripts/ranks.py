"""Under torchrun: trains a DDP model, logs every sample, and may be killed on the way."""

import hashlib
import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import dali_pipes as dp
from tests.recipes import RECIPES

store, folder, batch_size, kill_after = sys.argv[1], Path(sys.argv[2]), *map(int, sys.argv[3:])
options = {"transforms": RECIPES["train"], "target": "index", "device": "cpu"}
training = dp.Loader(store, batch_size, train=True, **options)  # before the process group exists
dist.init_process_group("gloo")
rank, checkpoint = dist.get_rank(), folder / "state.json"
if checkpoint.exists():
    training.load_state_dict(json.loads(checkpoint.read_text()))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Conv2d(3, 1, 1))
steps = 0
for epoch in range(training.epoch, 2):
    for images, rows in training:
        model(images).sum().backward()  # hangs unless all ranks take this step
        with (folder / f"rank{rank}.log").open("a") as log:
            for image, row in zip(images, rows, strict=True):
                print(epoch, int(row), hashlib.md5(image.numpy()).hexdigest(), file=log)
        if rank == dist.get_world_size() - 1:
            checkpoint.write_text(json.dumps(training.state_dict()))
        dist.barrier()
        if (steps := steps + 1) == kill_after:
            os.kill(os.getpid(), signal.SIGKILL)

report = {}
for name, indices in {"all": None, "one": [5]}.items():
    totals = torch.zeros(3, dtype=torch.float64)
    for images, rows in dp.Loader(store, batch_size, indices=indices, **options):
        totals += torch.tensor([len(rows), rows.sum(), images.double().sum()], dtype=torch.float64)
    dist.all_reduce(totals)
    report[name] = totals.tolist()
for images, _ in dp.Loader(store, batch_size, train=True, indices=[5], **options):
    model(images).sum().backward()
(folder / f"report{rank}.json").write_text(json.dumps(report))
dist.destroy_process_group()
