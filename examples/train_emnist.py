"""Train a small network on EMNIST, with its large classes sampled down.

    python examples/train_emnist.py data --download

In the variant `byclass`, a digit has many times the samples of a rare letter. Balancing keeps at
most the mean class size from each class. The mean accuracy of the classes shows what that gains.
"""

import argparse

import torch
from torch import nn

import dali_pipes as dp
from dali_pipes import transforms as T


def network(classes: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64 * 5 * 5, 128), nn.ReLU(), nn.Linear(128, classes)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("root", help="the folder that torchvision's EMNIST takes")
    parser.add_argument("--download", action="store_true")
    parser.add_argument("--variant", default="byclass")
    parser.add_argument("--no-balance", dest="balance", action="store_false")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=256)
    args = parser.parse_args()

    loaders = dp.loaders(
        "emnist",
        args.root,
        variant=args.variant,
        download=args.download,
        sample_to_balance=args.balance,
        train_transforms=[T.RandomCrop(28, padding=2)],
        batch_size=args.batch_size,
    )
    train, val = loaders["train"], loaders["val"]
    print(f"training on {len(train.dataset)} of {len(train.store)} images")

    classes = len(train.store.classes)
    model = network(classes).to(train.device)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for epoch in range(args.epochs):
        for images, labels in train:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        with torch.no_grad():
            hits = torch.cat([labels[model(images).argmax(1) == labels] for images, labels in val])
        right = hits.bincount(minlength=classes).cpu()
        sizes = torch.tensor(val.store.class_counts())
        overall, by_class = right.sum() / sizes.sum(), (right / sizes).nanmean()
        print(f"epoch {epoch}: accuracy {overall:.1%}, mean of the classes {by_class:.1%}")


if __name__ == "__main__":
    main()
