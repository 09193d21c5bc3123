"""The XML files of Pascal VOC, which many labelling tools write too."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from dali_pipes.converters.annotations import integers, objects_field, stated_size
from dali_pipes.converters.discovery import layouts
from dali_pipes.converters.discovery.classes import class_names, names_by_label, normalized
from dali_pipes.converters.formats import shapes, text
from dali_pipes.converters.remarks import REMARKS
from dali_pipes.converters.source import Stated
from dali_pipes.errors import SourceError, listing
from dali_pipes.fields import Field, Size
from dali_pipes.fields.boxes import to_corners

_FLAGS = ("difficult", "truncated", "occluded")


def field_for(labels: Mapping[str, int], annotated: bool = True) -> Field:
    names = class_names(names_by_label(labels))
    return objects_field(names, annotated, **dict.fromkeys(_FLAGS, integers()))


def classes_in(files: Iterable[Path]) -> set[str]:
    found = set()
    for path in files:
        with suppress(SourceError):  # its sample is skipped in its turn
            names = text.parse_xml(path).findall("object/name")
            found |= {normalized((name.text or "").strip()) for name in names}
    return found - {""}


def from_file(path: Path, labels: Mapping[str, int]) -> Stated:
    """A worker reads the file."""
    return Stated(partial(_size_in, path), str(path), partial(_objects_in, path, labels))


def stated_objects(document: Mapping[str, Any], labels: Mapping[str, int], path: Path) -> Stated:
    """`document` is the XML as nested dicts of text, with a list of each `object`."""
    return Stated(_size(document), str(path), _objects(document, labels, path))


def _as_dict(element: Element) -> Any:
    children = {child.tag: _as_dict(child) for child in element}
    for tag in children.keys() & {"object", "attribute"}:
        children[tag] = list(map(_as_dict, element.findall(tag)))
    return children or (element.text or "").strip()


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _size_in(path: Path) -> Size | None:
    with suppress(SourceError):
        return _size(_mapping(_as_dict(text.parse_xml(path))))
    return None


def _size(document: Mapping[str, Any]) -> Size | None:
    return stated_size(*map(_mapping(document.get("size")).get, ("height", "width")))


def _objects_in(path: Path, labels: Mapping[str, int], size: Size) -> dict[str, Any]:
    top = text.parse_xml(path)
    if top.find("image") is not None:
        raise SourceError(f"{path} is in CVAT's own format; export Pascal VOC, COCO or YOLO")
    return _objects(_mapping(_as_dict(top)), labels, path)


def _objects(document: Mapping[str, Any], labels: Mapping[str, int], path: Path) -> dict[str, Any]:
    rows: dict[str, list[Any]] = {key: [] for key in ("boxes", "labels", *_FLAGS)}
    remarks = []
    for number, entry in enumerate(map(_mapping, document.get("object", ())), 1):
        where = f"{path}, object {number},"
        name = normalized(str(entry.get("name", "")).strip())
        if (label := labels.get(name, labels.get(name.lower()))) is None:
            raise SourceError(
                f"{where} has the class {name!r}, which is not among {listing(labels, 4)}; "
                "pass class_map= for other classes"
            )
        box, angle = _box(entry, where)
        rows["boxes"].append(shapes.around_rotated(box, angle) if angle else box)
        remarks += ["rotated box"] * bool(angle)
        rows["labels"].append(label)
        for flag in _FLAGS:
            word = str(entry.get(flag) or "0").strip().lower()
            value = {"true": "1", "false": "0", "unspecified": "0"}.get(word, word)
            rows[flag] += text.integers([value], 1, f"{where} {flag},")
    return {"objects": {**rows, "image_id": layouts.id_in(path.stem)}, REMARKS: remarks}


def _box(entry: Mapping[str, Any], where: str) -> tuple[list[float], float]:
    """An XYXY box, and the radians by which roLabelImg or CVAT turn it."""
    if "robndbox" in entry and "bndbox" not in entry:
        given = list(map(_mapping(entry["robndbox"]).get, ("cx", "cy", "w", "h", "angle")))
        *box, angle = text.numbers(given, 5, f"{where} robndbox,")
        return to_corners(box, "cxcywh")[0].tolist(), angle
    corners = _mapping(entry.get("bndbox"))
    given = list(map(corners.get, ("xmin", "ymin", "xmax", "ymax"))) if corners else []
    listed = _mapping(entry.get("attributes")).get("attribute", [])
    attributes = map(_mapping, listed if isinstance(listed, list) else [listed])
    degrees = [own.get("value") for own in attributes if own.get("name") == "rotation"] or [0]
    angle = math.radians(text.numbers(degrees, 1, f"{where} rotation,")[0])
    return text.numbers(given, 4, f"{where} bndbox,"), angle
