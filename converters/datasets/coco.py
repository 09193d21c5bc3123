"""COCO's JSON format: objects, and captions."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dali_pipes.converters.annotations import floats, integers, objects_field, stated_size
from dali_pipes.converters.discovery import coco_files, layouts
from dali_pipes.converters.discovery.classes import numbered_classes
from dali_pipes.converters.discovery.layouts import files_source
from dali_pipes.converters.formats import shapes, text
from dali_pipes.converters.remarks import REMARKS
from dali_pipes.converters.source import Request, Source, Stated
from dali_pipes.errors import SourceError, listing, warn
from dali_pipes.fields import Field, Size
from dali_pipes.fields.boxes import to_corners

Entries = Sequence[Mapping[str, Any]]
_EXTRAS = {"id": integers(), "area": floats(), "iscrowd": integers(), "num_keypoints": integers()}
_READ = {*_EXTRAS, "image_id", "category_id", "bbox", "segmentation", "keypoints"}


def coco(
    request: Request,
    *,
    annotations: Any = None,
    year: Any = None,
    masks: bool = True,
    check_sizes: bool = True,
    exif: str | None = None,
) -> Source:
    """Objects with boxes, instance masks and keypoints, from COCO's or LVIS's JSON format."""

    def describe(document: Mapping[str, Any], entries: Entries, path: Path) -> Any:
        categories = _entries(document, "categories", path)
        _number_categories(categories, entries, path)
        field = field_for(categories, entries, masks, path, bool(entries))
        return {"objects": field}, partial(stated_objects, field, str(path))

    options = layouts.size_options(exif, check_sizes)
    return _source(request, "instances", annotations, year, describe, masks=masks, **options)


def coco_captions(request: Request, *, annotations: Any = None, year: Any = None) -> Source:
    """Several captions for each image, from a JSON file."""

    def describe(document: Mapping[str, Any], entries: Entries, path: Path) -> Any:
        field = Field("texts", annotated=bool(entries))
        return {"captions": field}, lambda image, own: partial(_captions, str(path), own)

    return _source(request, "captions", annotations, year, describe)


def field_for(
    categories: Entries,
    entries: Collection[Any],
    masks: bool,
    where: object,
    annotated: bool = True,
) -> Field:
    """The objects field for a file's categories and annotations. Labels are the category ids."""
    labels = [
        text.integers([category.get("id")], 1, f"{where}, id of category {number},")[0]
        for number, category in enumerate(categories)
    ]
    names = {
        label: str(label if category.get("name") is None else category["name"])
        for label, category in zip(labels, categories, strict=True)
        if label >= 0
    }
    keys = {key: spec for key, spec in _EXTRAS.items() if key != "num_keypoints"}
    if masks and any(entry.get("segmentation") for entry in entries):
        shapes.rasterizer()
        keys["masks"] = Field("planes")
    if (
        most := max((len(_listed(entry.get("keypoints") or ())) for entry in entries), default=0)
        // 3
    ):
        keys["keypoints"] = Field("points", dtype="float32", shape=(most, 3))
        keys["num_keypoints"] = _EXTRAS["num_keypoints"]
    return objects_field(numbered_classes(names, where), annotated, **keys)


def stated_objects(field: Field, file: str, image: Mapping[str, Any], entries: Entries) -> Stated:
    size = stated_size(image.get("height"), image.get("width"))
    read = partial(_objects, field, file, image["id"], entries)
    return Stated(size, f"{file}, image {image['id']},", read)


def _objects(
    field: Field, file: str, image_id: Any, entries: Entries, size: Size
) -> dict[str, Any]:
    rows: dict[str, list[Any]] = defaultdict(list)
    remarks, unread = [], set()
    for entry in entries:
        where = f"{file}, annotation {entry.get('id')},"
        box = text.numbers(_listed(entry.get("bbox")), 4, f"{where} bbox,")
        rows["boxes"].append(to_corners(box)[0])
        more = dict(own) if isinstance(own := entry.get("attributes"), Mapping) else {}
        if degrees := text.numbers([more.pop("rotation", 0)], 1, f"{where} rotation,")[0]:  # CVAT's
            rows["boxes"][-1] = shapes.around_rotated(rows["boxes"][-1], math.radians(degrees))
            remarks.append("rotated box")
        unread |= {key for key, value in {**entry, "attributes": None, **more}.items() if value}
        rows["labels"] += text.integers([entry.get("category_id")], 1, f"{where} category_id,")
        defaults = {"id": -1, "area": box[2] * box[3], "iscrowd": 0, "num_keypoints": 0}
        for key in defaults.keys() & field.keys.keys():
            value = defaults[key] if entry.get(key) is None else entry[key]
            value = -1 if key == "id" and not isinstance(_id(value), int) else value
            read = text.numbers if key == "area" else text.integers
            rows[key] += read([value], 1, f"{where} {key},")
        if "keypoints" in field.keys:
            given = _listed(entry.get("keypoints") or [])
            points = text.numbers(given, len(given) // 3 * 3, f"{where} keypoints,")
            rows["keypoints"].append(
                points + [0] * (field.keys["keypoints"].shape[0] * 3 - len(points))
            )
    masks = (_mask(entry, size, file) for entry in entries)
    objects = {**rows, "masks": masks, "image_id": image_id if isinstance(image_id, int) else -1}
    remarks += [f"each annotation's {key!r}" for key in sorted(unread - _READ)]
    return {"objects": objects, "image_id": image_id, REMARKS: remarks}


def _number_categories(categories: Any, entries: Any, path: Path) -> None:
    """Categories whose ids are text get the labels from 1 up, in the order of their list."""
    ids = [_id(category.get("id")) for category in categories]
    labels = {str(own): label for label, own in enumerate(ids, 1)}
    if ids and (strays := {str(_id(e.get("category_id"))) for e in entries} - labels.keys()):
        warn(f"{path} uses the category ids {listing(sorted(strays))}, which it does not list.")
    if any(isinstance(own, str) and not own.startswith("-") for own in ids):
        for records, key in ((categories, "id"), (entries, "category_id")):
            for record in records:
                record[key] = labels.get(str(_id(record.get(key))), record.get(key))


def _id(value: Any) -> Any:
    """An id in one form. Tools write 7, 7.0 or "7", and may mix those in one file."""
    found = re.fullmatch(r"(\d{1,18})(\.0*)?", str(value).strip())
    return int(found[1]) if found else value


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _captions(file: str, entries: Entries, size: Size) -> dict[str, Any]:
    for entry in entries:
        if not isinstance(entry.get("caption"), str):
            raise SourceError(f"{file}, annotation {entry.get('id')}, has no caption")
    return {"captions": [entry["caption"] for entry in entries]}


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
    parts = parts if all(isinstance(part, list) for part in parts) else [parts]
    polygons = [text.numbers(part, len(part) // 2 * 2, where) for part in parts if len(part) >= 6]
    return shapes.filled(polygons, size, where)


def _source(
    request: Request,
    kind: str,
    given: Any,
    year: Any,
    describe: Callable[..., Any],
    **reuse_key: Any,
) -> Source:
    root, split, path = coco_files.locate(request, kind, given, year)
    document = text.parse_json(text.read(path), path)
    images, entries = (_entries(document, key, path) for key in ("images", "annotations"))
    by_image = defaultdict(list)
    for entry in entries:
        by_image[str(_id(entry.get("image_id")))].append(entry)
    for number, image in enumerate(images):
        image["id"] = _id(image.get("id"))
        if "coco_url" in image:  # all that LVIS has
            image.setdefault("file_name", "/".join(str(image["coco_url"]).split("/")[-2:]))
        if not isinstance(image.get("file_name"), str) or not isinstance(
            image.get("id"), int | str
        ):
            raise SourceError(f"{path}, entry {number} of images, needs an id and a file_name.")
    ids = {str(image["id"]) for image in images}
    if len(ids) < len(images):
        raise SourceError(f"{path} gives {len(images):,} images only {len(ids):,} different ids.")
    if strays := sorted(by_image.keys() - ids):
        warn(f"{path} annotates {len(strays):,} images that it does not list, such as {strays[0]}.")
    images = sorted(images, key=lambda image: (isinstance(image["id"], str), image["id"]))
    names = [image["file_name"].replace("\\", "/") for image in images]
    folder, files = coco_files.images(root, path, split, names)
    fields, targets = describe(document, entries, path)
    if "objects" in fields and any(isinstance(image["id"], str) for image in images):
        fields["image_id"] = Field("text")
        warn(
            f"{path} has image ids that are text, which are kept as the field 'image_id'. Their "
            "objects' own image_id is the row number."
        )
        images = [{**image, "id": str(image["id"])} for image in images]
    samples = [
        (file, targets(image, by_image[str(image["id"])]))
        for file, image in zip(files, images, strict=True)
    ]
    return files_source(folder, split, fields, samples, [path], file=path.name, **reuse_key)


def _entries(document: Any, key: str, path: Path) -> list[dict[str, Any]]:
    if not isinstance(document, dict) or "images" not in document:
        raise SourceError(f"{path} is not a COCO annotation file: it has no list of images.")
    entries = document.get(key) or []
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise SourceError(f"{path} must hold its {key} as a list of objects.")
    return entries
