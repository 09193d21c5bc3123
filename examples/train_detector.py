"""Train torchvision's Faster R-CNN on a dataset in YOLO's format, such as a Roboflow export.

    python examples/train_detector.py data/helmets/data.yaml

The model starts from random weights, so that nothing is downloaded. For good results on a small
dataset, pass --pretrained.
"""

import argparse

import torch
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_fpn
from torchvision.ops import box_iou

import dali_pipes as dp
from dali_pipes import transforms as T


@torch.no_grad()
def recall(model: torch.nn.Module, loader: dp.Loader) -> tuple[int, int]:
    """How many objects have a confident box of their class on them, and how many there are."""
    model.eval()
    found = total = 0
    for images, targets in loader:
        for guess, truth in zip(model(images), targets, strict=True):
            close = box_iou(truth["boxes"], guess["boxes"]) > 0.5
            alike = truth["labels"][:, None] == guess["labels"]
            found += int((close & alike & (guess["scores"] > 0.5)).any(1).sum())
            total += len(truth["labels"])
    return found, total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", help="data.yaml, or its folder")
    parser.add_argument("--pretrained", action="store_true", help="an ImageNet backbone")
    parser.add_argument("--size", type=int, default=640)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=8)
    args = parser.parse_args()

    loaders = dp.loaders(
        "yolo",
        args.data,
        background=True,  # torchvision's detectors keep the label 0 for the background
        masks=False,
        train_transforms=[
            T.RandomPhotometricDistort(),
            T.RandomIoUCrop(),
            T.Resize((args.size, args.size)),
            T.RandomHorizontalFlip(),
            T.SanitizeBoundingBoxes(),
        ],
        eval_transforms=[T.Resize((args.size, args.size))],
        batch_size=args.batch_size,
    )
    train, val = loaders["train"], loaders["val"]

    model = fasterrcnn_mobilenet_v3_large_fpn(  # it normalizes the images itself
        num_classes=len(train.store.classes),
        weights_backbone="DEFAULT" if args.pretrained else None,
        min_size=args.size,
        max_size=args.size,
    ).to(train.device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for epoch in range(args.epochs):
        model.train()
        for images, targets in train:
            loss = sum(model(images, targets).values())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        found, total = recall(model, val)
        print(f"epoch {epoch}: loss {loss.item():.3f}, found {found} of {total} objects")


if __name__ == "__main__":
    main()
