"""Reading a user's recipe: each item becomes our transform, its native twin, or a Python step.

Objects are recognized by their exact class, since a subclass may do anything.
"""

import functools
import inspect
import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import cast

from dali_pipes import transforms as ours
from dali_pipes.errors import OptionError, warn
from dali_pipes.fields import describe
from dali_pipes.ir.ops import Calling
from dali_pipes.ir.spec import HeldAs
from dali_pipes.transforms.base import Transform, Transforms
from dali_pipes.transforms.compat import processors, timm_objects
from dali_pipes.transforms.compat.callables import calling_of
from dali_pipes.transforms.compat.from_torchvision import NoTwinError, Translator
from dali_pipes.transforms.containers import (
    OnAllImages,
    RandomApply,
    RandomChoice,
    RandomOrder,
    Views,
)
from dali_pipes.transforms.python import Python, PythonStep, name_of
from dali_pipes.transforms.windows import Tiles, tiling_of

_IDLE = ("Identity", "ToPureTensor")
_CONTAINERS = ("Compose", "Sequential", "ModuleList", "RandomApply", "RandomChoice", "RandomOrder")
#: The transforms of torchvision v2 that cannot run as Python either, each with the reason.
REFUSED = {
    "SetClampingMode": "every crop and warp clamps the boxes, so leave it out",
    "UniformTemporalSubsample": "the loader chooses a clip's frames, by frames_per_clip",
    "Transform": "it is a base class",
}


def translated(
    recipe: object, dtype: str, ignore_index: int | None = 255, output_format: str = "TCHW"
) -> list[Transform]:
    """A list of our transforms, for a loader that delivers the torch type named `dtype`.

    `ignore_index` is None where the loader pads no mask with it.
    """
    reader = _Reader(Translator(dtype, ignore_index, output_format, _takes_pil(recipe)))
    transforms = reader.read([recipe])
    tiling = tiling_of(transforms)
    if any(map(_has_tiles, transforms[len(tiling) :])):
        raise OptionError("Tiles can stand only once, and not inside another transform.")
    if reader.awaits_prefetcher and dtype != "uint8":
        warn(
            "This recipe ends in uint8, and leaves normalizing and erasing to timm's prefetcher. "
            "The loader does neither, and gives values in [0, 1]. Make the recipe with "
            "use_prefetcher=False, or add T.Normalize to it."
        )
    return transforms


def _inside(item: object) -> list[object]:
    items = getattr(item, "transforms", getattr(item, "views", item))
    return list(items) if isinstance(items, Iterable) and not isinstance(items, str) else []


def _has_tiles(item: object) -> bool:
    return isinstance(item, Tiles) or any(map(_has_tiles, _inside(item)))


def _takes_pil(recipe: object) -> bool:
    """Whether a recipe surely starts from PIL images, as it converts them later."""
    return type(recipe).__name__.endswith("ToTensor") or any(map(_takes_pil, _inside(recipe)))


class _Reader:
    def __init__(self, torchvision: Translator) -> None:
        self._torchvision = torchvision
        #: What the last conversion has made of the image, unless a Python step has come since.
        self._held_as: HeldAs | None = None
        #: Whether timm has left the image as uint8, and nothing has normalized it since.
        self.awaits_prefetcher = False

    def read(self, item: Transforms) -> list[Transform]:
        if item is None:
            return []
        if isinstance(item, list | tuple):
            return _crops_kept_together([one for inner in item for one in self.read(inner)])
        if type(item) is OnAllImages:
            return [OnAllImages(self.read(item.transforms))]
        if type(item) is Views:
            return [Views(*self._branches(item.views))]
        if (
            _library(item) in ("torch", "torchvision", "dali_pipes")
            and type(item).__name__ in _CONTAINERS
        ):
            return self._container(item)
        transforms = self._single(item)
        if any(isinstance(transform, ours.Normalize | PythonStep) for transform in transforms):
            self._held_as, self.awaits_prefetcher = None, False
        return transforms

    def _container(self, item: Transforms) -> list[Transform]:
        match type(item).__name__:
            case "Compose":
                return self.read(list(item.transforms))
            case "RandomApply":
                (transforms,) = self._branches([item.transforms])
                return [RandomApply(transforms, item.p)]
            case "RandomChoice":
                return [RandomChoice(self._branches(item.transforms), item.p)]
            case "RandomOrder":
                return [RandomOrder(self._branches(item.transforms))]
        return self.read(list(item))

    def _branches(self, recipes: Iterable[Transforms]) -> list[list[Transform]]:
        before, branches = (self._torchvision.image, self._held_as), []
        for recipe in recipes:
            self._torchvision.image, self._held_as = before
            branches.append(self.read(recipe))
        return branches

    def _single(self, item: Transforms) -> list[Transform]:
        if isinstance(item, Python):
            return [self._declared_step(item)]
        if isinstance(item, Transform):
            return [item]
        if _library(item) in ("torch", "torchvision") and name_of(item) in _IDLE:
            return []
        _check_can_run(item)
        step = self._step(item)
        if processor := processors.image_processor_in(item):
            step = PythonStep(processors.OnOneImage(processor), name=type(processor).__name__)
            twins = processors.twins_of(processor)
            return [step] if twins is None else twins
        try:
            twins = self._twins(item, step)
        except NoTwinError:
            twins = None
        return [step] if twins is None else twins

    def _twins(self, item: Transforms, step: PythonStep) -> list[Transform] | None:
        """The native transforms that do what another library's does, if any do."""
        name, library, torchvision = name_of(item), _library(item), self._torchvision
        if library not in ("torch", "torchvision", "timm", "open_clip"):
            return None
        if type(item).__module__ == "torchvision.transforms._presets":
            self._held_as = "tensor"
            return torchvision.preset(name, item)
        if torchvision.converts(name, item):
            self._held_as = "pil" if torchvision.image == "pil" else "tensor"
            self.awaits_prefetcher = library == "timm" and torchvision.image == "uint8"
            return []
        if library == "torchvision" and name in ours.__all__:
            return [torchvision.twin(getattr(ours, name), item).standing_for(step)]
        if library == "timm" and name.endswith("Mixup"):
            return self.read(timm_objects.mixing_of(item))
        twin = timm_objects.twin_of(name, item) if library in ("timm", "open_clip") else None
        return None if twin is None else self.read(twin)

    def _step(self, function: Transforms) -> PythonStep:
        """A callable gets what torchvision would give it here."""
        calling, held_as = calling_of(function), self._held_as
        as_float = held_as == "tensor" and self._torchvision.image != "uint8"
        if calling == "albumentations":
            held_as = "numpy"
        return PythonStep(function, calling, held_as, as_float)

    def _declared_step(self, declared: Python) -> PythonStep:
        step = self._step(declared.function)
        if step.calling == "albumentations":
            return step
        calling: Calling = "joint" if declared.joint else "image"
        return replace(step, calling=calling, held_as=cast(HeldAs, declared.image))


def _crops_kept_together(transforms: list[Transform]) -> list[Transform]:
    """A Python step after torchvision's `FiveCrop` or `TenCrop` expects a tuple of all crops."""
    kept = list(transforms)
    for index, (crops, following) in enumerate(itertools.pairwise(transforms)):
        if isinstance(crops, Views) and crops.as_python and isinstance(following, PythonStep):
            kept[index] = crops.as_python
    return kept


def _check_can_run(item: Transforms) -> None:
    if isinstance(item, functools.partial) and _is_preset(item.func):
        raise OptionError("A weights' transforms is a function; call it: Weights.X.transforms().")
    if isinstance(item, type):
        raise OptionError(f"{item.__name__} is a class; call it, as in {item.__name__}(...).")
    if not callable(item):
        raise OptionError(f"A recipe holds {describe(item)}, which is no transform or function.")
    name = type(item).__name__
    if _library(item) == "torchvision" and name in REFUSED:
        raise OptionError(f"The transform {name} cannot be translated to DALI; {REFUSED[name]}.")


def _is_preset(function: object) -> bool:
    return getattr(function, "__module__", None) == "torchvision.transforms._presets"


def _library(item: object) -> str:
    """The package that defines a function, or an object's class."""
    owner = item if inspect.isfunction(item) else type(item)
    return owner.__module__.partition(".")[0]
