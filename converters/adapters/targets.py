"""Understanding targets that come as plain Python values."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from dali_pipes.converters.adapters.unwrap import is_a
from dali_pipes.converters.annotations import objects_field
from dali_pipes.converters.columns import RECORD, RESERVED, WHOLE, file_kind, free_names
from dali_pipes.errors import SourceError, warn
from dali_pipes.fields import KINDS, Field, Kind, Size, as_array, describe, kind_of

_PER_IMAGE = ("boxes", "image_id", "original_size")
_LABEL_KEYS = re.compile(r"label|class|categor|^(target|cls|y)$", re.IGNORECASE)
_POINT_KEYS = re.compile(r"^(?!.*3d).*(point|landmark|kpt|joint)", re.IGNORECASE)
_ID_KEYS = re.compile(r"(^|_)(ids?|idx|index|number)$", re.IGNORECASE)
#: Under a dict's key, whole numbers with a side below this are a mask only at the image's size.
_LEAST_MASK_SIDE = 8
#: A gray picture with more levels than this is more likely a photo than a mask.
_MOST_MASK_LEVELS = 200


@dataclass(frozen=True)
class PlainTargets:
    """The fields that one example target has, and how to read others like it."""

    #: Each field's kind, with its index or key in a target; None where it is the whole target.
    parts: list[tuple[Kind, Any]]
    #: For a dict: its other keys, with their declared kinds. All samples decide their types.
    records: dict[str, str | None] | None
    #: The fields that a loader gives by default.
    default: list[str]

    @property
    def fields(self) -> dict[str, Field]:
        return {kind.name: kind.field for kind, _ in self.parts}

    @classmethod
    def like(
        cls,
        example: Any,
        classes: tuple[str, ...],
        owner: str,
        declared: Mapping[str, str],
        size: Callable[[], Size | None],
    ) -> "PlainTargets":
        """`declared` holds the kinds that the user has named. `size` gives the example image's."""
        declared = {name: kind for name, kind in declared.items() if name != "image"}
        parts = _parts(_with_boxes(example))
        keys = [place for place, _ in parts if isinstance(place, str)]
        found: dict[str, tuple[Kind, Any]] = {}
        records: dict[str, str | None] = {}
        default = []
        for place, value in parts:
            only = next(iter(declared), "") if len(parts) == 1 else ""
            name = place if isinstance(place, str) else only
            field = None if name in declared else _field_of(value, classes, name, size)
            if isinstance(place, str) and _is_record(name, value, field, declared, keys):
                records[name] = declared.get(name, WHOLE if _numbers(value) is not None else None)
            else:
                name = name or (field and KINDS[field.kind].default_name) or "target"
                name = f"{name}{place}" if name in found else name
                field = _declared(declared[name], value, classes) if name in declared else field
                if field is None:
                    raise _not_understood(owner, value)
                (name,) = free_names([name], ()).values()
                found[name] = kind_of(name, field), place
            default.append(name)
        default = [name for name in default if name not in RESERVED]
        beside_objects = keys and parts[0][0] is None
        return cls(
            list(found.values()),
            records if keys else None,
            default[: 1 if beside_objects else None],
        )

    def read(self, target: Any) -> dict[str, Any]:
        target = _with_boxes(target)
        values = {
            kind.name: kind.parse(target if place is None else target[place])
            for kind, place in self.parts
        }
        if self.records is not None:
            places = {place for _, place in self.parts}
            keys = self.records if None in places else [key for key in target if key not in places]
            values[RECORD] = {str(key): self._plain(key, target.get(key)) for key in keys}
        return values

    def _plain(self, key: Any, value: Any) -> Any:
        """A copy, since a dataset may reuse its buffers. One whole number loses its axes."""
        value = as_array(value).tolist() if hasattr(value, "tolist") else copy.deepcopy(value)
        is_whole = (self.records or {}).get(key) == WHOLE
        return value[0] if is_whole and isinstance(value, list) and len(value) == 1 else value


def _declared(kind: str, example: Any, classes: tuple[str, ...]) -> Field:
    if kind != "array":
        return Field(kind, classes if kind in ("label", "mask") else ())
    if (array := _numbers(example)) is None:
        raise SourceError(f"The kind array needs numbers, but a target is {describe(example)}.")
    return _array_field(array, array.shape) if array.ndim else Field("array", dtype="float32")


def _not_understood(owner: str, value: Any) -> SourceError:
    is_built_in = owner in ("list", "tuple", "generator", "map", "zip", "chain")
    advice = f", or give such a function to @dali_pipes.register({owner})" * (not is_built_in)
    return SourceError(
        f"{owner}'s target holds {describe(value)}, which cannot be understood. Name its kind with "
        "fields=, as in {'mask': 'mask'} for a mask's path, or convert a generator that yields "
        f"(image, target){advice}. A target may be a label, an array, a mask, an image, "
        "captions, a dict with boxes and labels, or a tuple or dict of those."
    )


def _with_boxes(target: Any) -> Any:
    """A dict's first `BoundingBoxes` are its objects' boxes, whatever their key."""
    if isinstance(target, Mapping) and "boxes" not in target:
        first = next((key for key, own in target.items() if is_a(own, "BoundingBoxes")), None)
        if first is not None:
            return {"boxes" if key == first else key: own for key, own in target.items()}
    return target


def _parts(example: Any) -> list[tuple[Any, Any]]:
    """Each part of a target that is a field, with its index or key."""
    if isinstance(example, tuple) and not all(isinstance(item, str) for item in example):
        return list(enumerate(example))
    if not isinstance(example, Mapping) or not example:
        return [(None, example)]
    if "boxes" not in example:
        return list(example.items())
    own = {key: value for key, value in example.items() if _is_of_objects(key, example)}
    return [(None, own), *((key, value) for key, value in example.items() if key not in own)]


def _is_of_objects(key: str, example: Mapping[str, Any]) -> bool:
    array = _numbers(example[key])
    by_box = array is not None and array.shape[:1] == (len(example["boxes"]),)
    by_box = by_box and not (is_a(example[key], "Mask") and example[key].ndim == 2)
    return key in (*_PER_IMAGE, "labels") or (by_box and key.isidentifier())


def _is_record(
    key: str, value: Any, field: Field | None, declared: Mapping[str, str], keys: list[str]
) -> bool:
    """Whether a dict's key is a plain column: text, or a whole number that is not a class."""
    if key in declared:
        return declared[key] in ("array", "text")
    if field is None:
        return _numbers(value) is None
    if field.kind != "label" or _LABEL_KEYS.search(key) or value is None:
        return False
    if isinstance(value, str):
        return value not in field.classes
    return bool(_ID_KEYS.search(key)) or any(map(_LABEL_KEYS.search, keys))


def has_content(target: Any) -> bool:
    """Whether fields can be inferred from a target. From an empty one they cannot."""
    if isinstance(target := _with_boxes(target), Mapping):
        if "boxes" in target:
            return bool(len(target["boxes"]))
        return bool(target.keys() - {"image_id"}) and all(v is not None for v in target.values())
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


def _field_of(
    value: Any, classes: tuple[str, ...], name: str, size: Callable[[], Size | None]
) -> Field | None:
    """The field for a value, if any."""
    if value is None or isinstance(value, str):
        return Field("label", classes)
    if isinstance(value, Mapping):
        return _objects_field(value, classes, size) if "boxes" in value else None
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return Field("texts")
    if (array := _numbers(value)) is None:
        return None
    if is_a(value, "BoundingBoxes"):
        return Field("boxes")
    if is_a(value, "KeyPoints"):
        return Field("points")
    whole, is_picture = array.dtype.kind != "f", isinstance(value, Image.Image)
    if whole and array.ndim > 1 and array.shape[:-2] in ((), (1,)):
        is_small = min(array.shape[-2:]) < _LEAST_MASK_SIDE
        if is_picture or not (is_small and name) or array.shape[-2:] == size():
            if getattr(value, "mode", "") == "L" and len(np.unique(array)) > _MOST_MASK_LEVELS:
                warn(
                    "A target has so many gray levels that it looks like a picture, but it is "
                    "stored as a mask; for a picture, pass "
                    f"fields={{{name or 'target'!r}: 'image'}}."
                )
            return Field("mask", classes)
    elif array.ndim > 1 and (known := size()):
        kind = file_kind(name, value if is_picture else array, known)
        if _is_mask_of_planes(value, array, kind, known):
            return Field("bands", dtype="int64")
        if kind:
            return Field(kind)
        if is_picture:
            return None
    if array.ndim > 1:
        return _array_field(array, array.shape)
    return (
        Field("label", classes) if whole and array.size == 1 else _array_field(array, array.shape)
    )


def _is_mask_of_planes(value: Any, array: np.ndarray, kind: str | None, size: Size) -> bool:
    """Whether it has a plane for each class, rather than colours or measurements."""
    if array.ndim != 3 or size not in (array.shape[:2], array.shape[1:]):
        return False
    is_whole, is_binary = array.dtype.kind != "f", bool(np.isin(array, (0, 1)).all())
    if is_a(value, "Mask"):
        return is_whole or is_binary
    return kind == "dense" and is_binary and is_whole


def _objects_field(
    example: Mapping[str, Any], classes: tuple[str, ...], size: Callable[[], Size | None]
) -> Field | None:
    keys = {}
    for key in example.keys() - {*_PER_IMAGE, "labels"}:
        array = _numbers(example[key])
        if array is None or array.shape[:1] != (len(example["boxes"]),) or not key.isidentifier():
            return None
        value, shape = example[key], array.shape[1:]
        is_mask = len(shape) == 2 and array.dtype.kind != "f" and shape == size()
        is_points = len(shape) == 2 and shape[1] in (2, 3) and _POINT_KEYS.search(key)
        if key == "masks" or is_a(value, "Mask") or is_mask:
            keys[key] = Field("planes")
        elif key == "keypoints" or is_a(value, "KeyPoints") or is_points:
            keys[key] = Field("points", dtype="float32", shape=shape)
        elif is_a(value, "BoundingBoxes") or (shape == (4,) and "box" in key.lower()):
            keys[key] = Field("boxes", dtype="float32", shape=(4,))
        else:
            keys[key] = _array_field(array, array.shape[1:])
    return objects_field(classes, **dict(sorted(keys.items())))
