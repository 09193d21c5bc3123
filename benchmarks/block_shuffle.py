"""The distinct classes in a batch of the block shuffle, as a share of a full shuffle's.

python -m benchmarks.block_shuffle

The store is sorted by class, and has ImageNet's numbers of samples, classes and bytes.
"""

import numpy as np

from dali_pipes.sampling import Blocks
from dali_pipes.sampling.order import generator

_SAMPLES, _CLASSES, _BYTES = 1_281_167, 1000, 110_000


def distinct(labels: np.ndarray, batch_size: int, world_size: int = 1) -> float:
    """The mean number of classes in one rank's batches of an epoch."""
    of_rank = labels[::world_size]
    batches = np.sort(of_rank[: len(of_rank) // batch_size * batch_size].reshape(-1, batch_size))
    return float((np.diff(batches) > 0).sum(1).mean() + 1)


if __name__ == "__main__":
    rows = np.arange(_SAMPLES)
    full = generator("full").permutation(rows) * _CLASSES // _SAMPLES
    blocks = Blocks(rows, _BYTES).shuffled(rows, generator("blocks")) * _CLASSES // _SAMPLES
    for size, ranks in ((64, 1), (256, 1), (1024, 1), (4096, 1), (256, 8), (64, 32), (256, 32)):
        ours, theirs = (distinct(labels, size, ranks) for labels in (blocks, full))
        print(f"{ranks} × {size}: {ours:.0f} against {theirs:.0f}, or {ours / theirs:.2f}")
