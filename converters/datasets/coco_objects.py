"""One image's annotations in COCO's JSON format, as objects."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from dali_pipes.converters.annotations import floats, integers, objects_field, stated_size
from dali_pipes.converters.discovery.relabelling import Relabelling
from dali_pipes.converters.formats import shapes, text
from dali_pipes.converters.remarks import REMARKS, unread
from dali_pipes.converters.source import Stated
from dali_pipes.errors import SourceError
from dali_pipes.fields import Field, Size
from dali_pipes.fields.boxes import to_corners

Entries = Sequence[Mapping[str, Any]]
_EXTRAS = {"id": integers(), "area": floats(), "iscrowd": integers(), "num_keypoints": integers()}
_READ = {*_EXTRAS, "image_id", "category_id", "bbox", "bbox_mode", "segmentation", "keypoints"}
#: Detectron2's `BoxMode`, in the order of its numbers.
_BOX_MODES = ("XYXY_ABS", "XYWH_ABS", "XYXY_REL", "XYWH_REL")


def category_names(categories: Entries, where: object) -> dict[int, str]:
    """By their ids."""
    names = {}
    for number, category in enumerate(categories):
        (own,) = text.integers([category.get("id")], 1, f"{where}, id of category {number},")
        names[own] = str(own if category.get("name") is None else category["name"])
    return {own: name for own, name in names.items() if own >= 0}


def field_for(classes: Sequence[str], entries: Collection[Any], masks: bool) -> Field:
    """The objects field for a file's annotations."""
    keys = {key: spec for key, spec in _EXTRAS.items() if key != "num_keypoints"}
    if masks and any(entry.get("segmentation") for entry in entries):
        shapes.rasterizer()
        keys["masks"] = Field("planes")
    lengths = (len(_flat(entry["keypoints"])) for entry in entries if entry.get("keypoints"))
    if most := max(lengths, default=0) // 3:
        keys["keypoints"] = Field("points", dtype="float32", shape=(most, 3))
        keys["num_keypoints"] = _EXTRAS["num_keypoints"]
    return objects_field(classes, bool(entries), **keys)


def stated_objects(
    field: Field, labels: Relabelling, file: str, image: Mapping[str, Any], entries: Entries
) -> Stated:
    size = stated_size(image.get("height"), image.get("width"))
    read = partial(_objects, field, labels, file, image["id"], entries)
    return Stated(size, f"{file}, image {image['id']},", read)


def plain_id(value: Any) -> Any:
    """An id in one form. Tools write 7, 7.0 or "7", and may mix those in one file."""
    found = re.fullmatch(r"(\d{1,18})(\.0*)?", str(value).strip())
    return int(found[1]) if found else value


def _objects(
    field: Field, labels: Relabelling, file: str, image_id: Any, entries: Entries, size: Size
) -> dict[str, Any]:
    rows: dict[str, list[Any]] = defaultdict(list)
    remarks, left_out, kept = [], set(), []
    for entry in entries:
        where = f"{file}, annotation {entry.get('id')},"
        (category,) = text.integers([entry.get("category_id")], 1, f"{where} category_id,")
        if (label := labels.label(category)) is None:
            remarks.append(labels.left_out(category))
            continue
        kept.append(entry)
        rows["labels"].append(label)
        box, area = _box(entry, size, where)
        more = dict(own) if isinstance(own := entry.get("attributes"), Mapping) else {}
        if degrees := text.numbers([more.pop("rotation", 0)], 1, f"{where} rotation,")[0]:  # CVAT's
            box = shapes.around_rotated(box, math.radians(degrees))
            remarks.append("rotated box")
        rows["boxes"].append(box)
        left_out.update(unread({**entry, "attributes": None, **more}, _READ, "annotation"))
        defaults = {"id": -1, "area": area, "iscrowd": 0, "num_keypoints": 0}
        for key in defaults.keys() & field.keys.keys():
            value = defaults[key] if entry.get(key) is None else entry[key]
            value = -1 if key == "id" and not isinstance(plain_id(value), int) else value
            read = text.numbers if key == "area" else text.integers
            rows[key] += read([value], 1, f"{where} {key},")
        if "keypoints" in field.keys:
            given = _flat(entry.get("keypoints") or [])
            points = text.numbers(given, len(given) // 3 * 3, f"{where} keypoints,")
            absent = field.keys["keypoints"].shape[0] * 3 - len(points)
            rows["keypoints"].append(points + [0] * absent)
    masks = (_mask(entry, size, file) for entry in kept)
    objects = {**rows, "masks": masks, "image_id": image_id if isinstance(image_id, int) else -1}
    return {"objects": objects, "image_id": image_id, REMARKS: remarks + sorted(left_out)}


def _box(entry: Mapping[str, Any], size: Size, where: str) -> tuple[list[float], float]:
    """The XYXY box in pixels, and its area."""
    box = text.numbers(_listed(entry.get("bbox")), 4, f"{where} bbox,")
    given = entry.get("bbox_mode")
    mode = "XYWH_ABS" if given is None else str(plain_id(given)).upper().removeprefix("BOXMODE.")
    mode = dict(zip("0123", _BOX_MODES, strict=True)).get(mode, mode)
    if mode not in _BOX_MODES:
        raise SourceError(f"{where} has the bbox_mode {given!r}, not 0 for XYXY or 1 for XYWH")
    if mode.endswith("REL"):
        box = np.multiply(box, size[::-1] * 2).tolist()
    corners = to_corners(box, mode[:4].lower())[0].tolist()
    width, height = box[2:] if mode.startswith("XYWH") else (box[2] - box[0], box[3] - box[1])
    return corners, width * height


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _flat(values: Any) -> list[Any]:
    """Numbers that may be grouped by point."""
    values = _listed(values)
    if not (values and isinstance(values[0], list | tuple)):
        return values
    return [value for point in values for value in _listed(point)]


def _mask(entry: Mapping[str, Any], size: Size, file: str) -> np.ndarray:
    """Decode a segmentation. It is checked first, as bad input can crash pycocotools."""
    tools, shape = shapes.rasterizer(), entry.get("segmentation") or []
    where = f"{file}, annotation {entry.get('id')}, segmentation,"
    if isinstance(shape, Mapping):
        counts = shape.get("counts")
        if tuple(_listed(shape.get("size"))) != size:
            raise SourceError(f"{where} has the size {shape.get('size')}, but the image is {size}")
        if isinstance(counts, str | bytes):
            try:
                return np.asarray(tools.decode(dict(shape)))
            except ValueError as error:
                raise SourceError(f"{where} is not valid RLE: {error}") from None
        runs = np.array(text.integers(_listed(counts), len(_listed(counts)), where))
        if runs.sum() != size[0] * size[1] or runs.min() < 0:
            raise SourceError(f"{where} covers {runs.sum():,} pixels, not {size[0] * size[1]:,}")
        return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(size[::-1]).T
    parts = _listed(shape)
    is_one_polygon = not all(isinstance(part, list) for part in parts) or (
        len(parts) > 2 and all(len(part) == len(_flat(part)) == 2 for part in parts)
    )
    flat = map(_flat, [parts] if is_one_polygon else parts)
    polygons = [text.numbers(part, len(part) // 2 * 2, where) for part in flat if len(part) >= 6]
    return shapes.filled(polygons, size, where)
