"""What can be told about a callable that has to run as Python."""

import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

from dali_pipes import transforms as ours
from dali_pipes.ir.ops import Calling
from dali_pipes.transforms.python import name_of

#: The names of transforms that move pixels.
MOVING = re.compile(
    r"\w*(Flip|Crop|Rotat|Affine|Perspective|Resize|Pad|Zoom|Elastic|Scale[JR]|Augment)\w*"
)
#: What other libraries and well-known scripts call our transforms.
_OTHER_NAMES = {
    "Affine": "RandomAffine",
    "Cutout": "RandomErasing",
    "GaussNoise": "GaussianNoise",
    "ImageCompression": "JPEG",
    "RandomBrightnessContrast": "ColorJitter",
    "Rotate": "RandomRotation",
    "SmallestMaxSize": "Resize",
    "Solarization": "RandomSolarize",
    "ToGray": "RandomGrayscale",
}


def calling_of(function: Callable[..., Any]) -> Calling:
    modules = [cls.__module__ for cls in type(function).__mro__]
    if any(module.startswith("albumentations.") for module in modules):
        return "albumentations"
    if any(module.startswith("torchvision.transforms.v2") for module in modules):
        return "tv_tensors"
    return "joint" if _needs_two_arguments(function) else "image"


def moves_only_the_image(function: Callable[..., Any]) -> bool:
    """Whether it descends from a geometric transform of torchvision v1 or timm."""
    return any(
        cls.__module__.startswith(("torchvision.", "timm.")) and MOVING.fullmatch(cls.__name__)
        for cls in type(function).__mro__
    )


def native_twins(function: Callable[..., Any]) -> list[str]:
    """Our transforms that go by the name of this one, of its parents, or of those that it holds."""
    twins = []
    for name in _names(function):
        for candidate in (name, f"Random{name}", _OTHER_NAMES.get(name)):
            if candidate in ours.__all__ and candidate not in ("Transform", "Python"):
                twins.append(f"T.{candidate}")
    return list(dict.fromkeys(twins))


def _names(function: Callable[..., Any]) -> Iterator[str]:
    yield name_of(function)
    yield from (cls.__name__ for cls in type(function).__mro__)
    held = getattr(function, "transforms", None)
    if isinstance(held, list):
        for inner in held:
            yield from _names(inner)


def _needs_two_arguments(function: Callable[..., Any]) -> bool:
    try:
        signature = inspect.signature(getattr(function, "forward", function))
    except (TypeError, ValueError):  # as for many functions that are written in C
        return False
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    required = [
        parameter
        for parameter in signature.parameters.values()
        if parameter.kind in positional and parameter.default is parameter.empty
    ]
    return len(required) == 2
