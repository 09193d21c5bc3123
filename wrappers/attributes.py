"""`loader.sampler` and `loader.dataset`, which training loops expect of a `DataLoader`."""

import itertools
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import Subset

from dali_pipes.errors import OptionError
from dali_pipes.sampling import Cursor, Progress
from dali_pipes.store import Store
from dali_pipes.wrappers.config import Config
from dali_pipes.wrappers.dataset import Dataset
from dali_pipes.wrappers.recipe import Recipe


class NoEffectError(OptionError, AttributeError):
    """An assignment that would change nothing."""


@dataclass(frozen=True)
class RankSampler:
    """One rank's rows in the next epoch."""

    config: Config
    progress: Progress

    def set_epoch(self, epoch: int) -> None:
        self.progress.set_epoch(epoch)

    def __len__(self) -> int:
        return self.config.sharding().samples(self.config.schedule.epoch_length)

    def __iter__(self) -> Iterator[int]:
        sharding = self.config.sharding()
        steps, cursor = self.config.schedule.copy().begin(Cursor(self.progress.upcoming.epoch))
        for step in itertools.islice(steps.steps(sharding, cursor), steps.count(sharding)):
            yield from step.rows.tolist()


class _ReadOnlyDataset(Dataset):
    _finished = False

    def __init__(self, store: Store, **options: Any) -> None:
        super().__init__(store, **options)
        self._finished = True

    def __setattr__(self, name: str, value: object) -> None:
        if self._finished:
            raise NoEffectError(
                f"Setting {name} on loader.dataset would have no effect on the loader; use "
                "loader.set_transforms, or make a dp.Dataset of your own."
            )
        super().__setattr__(name, value)


def dataset_of(store: Store, recipe: Recipe, indices: np.ndarray | None) -> Sized:
    if parts := recipe.parts:
        return range(len(parts)) if indices is None else parts.of_rows(indices)
    targets = recipe.targets
    keys = targets.renamed or targets.keys
    dataset = _ReadOnlyDataset(
        store,
        target_transform=targets.transform,
        mode=recipe.mode,
        target=targets.names,
        target_keys=keys or None,
    )
    return dataset if indices is None else Subset(dataset, indices)  # type: ignore[arg-type]
