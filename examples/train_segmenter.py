"""Train torchvision's Mask R-CNN on YOLO's polygons, with mosaics and copy-paste.

    python examples/train_segmenter.py data/cracks/data.yaml

The model starts from random weights, so that nothing is downloaded. For good results on a small
dataset, pass --pretrained.
"""

import argparse

import torch
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

import dali_pipes as dp
from dali_pipes import transforms as T


@torch.no_grad()
def recall(model: torch.nn.Module, loader: dp.Loader) -> tuple[int, int]:
    """How many objects have a confident mask of their class on them, and how many there are."""
    model.eval()
    found = total = 0
    for images, targets in loader:
        for guess, truth in zip(model(list(images)), targets, strict=True):
            is_confident = guess["scores"] > 0.5
            guessed = (guess["masks"][is_confident] > 0.5).flatten(1).float()
            true = truth["masks"].flatten(1).float()
            shared = true @ guessed.T
            close = shared / (true.sum(1)[:, None] + guessed.sum(1) - shared) > 0.5
            alike = truth["labels"][:, None] == guess["labels"][is_confident]
            found += int((close & alike).any(1).sum())
            total += len(true)
    return found, total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", help="data.yaml, or its folder")
    parser.add_argument("--pretrained", action="store_true", help="an ImageNet backbone")
    parser.add_argument("--size", type=int, default=640)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--plain-epochs", type=int, default=2, help="the last, without mosaics")
    parser.add_argument("--batch-size", type=int, default=8)
    args = parser.parse_args()

    mosaic = [
        T.Mosaic(2 * args.size),
        T.RandomAffine(10, (0.05, 0.05), (0.5, 1.5), interpolation="bilinear", fill=114),
        T.CenterCrop(args.size),
        T.CopyPaste(0.5, share=0.5),
    ]
    ending = [
        T.ColorJitter(brightness=0.4, saturation=0.7, hue=0.015),
        T.RandomHorizontalFlip(),
        T.SanitizeBoundingBoxes(min_size=2, from_masks=True, min_visibility=0.1),
    ]
    loaders = dp.loaders(
        "yolo",
        args.data,
        background=True,  # torchvision's detectors keep the label 0 for the background
        train_transforms=[*mosaic, *ending],
        eval_transforms=[T.LetterBox(args.size)],
        target_keys=["masks"],
        batch_size=args.batch_size,
    )
    train, val = loaders["train"], loaders["val"]

    weights = "DEFAULT" if args.pretrained else None
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=weights, trainable_layers=5)
    model = MaskRCNN(backbone, len(train.store.classes), args.size, args.size).to(train.device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for epoch in range(args.epochs):
        if epoch > 0 and epoch == args.epochs - args.plain_epochs:
            train.set_transforms([T.LetterBox(args.size), *ending])
        model.train()
        for images, targets in train:
            loss = sum(model(list(images), targets).values())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        found, total = recall(model, val)
        print(f"epoch {epoch}: loss {loss.item():.3f}, found {found} of {total} objects")


if __name__ == "__main__":
    main()
