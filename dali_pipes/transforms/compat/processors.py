"""Hugging Face's image processors, as native transforms or as a Python step."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dali_pipes.fields import Size
from dali_pipes.ir import ImageSpec, ops
from dali_pipes.sampling import BatchRng
from dali_pipes.transforms.base import Transform, Transforms
from dali_pipes.transforms.colour import RGB
from dali_pipes.transforms.geometry import Resize, centred
from dali_pipes.transforms.normalize import Normalize

#: ResNet uses ConvNeXt's processor, and DINOv2 BiT's.
_KNOWN = re.compile(r"(ViT|DeiT|ConvNext|Bit|CLIP|Siglip)ImageProcessor(Fast|Pil)?")
#: From this size up, ConvNeXt's processor squashes the image and crops nothing.
_CONVNEXT_SQUASHES = 384


def image_processor_in(item: Transforms) -> Transforms | None:
    """The item if it is an image processor, or the one in a processor of images and text."""
    ancestors = {cls.__name__ for cls in type(item).__mro__}
    if "ProcessorMixin" in ancestors:
        return getattr(item, "image_processor", None)
    return item if "BaseImageProcessor" in ancestors else None


def twins_of(processor: Transforms) -> list[Transform] | None:
    """The transforms that do what it does, or None if its class or its settings are unknown."""
    known = _KNOWN.fullmatch(type(processor).__name__)
    if not known or not type(processor).__module__.startswith("transformers."):
        return None
    if getattr(processor, "do_pad", None):
        return None
    steps: list[Transform] = [RGB()] if getattr(processor, "do_convert_rgb", None) else []
    if processor.do_resize:
        resizing = _resizing(processor, is_convnext=known[1] == "ConvNext")
        if resizing is None:
            return None
        steps += resizing
    if getattr(processor, "do_center_crop", None):
        crop = _sides(processor.crop_size)
        steps.append(FlooredCenterCrop((crop["height"], crop["width"])))

    # The loader's own floats are levels divided by 255.
    white = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    if processor.do_normalize:
        mean, std = np.atleast_1d(processor.image_mean), np.atleast_1d(processor.image_std)
        steps.append(Normalize((mean / white).tolist(), (std / white).tolist()))
    elif not np.isclose(white, 1):
        steps.append(Normalize([0], [1 / white]))
    return steps


def _resizing(processor: Transforms, is_convnext: bool) -> list[Transform] | None:
    sides, resample = _sides(processor.size), processor.resample
    if resample not in (1, 2, 3):  # Pillow's numbers for lanczos, bilinear and bicubic
        return None
    if sides.keys() == {"height", "width"} and not is_convnext:
        return [Resize((sides["height"], sides["width"]), resample)]
    if sides.keys() != {"shortest_edge"}:
        return None
    side = sides["shortest_edge"]
    if not is_convnext:
        return [Resize(side, resample)]
    if side >= _CONVNEXT_SQUASHES:
        return [Resize((side, side), resample)]
    return [Resize(int(side / processor.crop_pct), resample), FlooredCenterCrop((side, side))]


def _sides(size: Any) -> dict[str, int]:
    """A dict, or a `SizeDict` that has None for most keys."""
    return {key: side for key, side in dict(size).items() if side is not None}


@dataclass(frozen=True)
class FlooredCenterCrop(Transform):
    """Where the centre falls between two pixels it rounds down. torchvision rounds to even."""

    size: Size

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        *padding, crop = centred(self.size, spec, [0.0] * spec.channels, "constant")
        assert isinstance(crop, ops.Crop)
        return [*padding, replace(crop, draw=self._box)]

    def _box(self, random: BatchRng, sizes: np.ndarray) -> tuple[np.ndarray, Size]:
        return (sizes - self.size) // 2, self.size


@dataclass(frozen=True)
class OnOneImage:
    """Calls a processor on an image. It gives the pixels, or a dict if there is more."""

    processor: Transforms

    def __call__(self, image: object) -> object:
        batch = self.processor(image, return_tensors="pt")
        # Some processors give patches with no axis for the batch.
        sample = {key: value[0] if len(value) == 1 else value for key, value in batch.items()}
        return sample["pixel_values"] if sample.keys() == {"pixel_values"} else sample
