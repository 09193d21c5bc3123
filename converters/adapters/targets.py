"""Understanding targets that come as plain Python values."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from dali_pipes.aliases import Record
from dali_pipes.converters.adapters.unwrap import is_a
from dali_pipes.converters.annotations import objects_field
from dali_pipes.converters.columns import RECORD, RESERVED, WHOLE, file_kind, free_names
from dali_pipes.converters.source import SampleTargets
from dali_pipes.errors import SourceError, warn
from dali_pipes.fields import KINDS, Field, Kind, Size, as_array, describe, kind_of
from dali_pipes.fields.boxes import is_rotated
from dali_pipes.fields.objects import CORNERS, CORNERS_FIELD

_PER_IMAGE = ("boxes", "image_id", "original_size")
_LABEL_KEYS = re.compile(r"label|class|categor|^(target|cls|y)$", re.IGNORECASE)
_POINT_KEYS = re.compile(r"^(?!.*3d).*(point|landmark|kpt|joint)", re.IGNORECASE)
_ID_KEYS = re.compile(r"(^|_)(ids?|idx|index|number)$", re.IGNORECASE)
#: Under a dict's key, whole numbers with a side below this are a mask only at the image's size.
_LEAST_MASK_SIDE = 8
#: A gray picture with more levels than this is more likely a photo than a mask.
_MOST_MASK_LEVELS = 200


#: Where a field's value lies in a target: at an index, under a key, or with None in all of it.
_Key = int | str | None


@dataclass(frozen=True)
class PlainTargets:
    """The fields that one example target has, and how to read others like it."""

    items: list[tuple[Kind, _Key]]
    #: For a dict: its other keys, with their declared kinds. All samples decide their types.
    records: dict[str, str | None] | None
    #: The fields that a loader gives by default.
    default: list[str]

    @property
    def fields(self) -> dict[str, Field]:
        return {kind.name: kind.field for kind, _ in self.items}

    @classmethod
    def like(
        cls,
        example: object,
        classes: tuple[str, ...],
        owner: str,
        declared: Mapping[str, str],
        size: Callable[[], Size | None],
    ) -> "PlainTargets":
        """`declared` holds the kinds that the user has named. `size` gives the example image's."""
        declared = {name: kind for name, kind in declared.items() if name != "image"}
        items = _items(_with_boxes(example))
        keys = [key for key, _ in items if isinstance(key, str)]
        # A target that is one value takes the one name that the user has declared.
        only_name = next(iter(declared), "") if len(items) == 1 else ""

        found: dict[str, tuple[Kind, _Key]] = {}
        records: dict[str, str | None] = {}
        default = []
        for key, value in items:
            name = key if isinstance(key, str) else only_name
            field = None if name in declared else _field_of(value, classes, name, size)
            if isinstance(key, str) and _is_record(name, value, field, declared, keys):
                records[name] = declared.get(name, None if _numbers(value) is None else WHOLE)
                default.append(name)
                continue
            if not name:
                name = _default_name(field)
            if name in found:
                name = f"{name}{key}"
            if name in declared:
                field = _declared(declared[name], value, classes)
            if field is None:
                raise _not_understood(owner, value)
            (name,) = free_names([name], ()).values()
            found[name] = kind_of(name, field), key
            default.append(name)

        default = [name for name in default if name not in RESERVED]
        first_key, _ = items[0]
        if keys and first_key is None:  # a dict of objects, with further keys beside them
            default = default[:1]
        return cls(list(found.values()), records if keys else None, default)

    def read(self, target: Any) -> SampleTargets:
        target = _with_boxes(target)
        values = {
            kind.name: kind.parse(target if key is None else target[key])
            for kind, key in self.items
        }
        if self.records is not None:
            field_keys = {key for _, key in self.items}
            if None in field_keys:  # any further key may belong to the objects
                record_keys = list(self.records)
            else:
                record_keys = [key for key in target if key not in field_keys]
            values[RECORD] = {str(key): self._plain(key, target.get(key)) for key in record_keys}
        return values

    def _plain(self, key: str, value: object) -> object:
        """A copy, since a dataset may reuse its buffers. One whole number loses its axes."""
        value = as_array(value).tolist() if hasattr(value, "tolist") else copy.deepcopy(value)
        is_whole = (self.records or {}).get(key) == WHOLE
        return value[0] if is_whole and isinstance(value, list) and len(value) == 1 else value


def _default_name(field: Field | None) -> str:
    if field is None:
        return "target"
    return KINDS[field.kind].default_name or "target"


def _declared(kind: str, example: object, classes: tuple[str, ...]) -> Field:
    if kind != "array":
        return Field(kind, classes if kind in ("label", "mask") else ())
    if (array := _numbers(example)) is None:
        raise SourceError(f"The kind array needs numbers, but a target is {describe(example)}.")
    return _array_field(array, array.shape) if array.ndim else Field("array", dtype="float32")


def _not_understood(owner: str, value: object) -> SourceError:
    is_built_in = owner in ("list", "tuple", "generator", "map", "zip", "chain")
    advice = "" if is_built_in else f", or give such a function to @dali_pipes.register({owner})"
    return SourceError(
        f"{owner}'s target holds {describe(value)}, which cannot be understood. Name its kind with "
        "fields=, as in {'mask': 'mask'} for a mask's path, or convert a generator that yields "
        f"(image, target){advice}. A target may be a label, an array, a mask, an image, "
        "captions, a dict with boxes and labels, or a tuple or dict of those."
    )


def _with_boxes(target: object) -> object:
    """A dict's first `BoundingBoxes` are its objects' boxes, whatever their key."""
    if is_rotated(target):
        return {"boxes": target}
    if isinstance(target, Mapping) and "boxes" not in target:
        first = next((key for key, value in target.items() if is_a(value, "BoundingBoxes")), None)
        if first is not None:
            return {"boxes" if key == first else key: value for key, value in target.items()}
    return target


def _items(example: object) -> list[tuple[_Key, object]]:
    """Each value of a target that may be a field, with where it lies."""
    if isinstance(example, tuple) and not all(isinstance(item, str) for item in example):
        return list(enumerate(example))
    if not isinstance(example, Mapping) or not example:
        return [(None, example)]
    if "boxes" not in example:
        return list(example.items())
    objects = {key: value for key, value in example.items() if _is_of_objects(key, example)}
    return [
        (None, objects),
        *((key, value) for key, value in example.items() if key not in objects),
    ]


def _is_of_objects(key: str, example: Record) -> bool:
    array = _numbers(example[key])
    by_box = array is not None and array.shape[:1] == (len(example["boxes"]),)
    by_box = by_box and not (is_a(example[key], "Mask") and example[key].ndim == 2)
    return key in (*_PER_IMAGE, "labels") or (by_box and key.isidentifier())


def _is_record(
    key: str, value: object, field: Field | None, declared: Mapping[str, str], keys: list[str]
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


def has_content(target: object) -> bool:
    """Whether fields can be inferred from a target. From an empty one they cannot."""
    target = _with_boxes(target)
    if isinstance(target, Mapping):
        if "boxes" in target:
            return len(target["boxes"]) > 0
        has_keys = bool(target.keys() - {"image_id"})
        return has_keys and all(value is not None for value in target.values())
    if isinstance(target, tuple):
        return all(map(has_content, target))
    if isinstance(target, list):
        return len(target) > 0
    return target is not None


def _numbers(value: object) -> np.ndarray | None:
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
    value: object, classes: tuple[str, ...], name: str, size: Callable[[], Size | None]
) -> Field | None:
    """The field for a value, if any."""
    if value is None or isinstance(value, str):
        return Field("label", classes)
    if isinstance(value, Mapping):
        return _objects_field(value, classes, size) if "boxes" in value else None
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return Field("texts")
    array = _numbers(value)
    return None if array is None else _field_of_numbers(value, array, classes, name, size)


def _field_of_numbers(
    value: object,
    array: np.ndarray,
    classes: tuple[str, ...],
    name: str,
    size: Callable[[], Size | None],
) -> Field | None:
    """`array` holds the numbers of `value`, whose own type may tell more."""
    if is_a(value, "BoundingBoxes"):
        return Field("boxes")
    if is_a(value, "KeyPoints"):
        return Field("points")
    is_whole = array.dtype.kind != "f"
    if array.ndim <= 1:
        is_label = is_whole and array.size == 1
        return Field("label", classes) if is_label else _array_field(array, array.shape)
    if is_whole and array.shape[:-2] in ((), (1,)):
        is_mask = _is_mask(value, array, name, size)
        return Field("mask", classes) if is_mask else _array_field(array, array.shape)
    if image_size := size():
        return _raster_field(value, array, name, image_size)
    return _array_field(array, array.shape)


def _is_mask(value: object, array: np.ndarray, name: str, size: Callable[[], Size | None]) -> bool:
    """For one plane of whole numbers, which may also be a small table."""
    may_be_table = name and min(array.shape[-2:]) < _LEAST_MASK_SIDE
    if may_be_table and not isinstance(value, Image.Image) and array.shape[-2:] != size():
        return False
    if getattr(value, "mode", "") == "L" and len(np.unique(array)) > _MOST_MASK_LEVELS:
        warn(
            "A target has so many gray levels that it looks like a picture, but it is stored as a "
            f"mask; for a picture, pass fields={{{name or 'target'!r}: 'image'}}."
        )
    return True


def _raster_field(value: object, array: np.ndarray, name: str, size: Size) -> Field | None:
    """For floats or several planes, which may cover an image of this size."""
    kind = file_kind(name, value if isinstance(value, Image.Image) else array, size)
    if _is_mask_of_planes(value, array, kind, size):
        return Field("bands", dtype="int64")
    if kind:
        return Field(kind)
    return None if isinstance(value, Image.Image) else _array_field(array, array.shape)


def _is_mask_of_planes(value: object, array: np.ndarray, kind: str | None, size: Size) -> bool:
    """Whether it has a plane for each class, rather than colours or measurements."""
    if array.ndim != 3 or size not in (array.shape[:2], array.shape[1:]):
        return False
    is_whole, is_binary = array.dtype.kind != "f", bool(np.isin(array, (0, 1)).all())
    if is_a(value, "Mask"):
        return is_whole or is_binary
    return kind == "dense" and is_binary and is_whole


def _objects_field(
    example: Record, classes: tuple[str, ...], size: Callable[[], Size | None]
) -> Field | None:
    keys = {CORNERS: CORNERS_FIELD} if is_rotated(example["boxes"]) else {}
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
