"""Recipes that between them reach every operator that the builder can emit."""

from dataclasses import dataclass

import dali_pipes.transforms as T
from dali_pipes.tools.bench.workloads import simclr_colours

N = T.Normalize([0.4], [0.25])
CROP = T.RandomResizedCrop(24)


@dataclass(frozen=True)
class Offset(T.Custom):
    most: float = 20

    def draw(self, random, sizes):
        return {"offset": random.uniform(-self.most, self.most)}

    def apply(self, images, inputs):
        return images + inputs.on_device("offset")


def timm(**options):
    return T.from_timm(24, True, mean=[0.5], std=[0.5], **options)


RECIPES = {
    "none": [],
    "train": [CROP, T.RandomHorizontalFlip(), N],
    "eval": [T.Resize(28, "bicubic"), T.CenterCrop(24), N],
    "shift": [T.RandomCrop(10, 3), T.RandomHorizontalFlip(), T.RandomVerticalFlip(), N],
    "pad": [T.Pad(2, padding_mode="reflect"), T.RandomVerticalFlip(), T.Transpose()],
    "ragged": [T.Resize(20, max_size=22), T.RandomVerticalFlip()],
    "rotate": [CROP, T.RandomRotation(30, "bilinear", expand=True)],
    "affine": [CROP, T.RandomAffine(20, (0.1, 0.1), (0.8, 1.2), 10, "bicubic", fill=99)],
    "jitter": [CROP, T.ColorJitter(0.4, 0.4, 0.4, 0.2)],
    "gray": [CROP, T.RandomGrayscale(0.5), T.Grayscale(), T.RGB()],
    "blur": [CROP, T.RandomApply([T.GaussianBlur(5), T.RandomSolarize(128)])],
    "choice": [T.RandomChoice([CROP, [T.Resize((24, 24)), Offset()]])],
    "erase": [CROP, N, T.RandomErasing(), T.RandomErasing(value="colour")],
    "randaugment": [CROP, T.RandAugment()],
    "trivial": [T.TrivialAugmentWide(interpolation="bilinear")],
    "autoaugment": [CROP, T.AutoAugment("svhn")],
    "views": [CROP, T.Views([], [T.AugMix(mixture_width=2, chain_depth=1)]), N],
    "timm": timm(
        auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.5, re_mode="pixel", interpolation="random"
    ),
    "rest": [
        CROP,
        T.RandomOrder([T.RandomInvert(), T.RandomPosterize(6), T.RandomAutocontrast()]),
        T.RandomAdjustSharpness(1.5),
        T.RandomChannelPermutation(),
        T.GaussianNoise(),
    ],
    # The first two would magnify a resize's rounding, which differs between the devices.
    "degrade": [T.JPEG((80, 95)), T.RandomEqualize(0.1), T.RandomResize(20, 30), T.TenCrop(16)],
    "three crops": [T.Resize(20), T.ThreeCrop(20)],
    "simclr": [
        T.Views(*[[CROP, T.RandomHorizontalFlip(), *simclr_colours(T, T.GaussianBlur(23))]] * 2),
        N,
    ],
    "timm-3a": timm(auto_augment="3a", train_crop_mode="rkrr", color_jitter=None),
}
#: These mix samples, so a sample's pixels depend on its batch.
MIXING = {
    "mix": [CROP, N, T.MixUp(), T.CutMix()],
    "mix-choice": [CROP, T.RandomChoice([T.MixUp(), T.CutMix()])],
}
#: For stores with boxes and masks.
JOINT = {
    "ssd": [
        T.RandomPhotometricDistort(),
        T.RandomZoomOut(99, (1, 2)),
        T.RandomIoUCrop(),
        T.RandomHorizontalFlip(),
        T.SanitizeBoundingBoxes(),
    ],
    "jitter": [
        T.ScaleJitter((50, 50), (0.5, 1.5)),
        T.RandomVerticalFlip(),
        T.PadToBatch(size=80),
        N,
    ],
    "crop": [T.RandomResizedCrop(32), T.RandomApply([T.RandomRotation(30), T.Transpose()])],
    "shortest": [
        T.RandomShortestSize([30, 40]),
        T.RandomCrop(28),
        T.Pad(2, padding_mode="reflect"),
    ],
    "mosaic": [T.Mosaic(80), T.RandomAffine(10, scale=(0.6, 1.4)), T.CenterCrop(40)],
    "bend": [
        T.RandomPerspective(),
        T.ElasticTransform(),
        T.ClampBoundingBoxes(),
        T.ClampKeyPoints(),
        T.FixedSizeCrop(50),
        T.ConvertBoundingBoxFormat("xyxy"),
    ],
}
#: Every way of moving pixels, for the fields that follow the image.
FOLLOWING = {
    "shift": [T.RandomCrop(16, 5), T.RandomHorizontalFlip(), T.RandomVerticalFlip()],
    "train": [T.RandomResizedCrop((20, 28)), T.RandomHorizontalFlip(), T.Normalize([0.4], [0.9])],
    "evaluation": [T.Resize(32), T.CenterCrop(30)],
    "warp": [T.RandomAffine(40, (0.1, 0.1), (0.8, 1.3), 10, "bilinear"), T.Transpose()],
    "choice": [T.RandomChoice([T.RandomRotation(90, expand=True), T.Pad(3)]), T.Resize((25, 30))],
    "batch": [T.RandomShortestSize([20, 40]), T.RandomHorizontalFlip(), T.PadToBatch(8)],
    "tiles": [T.Tiles(28, 4)],
    "buckets": [T.BucketCrop([(16, 16), (16, 24)])],
}
#: For stores with keypoints, and without masks.
POSE = [T.Mosaic(64), T.RandomApply([T.MixUp()]), T.SanitizeKeyPoints()]
#: For stores with instance masks and keypoints, whose only target is the objects.
INSTANCES = {
    "yolo": [
        T.Mosaic(80),
        T.RandomAffine(10, scale=(0.6, 1.4)),
        T.CenterCrop(40),
        T.CopyPaste(),
        T.RandomApply([T.MixUp()]),
        T.SanitizeBoundingBoxes(from_masks=True, min_visibility=0.1),
        T.DownscaleMasks(),
        T.NormalizeKeyPoints(),
    ],
    "any sizes": [T.CopyPaste(), T.LetterBox(48), T.OnAllImages([T.RandAugment()]), N],
    "tiles": [T.Resize(60), T.Tiles(32, random=True), T.Mosaic(64)],
}
