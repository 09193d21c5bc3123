"""Reading a user's recipe, in which torchvision's transforms may stand for ours.

Objects are recognized by their exact class, since a subclass may do anything, and without
importing torchvision.
"""

import functools
import inspect
from collections.abc import Iterable

from dali_pipes import transforms as ours
from dali_pipes.errors import OptionError, warn
from dali_pipes.transforms import arguments
from dali_pipes.transforms.base import Transform, Transforms
from dali_pipes.transforms.containers import RandomApply, RandomChoice, RandomOrder, Views
from dali_pipes.transforms.windows import Tiles, tiling_of

#: Conversions that the loader's own output replaces, and what the image is after each.
_CONVERSIONS = {
    "ToTensor": "float",
    "MaybeToTensor": "float",
    "PILToTensor": "uint8",
    "MaybePILToTensor": "uint8",
    "ToPILImage": "pil",
}
_IDLE = ("Identity", "ToPureTensor")
_CONTAINERS = ("Compose", "Sequential", "ModuleList", "RandomApply", "RandomChoice", "RandomOrder")
_CUSTOM = (
    "write it with DALI's fn as a T.Custom, with a method geometry if it moves pixels, or use a "
    "DataLoader on dp.Dataset(store, transform=recipe). A recipe that takes the target too goes "
    "in transforms="
)
#: The transforms of torchvision v2 that have no twin, each with the reason.
REFUSED = {
    "Lambda": f"it runs Python on each image, so {_CUSTOM}",
    "LinearTransformation": "it is a matrix product, so apply it to the batch in batch_transform",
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
    transforms = _Reader(dtype, ignore_index, output_format, _takes_pil(recipe)).read(recipe)
    rest = transforms[1:] if tiling_of(transforms) else transforms
    if any(map(_has_tiles, rest)):
        raise OptionError("Tiles must be the first transform, and can stand only once.")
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
    """Follows what kind of image torchvision would hold, because some arguments depend on it."""

    def __init__(
        self, dtype: str, ignore_index: int | None, output_format: str, is_pil: bool
    ) -> None:
        self.dtype, self.ignore_index, self.output_format = dtype, ignore_index, output_format
        self.image, self.is_pil = "pil", is_pil  # or "uint8", "float", "normalized"

    def read(self, item: Transforms) -> list[Transform]:
        if item is None:
            return []
        if isinstance(item, list | tuple):
            return [transform for inner in item for transform in self.read(inner)]
        if type(item) is Views:
            return [Views(*self._branches(item.views))]
        if (
            _library(item) in ("torch", "torchvision", "dali_pipes")
            and type(item).__name__ in _CONTAINERS
        ):
            return self._container(item)
        return self._single(item)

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

    def _single(self, item: Transforms) -> list[Transform]:
        name, library = type(item).__name__, _library(item)
        if type(item).__module__ == "torchvision.transforms._presets":
            return self._preset(name, item)
        if isinstance(item, Transform):
            return [item]
        if library in ("torch", "torchvision", "timm") and self._converts(name, item):
            return []
        if library == "torchvision" and name in ours.__all__:
            return [self._twin(getattr(ours, name), item)]
        if isinstance(item, functools.partial) and "torchvision" in item.func.__module__:
            raise OptionError(
                "A weights' transforms is a function; call it: Weights.X.transforms()."
            )
        if isinstance(item, type):
            raise OptionError(f"{item.__name__} is a class; call it, as in {item.__name__}(...).")
        shown = getattr(item, "__name__", name)
        raise OptionError(f"The transform {shown} cannot be translated to DALI; {_advice(item)}.")

    def _preset(self, name: str, item: Transforms) -> list[Transform]:
        """What `Weights.DEFAULT.transforms()` gives."""
        if name == "VideoClassification" and self.output_format != "CTHW":
            raise OptionError(
                "These transforms give C×T×H×W; pass the Loader output_format='CTHW'."
            )
        if name == "OpticalFlow":
            return [ours.Normalize([0.5], [0.5])]
        steps: list[Transform] = []
        if getattr(item, "resize_size", None):
            antialias = name != "VideoClassification" and item.antialias is not False
            steps.append(ours.Resize(item.resize_size, item.interpolation, antialias=antialias))
        if hasattr(item, "crop_size"):
            steps.append(ours.CenterCrop(item.crop_size))
        if hasattr(item, "mean"):
            steps.append(ours.Normalize(item.mean, item.std))
        self.image = "normalized" if steps else "float"
        return steps

    def _branches(self, recipes: Iterable[Transforms]) -> list[list[Transform]]:
        before, branches = self.image, []
        for recipe in recipes:
            self.image = before
            branches.append(self.read(recipe))
        return branches

    def _converts(self, name: str, item: Transforms) -> bool:
        if name in ("ToDtype", "ConvertImageDtype"):
            self._convert_type(name, item)
        elif name == "ToImage":
            self.image = "uint8" if self.image == "pil" else self.image
        elif name in _CONVERSIONS and self.image != "normalized":
            self.image = _CONVERSIONS[name]
        else:
            return name in _IDLE
        return True

    def _convert_type(self, name: str, item: Transforms) -> None:
        wanted = item.dtype
        if isinstance(wanted, dict):
            by_name = _by_class_name(wanted)
            wanted = by_name.get("Image", by_name.get("Video", by_name.get("others")))
        wanted = str(wanted).removeprefix("torch.")
        if wanted == "None":
            return
        if wanted not in ("uint8", "float32", self.dtype):
            raise OptionError(
                f"{name}({wanted}) is not a transform here; pass the Loader's dtype=."
            )
        is_float = self.image in ("float", "normalized")
        if is_float != (wanted != "uint8"):
            if not getattr(item, "scale", True) or self.image == "normalized":
                raise OptionError(
                    f"{name}({wanted}) would leave the images outside their usual range; pass "
                    "scale=True before Normalize, or dtype=torch.uint8 to the Loader for 0..255."
                )
            self.image = "uint8" if is_float else "float"

    def _twin(self, kind: type[Transform], item: Transforms) -> Transform:
        """Our transform of the same name, with the arguments that have the same effect."""
        name = kind.__name__
        self._check_translatable(name, item)
        parameters = inspect.signature(kind).parameters
        values = {key: getattr(item, key) for key in parameters if hasattr(item, key)}
        if isinstance(values.get("fill"), dict):
            values["fill"] = self._image_fill(name, values["fill"])
        if "antialias" in values:
            values["antialias"] = self._antialias(
                name, values["antialias"], values["interpolation"]
            )
        if "fill" in values and (levels := self._levels(values["fill"])):
            values["fill"] = levels
        if "threshold" in values and (levels := self._levels(values["threshold"])):
            values["threshold"] = levels[0]

        if name == "RandomIoUCrop":
            values["sampler_options"] = tuple(item.options)
        elif name == "RandomCrop" and ".v2." in type(item).__module__ and item.padding:
            left, right, top, bottom = item.padding  # v2 keeps them in an order of its own
            values["padding"] = (left, top, right, bottom)
        elif name == "RandomErasing":
            values["value"] = self._erased_value(values["value"])
        elif name == "Normalize":
            self.image = "normalized"
        return kind(**values)

    def _check_translatable(self, name: str, item: Transforms) -> None:
        getter = getattr(item, "_labels_getter", None)
        if name in ("MixUp", "CutMix") and "default" not in getattr(getter, "__name__", ""):
            raise OptionError(
                f"{name}'s labels_getter cannot be translated; use the Loader's target=."
            )
        if name.startswith("Sanitize"):
            _check_labels_getter(name, item)
        if name == "GaussianNoise" and not item.clip and self.image in ("pil", "uint8"):
            raise OptionError(
                "GaussianNoise(clip=False) wraps uint8 around; convert to floats first."
            )

    def _antialias(self, name: str, given: object, interpolation: object) -> bool:
        """Whether torchvision would antialias here. On PIL images it always does."""
        if self.image == "pil":
            return self.is_pil or given is not False
        if getattr(interpolation, "value", interpolation) == "nearest":
            raise OptionError(
                f"{name} with NEAREST picks other pixels on tensors than on PIL images, and "
                "cannot be translated; use NEAREST_EXACT."
            )
        return bool(given)

    def _levels(self, value: object) -> list[float]:
        """Pixel values from 0 to 255. The list is empty where they are to stay as they are."""
        if self.image == "normalized":
            return []
        levels = arguments.numbers(value)
        if self.image == "float":
            levels = tuple(round(level * 255, 4) for level in levels)
        return [int(level) if level == int(level) else level for level in levels]

    def _image_fill(self, name: str, fills: dict[type | str, object]) -> object:
        by_name, default = _by_class_name(fills), getattr(fills, "default_factory", None)
        if self.ignore_index not in (None, by_name.get("Mask", self.ignore_index)):
            raise OptionError(
                f"{name} fills masks with {by_name['Mask']}, but the loader pads them with "
                f"{self.ignore_index}; pass the Loader ignore_index={by_name['Mask']}."
            )
        return by_name.get("Image", by_name.get("others", default() if default else 0))

    def _erased_value(self, value: object) -> str | list[float]:
        if value is None or isinstance(value, str):
            return "random"
        white_there = 255 if self.image in ("pil", "uint8") else 1
        white_here = 255 if self.dtype == "uint8" else 1
        return [number * white_here / white_there for number in arguments.numbers(value)]


def _library(item: object) -> str:
    return type(item).__module__.partition(".")[0]


def _advice(item: Transforms) -> str:
    """What to do about a transform that cannot be translated."""
    name, library = type(item).__name__, _library(item)
    if library == "timm" and name.endswith("Mixup"):
        return "use T.MixUp and T.CutMix, or call it in batch_transform=lambda batch: mixup(*batch)"
    for parent in type(item).__mro__[1:]:
        is_known = parent.__name__ in (*ours.__all__, "Compose") and parent.__name__ != "Transform"
        if is_known and parent.__module__.startswith("torchvision."):
            return (
                f"it is {type(item).__module__}'s subclass of torchvision's {parent.__name__}, and "
                f"may do anything. Use that class itself if it will do, or else {_CUSTOM}"
            )
    if library == "timm":
        return "pass the arguments of create_transform to T.from_timm"
    return REFUSED.get(name, _CUSTOM)


def _check_labels_getter(name: str, item: Transforms) -> None:
    getter, usual = item.labels_getter, inspect.signature(type(item)).parameters["labels_getter"]
    if getter is None and usual.default is not None:
        raise OptionError(
            f"{name}(labels_getter=None) would keep the labels of dropped objects, but here an "
            "object is dropped from every key; leave the argument out."
        )
    if callable(getter):
        warn(f"{name}'s labels_getter is not called: an object is dropped from every key.")


def _by_class_name(values: dict[type | str, object]) -> dict[str, object]:
    return {
        kind if isinstance(kind, str) else kind.__name__: value for kind, value in values.items()
    }
