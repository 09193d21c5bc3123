"""Ready batch samplers.

They draw from NumPy's global generator. A `Loader` seeds that from its own seed and the epoch while
they do, so all ranks agree, and a resumed epoch is the same.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from dali_pipes.aliases import StrPath
from dali_pipes.errors import OptionError, whole_number
from dali_pipes.store import Store, as_store


class AspectBuckets:
    """A batch sampler in which each batch holds images of about one aspect ratio.

    Args:
        store: The store that the loader reads.
        sizes: Each bucket's (height, width). An image goes to the one of the nearest aspect ratio.
        batch_size: Samples in a batch.
        shuffle: Shuffle within each bucket, and then the batches.
        drop_last: Leave out each bucket's last batch if it is not full.

    Examples:
        >>> sizes = [(512, 512), (448, 576), (576, 448)]
        >>> buckets = dp.AspectBuckets(store, sizes, 16)
        >>> dp.Loader(store, train=True, batch_sampler=buckets, transforms=[T.BucketCrop(sizes)])
    """

    def __init__(
        self,
        store: Store | StrPath,
        sizes: Sequence[Sequence[int]],
        batch_size: int,
        shuffle: bool = True,
        drop_last: bool = False,
    ) -> None:
        heights, widths = as_store(store).sizes.T
        buckets = nearest_bucket(checked_buckets(sizes), widths / heights)
        self._rows = [np.flatnonzero(buckets == bucket) for bucket in range(len(sizes))]
        self._size = whole_number("batch_size", batch_size)
        self._shuffle, self._least = shuffle, self._size if drop_last else 1

    def __len__(self) -> int:
        return sum(len(self._starts(rows)) for rows in self._rows)

    def __iter__(self) -> Iterator[np.ndarray]:
        buckets = map(np.random.permutation, self._rows) if self._shuffle else self._rows
        batches = [
            rows[start : start + self._size] for rows in buckets for start in self._starts(rows)
        ]
        order = np.random.permutation(len(batches)) if self._shuffle else range(len(batches))
        return (batches[number] for number in order)

    def _starts(self, rows: np.ndarray) -> range:
        return range(0, len(rows) - self._least + 1, self._size)


class PKBatches:
    """A batch sampler for metric learning: P classes in each batch, with K samples of each.

    Classes take turns, as do the samples of each. A class with fewer than K samples repeats some.

    Args:
        labels: A class number for each sample, such as `store.labels`. -1 leaves a sample out.
        classes: P.
        samples: K.
        batches: How many an epoch has. By default about as many samples as there are labels.

    Examples:
        >>> dp.Loader(store, train=True, batch_sampler=dp.PKBatches(store.labels, 16, 4))
    """

    def __init__(
        self, labels: ArrayLike, classes: int, samples: int, batches: int | None = None
    ) -> None:
        labels = np.asarray(labels)
        if labels.ndim != 1 or labels.dtype.kind not in "iu":
            raise OptionError(
                f"labels must be integers, not {labels.dtype} of shape {labels.shape}."
            )
        rows = np.flatnonzero(labels >= 0)
        rows = rows[np.argsort(labels[rows], kind="stable")]
        self._rows = np.split(rows, np.unique(labels[rows], return_index=True)[1])[1:]
        self._classes, self._samples = (
            whole_number("classes", classes),
            whole_number("samples", samples),
        )
        if classes > len(self._rows):
            raise OptionError(f"classes is {classes:,}, but the labels have {len(self._rows):,}.")
        usual = max(len(rows) // (classes * samples), 1)
        self._length = whole_number("batches", usual if batches is None else batches)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[np.ndarray]:
        classes = _hands(np.arange(len(self._rows)), self._classes)
        samples = [_hands(rows, self._samples) for rows in self._rows]
        for _ in range(self._length):
            yield np.concatenate([next(samples[label]) for label in next(classes)])


def checked_buckets(sizes: Iterable[Iterable[int]]) -> np.ndarray:
    """A user's list of (height, width), as an array."""
    try:
        buckets = np.array([[whole_number("A side", side) for side in size] for size in sizes])
    except (TypeError, ValueError):
        buckets = np.zeros(0)
    if buckets.shape[1:] != (2,):
        raise OptionError(f"sizes is {sizes!r:.80}; use a list of (height, width).")
    if len(set(buckets[:, 1] / buckets[:, 0])) < len(buckets):
        raise OptionError(f"Two of the sizes {sizes!r:.200} have the same aspect ratio; drop one.")
    return buckets


def nearest_bucket(buckets: np.ndarray, ratios: ArrayLike) -> np.ndarray:
    """For each width divided by its height, the number of the bucket with the nearest ratio."""
    bucket_ratios = buckets[:, 1] / buckets[:, 0]
    order = bucket_ratios.argsort()
    borders = np.sqrt(bucket_ratios[order[:-1]] * bucket_ratios[order[1:]])
    return np.asarray(order[np.searchsorted(borders, ratios)])


def _hands(cards: np.ndarray, count: int) -> Iterator[np.ndarray]:
    """Deal `count` different cards at a time. When too few are left, all are shuffled again."""
    while True:
        deck = np.resize(np.random.permutation(cards), max(len(cards), count))
        yield from deck[: len(deck) // count * count].reshape(-1, count)
