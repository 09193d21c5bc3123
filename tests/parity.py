"""How far each transform, with fixed parameters, lies from torchvision's on Pillow images.

    python -m tests.parity PHOTOS

prints the table of docs/transforms.md. The tests hold every case to its limit.
"""

import sys
import tempfile
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import ImageFilter
from timm.data import auto_augment as timm_ops
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

import dali_pipes as dp
from dali_pipes import transforms as T
from dali_pipes.transforms.auto_augment.base import Operation, Picks, Policy

MODE = v2.InterpolationMode


@dataclass(frozen=True)
class Only(Policy):
    """One operation of the policies, with a fixed value."""

    name: str
    value: float = 0
    interpolation: Any = ("nearest",)
    fill: Any = (0,)
    _depth = 1

    @property
    def _operations(self):
        return {self.name: Operation(self.name, lambda *_: self.value)}

    def _pick(self, random):
        return Picks(np.zeros((len(random), 1), int), np.zeros((len(random), 1)))


class Case(NamedTuple):
    """`limit` bounds the mean difference of any one photo, on the 0..255 scale."""

    ours: Any
    theirs: Any
    limit: float


def same(limit, *transforms):
    """The loader is given torchvision's objects themselves."""
    return Case(v2.Compose(transforms), v2.Compose(transforms), limit)


def in_policy(limit, name, value, their_name, magnitude=None, mode="nearest"):
    policy, magnitude = v2.RandAugment(), value if magnitude is None else magnitude

    def theirs(image):
        return policy._apply_image_or_video_transform(
            image, their_name, magnitude, MODE(mode), policy._fill
        )

    return Case(Only(name, value, (mode,)), theirs, limit)


def evaluation(limit, mode):
    return same(limit, v2.Resize(256, MODE(mode)), v2.CenterCrop(224))


def rotation(limit, mode):
    return same(limit, v2.RandomRotation((20, 20), MODE(mode), fill=90))


CASES = {
    "Resize + CenterCrop, bilinear": evaluation(0.5, "bilinear"),
    "Resize + CenterCrop, bicubic": evaluation(0.7, "bicubic"),
    "Resize + CenterCrop, lanczos": evaluation(1, "lanczos"),
    "Resize + CenterCrop, nearest": evaluation(1, "nearest"),
    "Resize, enlarging": same(0.5, v2.CenterCrop(90), v2.Resize((224, 200))),
    "RandomResizedCrop": same(0.5, v2.RandomResizedCrop(224, (2, 2), (1, 1))),
    "CenterCrop, padding": same(0, v2.CenterCrop((401, 300))),
    "Flips": same(0, v2.RandomHorizontalFlip(1), v2.RandomVerticalFlip(1)),
    "Pad, all modes": same(
        0,
        v2.Pad([1, -2, 3, 4], 77),
        *(v2.Pad([5, 6], padding_mode=mode) for mode in ("edge", "reflect", "symmetric")),
    ),
    "RandomRotation, nearest": rotation(0.3, "nearest"),
    "RandomRotation, bilinear": rotation(1, "bilinear"),
    "RandomRotation, bicubic": rotation(2, "bicubic"),
    "RandomRotation, expand": same(0.3, v2.RandomRotation((-50, -50), expand=True)),
    "RandomAffine, bilinear": same(
        1.5, v2.RandomAffine((15, 15), None, (0.8, 0.8), (10, 10, -5, -5), MODE.BILINEAR)
    ),
    "ColorJitter, brightness": same(0.1, v2.ColorJitter(brightness=(1.37, 1.37))),
    "ColorJitter, contrast": same(0.6, v2.ColorJitter(contrast=(0.63, 0.63))),
    "ColorJitter, saturation": same(0.6, v2.ColorJitter(saturation=(1.63, 1.63))),
    "ColorJitter, hue": same(1.5, v2.ColorJitter(hue=(0.2, 0.2))),
    "Grayscale": same(0.1, v2.Grayscale()),
    "RandomGrayscale": same(0.1, v2.RandomGrayscale(1)),
    "GaussianBlur": same(0.3, v2.GaussianBlur((23, 5), 1.5)),
    "RandomSolarize": same(0, v2.RandomSolarize(130, 1)),
    "RandomResize": same(0.5, v2.RandomResize(200, 201)),
    "RandomInvert, RandomPosterize": same(0, v2.RandomInvert(1), v2.RandomPosterize(3, 1)),
    "RandomAdjustSharpness": same(0.7, v2.RandomAdjustSharpness(2, 1)),
    "RandomAutocontrast": same(0.1, v2.RandomAutocontrast(1)),
    "RandomEqualize": same(1, v2.RandomEqualize(1)),
    "JPEG": same(2, v2.JPEG(30)),
    "Policies: shear, nearest": in_policy(0.1, "shear_x", 0.237, "ShearX"),
    "Policies: shear, bilinear": in_policy(1, "shear_y", -0.237, "ShearY", mode="bilinear"),
    "Policies: translate": in_policy(0, "shift_y", 31, "TranslateY"),
    "Policies: rotate": in_policy(0.3, "rotate", 9, "Rotate"),
    "Policies: sharpness": in_policy(0.7, "sharpness", 1.81, "Sharpness", 0.81),
    "Policies: posterize": in_policy(0, "posterize", 3, "Posterize"),
    "Policies: invert": in_policy(0, "solarize", 0, "Invert"),
    "Policies: autocontrast": in_policy(0.1, "autocontrast", 0, "AutoContrast"),
    "Policies: equalize": in_policy(1, "equalize", 0, "Equalize"),
    "timm: solarize-add": Case(Only("solarize_add", 99), lambda x: timm_ops.solarize_add(x, 99), 0),
    "timm: blur": Case(Only("blur", 1.7), lambda x: x.filter(ImageFilter.GaussianBlur(1.7)), 0.8),
    "Transpose": Case(T.Transpose(), lambda image: F.pil_to_tensor(image).mT, 0),
}


def differences(store, case, rows=None, mode="RGB"):
    """Each photo's (mean, largest) absolute difference."""
    dataset, found = dp.Dataset(store, case.theirs, mode=mode), []
    options = {"dtype": torch.uint8, "target": "index", "device": "cpu", "mode": mode}
    with dp.Loader(store, 16, transforms=case.ours, indices=rows, **options) as loader:
        for images, indices in loader:
            for image, row in zip(images, indices.tolist(), strict=True):
                expected = F.to_image(dataset[row][0])
                if image.shape != expected.shape:
                    raise ValueError(f"{store.filename(row)}: {image.shape}, not {expected.shape}")
                gap = (image.float() - expected).abs()
                found.append((gap.mean(), gap.max()))
    return np.array(found)


def main(photos):
    with tempfile.TemporaryDirectory() as scratch:
        store = dp.convert("folder", photos, f"{scratch}/store", exif="ignore")
        print("| Transform | Mean | Worst photo's mean | Worst pixel |\n|---|--:|--:|--:|")
        for name, case in CASES.items():
            means, largest = differences(store, case).T
            print(f"| {name} | {means.mean():.2f} | {means.max():.2f} | {largest.max():.0f} |")


if __name__ == "__main__":
    main(sys.argv[1])
