"""The native twins of the objects that timm and open_clip put into their recipes."""

import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dali_pipes.errors import OptionError
from dali_pipes.sampling import BatchRng
from dali_pipes.transforms.auto_augment.timm_policies import TimmPolicy
from dali_pipes.transforms.base import Transform, Transforms
from dali_pipes.transforms.colour import RGB
from dali_pipes.transforms.compat.from_timm import ERASED, CropOrPad, KeepRatio, Trim
from dali_pipes.transforms.containers import RandomApply, RandomChoice
from dali_pipes.transforms.erasing import RandomErasing
from dali_pipes.transforms.geometry import RandomResizedCrop
from dali_pipes.transforms.mixing import CutMix, MixUp


def twin_of(name: str, item: Transforms) -> Transforms | None:
    """What does the same as the object or function of this name, or None if nothing does.

    The result may still hold torchvision's transforms.
    """
    make = _TWINS.get(name)
    return make(item) if make else None


def mixing_of(mixup: Transforms) -> Transform:
    """The twin of timm's `Mixup`, which works on batches and so cannot be a Python step."""
    if mixup.mode != "batch" or not mixup.correct_lam or getattr(mixup, "multi_label", False):
        raise OptionError(
            "timm's Mixup runs natively with mode='batch' and correct_lam=True, for single labels; "
            "otherwise call it in batch_transform=lambda batch: mixup(*batch)."
        )
    labels = {"num_classes": mixup.num_classes, "label_smoothing": mixup.label_smoothing}
    choices: list[Transform] = []
    if mixup.mixup_alpha > 0:
        choices.append(MixUp(alpha=mixup.mixup_alpha, **labels))
    if mixup.cutmix_minmax is not None:
        choices.append(BoundedCutMix(sides=tuple(mixup.cutmix_minmax), **labels))
    elif mixup.cutmix_alpha > 0:
        choices.append(CutMix(alpha=mixup.cutmix_alpha, **labels))
    if not choices:
        raise OptionError("This Mixup has neither a mixup_alpha nor a cutmix_alpha; leave it out.")
    weights = [1 - mixup.switch_prob, mixup.switch_prob] if len(choices) == 2 else None
    probability = mixup.mix_prob if mixup.mixup_enabled else 0
    return RandomApply([RandomChoice(choices, weights)], probability)


@dataclass(frozen=True, kw_only=True)
class BoundedCutMix(CutMix):
    """Its box lies within the image, and each side is a share of the image's within `sides`."""

    sides: tuple[float, ...]

    def _boxes(self, random: BatchRng, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shortest, longest = ((sizes * share).astype(np.int64) for share in self.sides)
        extents = random.integers(shortest, longest, (2,))
        return random.integers(0, sizes - extents + 1, (2,)), extents


def _keep_ratio(item: Transforms) -> Transform | None:
    """Of its random modes, only those that `create_transform` sets have a twin."""
    if item.longest not in (0, 1):
        return None
    inside, chances = bool(item.longest), (item.random_scale_prob, item.random_aspect_prob)
    if chances == (0, 0):
        return KeepRatio(item.size, item.interpolation, inside)
    if chances != (0.5, 0.5) or not getattr(item, "random_scale_area", False):
        return None
    ranges = item.random_scale_range, item.random_aspect_range
    return KeepRatio(item.size, item.interpolation, inside, *ranges)


def _crop_or_pad(item: Transforms, at_random: bool = False) -> Transform:
    height, width = item.size
    mode = getattr(item, "padding_mode", "constant")
    return CropOrPad((height, width), item.fill, mode, at_random)


def _erasing(item: Transforms) -> Transform | None:
    """`num_splits` acts only on whole batches, which a recipe's transform never sees."""
    if item.min_count != 1:
        return None
    low, high = map(math.exp, item.log_aspect_ratio)
    areas = item.min_area, item.max_area
    return RandomErasing(
        item.probability, areas, (low, high), ERASED[item.mode], max_count=item.max_count
    )


def _policy(item: Transforms) -> Transform | None:
    """The object does not keep its string, so strings are tried until timm makes its equal."""
    operations = _operations(item)
    if not operations:
        return None
    first = operations[0]
    shift = 0.3 if type(item).__name__ == "AugMixAugment" else 0.45
    if any(operation.hparams.get("translate_pct", 0.45) != shift for operation in operations):
        return None
    for make, config in _candidates(item, first):
        if _description(make(config, dict(first.hparams))) == _description(item):
            return TimmPolicy(config, first.kwargs["resample"], first.kwargs["fillcolor"])
    return None


def _candidates(item: Transforms, first: Any) -> Iterator[tuple[Callable[..., Any], str]]:
    """The strings that may have made a policy, each with timm's function that reads it."""
    timm, noise = sys.modules[type(item).__module__], first.magnitude_std
    match type(item).__name__:
        case "RandAugment":
            config = f"rand-m{first.magnitude:g}-n{item.num_layers}-p{first.prob:g}"
            config += f"-mstd{min(noise, 101):g}-mmax{first.magnitude_max or 10:g}"
            for ending in ("-inc0", "-inc1", "-t3a", "-t3aw", "-tweights"):
                yield timm.rand_augment_transform, config + ending
        case "AugMixAugment":
            config = f"augmix-m{first.magnitude:g}-w{item.width}-a{item.alpha:g}"
            config += f"-d{item.depth}" if item.depth > 0 else ""
            config += f"-mstd{noise:g}" if noise != math.inf else ""
            yield timm.augment_and_mix_transform, config
        case _:
            for family in ("original", "originalr", "v0", "v0r", "3a"):
                yield timm.auto_augment_transform, f"{family}-mstd{noise:g}"


def _operations(policy: Transforms) -> Sequence[Any]:
    return policy.ops if hasattr(policy, "ops") else list(itertools.chain(*policy.policy))


def _description(policy: Transforms) -> list[object]:
    """All that decides what a policy draws, beyond what its string is made from."""
    weights = getattr(policy, "choice_weights", None)
    described = [
        (op.name, op.prob, op.magnitude, op.magnitude_std, op.magnitude_max or 10, op.kwargs)
        for op in _operations(policy)
    ]
    return [described, None if weights is None else list(weights)]


_TWINS: dict[str, Callable[[Transforms], Transforms | None]] = {
    "AugMixAugment": _policy,
    "AutoAugment": _policy,
    "CenterCropOrPad": _crop_or_pad,
    "RandAugment": _policy,
    "RandomCropOrPad": lambda item: _crop_or_pad(item, at_random=True),
    "RandomErasing": _erasing,
    "RandomResizedCropAndInterpolation": lambda item: RandomResizedCrop(
        item.size, item.scale, item.ratio, item.interpolation
    ),
    "ResizeKeepRatio": _keep_ratio,
    "TrimBorder": lambda item: Trim(item.border_size),
    # These are open_clip's alone.
    "MaybeConvertMode": lambda item: RGB() if item.mode == "RGB" else None,
    "_convert_to_rgb": lambda item: RGB(),
    "color_jitter": lambda item: RandomApply([item.transf], item.p),
    "gray_scale": lambda item: RandomApply([item.transf], item.p),
}
