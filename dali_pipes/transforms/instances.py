"""Transforms for instance masks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dali_pipes.ir import ImageSpec, ops
from dali_pipes.sampling import BatchRng
from dali_pipes.transforms import arguments
from dali_pipes.transforms.base import Transform
from dali_pipes.transforms.containers import RandomBranch

#: A sample draws so many numbers for its objects. Further objects use them again.
_DRAWS = 127


@dataclass(frozen=True)
class CopyPaste(RandomBranch):
    """Paste a partner's objects onto the image by their masks, and trim those that they cover.

    The partner is drawn as for `Mosaic`, and passes through the transforms before this one with
    draws of its own. Boxes are then fitted to what is left of their masks.

    Args:
        p: The probability for each sample.
        share: The probability for each of the partner's objects.

    Examples:
        >>> [T.ScaleJitter((1024, 1024)), T.FixedSizeCrop(1024), T.CopyPaste(1, share=0.5)]
    """

    p: float = 0.5
    share: float = 1.0

    def __post_init__(self) -> None:
        arguments.number(self, "p", 0, 1)
        arguments.number(self, "share", 0, 1)

    def branches(self) -> Sequence[tuple[float, Sequence[Transform]]]:
        return [(self.p, [Paste(self.share)]), (1 - self.p, ())]


@dataclass(frozen=True)
class Paste(Transform):
    share: float

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        return [ops.Paste(self._chosen)]

    def _chosen(self, random: BatchRng, samples: np.ndarray) -> np.ndarray:
        """An object goes by its rank within its sample, which does not depend on the batch."""
        order = samples.argsort(kind="stable")
        ranks = np.empty_like(order)
        ranks[order] = np.arange(len(order)) - np.searchsorted(samples[order], samples[order])
        return np.asarray(random.chance(self.share, (_DRAWS,))[samples, ranks % _DRAWS])


@dataclass(frozen=True)
class DownscaleMasks(Transform):
    """Deliver masks at a fraction of the image's size, as YOLO's loss takes them.

    Boxes and points stay in the image's pixels.

    Args:
        factor: Each pixel of a mask is the one at the centre of so many rows and columns.
    """

    factor: int = 4

    def __post_init__(self) -> None:
        arguments.count(self, "factor", 1)

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        return [ops.TargetStyle("mask_stride", self.factor)]
