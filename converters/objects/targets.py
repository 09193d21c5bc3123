"""Understanding targets that come as plain Python values."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from dali_pipes.converters.annotations import corners, objects_field
from dali_pipes.errors import SourceError
from dali_pipes.store.manifest import Field

_DEFAULT_NAMES = {
    "label": "label",
    "array": "target",
    "texts": "captions",
    "mask": "mask",
    "objects": "objects",
}
_PER_IMAGE = ("boxes", "image_id", "original_size")


def describe(value: Any) -> str:
    return f"a {type(value).__name__} ({' '.join(repr(value).split())[:60]})"


def as_array(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):
        value = value.detach().cpu().numpy()
    return np.array(value)


@dataclass(frozen=True)
class PlainTargets:
    """The fields that one example target has, and how to read others like it."""

    fields: dict[str, Field]
    #: Each field's index or key in a target; None where the target is the field itself.
    places: dict[str, Any]
    labels: dict[str, int]

    @classmethod
    def like(cls, example: Any, classes: tuple[str, ...], owner: str) -> "PlainTargets":
        parts: list[tuple[Any, Any]] = [(None, example)]
        if isinstance(example, tuple) and not _field_of(example, classes, strict=True):
            parts = list(enumerate(example))
        elif isinstance(example, Mapping) and "boxes" not in example:
            parts = list(example.items())
        fields, places = {}, {}
        for place, value in parts or [(None, example)]:
            field = _field_of(value, classes)
            if field is None or (
                isinstance(place, str)
                and not re.fullmatch(r"(?!image$|index$|filename$)[a-zA-Z]\w*", place, re.A)
            ):
                raise SourceError(
                    f"{owner}'s target holds {describe(value)}, which cannot be understood. Write "
                    f"a function of the dataset that yields (image, target), and decorate it with "
                    f"@dali_pipes.register({owner}). A target may be a label, a vector, a mask, "
                    "captions, a dict with boxes and labels, or a tuple or dict of those."
                )
            name = place if isinstance(place, str) else _DEFAULT_NAMES[field.kind]
            name = f"{name}{place}" if name in fields else name
            fields[name], places[name] = field, place
        return cls(fields, places, {name: label for label, name in enumerate(classes)})

    def read(self, target: Any) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, place in self.places.items():
            value, field = target if place is None else target[place], self.fields[name]
            if field.kind == "label":
                values[name] = self._label(value)
            elif field.kind == "objects":
                values[name] = _objects(value, field)
            elif field.kind == "texts":
                values[name] = [value] if isinstance(value, str) else list(map(str, value))
            else:
                array = as_array(value)
                values[name] = (
                    array[0] if field.kind == "mask" and array.shape[:-2] == (1,) else array
                )
        return values

    def _label(self, target: Any) -> int:
        if target is None:
            return -1
        if isinstance(target, str):
            if target not in self.labels:
                raise SourceError(
                    f"its target {target!r} is not among the classes; pass classes=[...] with "
                    "every name in label order, or give captions as a list"
                )
            return self.labels[target]
        value = as_array(target)
        if value.size != 1 or value.dtype.kind not in "biu" or value.item() < -1:
            raise SourceError(f"its target is {describe(target)}, not a label like the others")
        return int(value.item())


def has_content(target: Any) -> bool:
    """Whether a target shows its form, which an empty list or an image without objects does not."""
    if isinstance(target, Mapping):
        return bool(len(target["boxes"]) if "boxes" in target else target.keys() - {"image_id"})
    if isinstance(target, tuple):
        return all(map(has_content, target))
    return target is not None and not (isinstance(target, list) and not target)


def _numbers(value: Any) -> np.ndarray | None:
    try:
        array = as_array(value)
    except (TypeError, ValueError, RuntimeError):
        return None
    return array if array.dtype.kind in "biuf" else None


def _array_field(array: np.ndarray, shape: Sequence[int]) -> Field:
    return Field(
        "array", dtype="float32" if array.dtype.kind == "f" else "int64", shape=tuple(shape)
    )


def _field_of(value: Any, classes: tuple[str, ...], strict: bool = False) -> Field | None:
    """`strict` takes a tuple for one field only if it is all text."""
    if value is None or isinstance(value, str):
        return Field("label", classes)
    if isinstance(value, Mapping):
        return _objects_field(value, classes) if "boxes" in value else None
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return Field("texts")
    array = None if strict else _numbers(value)
    if array is None:
        return None
    whole = array.dtype.kind != "f"
    if isinstance(value, Image.Image) or array.ndim > 1:
        return Field("mask", classes) if whole and array.shape[:-2] in ((), (1,)) else None
    return (
        Field("label", classes) if whole and array.size == 1 else _array_field(array, array.shape)
    )


def _objects_field(example: Mapping[str, Any], classes: tuple[str, ...]) -> Field | None:
    keys = {}
    for key in example.keys() - {*_PER_IMAGE, "labels"}:
        array = _numbers(example[key])
        if array is None or array.shape[:1] != (len(example["boxes"]),) or not key.isidentifier():
            return None
        if key == "masks":
            keys[key] = Field("planes")
        elif key == "keypoints":
            keys[key] = Field("points", dtype="float32", shape=array.shape[1:])
        else:
            keys[key] = _array_field(array, array.shape[1:])
    return objects_field(classes, **dict(sorted(keys.items())))


def _objects(value: Mapping[str, Any], field: Field) -> dict[str, Any]:
    found = {key: as_array(value[key]) for key in ("boxes", *field.keys) if key in value}
    boxes = found.get("boxes", np.zeros(0)).reshape(-1, 4).astype(float)
    form = getattr(getattr(value.get("boxes"), "format", None), "value", "XYXY")
    if form not in ("XYXY", "XYWH", "CXCYWH"):
        raise SourceError(f"its boxes have the format {form}, but only upright boxes are stored")
    if form == "CXCYWH":
        boxes[:, :2] -= boxes[:, 2:] / 2
    return {
        "labels": np.ones(len(boxes)),
        **found,
        "boxes": boxes if form == "XYXY" else corners(boxes),
        "image_id": as_array(value.get("image_id", -1)).item(),
    }
