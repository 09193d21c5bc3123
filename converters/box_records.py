"""Objects from records that have a box, a class and further values, as tables list them."""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dali_pipes.aliases import Record
from dali_pipes.converters.annotations import floats, integers, objects_field
from dali_pipes.converters.discovery.classes import (
    names_by_label,
    numbered_classes,
    with_background,
)
from dali_pipes.converters.formats import text
from dali_pipes.converters.remarks import REMARKS
from dali_pipes.converters.source import SampleTargets
from dali_pipes.errors import SourceError, one_of, warn
from dali_pipes.fields import Field, Size
from dali_pipes.fields.boxes import BOX_FORMATS, to_corners

Records = Sequence[Record]
#: What boxes are called, with the format that is usual under each name.
BOX_KEYS = {"bbox": "xywh", "bboxes": "xywh", "box": "xyxy", "boxes": "xyxy"}
#: A record may name where it stands in the source under this key.
WHERE = ":where"
_CLASS_KEYS = ("category", "category_id", "categories", "label", "labels", "class", "classes")
#: The keys that every object has. A further key of such a name gets `_` added.
_TAKEN_KEYS = ("image_id", "original_size", "labels")


def records_in(value: object) -> Records | None:
    """One image's objects, from a list of dicts or a dict of lists. None for any other value."""
    if isinstance(value, Mapping) and (box_key := _key(value, BOX_KEYS)):
        columns = {name: column for name, column in value.items() if isinstance(column, list)}
        count = len(value[box_key] or ())
        return [
            {name: column[index] for name, column in columns.items() if index < len(column)}
            for index in range(count)
        ]
    if not isinstance(value, list):
        return None
    all_have_boxes = all(isinstance(item, Mapping) and _key(item, BOX_KEYS) for item in value)
    return value if all_have_boxes else None


def class_key(keys: Iterable[str]) -> str | None:
    return _key(list(keys), _CLASS_KEYS)


def classes_in(images: Iterable[Records]) -> set[Any]:
    return {_class(record) for records in images for record in records} - {None}


def format_of(samples: Sequence[tuple[Records, Size | None]], where: object) -> str:
    """The one format under which these boxes lie in their images, and have their `area`."""
    known = [(record, size) for records, size in samples if size for record in records]
    known = [(record, size) for record, size in known if _is_box(_box(record))]
    if not known:
        return "xywh"
    boxes = np.array([_box(record) for record, _ in known], float)
    sides = np.array([size[::-1] for _, size in known])
    stated_areas = [record.get("area") for record, _ in known]
    areas = np.array([area if _is_number(area) else np.nan for area in stated_areas])
    fitting, exact = [], []
    for form in BOX_FORMATS:
        low, high = np.hsplit(to_corners(boxes, form), 2)
        if _is_normalized(boxes):
            low, high = low * sides, high * sides
        if np.mean((low >= -2) & (high >= low) & (high <= sides + 2)) >= 0.98:
            fitting.append(form)
            if np.allclose((high - low).prod(1), areas, rtol=0.02, atol=1):
                exact.append(form)
    usual = BOX_KEYS[_key(known[0][0], BOX_KEYS) or "bbox"]
    choices = exact if exact else fitting
    form = usual if usual in choices or not choices else choices[0]
    if len(choices) > 1:
        warn(
            f"The boxes of {where} may be {' or '.join(choices)}, and are read as {form}; pass "
            "box_format= to choose."
        )
    return form


@dataclass(frozen=True)
class BoxReader:
    """`labels` is None where the classes are numbers. `keys` maps further keys to stored ones."""

    field: Field
    box_format: str
    normalized: bool
    labels: Mapping[str, int] | None
    keys: Mapping[str, str]

    @classmethod
    def like(
        cls,
        records: Iterable[Record],
        box_format: str,
        where: object,
        labels: Mapping[str, int] | None = None,
        more_classes: Iterable[Any] = (),
        names: Sequence[str] = (),
    ) -> "BoxReader":
        """From all records. `names` name the classes if those are numbers."""
        classes = set(more_classes)
        all_are_small, has_fractions = True, False
        types: dict[str, set[type]] = {}
        for record in records:
            classes.add(_class(record))
            box = _box(record)
            if all_are_small and _is_box(box):
                all_are_small = max(map(abs, box)) < 1.5
                has_fractions = has_fractions or any(value % 1 for value in box)
            for key in _further_keys(record):
                types.setdefault(key, set()).add(type(record[key]))

        labels, names = _labels_and_names(classes - {None}, labels, names, where)
        keys, fields = {}, {}
        for key in sorted(types):
            if types[key] <= {int, float, bool, type(None)}:
                keys[key] = _stored_name(key)
                fields[keys[key]] = integers() if types[key] <= {int, bool} else floats()
        box_format = one_of("box_format", box_format, BOX_FORMATS)
        is_normalized = all_are_small and has_fractions
        return cls(objects_field(names, **fields), box_format, is_normalized, labels, keys)

    def read(self, records: Records, others: Record, size: Size) -> SampleTargets:
        """One image's `others` targets, and its objects."""
        boxes, labels, left_out = [], [], set()
        for number, record in enumerate(records, 1):
            where = record.get(WHERE, f"its object {number}")
            boxes.append(text.numbers(_box(record) or (), 4, where))
            labels.append(self._label(_class(record), where))
            left_out |= _further_keys(record) - self.keys.keys()
        scale = np.tile(size[::-1], 2) if self.normalized else 1
        objects = {"boxes": to_corners(boxes, self.box_format) * scale, "labels": labels}
        for key, stored in self.keys.items():
            values = (record.get(key) for record in records)
            objects[stored] = [np.nan if value is None else value for value in values]
        remarks = [f"each box's {key!r}" for key in sorted(left_out)]
        return {**others, "objects": objects, REMARKS: remarks}

    def _label(self, name: object, where: str) -> int:
        if name is None and self.field.classes[1:] == ("object",):
            return 1
        label = name if self.labels is None else self.labels.get(str(name))
        if not isinstance(label, int):
            found = "no class" if name is None else f"the unknown class {name!r}"
            raise SourceError(f"{where} has {found}")
        return label


def _labels_and_names(
    classes: set[Any], labels: Mapping[str, int] | None, names: Sequence[str], where: object
) -> tuple[Mapping[str, int] | None, Sequence[str]]:
    """Whatever of the two is not given, from the classes that the records have."""
    are_numbers = all(isinstance(name, int) for name in classes)
    if labels is None and not classes:
        return None, ("__background__", "object")
    if labels is None and not are_numbers:
        labels = {name: label for label, name in enumerate(names)}
        if not labels:
            labels = with_background(sorted(map(str, classes)), where)
    if names:
        return labels, names
    by_label = names_by_label(labels) if labels else {number: str(number) for number in classes}
    return labels, numbered_classes(by_label, where)


def _stored_name(key: str) -> str:
    name = re.sub(r"\W", "_", key, flags=re.A) or "_"
    return f"{name}_" if name in _TAKEN_KEYS else name


def _further_keys(record: Record) -> set[str]:
    return set(record.keys() - {_key(record, BOX_KEYS), class_key(record), WHERE})


def _key(record: Container[str], names: Iterable[str]) -> str | None:
    """The first of these names that the record has."""
    return next((name for name in names if name in record), None)


def _box(record: Record) -> Any:
    return record.get(_key(record, BOX_KEYS) or "")


def _class(record: Record) -> Any:
    name = record.get(class_key(record) or "")
    return str(name) if isinstance(name, list | dict) else name


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)


def _is_box(value: object) -> bool:
    return isinstance(value, list) and len(value) == 4 and all(map(_is_number, value))


def _is_normalized(boxes: np.ndarray) -> bool:
    return bool((np.abs(boxes) < 1.5).all() and (boxes % 1).any())
