"""COCO's JSON format: objects, and captions."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from dali_pipes.aliases import JsonObject, StrPath
from dali_pipes.converters.datasets import coco_objects, coco_segments
from dali_pipes.converters.datasets.coco_objects import Entries, category_names, plain_id
from dali_pipes.converters.discovery import coco_files, layouts
from dali_pipes.converters.discovery.classes import ClassMap
from dali_pipes.converters.discovery.layouts import files_source
from dali_pipes.converters.discovery.relabelling import Relabelling, warn_of_other_numbers
from dali_pipes.converters.formats import text
from dali_pipes.converters.remarks import REMARKS, Tally, unread
from dali_pipes.converters.source import Contents, Earlier, Request, SampleTargets, Source
from dali_pipes.errors import SourceError, listing, warn
from dali_pipes.fields import Field, Size

#: The keys that are read, and those that only tell where the data came from.
_OF_THE_FILE = {"images", "annotations", "categories", "info", "licenses", "license", "type"}
_OF_AN_IMAGE = {
    "id", "file_name", "height", "width", "license", "date_captured", "path", "url",
    "coco_url", "flickr_url", "flickr_640_url",
}  # fmt: skip
_OF_A_CAPTION = {"id", "image_id", "caption"}


class _File(NamedTuple):
    root: Path
    split: str | None
    path: Path
    document: JsonObject
    entries: list[JsonObject]


class _Categories(msgspec.Struct):
    """All that is needed of another split's file, which may be very large."""

    categories: list[JsonObject]


def coco(
    request: Request,
    *,
    annotations: StrPath | None = None,
    year: int | str | None = None,
    masks: bool = True,
    class_map: ClassMap | None = None,
    background: bool = False,
    check_sizes: bool = True,
    exif: str | None = None,
) -> Source:
    """Objects with boxes, instance masks and keypoints, from COCO's or LVIS's JSON format."""
    file = _opened(request, "instances", annotations, year)
    path, entries = file.path, file.entries
    if any("segments_info" in entry for entry in entries[:1]):
        raise SourceError(f"{path} has COCO's panoptic format; convert it as 'coco-panoptic'.")
    categories = _entries(file.document, "categories", path)
    if categories:
        ids = {str(plain_id(category.get("id"))) for category in categories}
        if strays := {str(plain_id(entry.get("category_id"))) for entry in entries} - ids:
            warn(f"{path} uses the category ids {listing(sorted(strays))}, which it does not list.")
    _number_categories(categories, entries)
    labels = Relabelling.of(category_names(categories, path), class_map, background, path)
    field = coco_objects.field_for(labels.classes(path), entries, masks, categories)
    options = {"masks": masks, **layouts.size_options(exif, check_sizes)}
    if labels.class_map:
        options["class_map"] = labels.class_map
    if background:
        options["background"] = True
    targets = partial(coco_objects.stated_objects, field, labels, str(path))
    source = _source(file, {"objects": field}, targets, **options)

    def read(scratch: Path) -> Contents:
        if class_map is None:
            _check_categories(categories, entries, path)
        return source.read(scratch)

    has_modes = any(entry.get("bbox_mode", 1) != 1 for entry in entries)
    earlier = Earlier("read all boxes as XYWH, whatever their bbox_mode", source)
    return replace(source, read=read, earlier=earlier if has_modes else None)


def coco_panoptic(
    request: Request,
    *,
    annotations: StrPath | None = None,
    year: int | str | None = None,
    class_map: ClassMap | None = None,
    exif: str | None = None,
) -> Source:
    """Segments of things and stuff, from COCO's panoptic JSON and its folder of PNGs."""
    file = _opened(request, "panoptic", annotations, year)
    path, categories = file.path, _entries(file.document, "categories", file.path)
    labels = Relabelling.of(category_names(categories, path), class_map, False, path)
    reader = coco_segments.SegmentReader.of(path, file.entries, categories, labels)
    options = layouts.size_options(exif, check_sizes=True)
    if labels.class_map:
        options["class_map"] = labels.class_map
    source = _source(file, {"objects": reader.field}, reader.stated, **options)
    return replace(source, files=[*(source.files or ()), *map(reader.png_of, file.entries)])


def coco_captions(
    request: Request, *, annotations: StrPath | None = None, year: int | str | None = None
) -> Source:
    """Several captions for each image, from a JSON file."""
    file = _opened(request, "captions", annotations, year)
    fields = {"captions": Field("texts", annotated=bool(file.entries))}
    return _source(file, fields, lambda image, entries: partial(_captions, str(file.path), entries))


def _opened(request: Request, kind: str, given: StrPath | None, year: int | str | None) -> _File:
    root, split, path = coco_files.locate(request, kind, given, year)
    document = text.parse_json(text.read(path), path)
    return _File(root, split, path, document, _entries(document, "annotations", path))


def _check_categories(categories: Entries, entries: Entries, path: Path) -> None:
    """Labels are the ids, so a name must have one id, both here and in the training split."""
    names, used = (
        category_names(categories, path),
        {str(entry.get("category_id")) for entry in entries},
    )
    in_use = [name for number, name in names.items() if str(number) in used]
    if len(set(in_use)) < len(in_use):
        twice = max(in_use, key=in_use.count)
        warn(f"{path} has several categories called {twice!r}; class_map= gives them one label.")
    if len({str(plain_id(category.get("id"))) for category in categories}) < len(categories):
        warn(f"{path} gives several categories one id, so they count as one class.")
    if training := coco_files.training_file(path):
        with suppress(SourceError, msgspec.MsgspecError):  # its own conversion tells what is wrong
            content = text.decode(text.read(training), training)
            theirs = msgspec.json.decode(content, type=_Categories).categories
            _number_categories(theirs, [])
            other = f"the training split's {training}"
            warn_of_other_numbers(names, path, category_names(theirs, training), other)


def _number_categories(categories: list[JsonObject], entries: list[JsonObject]) -> None:
    """Categories whose ids are text get the labels from 1 up, in the order of their list."""
    ids = [plain_id(category.get("id")) for category in categories]
    if not any(isinstance(value, str) and not value.startswith("-") for value in ids):
        return
    labels = {str(value): label for label, value in enumerate(ids, 1)}
    for records, key in ((categories, "id"), (entries, "category_id")):
        for record in records:
            given = record.get(key)
            record[key] = labels.get(str(plain_id(given)), given)


def _captions(file: str, entries: Entries, size: Size) -> SampleTargets:
    for entry in entries:
        if not isinstance(entry.get("caption"), str):
            raise SourceError(f"{file}, annotation {entry.get('id')}, has no caption")
    remarks = {remark for entry in entries for remark in unread(entry, _OF_A_CAPTION, "caption")}
    return {"captions": [entry["caption"] for entry in entries], REMARKS: sorted(remarks)}


def _source(
    file: _File,
    fields: dict[str, Field],
    targets: Callable[[JsonObject, list[JsonObject]], object],
    **reuse_key: Any,
) -> Source:
    """`targets` takes an image's entry and its annotations."""
    root, split, path, document, entries = file
    images, remarks = _entries(document, "images", path), Tally()
    remarks.add(path.name, unread(document, _OF_THE_FILE, "file"))
    by_image = defaultdict(list)
    for entry in entries:
        by_image[str(plain_id(entry.get("image_id")))].append(entry)
    ids = _checked_ids(images, path)
    if strays := sorted(by_image.keys() - ids):
        warn(f"{path} annotates {len(strays):,} images that it does not list, such as {strays[0]}.")
    images = sorted(images, key=lambda image: (isinstance(image["id"], str), image["id"]))
    names = [image["file_name"].replace("\\", "/") for image in images]
    folder, files = coco_files.images(root, path, split, names)
    for name, image in zip(names, images, strict=True):
        remarks.add(name, unread(image, _OF_AN_IMAGE, "image"))
    if "objects" in fields and any(isinstance(image["id"], str) for image in images):
        fields["image_id"] = Field("text")
        warn(
            f"{path} has image ids that are text, which are kept as the field 'image_id'. Their "
            "objects' own image_id is the row number."
        )
        images = [{**image, "id": str(image["id"])} for image in images]
    samples = [
        (image_file, targets(image, by_image[str(image["id"])]))
        for image_file, image in zip(files, images, strict=True)
    ]
    return files_source(
        folder, split, fields, samples, [path], remarks=remarks, file=path.name, **reuse_key
    )


def _checked_ids(images: list[JsonObject], path: Path) -> set[str]:
    """The images' ids. Each entry gets its id in one form, and a `file_name`."""
    for number, image in enumerate(images):
        image["id"] = plain_id(image.get("id"))
        if "coco_url" in image:  # all that LVIS has
            image.setdefault("file_name", "/".join(str(image["coco_url"]).split("/")[-2:]))
        has_id = isinstance(image["id"], int | str)
        if not has_id or not isinstance(image.get("file_name"), str):
            raise SourceError(f"{path}, entry {number} of images, needs an id and a file_name.")
    ids = {str(image["id"]) for image in images}
    if len(ids) < len(images):
        raise SourceError(f"{path} gives {len(images):,} images only {len(ids):,} different ids.")
    return ids


def _entries(document: object, key: str, path: Path) -> list[JsonObject]:
    if not isinstance(document, dict) or "images" not in document:
        raise SourceError(f"{path} is not a COCO annotation file: it has no list of images.")
    entries = document.get(key) or []
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise SourceError(f"{path} must hold its {key} as a list of objects.")
    return entries
