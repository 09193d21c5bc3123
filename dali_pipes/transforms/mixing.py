"""MixUp and CutMix, which mix each sample with the one before it in the batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dali_pipes.errors import OptionError
from dali_pipes.ir import ImageSpec, ops
from dali_pipes.sampling import BatchRng
from dali_pipes.transforms import arguments
from dali_pipes.transforms.base import Transform


@dataclass(frozen=True, kw_only=True)
class _Mixing(Transform):
    alpha: float = 1.0
    num_classes: int | None = None
    label_smoothing: float = 0.0
    fields: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        arguments.number(self, "alpha", 1e-6)
        arguments.number(self, "label_smoothing", 0, 1)
        if self.num_classes is not None:
            arguments.count(self, "num_classes", 1)
        if self.fields is not None:
            names = [self.fields] if isinstance(self.fields, str) else self.fields
            if not isinstance(names, Sequence) or not all(isinstance(n, str) for n in names):
                raise arguments.refusal(self, "fields", "a list of field names")
            self._set(fields=tuple(sorted(names)))

    def _op(self, kind: type[ops.Mix], draw: ops.Draw, spec: ImageSpec) -> Sequence[ops.Op]:
        if spec.size is None:
            raise OptionError(
                f"{type(self).__name__} needs images of one size; crop or resize first."
            )
        fields = None if self.fields is None else tuple(self.fields)
        return [kind(draw, self.num_classes, self.label_smoothing, fields)]

    def _share(self, random: BatchRng, sizes: np.ndarray) -> np.ndarray:
        return random.beta(self.alpha, self.alpha)


@dataclass(frozen=True, kw_only=True)
class MixUp(_Mixing):
    """Blend each image with the one before it in the batch. Labels become probabilities.

    With the target `objects`, each sample instead draws its own share and its own partner, as
    `Mosaic` does, and gets the objects of both, with their masks.

    Args:
        alpha: The share that each image keeps is drawn from Beta(alpha, alpha), once a batch.
        num_classes: The length of the soft labels. By default the store's number of classes.
        label_smoothing: The share of each label that is spread evenly over all classes.
        fields: The arrays to blend beside the labels, such as weights or cached logits. All other
            targets then stay as they are.

    Examples:
        >>> T.RandomChoice([T.MixUp(alpha=0.2), T.CutMix()])
    """

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        mixing = self._op(ops.MixUp, self._share, spec)
        if spec.has_boxes and (self.num_classes or self.label_smoothing or self.fields):
            raise OptionError("With objects, MixUp mixes no labels, and takes only alpha.")
        return [ops.Blend(self._share)] if spec.has_boxes else mixing


@dataclass(frozen=True, kw_only=True)
class CutMix(_Mixing):
    """Paste in a box from the image before. Labels become probabilities, by the areas.

    Args:
        alpha: The share that each image keeps is drawn from Beta(alpha, alpha), once a batch.
        num_classes: The length of the soft labels. By default the store's number of classes.
        label_smoothing: The share of each label that is spread evenly over all classes.
        fields: The arrays to blend beside the labels, such as weights or cached logits. All other
            targets then stay as they are.
    """

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        return self._op(ops.CutMix, self._boxes, spec)

    def _boxes(self, random: BatchRng, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        halves = (0.5 * np.sqrt(1 - self._share(random, sizes))[:, None] * sizes).astype(np.int64)
        centres = random.integers(0, sizes, (2,))
        corners = np.maximum(centres - halves, 0)
        return corners, np.minimum(centres + halves, sizes) - corners
