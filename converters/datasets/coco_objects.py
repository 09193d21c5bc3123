"""One image's annotations in COCO's JSON format, as objects."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from dali_pipes.aliases import Record
from dali_pipes.converters.annotations import (
    flip_order,
    floats,
    integers,
    objects_field,
    stated_size,
)
from dali_pipes.converters.discovery.relabelling import Relabelling
from dali_pipes.converters.formats import shapes, text
from dali_pipes.converters.remarks import REMARKS, unread
from dali_pipes.converters.source import SampleTargets, Stated
from dali_pipes.errors import SourceError
from dali_pipes.fields import Field, Size
from dali_pipes.fields.boxes import to_corners

Entries = Sequence[Record]
_EXTRAS = {"id": integers(), "area": floats(), "iscrowd": integers(), "num_keypoints": integers()}
_READ = {*_EXTRAS, "image_id", "category_id", "bbox", "bbox_mode", "segmentation", "keypoints"}
#: Detectron2's `BoxMode`, in the order of its numbers.
_BOX_MODES = ("XYXY_ABS", "XYWH_ABS", "XYXY_REL", "XYWH_REL")


def category_names(categories: Entries, where: object) -> dict[int, str]:
    """By their ids."""
    names = {}
    for number, category in enumerate(categories):
        (category_id,) = text.integers(
            [category.get("id")], 1, f"{where}, id of category {number},"
        )
        names[category_id] = str(category_id if category.get("name") is None else category["name"])
    return {category_id: name for category_id, name in names.items() if category_id >= 0}


def field_for(
    classes: Sequence[str], entries: Collection[Record], masks: bool, categories: Entries = ()
) -> Field:
    """The objects field for a file's annotations."""
    keys = {key: spec for key, spec in _EXTRAS.items() if key != "num_keypoints"}
    if masks and any(entry.get("segmentation") for entry in entries):
        shapes.rasterizer()
        keys["masks"] = Field("planes")
    lengths = (len(_flat(entry["keypoints"])) for entry in entries if entry.get("keypoints"))
    if most := max(lengths, default=0) // 3:
        named = (_listed(one["keypoints"]) for one in categories if one.get("keypoints"))
        orders = set(map(flip_order, named))
        order = orders.pop() if len(orders) == 1 else ()  # all categories must agree
        keys["keypoints"] = Field("points", dtype="float32", shape=(most, 3), flip_order=order)
        keys["num_keypoints"] = _EXTRAS["num_keypoints"]
    return objects_field(classes, bool(entries), **keys)


def stated_objects(
    field: Field, labels: Relabelling, file: str, image: Record, entries: Entries
) -> Stated:
    size = stated_size(image.get("height"), image.get("width"))
    read = partial(_objects, field, labels, file, image["id"], entries)
    return Stated(size, f"{file}, image {image['id']},", read)


def plain_id(value: object) -> object:
    """An id in one form. Tools write 7, 7.0 or "7", and may mix those in one file."""
    found = re.fullmatch(r"(\d{1,18})(\.0*)?", str(value).strip())
    return int(found[1]) if found else value


def _objects(
    field: Field, labels: Relabelling, file: str, image_id: object, entries: Entries, size: Size
) -> SampleTargets:
    rows: dict[str, list[object]] = defaultdict(list)
    remarks, left_out, kept = [], set(), []
    for entry in entries:
        where = f"{file}, annotation {entry.get('id')},"
        (category,) = text.integers([entry.get("category_id")], 1, f"{where} category_id,")
        label = labels.label(category)
        if label is None:
            remarks.append(labels.left_out(category))
            continue
        kept.append(entry)
        rows["labels"].append(label)
        box, area = _box(entry, size, where)
        attributes = {}  # CVAT's
        if isinstance(entry.get("attributes"), Mapping):
            attributes = dict(entry["attributes"])
        (degrees,) = text.numbers([attributes.pop("rotation", 0)], 1, f"{where} rotation,")
        if degrees:
            box = shapes.around_rotated(box, math.radians(degrees))
            remarks.append("rotated box")
        rows["boxes"].append(box)
        left_out.update(unread({**entry, "attributes": None, **attributes}, _READ, "annotation"))
        for key, value in _further_values(field, entry, area, where).items():
            rows[key].append(value)
    masks = (_mask(entry, size, file) for entry in kept)
    objects = {**rows, "masks": masks, "image_id": image_id if isinstance(image_id, int) else -1}
    return {"objects": objects, "image_id": image_id, REMARKS: remarks + sorted(left_out)}


def _further_values(field: Field, entry: Record, area: float, where: str) -> dict[str, object]:
    """An object's numbers and keypoints, as far as the field has them."""
    values: dict[str, object] = {}
    defaults = {"id": -1, "area": area, "iscrowd": 0, "num_keypoints": 0}
    for key in defaults.keys() & field.keys.keys():
        given = defaults[key] if entry.get(key) is None else entry[key]
        if key == "id" and not isinstance(plain_id(given), int):
            given = -1
        read = text.numbers if key == "area" else text.integers
        (values[key],) = read([given], 1, f"{where} {key},")
    if "keypoints" in field.keys:
        numbers = _flat(entry.get("keypoints") or [])
        points = text.numbers(numbers, len(numbers) // 3 * 3, f"{where} keypoints,")
        absent = field.keys["keypoints"].shape[0] * 3 - len(points)
        values["keypoints"] = points + [0] * absent
    return values


def _box(entry: Record, size: Size, where: str) -> tuple[list[float], float]:
    """The XYXY box in pixels, and its area."""
    box = text.numbers(_listed(entry.get("bbox")), 4, f"{where} bbox,")
    given = entry.get("bbox_mode")
    mode = "XYWH_ABS" if given is None else str(plain_id(given)).upper().removeprefix("BOXMODE.")
    mode = dict(zip("0123", _BOX_MODES, strict=True)).get(mode, mode)
    if mode not in _BOX_MODES:
        raise SourceError(f"{where} has the bbox_mode {given!r}, not 0 for XYXY or 1 for XYWH")
    if mode.endswith("REL"):
        height, width = size
        box = np.multiply(box, [width, height, width, height]).tolist()
    corners = to_corners(box, mode[:4].lower())[0].tolist()
    if mode.startswith("XYWH"):
        return corners, box[2] * box[3]
    return corners, (box[2] - box[0]) * (box[3] - box[1])


def _listed(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _flat(given: object) -> list[Any]:
    """Numbers that may be grouped by point."""
    values = _listed(given)
    if not (values and isinstance(values[0], list | tuple)):
        return values
    return [value for point in values for value in _listed(point)]


def _mask(entry: Record, size: Size, file: str) -> np.ndarray:
    """Decode a segmentation. It is checked first, as bad input can crash pycocotools."""
    where = f"{file}, annotation {entry.get('id')}, segmentation,"
    segmentation = entry.get("segmentation") or []
    if isinstance(segmentation, Mapping):
        return _decoded_rle(segmentation, size, where)

    items = _listed(segmentation)
    are_lists = all(isinstance(item, list) for item in items)
    are_points = are_lists and all(len(item) == len(_flat(item)) == 2 for item in items)
    is_one_polygon = not are_lists or (are_points and len(items) > 2)
    outlines = [_flat(items)] if is_one_polygon else [_flat(item) for item in items]
    polygons = [
        text.numbers(outline, len(outline) // 2 * 2, where)
        for outline in outlines
        if len(outline) >= 6
    ]
    return shapes.filled(polygons, size, where)


def _decoded_rle(rle: Record, size: Size, where: str) -> np.ndarray:
    """From run lengths, which are a list or are compressed into a string."""
    counts = rle.get("counts")
    if tuple(_listed(rle.get("size"))) != size:
        raise SourceError(f"{where} has the size {rle.get('size')}, but the image is {size}")
    if isinstance(counts, str | bytes):
        try:
            return np.asarray(shapes.rasterizer().decode(dict(rle)))
        except ValueError as error:
            raise SourceError(f"{where} is not valid RLE: {error}") from None
    runs = np.array(text.integers(_listed(counts), len(_listed(counts)), where))
    if runs.sum() != size[0] * size[1] or runs.min() < 0:
        raise SourceError(f"{where} covers {runs.sum():,} pixels, not {size[0] * size[1]:,}")
    is_inside = np.arange(len(runs)) % 2 == 1
    return np.repeat(is_inside, runs).reshape(size[::-1]).T  # the runs go down the columns
