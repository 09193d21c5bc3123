"""Giving each batch the size of its aspect-ratio bucket."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dali_pipes.ir import ImageSpec, ops
from dali_pipes.sampling import BatchRng
from dali_pipes.sampling.batch_samplers import checked_buckets, nearest_bucket
from dali_pipes.transforms import arguments
from dali_pipes.transforms.arguments import Interpolation
from dali_pipes.transforms.base import Transform


@dataclass(frozen=True)
class BucketCrop(Transform):
    """Crop and resize a whole batch to the size that is nearest to its middle aspect ratio.

    With `dp.AspectBuckets` and the same sizes, that is the size of the batch's bucket.

    Args:
        sizes: The (height, width) to choose from.
        random: Put each crop at a random place, rather than in the middle.
        interpolation: `"bilinear"`, `"bicubic"`, `"lanczos"` or `"nearest"`, or the constant of
            torchvision or Pillow. A tuple gives each sample one of its filters at random.
        antialias: Smooth when shrinking, as Pillow always does.
    """

    sizes: Sequence[Sequence[int]]
    random: bool = True
    interpolation: Interpolation = "bilinear"
    antialias: bool = True

    def __post_init__(self) -> None:
        sizes = tuple(map(tuple, checked_buckets(self.sizes).tolist()))
        self._set(sizes=sizes, interpolation=arguments.filters(self))

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        height, width = np.min(self.sizes, 0).tolist()
        filters, smallest = arguments.filters(self), (height, width)
        resize = ops.Resize(self._size, filters, self.antialias, smallest=smallest, to_batch=True)
        return [ops.Crop(self._boxes), resize]

    def _size(self, random: BatchRng, sizes: np.ndarray) -> np.ndarray:
        buckets = np.array(self.sizes)
        return np.asarray(buckets[nearest_bucket(buckets, np.median(sizes[:, 1] / sizes[:, 0]))])

    def _boxes(self, random: BatchRng, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The largest box of the bucket's shape in each image."""
        bucket = self._size(random, sizes)
        extents = np.rint(bucket * (sizes / bucket).min(1, keepdims=True)).astype(np.int64).clip(1)
        room = sizes - extents
        corners = random.integers(0, room + 1, (2,)) if self.random else room // 2
        return corners, extents
