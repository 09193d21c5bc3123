"""The small model and training loop of `dali-pipes demo`."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from dali_pipes.wrappers.loader import Loader


class Result(NamedTuple):
    accuracy: float
    images_per_second: float
    loader_images_per_second: float


def train(training: Loader, validation: Loader, epochs: int, say: Callable[[str], None]) -> Result:
    torch.manual_seed(0)
    model = _network(len(training.store.classes)).to(training.device)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, epochs * len(training))
    start = time.perf_counter()
    for epoch in range(1, epochs + 1):
        losses = []
        for images, labels in training:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.detach())
        say(f"Epoch {epoch}: loss {torch.stack(losses).mean():.3f}")
    rate = epochs * len(training.store) / (time.perf_counter() - start)

    model.eval()
    with torch.no_grad():
        right = sum(int((model(images).argmax(1) == labels).sum()) for images, labels in validation)
    start = time.perf_counter()
    loaded = sum(len(labels) for _ in range(epochs) for _, labels in training)
    return Result(right / len(validation.store), rate, loaded / (time.perf_counter() - start))


def _network(classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 4 * 4, classes))
