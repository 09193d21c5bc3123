"""Transforms with torchvision v2's names, arguments and meaning, run by DALI."""

from dali_pipes.transforms.auto_augment.torchvision_policies import (
    AugMix,
    AutoAugment,
    RandAugment,
    TrivialAugmentWide,
)
from dali_pipes.transforms.buckets import BucketCrop
from dali_pipes.transforms.colour import (
    RGB,
    ColorJitter,
    GaussianBlur,
    Grayscale,
    RandomGrayscale,
    RandomSolarize,
)
from dali_pipes.transforms.compat.from_timm import from_timm
from dali_pipes.transforms.containers import RandomApply, RandomChoice, Views
from dali_pipes.transforms.custom import Custom
from dali_pipes.transforms.detection import (
    PadToBatch,
    RandomIoUCrop,
    RandomPhotometricDistort,
    RandomShortestSize,
    RandomZoomOut,
    SanitizeBoundingBoxes,
    ScaleJitter,
)
from dali_pipes.transforms.erasing import RandomErasing
from dali_pipes.transforms.geometry import (
    CenterCrop,
    Pad,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
    Transpose,
)
from dali_pipes.transforms.mixing import CutMix, MixUp
from dali_pipes.transforms.normalize import Normalize
from dali_pipes.transforms.warps import RandomAffine, RandomRotation

__all__ = [
    "RGB",
    "AugMix",
    "AutoAugment",
    "BucketCrop",
    "CenterCrop",
    "ColorJitter",
    "Custom",
    "CutMix",
    "GaussianBlur",
    "Grayscale",
    "MixUp",
    "Normalize",
    "Pad",
    "PadToBatch",
    "RandAugment",
    "RandomAffine",
    "RandomApply",
    "RandomChoice",
    "RandomCrop",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomIoUCrop",
    "RandomPhotometricDistort",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomShortestSize",
    "RandomSolarize",
    "RandomVerticalFlip",
    "RandomZoomOut",
    "Resize",
    "SanitizeBoundingBoxes",
    "ScaleJitter",
    "Transpose",
    "TrivialAugmentWide",
    "Views",
    "from_timm",
]
