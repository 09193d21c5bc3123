"""YOLO's text files of boxes, polygons or poses."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from dali_pipes.aliases import Keywords, Record
from dali_pipes.converters.annotations import flip_order, objects_field
from dali_pipes.converters.datasets.yolo_lines import (
    LineReader,
    has_only_oriented_boxes,
    has_polygons,
)
from dali_pipes.converters.discovery import layouts, splits, table_files, yolo_files
from dali_pipes.converters.discovery.classes import ClassMap, normalized, numbered_classes
from dali_pipes.converters.discovery.relabelling import Relabelling, warn_of_other_numbers
from dali_pipes.converters.formats import shapes, text
from dali_pipes.converters.remarks import Tally, unread
from dali_pipes.converters.source import Contents, Earlier, Request, Source
from dali_pipes.errors import SourceError, one_of, warn
from dali_pipes.fields import Field
from dali_pipes.fields.objects import CORNERS, CORNERS_FIELD

#: The keys of `data.yaml`, beside its splits, that are read or say nothing about the labels.
_SETTINGS = {
    "path", "names", "nc", "kpt_shape", "kpt_names", "flip_idx", "download", "roboflow",
    "license", "minival",
}  # fmt: skip


def yolo(
    request: Request,
    *,
    masks: bool = True,
    class_map: ClassMap | None = None,
    background: bool = False,
    exif: str = "apply",
) -> Source:
    """Boxes, oriented boxes, polygons or poses in YOLO's text files."""
    found = yolo_files.locate(request)
    files = list(map(yolo_files.label_file, found.images))
    annotated = any(map(os.path.exists, files))
    if files and not annotated and splits.canonical(found.split) != "test":
        raise SourceError(f"{found.images[0]} and the rest have no label file, such as {files[0]}.")
    shape, further_lists = _keypoint_shape(found), _further_lists(found)
    names = dict(enumerate(_classes(found.settings, found.file)))
    wanted_labels = _all_listed_classes(found) if further_lists and class_map is None else class_map
    main = Relabelling.of(names, wanted_labels, background, found.file)
    by_folder = _labels_by_folder(found, main) if further_lists else {}
    classes = main.classes(found.file)
    options: Keywords = {"masks": masks, "background": background}
    if class_map is not None:
        options["class_map"] = main.class_map

    def source(polygons: bool, is_oriented: bool = False) -> Source:
        reader = LineReader(main, shape, polygons, is_oriented)
        samples = _samples(found.images, files, reader, by_folder)
        keys = _further_keys(found, reader, has_masks=masks and polygons)
        return layouts.files_source(
            found.root,
            found.split,
            {"objects": objects_field(classes, annotated, **keys)},
            samples,
            [*files, *filter(None, [found.file]), *further_lists],
            exif=one_of("exif", exif, ("apply", "ignore")),
            **options,
        )

    plain = source(False)

    def read(scratch: Path) -> Contents:
        polygons = not shape and any(map(has_polygons, files))
        if masks and polygons:
            shapes.rasterizer()
        if annotated:
            _warn_of_absent(files)
        if class_map is None:
            _compare_lists(found, names)
        is_oriented = polygons and all(map(has_only_oriented_boxes, files))
        contents = (source(True, is_oriented) if polygons else plain).read(scratch)
        return replace(contents, remarks=_unused(found, files))

    whole = replace(plain, read=read)
    if not further_lists:
        return whole
    earlier = replace(whole, files=list(whole.files or ())[: -len(further_lists)])
    return replace(whole, earlier=Earlier(f"named all folders' classes by {found.file}", earlier))


def _all_listed_classes(found: yolo_files.Layout) -> list[str]:
    names = (normalized(name) for listed in found.lists.values() for name in listed)
    return list(dict.fromkeys(names))


def _further_keys(
    found: yolo_files.Layout, reader: LineReader, has_masks: bool
) -> dict[str, Field]:
    keys = {}
    if shape := reader.keypoints:
        order = _flip_order(found.settings, shape[0])
        keys["keypoints"] = Field("points", dtype="float32", shape=shape, flip_order=order)
    if reader.is_oriented:
        keys[CORNERS] = CORNERS_FIELD
    if has_masks:
        keys["masks"] = Field("planes")
    return keys


def _flip_order(settings: Record, count: int) -> tuple[int, ...]:
    """From `flip_idx`, or else from `kpt_names`. It is empty where they give no order."""
    given = settings.get("flip_idx")
    if isinstance(given, list) and sorted(map(str, given)) == sorted(map(str, range(count))):
        return tuple(map(int, given))
    names = settings.get("kpt_names")
    by_class = list(names.values()) if isinstance(names, dict) else [names]
    orders = {flip_order(one) for one in by_class if isinstance(one, list) and len(one) == count}
    return orders.pop() if len(orders) == 1 else ()


def _labels_by_folder(found: yolo_files.Layout, main: Relabelling) -> dict[Path, Relabelling]:
    """A folder's own list of classes says what the numbers in and below it mean."""
    by_folder: dict[Path, Relabelling] = {}
    for path, names in found.lists.items():
        if names:
            by_folder.setdefault(path.parent, replace(main, names=dict(enumerate(names))))
    return by_folder


def _samples(
    images: list[Path], files: list[Path], usual: LineReader, by_folder: Mapping[Path, Relabelling]
) -> list[tuple[Path, object]]:
    """Each image, with the function that reads its label file by the nearest list of classes."""
    readers = {folder: replace(usual, labels=labels) for folder, labels in by_folder.items()}
    samples: list[tuple[Path, object]] = []
    for image, file in zip(images, files, strict=True):
        reader = usual
        if readers:
            folders = [file.parent, image.parent, *file.parents]
            reader = next((readers[folder] for folder in folders if folder in readers), usual)
        samples.append((image, partial(reader.read, file)))
    return samples


def _warn_of_absent(files: list[Path]) -> None:
    absent = sum(not os.path.exists(file) for file in files)
    if 2 * absent > len(files):
        warn(f"{absent:,} of {len(files):,} images have no label file, and count as background.")


def _keypoint_shape(found: yolo_files.Layout) -> tuple[int, ...]:
    shape = found.settings.get("kpt_shape")
    if shape is None:
        return ()
    count, width = text.integers(shape, 2, f"{found.file}, kpt_shape,")
    if count < 1 or width not in (2, 3):
        raise SourceError(f"{found.file} has the kpt_shape {shape}, not [K, 2] or [K, 3].")
    return count, width


def _further_lists(found: yolo_files.Layout) -> list[Path]:
    """Without a `data.yaml`, the lists of classes that differ from the first."""
    if found.file not in found.lists:
        return []
    first = found.settings["names"]
    return [path for path, names in found.lists.items() if names not in ([], first)]


def _compare_lists(found: yolo_files.Layout, names: Mapping[int, str]) -> None:
    """With the lists that are not used: beside `data.yaml`, or in another conversion's folder."""
    if found.file is None:
        return
    firsts = {path.parent: path for path in reversed(list(found.lists))}
    others = {
        path: listed
        for path, listed in found.lists.items()
        if found.file not in found.lists or path != firsts[path.parent]
    }
    training = table_files.training_path(found.file) if found.file in found.lists else None
    if training and training not in found.lists:
        with suppress(SourceError):  # its own conversion tells what is wrong
            others[training] = yolo_files.names_in(training)
    for path, listed in others.items():
        warn_of_other_numbers(names, found.file, dict(enumerate(listed)), path)


def _classes(settings: Record, file: Path | None) -> tuple[str, ...]:
    names = settings.get("names", [])
    if isinstance(names, dict):
        labels = text.integers(list(names), len(names), f"{file}, names,")
        names = numbered_classes(dict(zip(labels, map(str, names.values()), strict=True)), file)
    elif not isinstance(names, list):
        raise SourceError(f"{file} must give its names as a list, or by their numbers.")
    (count,) = text.integers([settings.get("nc", len(names))], 1, f"{file}, nc,")
    if names and count != len(names):
        raise SourceError(f"{file} has nc: {count}, but {len(names)} names.")
    return tuple(map(str, names or range(min(count, 100_000))))


def _unused(found: yolo_files.Layout, files: list[Path]) -> Tally:
    """The label files that no image has, and the other files among a folder's images."""
    used = {*files, *found.images, found.file}
    folders = {*found.folders, *(path.parent for path in files if found.folders)}
    paths = (path for folder in sorted(folders) for path in sorted(folder.glob("[!.]*.*")))
    names = [
        os.path.relpath(path, found.root)
        for path in paths
        if path not in used and path.is_file() and path.name not in yolo_files.CLASS_LISTS
    ]
    tally = Tally.of_files(name for name in names if not name.endswith((".txt", ".cache")))
    for name in names:
        if name.endswith(".txt"):
            tally.add(name, ["label files without an image"])
    settings = {key: value for key, value in found.settings.items() if not splits.is_split(key)}
    if found.file:
        tally.add(found.file.name, unread(settings, {*_SETTINGS, found.split}, "file"))
    return tally
