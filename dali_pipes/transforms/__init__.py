"""Transforms with torchvision v2's names, arguments and meaning, run by DALI."""

from dali_pipes.transforms.adjustments import (
    JPEG,
    RandomAdjustSharpness,
    RandomAutocontrast,
    RandomChannelPermutation,
    RandomEqualize,
    RandomGrayscale,
    RandomInvert,
    RandomPosterize,
    RandomSolarize,
)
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
    GaussianNoise,
    Grayscale,
)
from dali_pipes.transforms.compat.from_timm import from_timm
from dali_pipes.transforms.containers import (
    OnAllImages,
    RandomApply,
    RandomChoice,
    RandomOrder,
    Views,
)
from dali_pipes.transforms.custom import Custom
from dali_pipes.transforms.detection import (
    FixedSizeCrop,
    PadToBatch,
    RandomIoUCrop,
    RandomPhotometricDistort,
    RandomResize,
    RandomShortestSize,
    RandomZoomOut,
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
from dali_pipes.transforms.instances import CopyPaste, DownscaleMasks
from dali_pipes.transforms.mixing import CutMix, MixUp
from dali_pipes.transforms.mosaic import LetterBox, Mosaic
from dali_pipes.transforms.normalize import Normalize
from dali_pipes.transforms.python import Python
from dali_pipes.transforms.sanitizers import (
    ClampBoundingBoxes,
    ClampKeyPoints,
    ConvertBoundingBoxFormat,
    NormalizeKeyPoints,
    SanitizeBoundingBoxes,
    SanitizeKeyPoints,
)
from dali_pipes.transforms.warps import (
    ElasticTransform,
    RandomAffine,
    RandomPerspective,
    RandomRotation,
)
from dali_pipes.transforms.windows import FiveCrop, TenCrop, ThreeCrop, Tiles

__all__ = [
    "JPEG",
    "RGB",
    "AugMix",
    "AutoAugment",
    "BucketCrop",
    "CenterCrop",
    "ClampBoundingBoxes",
    "ClampKeyPoints",
    "ColorJitter",
    "ConvertBoundingBoxFormat",
    "CopyPaste",
    "Custom",
    "CutMix",
    "DownscaleMasks",
    "ElasticTransform",
    "FiveCrop",
    "FixedSizeCrop",
    "GaussianBlur",
    "GaussianNoise",
    "Grayscale",
    "LetterBox",
    "MixUp",
    "Mosaic",
    "Normalize",
    "NormalizeKeyPoints",
    "OnAllImages",
    "Pad",
    "PadToBatch",
    "Python",
    "RandAugment",
    "RandomAdjustSharpness",
    "RandomAffine",
    "RandomApply",
    "RandomAutocontrast",
    "RandomChannelPermutation",
    "RandomChoice",
    "RandomCrop",
    "RandomEqualize",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomInvert",
    "RandomIoUCrop",
    "RandomOrder",
    "RandomPerspective",
    "RandomPhotometricDistort",
    "RandomPosterize",
    "RandomResize",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomShortestSize",
    "RandomSolarize",
    "RandomVerticalFlip",
    "RandomZoomOut",
    "Resize",
    "SanitizeBoundingBoxes",
    "SanitizeKeyPoints",
    "ScaleJitter",
    "TenCrop",
    "ThreeCrop",
    "Tiles",
    "Transpose",
    "TrivialAugmentWide",
    "Views",
    "from_timm",
]
