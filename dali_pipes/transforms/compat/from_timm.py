"""`from_timm`: the recipes of `timm.data.create_transform`, without timm."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dali_pipes.errors import OptionError, listing, one_of
from dali_pipes.fields import Size
from dali_pipes.ir import ImageSpec, ops
from dali_pipes.sampling import BatchRng
from dali_pipes.transforms import arguments
from dali_pipes.transforms.adjustments import RandomGrayscale
from dali_pipes.transforms.arguments import Fill, Interpolation
from dali_pipes.transforms.auto_augment.timm_policies import TimmPolicy
from dali_pipes.transforms.base import Transform
from dali_pipes.transforms.colour import ColorJitter, GaussianBlur
from dali_pipes.transforms.containers import RandomApply
from dali_pipes.transforms.erasing import RandomErasing
from dali_pipes.transforms.geometry import (
    CenterCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
    centred,
)
from dali_pipes.transforms.normalize import Normalize

_REFUSED = {
    "use_prefetcher": "the Loader normalizes and erases on the device itself, so leave it out",
    "tf_preprocessing": "use crop_pct=0.875 and interpolation='bicubic'",
    "naflex": "use dp.Dataset with timm's own loader",
    "patchify": "cut the batch into patches in the model",
}
#: These matter only together with a refused argument.
_IDLE = ("patch_size", "max_seq_len", "patchify_channels_last", "patchify_flatten")
ERASED: dict[str, float | str] = {"const": 0.0, "": 0.0, "rand": "colour", "pixel": "random"}


def from_timm(
    input_size: int | Sequence[int] = 224,
    is_training: bool = False,
    *,
    no_aug: bool = False,
    train_crop_mode: str | None = None,
    scale: tuple[float, float] | None = None,
    ratio: tuple[float, float] | None = None,
    hflip: float = 0.5,
    vflip: float = 0.0,
    color_jitter: float | Sequence[float] | None = 0.4,
    color_jitter_prob: float | None = None,
    grayscale_prob: float = 0.0,
    gaussian_blur_prob: float = 0.0,
    auto_augment: str | None = None,
    interpolation: str = "bilinear",
    mean: Sequence[float] = (0.485, 0.456, 0.406),
    std: Sequence[float] = (0.229, 0.224, 0.225),
    re_prob: float = 0.0,
    re_mode: str = "const",
    re_count: int = 1,
    re_num_splits: int = 0,
    crop_pct: float | None = None,
    crop_mode: str | None = None,
    crop_border_pixels: int | None = None,
    normalize: bool = True,
    separate: bool = False,
    **others: object,
) -> Any:
    """The list of transforms that does what `timm.data.create_transform` does. It needs no timm.

    Args:
        input_size: One number, (height, width) or (channels, height, width).
        is_training: Give the training recipe, in place of the one for evaluation.
        no_aug: In training, only resize and take the centre.
        train_crop_mode: `"rrc"` for a random resized crop. `"rkrc"` and `"rkrr"` resize with the
            aspect ratio kept, and then crop at the centre or at random.
        scale: The range of scales of that crop.
        ratio: The range of its aspect ratios.
        hflip: The probability of swapping left and right.
        vflip: The probability of swapping top and bottom.
        color_jitter: The arguments of `ColorJitter`, or one number for its first three. As in timm,
            `auto_augment` turns it off, except for `"3a"`.
        color_jitter_prob: The probability of that jitter. By default always.
        grayscale_prob: The probability of converting to gray.
        gaussian_blur_prob: The probability of blurring.
        auto_augment: A policy, such as `"rand-m9-mstd0.5-inc1"` or `"augmix-m5-w4"`.
        interpolation: A filter's name, or `"random"` for bilinear or bicubic in training.
        mean: For `Normalize`. It is also the colour of uncovered area.
        std: For `Normalize`.
        re_prob: The probability of random erasing.
        re_mode: `"const"` erases with zeros, `"rand"` with one random colour, `"pixel"` with noise.
        re_count: The most boxes that are erased.
        re_num_splits: Refused above 1; use `Views`.
        crop_pct: In evaluation, the share of the resized image that is kept. By default 0.875.
        crop_mode: In evaluation, `"center"`, `"squash"` or `"border"`.
        crop_border_pixels: In evaluation, first cut this many pixels off every side.
        normalize: End with `Normalize`.
        separate: Give three lists: the crop and flips, the augmentation, and the ending.
        **others: timm's remaining arguments. Those that change the result are refused, with advice.

    Examples:
        >>> recipe = T.from_timm(224, is_training=True, auto_augment="rand-m9-mstd0.5-inc1")
    """
    _check_others(others)
    size = _size(input_size)
    ending: list[Transform] = [Normalize(mean, std)] if normalize else []
    fill = [min(255, round(255 * value)) for value in arguments.numbers(mean)]
    if no_aug or not is_training:
        if separate:
            raise OptionError("separate=True needs is_training=True without no_aug, as in timm.")
        filters = "bilinear" if interpolation == "random" else interpolation
        if is_training:
            whole = size if isinstance(input_size, Sequence) else size[0]
            return [Resize(whole, filters), CenterCrop(size), *ending]
        trimming = [Trim(crop_border_pixels)] if crop_border_pixels else []
        return [*trimming, *_evaluation(size, crop_pct or 0.875, crop_mode, filters, fill), *ending]

    either = ("bilinear", "bicubic") if interpolation == "random" else interpolation
    flips = [RandomHorizontalFlip(hflip), RandomVerticalFlip(vflip)]
    first = [*_training_crop(size, train_crop_mode, scale, ratio, either), *flips]
    second: list[Transform] = [TimmPolicy(auto_augment, either, fill)] if auto_augment else []
    if color_jitter is not None and (not auto_augment or "3a" in auto_augment):
        second.append(_jitter(color_jitter, color_jitter_prob))
    if grayscale_prob:
        second.append(RandomGrayscale(grayscale_prob))
    if gaussian_blur_prob:
        second.append(RandomApply([GaussianBlur(23)], gaussian_blur_prob))
    if re_prob:
        if re_num_splits > 1 or not normalize:
            raise OptionError(
                "re_prob with re_num_splits or normalize=False cannot be translated; put "
                "T.RandomErasing where it is wanted, such as in the augmented lists of T.Views."
            )
        value = ERASED[one_of("re_mode", re_mode.lower(), ERASED)]
        ending.append(
            RandomErasing(re_prob, (0.02, 1 / 3), (0.3, 1 / 0.3), value, max_count=re_count or 1)
        )
    return (first, second, ending) if separate else [*first, *second, *ending]


def _check_others(others: Mapping[str, object]) -> None:
    for name, value in others.items():
        if name not in (*_REFUSED, *_IDLE):
            raise OptionError(f"timm's create_transform has no argument {name!r}.")
        if value and name in _REFUSED:
            raise OptionError(f"timm's {name}={value!r} cannot be translated; {_REFUSED[name]}.")


def _jitter(amounts: float | Sequence[float], probability: float | None) -> Transform:
    if not isinstance(amounts, Sequence):
        amounts = [amounts] * 3
    jitter = ColorJitter(*amounts)
    return jitter if probability is None else RandomApply([jitter], probability)


def _size(input_size: int | Sequence[int]) -> Size:
    sides = arguments.numbers(input_size)[-2:]
    if not sides or any(side < 1 or side != int(side) for side in sides):
        raise OptionError(
            f"input_size is {listing([input_size])}; use a size, (H, W) or (C, H, W)."
        )
    return int(sides[0]), int(sides[-1])


def _evaluation(
    size: Size, share: float, mode: str | None, filters: str, fill: list[int]
) -> list[Transform]:
    one_of("crop_mode", mode, (None, "center", "squash", "border"))
    larger = (math.floor(size[0] / share), math.floor(size[1] / share))
    if mode == "border":
        return [KeepRatio(larger, filters, inside=True), CropOrPad(size, fill)]
    if mode == "squash":
        return [Resize(larger, filters), CenterCrop(size)]
    square = larger[0] == larger[1]
    return [Resize(larger[0], filters) if square else KeepRatio(larger, filters), CenterCrop(size)]


def _training_crop(
    size: Size,
    mode: str | None,
    scale: tuple[float, float] | None,
    ratio: tuple[float, float] | None,
    filters: Interpolation,
) -> list[Transform]:
    if one_of("train_crop_mode", mode or "rrc", ("rrc", "rkrc", "rkrr")) == "rrc":
        return [RandomResizedCrop(size, scale or (0.08, 1), ratio or (3 / 4, 4 / 3), filters)]
    resize = KeepRatio(size, filters, scale=scale or (0.8, 1), ratio=ratio or (0.9, 1 / 0.9))
    return [resize, CropOrPad(size, 0, "reflect", at_random=mode == "rkrr")]


@dataclass(frozen=True)
class Trim(Transform):
    """Cut `border` pixels off every side."""

    border: int

    def __post_init__(self) -> None:
        arguments.count(self, "border", 0)

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        def box(random: BatchRng, sizes: np.ndarray) -> tuple[int, np.ndarray]:
            return self.border, sizes - 2 * self.border

        return [ops.Crop(box, advice="lower crop_border_pixels")]


@dataclass(frozen=True)
class KeepRatio(Transform):
    """Resize to cover `size`, or to fit `inside` it. `scale` and `ratio` each act half the time."""

    size: Size
    interpolation: Interpolation
    inside: bool = False
    scale: tuple[float, float] = (1, 1)
    ratio: tuple[float, float] = (1, 1)

    def __post_init__(self) -> None:
        self._set(
            interpolation=arguments.filters(self),
            scale=arguments.interval(self, "scale", 1e-6),
            ratio=arguments.ratios(self),
        )

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        return [ops.Resize(self._sizes, arguments.filters(self), True)]

    def _sizes(self, random: BatchRng, sizes: np.ndarray) -> np.ndarray:
        ratios = sizes / self.size
        excess = ratios.max(1, keepdims=True) if self.inside else ratios.min(1, keepdims=True)
        scale = random.uniform(*self.scale, (1,))
        zoom = scale ** np.where(random.chance(0.5, (1,)), -0.5, 0.0)
        low, high = np.log(self.ratio)
        log_ratio = random.uniform(low, high, (1,)) * random.chance(0.5, (1,))
        stretch = np.exp(log_ratio * [-0.5, 0.5])
        return np.maximum(np.rint(sizes * (zoom * stretch) / excess).astype(np.int64), 1)


@dataclass(frozen=True)
class CropOrPad(Transform):
    """Reach `size` by cropping the sides that are too long and padding those too short."""

    size: Size
    fill: Fill
    padding_mode: str = "constant"
    at_random: bool = False

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        fill = arguments.fill_for(self, spec)
        if not self.at_random:
            return centred(self.size, spec, fill, self.padding_mode)

        def pad(random: BatchRng, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            lack = np.maximum(self.size - sizes, 0)
            before = random.integers(0, lack + 1, (2,))
            return before, lack - before

        def crop(random: BatchRng, sizes: np.ndarray) -> tuple[np.ndarray, Size]:
            return random.integers(0, sizes - self.size + 1, (2,)), self.size

        return [ops.Pad(pad, fill, self.padding_mode), ops.Crop(crop, self.size)]
