"""The native twins of torchvision's transforms. It does not import torchvision."""

import inspect

from dali_pipes import transforms as ours
from dali_pipes.errors import OptionError, warn
from dali_pipes.transforms import arguments
from dali_pipes.transforms.base import Transform, Transforms

#: Conversions that the loader's own output replaces, and what the image is after each.
_CONVERSIONS = {
    "ToTensor": "float",
    "MaybeToTensor": "float",
    "PILToTensor": "uint8",
    "MaybePILToTensor": "uint8",
    "ToNumpy": "uint8",
    "ToPILImage": "pil",
}


class NoTwinError(OptionError):
    """No native transform does what this one does here, but it can run as Python."""


class Translator:
    """Follows what kind of image torchvision would hold, because some arguments depend on it."""

    def __init__(
        self, dtype: str, ignore_index: int | None, output_format: str, is_pil: bool
    ) -> None:
        self.dtype, self.ignore_index, self.output_format = dtype, ignore_index, output_format
        self.image, self.is_pil = "pil", is_pil  # or "uint8", "float", "normalized"

    def preset(self, name: str, item: Transforms) -> list[Transform]:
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

    def converts(self, name: str, item: Transforms) -> bool:
        """Whether it only changes the image's type, which is then noted."""
        if name in ("ToDtype", "ConvertImageDtype"):
            self._convert_type(name, item)
        elif name == "ToImage":
            self.image = "uint8" if self.image == "pil" else self.image
        elif name in _CONVERSIONS and self.image != "normalized":
            self.image = _CONVERSIONS[name]
        else:
            return False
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
                raise NoTwinError(
                    f"{name}({wanted}) would leave the images outside their usual range; pass "
                    "scale=True before Normalize, or dtype=torch.uint8 to the Loader for 0..255."
                )
            self.image = "uint8" if is_float else "float"

    def twin(self, kind: type[Transform], item: Transforms) -> Transform:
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
            raise NoTwinError(
                "GaussianNoise(clip=False) wraps uint8 around; convert to floats first."
            )

    def _antialias(self, name: str, given: object, interpolation: object) -> bool:
        """Whether torchvision would antialias here. On PIL images it always does."""
        if self.image == "pil":
            return self.is_pil or given is not False
        if getattr(interpolation, "value", interpolation) == "nearest":
            raise NoTwinError(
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
