"""The small model and training loop of the demo and of the accuracy benchmark."""

from collections.abc import Iterable, Iterator, Sized
from typing import Protocol

import torch
from torch import nn


class Batches(Sized, Iterable[tuple[torch.Tensor, torch.Tensor]], Protocol):
    """A `Loader` or a `DataLoader` of images and labels."""


def network(channels: int, classes: int) -> nn.Module:
    """For images of 25 to 32 pixels a side."""
    layers: list[nn.Module] = []
    for inputs, outputs in ((channels, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 4 * 4, classes))


def train(model: nn.Module, loader: Batches, epochs: int) -> Iterator[float]:
    """Gives each epoch's mean loss as it ends."""
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, epochs * len(loader))
    for _ in range(epochs):
        losses = []
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.detach())
        yield float(torch.stack(losses).mean())


@torch.no_grad()
def accuracy(model: nn.Module, loader: Batches) -> float:
    model.eval()
    right = torch.cat([model(images).argmax(1) == labels for images, labels in loader])
    return int(right.sum()) / len(right)
