"""What every contender is given."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch

from dali_pipes.aliases import JsonObject
from dali_pipes.store import Store
from dali_pipes.tools.bench.workloads import Workload

#: The images and the targets, in whichever form a contender gives them.
Batch: TypeAlias = Sequence[Any]
#: Iterating it gives one epoch.
Epoch: TypeAlias = Iterable[Batch]


@dataclass(frozen=True)
class Race:
    """An epoch holds the samples `rows` of the store, which was made from the files in `root`.

    A contender that converts the files itself does so in `scratch`, and says so in `conversion`.
    """

    work: Workload
    root: Path
    store: Store
    rows: np.ndarray
    device: torch.device
    cores: int
    scratch: Path
    conversion: JsonObject = field(default_factory=dict)

    def files(self) -> list[tuple[str, int]]:
        """The epoch's source files with their labels."""
        paths, labels = self.store.filenames(absolute=True), self.store.labels.tolist()
        return [(paths[row], labels[row]) for row in self.rows.tolist()]
