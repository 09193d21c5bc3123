"""COCO's JSON format: objects, and captions."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dali_pipes.converters.annotations import floats, integers, objects_field
from dali_pipes.converters.discovery import splits
from dali_pipes.converters.discovery.classes import MAX_LABEL, class_names
from dali_pipes.converters.discovery.layouts import files_source
from dali_pipes.converters.discovery.spelling import on_disk
from dali_pipes.converters.formats import text
from dali_pipes.converters.source import Request, Source
from dali_pipes.errors import DaliPipesError, SourceError, warn
from dali_pipes.fields import Field, Size
from dali_pipes.fields.objects import corners

Entries = Sequence[Mapping[str, Any]]
_EXTRAS = {"id": integers(), "area": floats(), "iscrowd": integers(), "num_keypoints": integers()}


def coco(
    request: Request, *, annotations: Any = None, year: Any = None, masks: bool = True
) -> Source:
    """Objects with boxes, instance masks and keypoints, from a JSON file."""

    def describe(document: Mapping[str, Any], entries: Entries, path: Path) -> Any:
        field = field_for(
            _entries(document, "categories", path), entries, masks, path, bool(entries)
        )
        return {"objects": field}, partial(objects_of, field, str(path))

    return _source(request, "instances", annotations, year, describe, masks=masks)


def coco_captions(request: Request, *, annotations: Any = None, year: Any = None) -> Source:
    """Several captions for each image, from a JSON file."""

    def describe(document: Mapping[str, Any], entries: Entries, path: Path) -> Any:
        return {"captions": Field("texts", annotated=bool(entries))}, partial(_captions, str(path))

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
        label: str(category.get("name", label))
        for label, category in zip(labels, categories, strict=True)
        if 0 <= label <= MAX_LABEL
    }
    keys = {key: spec for key, spec in _EXTRAS.items() if key != "num_keypoints"}
    if masks and any(entry.get("segmentation") for entry in entries):
        _rasterizer()
        keys["masks"] = Field("planes")
    if (
        most := max((len(_listed(entry.get("keypoints") or ())) for entry in entries), default=0)
        // 3
    ):
        keys["keypoints"] = Field("points", dtype="float32", shape=(most, 3))
        keys["num_keypoints"] = _EXTRAS["num_keypoints"]
    return objects_field(class_names(names), annotated, **keys)


def objects_of(
    field: Field, file: str, image: Mapping[str, Any], entries: Entries, size: Size
) -> dict[str, Any]:
    declared = _id(image.get("height")), _id(image.get("width"))
    if all(isinstance(side, int) and side for side in declared) and declared != size:
        raise SourceError(
            f"{file}, image {image['id']}, gives its height and width as {declared}, but the "
            f"stored pixels are {size}, so the annotations do not fit them"
        )
    rows: dict[str, list[Any]] = defaultdict(list)
    for entry in entries:
        where = f"{file}, annotation {entry.get('id')},"
        box = text.numbers(_listed(entry.get("bbox")), 4, f"{where} bbox,")
        rows["boxes"].append(corners(box)[0])
        rows["labels"] += text.integers([entry.get("category_id")], 1, f"{where} category_id,")
        defaults = {"id": -1, "area": box[2] * box[3], "iscrowd": 0, "num_keypoints": 0}
        for key in defaults.keys() & field.keys.keys():
            value = defaults[key] if entry.get(key) is None else entry[key]
            read = text.numbers if key == "area" else text.integers
            rows[key] += read([value], 1, f"{where} {key},")
        if "keypoints" in field.keys:
            given = _listed(entry.get("keypoints") or [])
            points = text.numbers(given, len(given) // 3 * 3, f"{where} keypoints,")
            rows["keypoints"].append(
                points + [0] * (field.keys["keypoints"].shape[0] * 3 - len(points))
            )
    masks = (_mask(entry, size, file) for entry in entries)
    image_id = image["id"] if isinstance(image["id"], int) else -1
    return {"objects": {**rows, "masks": masks, "image_id": image_id}}


def _id(value: Any) -> Any:
    """An id in one form. Tools write 7, 7.0 or "7", and may mix those in one file."""
    found = re.fullmatch(r"(\d{1,18})(\.0*)?", str(value).strip())
    return int(found[1]) if found else value


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _captions(file: str, image: Mapping[str, Any], entries: Entries, size: Size) -> dict[str, Any]:
    for entry in entries:
        if not isinstance(entry.get("caption"), str):
            raise SourceError(f"{file}, annotation {entry.get('id')}, has no caption")
    return {"captions": [entry["caption"] for entry in entries]}


def _rasterizer() -> Any:
    try:
        from pycocotools import mask
    except ModuleNotFoundError:
        raise DaliPipesError(
            "COCO's masks need pycocotools: install the extra 'coco', or pass masks=False."
        ) from None
    return mask


def _mask(entry: Mapping[str, Any], size: Size, file: str) -> np.ndarray:
    """Decode a segmentation. It is checked first, as bad input can crash pycocotools."""
    tools, shape = _rasterizer(), entry.get("segmentation") or []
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
    if not polygons:
        return np.zeros(size, bool)
    if max(abs(value) for polygon in polygons for value in polygon) > 100 * max(size):
        raise SourceError(f"{where} reaches far outside the image")
    return np.asarray(tools.decode(tools.merge(tools.frPyObjects(polygons, *size))))


def _source(
    request: Request,
    kind: str,
    given: Any,
    year: Any,
    describe: Callable[..., Any],
    **reuse_key: Any,
) -> Source:
    root = request.existing_root()
    split, path = _annotation_file(request, root, kind, given, year)
    document = text.parse_json(text.read(path), path)
    images, entries = (_entries(document, key, path) for key in ("images", "annotations"))
    by_image = defaultdict(list)
    for entry in entries:
        by_image[str(_id(entry.get("image_id")))].append(entry)
    for number, image in enumerate(images):
        image["id"] = _id(image.get("id"))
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
    folder = _image_folder(root, path, split, names)
    fields, targets = describe(document, entries, path)
    samples = [
        (folder / name, partial(targets, image, by_image[str(image["id"])]))
        for name, image in zip(names, images, strict=True)
    ]
    return files_source(folder, split, fields, samples, [path], file=path.name, **reuse_key)


def _entries(document: Any, key: str, path: Path) -> list[dict[str, Any]]:
    if not isinstance(document, dict) or "images" not in document:
        raise SourceError(f"{path} is not a COCO annotation file: it has no list of images.")
    entries = document.get(key) or []
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise SourceError(f"{path} must hold its {key} as a list of objects.")
    return entries


def _annotation_file(
    request: Request, root: Path, kind: str, given: Any, year: Any
) -> tuple[str | None, Path]:
    if given is not None:
        path = Path(given).expanduser()
        return request.split, (path if path.exists() else root / path).absolute()
    found: dict[str, Path] = {}
    for folder in (root.parent / "annotations", root, root / "annotations"):
        for path in sorted(folder.glob("*.json")):  # so the latest year wins
            named = re.fullmatch(rf"(?:{kind}|image_info)_(\D+)(\d{{4}})?", path.stem)
            if named and year in (None, named[2], int(named[2] or 0)):
                found[named[1]] = found[named[1] + (named[2] or "")] = path
    if not found:
        raise SourceError(
            f"{root} holds no annotations/{kind}_{{split}}{year or ''}.json; pass annotations=, "
            "or get the files from https://cocodataset.org."
        )
    split = splits.choose(request.split or (root.name if root.name in found else None), found, root)
    return split, found[split]


def _image_folder(root: Path, path: Path, split: str | None, names: list[str]) -> Path:
    suffix = path.stem.rpartition("_")[2].replace("-dev", "")
    inside = [suffix, f"images/{suffix}", split or "", "images", ""]
    folders = [root / name for name in inside] + [path.parent]
    for folder in folders:
        if any(on_disk(folder / name).exists() for name in names[:: len(names) // 100 + 1]):
            return folder
    if not names:
        raise SourceError(f"{path} is empty: it lists no image.")
    raise SourceError(f"{path} lists {names[0]}, which is in neither {folders[0]} nor {root}.")
