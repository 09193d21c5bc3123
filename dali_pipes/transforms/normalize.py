"""Normalization, which also converts to floats."""

from collections.abc import Sequence
from dataclasses import dataclass

from dali_pipes.errors import OptionError
from dali_pipes.ir import ImageSpec, ops
from dali_pipes.transforms import arguments
from dali_pipes.transforms.base import Transform


@dataclass(frozen=True)
class Normalize(Transform):
    """Scale to [0, 1], and give `(image - mean) / std`.

    Args:
        mean: One number for each channel, or one for all.
        std: Likewise, and positive.
        inplace: Has no effect. It is there for recipes written for torchvision.

    Examples:
        >>> T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    """

    mean: Sequence[float]
    std: Sequence[float]
    inplace: bool = False

    def __post_init__(self) -> None:
        mean, std = arguments.numbers(self.mean), arguments.numbers(self.std)
        if not mean:
            raise arguments.refusal(self, "mean", "one number for each channel")
        if not std or min(std) <= 0:
            raise arguments.refusal(self, "std", "one positive number for each channel")
        self._set(mean=mean, std=std)

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        if spec.white != 1:
            raise OptionError(
                "Normalize gives fractions, which dtype=torch.uint8 cannot hold; "
                "drop one of the two."
            )
        mean = arguments.per_channel(self, "mean", self.mean, spec.channels)
        return [ops.Normalize(mean, arguments.per_channel(self, "std", self.std, spec.channels))]
