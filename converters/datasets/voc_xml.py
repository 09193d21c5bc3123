"""The XML files of Pascal VOC, which many labelling tools write too."""

import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from dali_pipes.aliases import JsonObject, Record
from dali_pipes.converters.annotations import integers, objects_field, stated_size
from dali_pipes.converters.discovery import layouts
from dali_pipes.converters.discovery.classes import class_names, names_by_label, normalized
from dali_pipes.converters.formats import shapes, text
from dali_pipes.converters.remarks import REMARKS, unread
from dali_pipes.converters.source import SampleTargets, Stated
from dali_pipes.errors import SourceError, listing
from dali_pipes.fields import Field, Size
from dali_pipes.fields.boxes import to_corners

_FLAGS = ("difficult", "truncated", "occluded")
#: The elements that are read, and those of VOC's own that the manual lists as left out.
_OF_THE_FILE = {"size", "object", "folder", "filename", "path", "source", "owner", "segmented"}
_OF_AN_OBJECT = {*_FLAGS, "name", "bndbox", "robndbox", "type", "pose", "part", "actions", "point"}
_REPEATED = {"object", "attribute", "part", "polygon", "pt"}


def field_for(labels: Mapping[str, int], annotated: bool = True, masks: bool = False) -> Field:
    keys = dict.fromkeys(_FLAGS, integers())
    if masks:
        keys["masks"] = Field("planes")
    return objects_field(class_names(names_by_label(labels)), annotated, **keys)


def has_polygons(path: Path) -> bool:
    with suppress(SourceError):
        return b"<polygon" in text.read(path).replace(b"\0", b"")  # in UTF-16 too
    return False


def classes_in(files: Iterable[Path]) -> set[str]:
    found = set()
    for path in files:
        with suppress(SourceError):  # its sample is skipped in its turn
            names = text.parse_xml(path).findall("object/name")
            found |= {normalized((name.text or "").strip()) for name in names}
    return found - {""}


def from_file(path: Path, labels: Mapping[str, int], masks: bool) -> Stated:
    """A worker reads the file."""
    return Stated(partial(_size_in, path), str(path), partial(_objects_in, path, labels, masks))


def stated_objects(document: Record, labels: Mapping[str, int], path: Path) -> Stated:
    """`document` is the XML as nested dicts of text, with a list of each `object`."""
    return Stated(_size(document), str(path), _objects(document, labels, path, None))


def _as_dict(element: Element) -> JsonObject | str:
    children: JsonObject = {}
    for child in element:
        if child.tag in _REPEATED:
            children.setdefault(child.tag, []).append(_as_dict(child))
            continue
        if child.tag in children:
            children[f"{child.tag} that stands twice"] = children[child.tag]
        children[child.tag] = _as_dict(child)
    return children or (element.text or "").strip()


def _mapping(value: object) -> Record:
    return value if isinstance(value, Mapping) else {}


def _size_in(path: Path) -> Size | None:
    with suppress(SourceError):
        return _size(_mapping(_as_dict(text.parse_xml(path))))
    return None


def _size(document: Record) -> Size | None:
    return stated_size(*map(_mapping(document.get("size")).get, ("height", "width")))


def _objects_in(path: Path, labels: Mapping[str, int], masks: bool, size: Size) -> SampleTargets:
    top = text.parse_xml(path)
    if top.find("image") is not None:
        raise SourceError(f"{path} is in CVAT's own format; export Pascal VOC, COCO or YOLO")
    return _objects(_mapping(_as_dict(top)), labels, path, size if masks else None)


def _objects(
    document: Record, labels: Mapping[str, int], path: Path, mask_size: Size | None
) -> SampleTargets:
    """Without a `mask_size`, polygons are left out."""
    rows: dict[str, list[Any]] = {key: [] for key in ("boxes", "labels", *_FLAGS)}
    remarks, outlines = unread(document, _OF_THE_FILE, "file"), []
    read = _OF_AN_OBJECT | {"polygon"} if mask_size else _OF_AN_OBJECT
    for number, entry in enumerate(map(_mapping, document.get("object", ())), 1):
        where = f"{path}, object {number},"
        name = normalized(str(entry.get("name", "")).strip())
        label = labels.get(name, labels.get(name.lower()))
        if label is None:
            raise SourceError(
                f"{where} has the class {name!r}, which is not among {listing(labels, 4)}; "
                "pass class_map= for other classes"
            )
        attributes = _attributes(entry)
        degrees = text.numbers([attributes.pop("rotation", 0)], 1, f"{where} rotation,")[0]
        remarks += unread({**entry, "attributes": None, **attributes}, read, "object")
        polygons = _polygons(entry, where) if mask_size else []
        box, angle = _box(entry, polygons, where)
        angle = angle or math.radians(degrees)
        rows["boxes"].append(shapes.around_rotated(box, angle) if angle else box)
        outlines.append((polygons or [shapes.outline(rows["boxes"][-1])], where))
        if angle:
            remarks.append("rotated box")
        rows["labels"].append(label)
        for flag in _FLAGS:
            word = str(entry.get(flag) or "0").strip().lower()
            value = {"true": "1", "false": "0", "unspecified": "0"}.get(word, word)
            rows[flag] += text.integers([value], 1, f"{where} {flag},")
    objects: SampleTargets = {**rows, "image_id": layouts.id_in(path.stem)}
    if mask_size:
        objects["masks"] = (shapes.filled(outline, mask_size, where) for outline, where in outlines)
    return {"objects": objects, REMARKS: remarks}


def _listed(value: object) -> list[object]:
    """torchvision gives an element that stands once as itself."""
    if isinstance(value, list):
        return value
    return [value] if value else []


def _attributes(entry: Record) -> SampleTargets:
    """CVAT's, without those that are false."""
    listed = map(_mapping, _listed(_mapping(entry.get("attributes")).get("attribute")))
    return {
        str(attribute.get("name")): attribute.get("value")
        for attribute in listed
        if attribute.get("value") != "False"
    }


def _polygons(entry: Record, where: str) -> list[list[float]]:
    """Each as x, y, x, y, ... Roboflow writes `x1`, `y1` and so on, and LabelMe a `pt` for each."""
    polygons = []
    for polygon in map(_mapping, _listed(entry.get("polygon"))):
        if "pt" in polygon:
            given = [_mapping(point).get(axis) for point in polygon["pt"] for axis in "xy"]
        else:
            numbers = sorted({int(tag[1:]) for tag in polygon if re.fullmatch(r"[xy]\d+", tag)})
            given = [polygon.get(f"{axis}{number}") for number in numbers for axis in "xy"]
        polygons.append(text.numbers(given, len(given), f"{where} polygon,"))
    return polygons


def _box(entry: Record, polygons: list[list[float]], where: str) -> tuple[list[float], float]:
    """An XYXY box, and the radians by which roLabelImg turns it."""
    if "robndbox" in entry and "bndbox" not in entry:
        given = list(map(_mapping(entry["robndbox"]).get, ("cx", "cy", "w", "h", "angle")))
        *box, angle = text.numbers(given, 5, f"{where} robndbox,")
        return to_corners(box, "cxcywh")[0].tolist(), angle
    corners = _mapping(entry.get("bndbox"))
    if not corners and any(polygons):
        return shapes.around([value for polygon in polygons for value in polygon]), 0
    given = list(map(corners.get, ("xmin", "ymin", "xmax", "ymax"))) if corners else []
    return text.numbers(given, 4, f"{where} bndbox,"), 0
