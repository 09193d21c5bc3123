"""The workloads that have Python in them. Both sides run the very same objects."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageFilter, ImageOps
from torch.utils.data import Dataset

from dali_pipes.tools.bench.workloads import BLUR_SIGMA, CROP_SIDE, MEAN, STD


class PythonWork(NamedTuple):
    recipe: Callable[[], Callable[..., Any]]
    #: What a live dataset makes of a path. None where dali-pipes reads a store.
    live_image: Callable[[str], object] | None = None


@dataclass(frozen=True)
class Photos(Dataset[tuple[object, int]]):
    """A dataset of one's own, which dali-pipes does not recognize."""

    samples: list[tuple[str, int]]
    load: Callable[[str], object]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[object, int]:
        path, label = self.samples[index]
        return self.load(path), label


def decoded(path: str) -> Image.Image:
    return Image.open(path).convert("RGB")


def whole_item(name: str) -> Callable[[str], object]:
    """From a path to the final tensors, as a `DataLoader`'s worker does it."""
    recipe = PYTHON_WORK[name].recipe()
    if name != "albumentations":
        return lambda path: recipe(decoded(path))
    import cv2

    cv2.setNumThreads(0)  # the workers already fill the cores
    return lambda path: recipe(image=cv2.imread(path, cv2.IMREAD_COLOR_RGB))["image"]


def blurred(image: Image.Image) -> Image.Image:
    """Pillow's blur, which MoCo and DINO use, and which is much faster than torchvision's."""
    return image.filter(ImageFilter.GaussianBlur(random.uniform(*BLUR_SIGMA)))


def _imagenet(*after_crop: Callable[[Image.Image], Image.Image]) -> Any:
    from torchvision import transforms

    geometry = [transforms.RandomResizedCrop(CROP_SIDE), transforms.RandomHorizontalFlip()]
    ending = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    return transforms.Compose([*geometry, *after_crop, *ending])


class _MultiCrop:
    """Two large and eight small crops, each with jitter, grayscale and blur, as in DINO."""

    def __init__(self) -> None:
        from torchvision import transforms

        rest = [
            transforms.RandomHorizontalFlip(),
            transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
            transforms.RandomGrayscale(0.2),
            transforms.RandomApply([blurred], 0.5),
            transforms.ToTensor(),
            transforms.Normalize(MEAN, STD),
        ]
        bicubic = transforms.InterpolationMode.BICUBIC
        crops = [(CROP_SIDE, (0.4, 1))] * 2 + [(96, (0.05, 0.4))] * 8
        self._views = [
            transforms.Compose(
                [transforms.RandomResizedCrop(side, scale, interpolation=bicubic), *rest]
            )
            for side, scale in crops
        ]

    def __call__(self, image: Image.Image) -> list[torch.Tensor]:
        return [view(image) for view in self._views]


def _albumentations() -> Any:
    import albumentations as A
    from albumentations.pytorch import ToTensorV2

    return A.Compose(
        [
            A.RandomResizedCrop((CROP_SIDE, CROP_SIDE)),
            A.HorizontalFlip(),
            A.RandomBrightnessContrast(),
            A.Normalize(MEAN, STD),
            ToTensorV2(),
        ]
    )


PYTHON_WORK = {
    "pillow-step": PythonWork(lambda: _imagenet(ImageOps.autocontrast)),
    "multi-crop": PythonWork(_MultiCrop),
    "albumentations": PythonWork(_albumentations),
    "live-paths": PythonWork(_imagenet, live_image=str),
    "live-bytes": PythonWork(_imagenet, live_image=lambda path: Path(path).read_bytes()),
    "live-decoded": PythonWork(_imagenet, live_image=decoded),
}
