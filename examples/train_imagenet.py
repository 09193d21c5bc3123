"""Train an image classifier from two stores, with torchrun, mixed precision and exact resume.

    dali-pipes convert imagenet /data/imagenet stores/train --split train
    dali-pipes convert imagenet /data/imagenet stores/val --split val
    torchrun --nproc-per-node 8 examples/train_imagenet.py stores/train stores/val

Run the same command again to continue from the last checkpoint, also on another number of GPUs.
"""

import argparse
import math
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torchvision
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import dali_pipes as dp
from dali_pipes import transforms as T


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("train", type=Path)
    parser.add_argument("val", type=Path)
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument(
        "--recipe",
        choices=("plain", "timm"),
        default="plain",
        help="timm adds RandAugment, erasing, MixUp and CutMix to the crop and the flip",
    )
    parser.add_argument("--epochs", type=int, default=90)
    parser.add_argument("--batch-size", type=int, default=256, help="for each rank")
    parser.add_argument("--lr", type=float, default=0.1, help="for every 256 samples of a step")
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    parser.add_argument("--save-every", type=int, default=500, help="steps")
    parser.add_argument("--max-steps", type=int, help="save and stop after this many")
    return parser.parse_args()


def loaders(args: argparse.Namespace) -> tuple[dp.Loader, dp.Loader]:
    normalize = T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    training = [T.RandomResizedCrop(args.size), T.RandomHorizontalFlip(), normalize]
    if args.recipe == "timm":
        training = T.from_timm(
            args.size,
            is_training=True,
            interpolation="random",
            auto_augment="rand-m9-mstd0.5-inc1",
            re_prob=0.25,
            re_mode="pixel",
        )
        training.append(T.RandomChoice([T.MixUp(alpha=0.2), T.CutMix()]))
    evaluation = [T.Resize(args.size * 8 // 7), T.CenterCrop(args.size), normalize]
    return (
        dp.Loader(args.train, args.batch_size, train=True, transforms=training, channels_last=True),
        dp.Loader(args.val, args.batch_size, transforms=evaluation, channels_last=True),
    )


def autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16)


@torch.no_grad()
def evaluate(model: torch.nn.Module, loader: dp.Loader) -> tuple[int, int]:
    """Ranks may differ by a step here, so this takes the bare model and sums up once."""
    for buffer in model.buffers():  # each rank has its own batch-norm statistics
        dist.broadcast(buffer, 0)
    model.eval()
    totals = torch.zeros(2, dtype=torch.int64, device=loader.device)
    for images, labels in loader:
        with autocast(loader.device):
            totals[0] += (model(images).argmax(1) == labels).sum()
        totals[1] += len(labels)
    dist.all_reduce(totals)
    model.train()
    return int(totals[0]), int(totals[1])


def restore(parts: dict[str, Any], checkpoint: Path, device: torch.device) -> None:
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, map_location=device).items():
            parts[name].load_state_dict(state)


def train(args: argparse.Namespace, training: dp.Loader, validation: dp.Loader) -> None:
    device, first = training.device, dist.get_rank() == 0
    model = torchvision.models.get_model(args.model, num_classes=len(training.store.classes))
    model.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9, weight_decay=1e-4)
    parts = {"model": model, "optimizer": optimizer, "loader": training}
    restore(parts, args.checkpoint, device)
    parallel = DistributedDataParallel(model)

    def save() -> None:
        if first:  # any rank's loader state restores all ranks
            partial = args.checkpoint.with_suffix(".partial")
            torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
            partial.replace(args.checkpoint)

    peak, steps = args.lr * args.batch_size * dist.get_world_size() / 256, 0
    for epoch in range(training.epoch, args.epochs):
        if first:
            print(f"epoch {epoch}: from sample {training.state_dict()['position']}", flush=True)
        optimizer.param_groups[0]["lr"] = peak * (1 + math.cos(math.pi * epoch / args.epochs)) / 2
        for images, labels in training:
            with autocast(device):
                loss = cross_entropy(parallel(images), labels, label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            steps += 1
            if steps % args.save_every == 0 or steps == args.max_steps:
                save()
            if steps == args.max_steps:
                return
        save()
        right, seen = evaluate(model, validation)
        if first:
            print(f"epoch {epoch}: top-1 {right / seen:.2%} of {seen} images", flush=True)
            print(f"loader: {training.stats}", flush=True)


def main() -> None:
    args = arguments()
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo", **alone)
    training, validation = loaders(args)
    with training, validation:
        train(args, training, validation)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
