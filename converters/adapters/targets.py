"""Understanding targets that come as plain Python values."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from dali_pipes.converters.annotations import objects_field
from dali_pipes.errors import SourceError
from dali_pipes.fields import KINDS, Field, Kind, as_array, describe, kind_of

_PER_IMAGE = ("boxes", "image_id", "original_size")


@dataclass(frozen=True)
class PlainTargets:
    """The fields that one example target has, and how to read others like it."""

    #: Each field's kind, with its index or key in a target; None where it is the whole target.
    parts: list[tuple[Kind, Any]]

    @property
    def fields(self) -> dict[str, Field]:
        return {kind.name: kind.field for kind, _ in self.parts}

    @classmethod
    def like(cls, example: Any, classes: tuple[str, ...], owner: str) -> "PlainTargets":
        parts: list[tuple[Any, Any]] = [(None, example)]
        if isinstance(example, tuple) and not _field_of(example, classes, strict=True):
            parts = list(enumerate(example))
        elif isinstance(example, Mapping) and "boxes" not in example:
            parts = list(example.items())
        found: dict[str, tuple[Kind, Any]] = {}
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
            name = place if isinstance(place, str) else KINDS[field.kind].default_name
            name = f"{name}{place}" if name in found else name
            found[name] = kind_of(name, field), place
        return cls(list(found.values()))

    def read(self, target: Any) -> dict[str, Any]:
        return {
            kind.name: kind.parse(target if place is None else target[place])
            for kind, place in self.parts
        }


def has_content(target: Any) -> bool:
    """Whether fields can be inferred from a target. From an empty one they cannot."""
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
    """The field for a value, if any. With `strict`, a tuple is one field only if all text."""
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
