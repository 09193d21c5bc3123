"""Objects from records that have a box, a class and further values, as tables list them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dali_pipes.converters.annotations import floats, integers, objects_field
from dali_pipes.converters.discovery.classes import (
    names_by_label,
    numbered_classes,
    with_background,
)
from dali_pipes.converters.formats import text
from dali_pipes.converters.remarks import REMARKS
from dali_pipes.errors import SourceError, one_of, warn
from dali_pipes.fields import Field, Size
from dali_pipes.fields.boxes import BOX_FORMATS, to_corners

Records = Sequence[Mapping[str, Any]]
#: What boxes are called, with the format that is usual under each name.
BOX_KEYS = {"bbox": "xywh", "bboxes": "xywh", "box": "xyxy", "boxes": "xyxy"}
#: A record may name its place in the source under this key.
WHERE = ":where"
_CLASS_KEYS = ("category", "category_id", "categories", "label", "labels", "class", "classes")


def records_in(value: Any) -> Records | None:
    """One image's objects, from a list of dicts or a dict of lists. None for any other value."""
    if isinstance(value, Mapping) and (key := _key(value, BOX_KEYS)):
        columns = {name: own for name, own in value.items() if isinstance(own, list)}
        count = len(value[key] or ())
        return [{n: own[at] for n, own in columns.items() if at < len(own)} for at in range(count)]
    is_list = isinstance(value, list) and all(isinstance(item, Mapping) for item in value)
    return value if is_list and all(_key(item, BOX_KEYS) for item in value) else None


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
    areas = np.array([r["area"] if _is_number(r.get("area")) else np.nan for r, _ in known])
    fitting, exact = [], []
    for form in BOX_FORMATS:
        low, high = np.hsplit(to_corners(boxes, form), 2)
        if _is_normalized(boxes):
            low, high = low * sides, high * sides
        if np.mean((low >= -2) & (high >= low) & (high <= sides + 2)) >= 0.98:
            fitting.append(form)
            exact += [form] * bool(np.allclose((high - low).prod(1), areas, 0.02, 1))
    usual = BOX_KEYS[_key(known[0][0], BOX_KEYS) or "bbox"]
    choices = exact or fitting or [usual]
    form = usual if usual in choices else choices[0]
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
        records: Iterable[Mapping[str, Any]],
        box_format: str,
        where: object,
        labels: Mapping[str, int] | None = None,
        more_classes: Iterable[Any] = (),
        names: Sequence[str] = (),
    ) -> "BoxReader":
        """From all records. `names` name the classes if those are numbers."""
        classes, normalized, fractions = set(more_classes), True, False
        types: dict[str, set[type]] = {}
        for record in records:
            classes.add(_class(record))
            if normalized and _is_box(box := _box(record)):
                normalized = max(map(abs, box)) < 1.5
                fractions = fractions or any(value % 1 for value in box)
            for key in record.keys() - {_key(record, BOX_KEYS), class_key(record), WHERE}:
                types.setdefault(key, set()).add(type(record[key]))
        classes -= {None}
        if labels is None and not all(isinstance(name, int) for name in classes):
            labels = {name: at for at, name in enumerate(names)} or with_background(
                sorted(map(str, classes)), where
            )
        if labels is None and not classes:
            names = ("__background__", "object")
        by_label = names_by_label(labels or {})
        names = names or numbered_classes(by_label or {n: str(n) for n in classes}, where)
        numeric = {k: own for k, own in types.items() if own - {type(None)} <= {int, float, bool}}
        keys = {key: re.sub(r"\W", "_", key, flags=re.A) or "_" for key in sorted(numeric)}
        keys = {
            k: own + "_" * (own in ("image_id", "original_size", "labels"))
            for k, own in keys.items()
        }
        fields = {keys[k]: integers() if numeric[k] <= {int, bool} else floats() for k in keys}
        form = one_of("box_format", box_format, BOX_FORMATS)
        return cls(objects_field(names, **fields), form, normalized and fractions, labels, keys)

    def read(self, records: Records, others: Mapping[str, Any], size: Size) -> dict[str, Any]:
        """One image's `others` targets, and its objects."""
        boxes, labels, left_out = [], [], set()
        for number, record in enumerate(records, 1):
            where = record.get(WHERE, f"its object {number}")
            boxes.append(text.numbers(_box(record) or (), 4, where))
            labels.append(self._label(_class(record), where))
            left_out |= record.keys() - {
                *self.keys,
                _key(record, BOX_KEYS),
                class_key(record),
                WHERE,
            }
        scale = np.tile(size[::-1], 2) if self.normalized else 1
        objects = {"boxes": to_corners(boxes, self.box_format) * scale, "labels": labels}
        for key, stored in self.keys.items():
            objects[stored] = [np.nan if r.get(key) is None else r[key] for r in records]
        remarks = [f"each box's {key!r}" for key in sorted(left_out)]
        return {**others, "objects": objects, REMARKS: remarks}

    def _label(self, name: Any, where: str) -> int:
        if name is None and self.field.classes[1:] == ("object",):
            return 1
        label = name if self.labels is None else self.labels.get(str(name))
        if not isinstance(label, int):
            raise SourceError(
                f"{where} has {'no class' if name is None else f'the unknown class {name!r}'}"
            )
        return label


def _key(record: Any, names: Iterable[str]) -> str | None:
    return next((name for name in names if name in record), None)


def _box(record: Mapping[str, Any]) -> Any:
    return record.get(_key(record, BOX_KEYS) or "")


def _class(record: Mapping[str, Any]) -> Any:
    name = record.get(class_key(record) or "")
    return str(name) if isinstance(name, list | dict) else name


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _is_box(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 4 and all(map(_is_number, value))


def _is_normalized(boxes: np.ndarray) -> bool:
    return bool((np.abs(boxes) < 1.5).all() and (boxes % 1).any())
