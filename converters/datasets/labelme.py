"""The JSON files of labelme, one for each image."""

import base64
import math
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from dali_pipes.aliases import JsonObject, Record
from dali_pipes.converters.annotations import objects_field, stated_size
from dali_pipes.converters.discovery import layouts, pairing
from dali_pipes.converters.discovery.classes import (
    ClassMap,
    class_names,
    is_background,
    names_by_label,
    normalized,
    read_class_map,
    with_background,
)
from dali_pipes.converters.discovery.spelling import on_disk
from dali_pipes.converters.formats import shapes, text
from dali_pipes.converters.remarks import REMARKS, unread
from dali_pipes.converters.source import (
    Contents,
    Earlier,
    Request,
    Sample,
    SampleTargets,
    Source,
    Span,
    Stated,
)
from dali_pipes.converters.writing.pixels import decode
from dali_pipes.errors import SourceError, listing
from dali_pipes.fields import Field, Size

#: The types of shape that have an area.
_AREAS = ("polygon", "rectangle", "circle", "mask", "rotation", "oriented_rectangle")
#: labelme's own label for an area that has no truth. Like the background, it is no object.
_IGNORE = "__ignore__"
#: The keys that are read, and those that only the editor needs.
_OF_THE_FILE = {
    "shapes", "version", "imagePath", "imageData", "imageHeight", "imageWidth",
    "lineColor", "fillColor",
}  # fmt: skip
_OF_A_SHAPE = {
    "label", "points", "group_id", "shape_type", "mask", "direction",
    "line_color", "fill_color",
}  # fmt: skip
_CIRCLE = np.exp(np.linspace(0, 2j * np.pi, 64, endpoint=False))


class _Shape(NamedTuple):
    number: int
    outline: list[float]
    record: Record
    where: str


def labelme(
    request: Request,
    *,
    class_map: ClassMap | None = None,
    masks: bool = True,
    check_sizes: bool = True,
    exif: str = "apply",
) -> Source:
    """Rectangles, polygons, circles and masks from labelme's JSON files, as objects."""
    root, split, pairs, everywhere, remarks = pairing.paired(request, ".json")
    found: set[str] = set()
    kinds: set[str] = set()
    for path in everywhere:
        with suppress(SourceError):  # its sample is skipped in its turn
            areas = [shape for shape in _document(path)["shapes"] if _type(shape) in _AREAS]
            found.update(map(_name, areas))
            kinds.update(map(_type, areas))
    listed = (
        with_background(sorted(found - {""}), root)
        if class_map is None
        else read_class_map(class_map)
    )
    labels = _without_ignore(listed)
    keys = {"masks": Field("planes")} if masks and kinds - {"rectangle"} else {}
    if keys:
        shapes.rasterizer()
    fields = {"objects": objects_field(class_names(names_by_label(labels)), **keys)}

    def samples() -> Iterator[Sample]:
        for image, path in pairs:
            name = os.path.relpath(image or path, root)
            try:
                document = _document(path)
                size = stated_size(document.get("imageHeight"), document.get("imageWidth"))
                read = partial(
                    _objects,
                    document["shapes"],
                    labels,
                    path,
                    _unread(document, _OF_THE_FILE, "file"),
                )
                content = Span(str(image)) if image else _own_image(document, path)
                yield Sample(name, content, Stated(size, str(path), read) if check_sizes else read)
            except SourceError as error:
                yield Sample(name, error, {})

    options = {"class_map": listed, "masks": bool(keys), **layouts.size_options(exif, check_sizes)}
    images: list[tuple[Path, object]] = [(image, {}) for image, _ in pairs if image]
    source = layouts.files_source(
        root, split, fields, images, [path for _, path in pairs], **options
    )
    contents = Contents(fields, samples(), length=len(pairs), exif=exif, remarks=remarks)
    source = replace(source, read=lambda _: contents)
    if labels == listed and not any(_is_reserved(name, labels) for name in found):
        return source
    return replace(source, earlier=Earlier("took its reserved labels for classes", source))


def _without_ignore(labels: Mapping[str, int]) -> Mapping[str, int]:
    """The later labels move up, as in labelme, whose own lists start with it."""
    gap = labels.get(_IGNORE, -1)
    return {
        name: label - 1 if 0 <= gap < label else label
        for name, label in labels.items()
        if name != _IGNORE
    }


def _is_reserved(name: str, labels: Mapping[str, int]) -> bool:
    return name == _IGNORE or (is_background(name) and labels.get(name, 0) <= 0)


def _unread(record: Record, read: Collection[str], owner: str) -> list[str]:
    """`flags` lists every flag of the project, whether it is set or not."""
    flags = record.get("flags")
    is_flagged = any(flags.values()) if isinstance(flags, dict) else flags
    return unread({**record, "flags": is_flagged}, read, owner)


def _document(path: Path) -> JsonObject:
    document = text.parse_json(text.read(path), path)
    listed = document.get("shapes") if isinstance(document, dict) else None
    if not isinstance(listed, list) or not all(isinstance(shape, dict) for shape in listed):
        raise SourceError(f"{path} is not a labelme file: it has no list of shapes")
    return dict(document)


def _type(shape: Record) -> str:
    return str(shape.get("shape_type") or "polygon")


def _name(shape: Record) -> str:
    return "" if shape.get("label") is None else normalized(str(shape["label"]).strip())


def _own_image(document: Record, path: Path) -> bytes | Span:
    """The image that a file names or holds, where none has the file's own name."""
    named = on_disk(path.parent / str(document.get("imagePath")))
    if os.path.isfile(named):
        return Span(str(named))
    if not document.get("imageData"):
        raise SourceError(f"it has no image: {named} does not exist")
    return _unpacked(document["imageData"], f"{path}, imageData,")


def _unpacked(data: object, where: str) -> bytes:
    try:
        return base64.b64decode(str(data))
    except ValueError:
        raise SourceError(f"{where} is not valid base64") from None


def _objects(
    listed: list[Record], labels: Mapping[str, int], path: Path, remarks: list[str], size: Size
) -> SampleTargets:
    """The shapes that have one label and one `group_id` are one object."""
    groups: dict[tuple[str, str], list[_Shape]] = {}
    holes, remarks = [], list(remarks)
    for number, shape in enumerate(listed, 1):
        where, name, group = f"{path}, shape {number},", _name(shape), shape.get("group_id")
        remarks += _unread(shape, _OF_A_SHAPE, "shape")
        if _type(shape) not in _AREAS:
            remarks.append(f"shapes of the type {_type(shape)!r}")
        elif _is_reserved(name, labels):
            holes.append(_Shape(number, _outline(shape, where), shape, where))
            if name == _IGNORE or not groups:
                remarks.append(f"shapes labelled {name!r}, which only erase what lies under them")
        elif name not in labels:
            raise SourceError(f"{where} has the class {name!r}, not one of {listing(labels, 4)}")
        else:
            key = name, f"#{number}" if group is None else str(group)
            groups.setdefault(key, []).append(_Shape(number, _outline(shape, where), shape, where))
    objects = {
        "boxes": [
            shapes.around([value for member in members for value in member.outline])
            for members in groups.values()
        ],
        "labels": [labels[name] for name, _ in groups],
        "masks": (_painted(members, holes, size) for members in groups.values()),
        "image_id": layouts.id_in(path.stem),
    }
    return {"objects": objects, REMARKS: remarks}


def _painted(members: list[_Shape], holes: list[_Shape], size: Size) -> np.ndarray:
    """An object's mask. As in labelme's exports, a hole erases what was drawn before it."""
    mask = np.zeros(size, bool)
    for shape in sorted([*members, *holes], key=lambda shape: shape.number):
        area = _mask(shape.outline, shape.record, shape.where, size)
        mask = mask & ~area if shape in holes else mask | area
    return mask


def _outline(shape: Record, where: str) -> list[float]:
    points = shape["points"] if isinstance(shape.get("points"), list) else []
    flat = []
    for point in points:
        flat += point if isinstance(point, list) else [point]
    xy = text.numbers(flat, 2 * max(len(points), 2), f"{where} points,")
    if _type(shape) == "circle":
        rim = complex(*xy[:2]) + math.dist(xy[:2], xy[2:4]) * _CIRCLE
        return list(np.column_stack([rim.real, rim.imag]).ravel())
    if _type(shape) == "mask":  # its corners are those of its first and last pixel
        return shapes.outline(np.add(np.floor(shapes.around(xy)), (0, 0, 1, 1)).tolist())
    return shapes.outline(shapes.around(xy)) if _type(shape) == "rectangle" else xy


def _mask(outline: list[float], shape: Record, where: str, size: Size) -> np.ndarray:
    if _type(shape) != "mask":
        return shapes.filled([outline], size, where) > 0
    whole = Image.new("L", size[::-1])
    piece = decode(_unpacked(shape.get("mask"), f"{where} mask,")).convert("L")
    whole.paste(piece, (int(outline[0]), int(outline[1])))
    return np.asarray(whole) > 0
