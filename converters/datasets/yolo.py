"""YOLO's text files of boxes, polygons or poses."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from dali_pipes.converters.annotations import objects_field
from dali_pipes.converters.datasets.yolo_lines import LineReader, has_polygons
from dali_pipes.converters.discovery import layouts, splits, table_files, yolo_files
from dali_pipes.converters.discovery.classes import normalized, numbered_classes
from dali_pipes.converters.discovery.relabelling import Relabelling, warn_of_other_numbers
from dali_pipes.converters.formats import shapes, text
from dali_pipes.converters.remarks import Tally, unread
from dali_pipes.converters.source import Contents, Earlier, Request, Source
from dali_pipes.errors import SourceError, one_of, warn
from dali_pipes.fields import Field

#: The keys of `data.yaml`, beside its splits, that are read or say nothing about the labels.
_SETTINGS = {
    *("path", "names", "nc", "kpt_shape", "kpt_names", "flip_idx", "download", "roboflow"),
    *("license", "minival"),
}


def yolo(
    request: Request,
    *,
    masks: bool = True,
    class_map: Any = None,
    background: bool = False,
    exif: str = "apply",
) -> Source:
    """Boxes, polygons or poses in YOLO's text files, with a data.yaml or a list of classes."""
    found = yolo_files.locate(request)
    files = list(map(yolo_files.label_file, found.images))
    annotated = any(map(os.path.exists, files))
    if files and not annotated and splits.canonical(found.split) != "test":
        raise SourceError(f"{found.images[0]} and the rest have no label file, such as {files[0]}.")
    shape, further_lists = _keypoint_shape(found), _further_lists(found)
    names = dict(enumerate(_classes(found.settings, found.file)))
    if further_lists and class_map is None:
        every = [name for own in found.lists.values() for name in map(normalized, own)]
        main = Relabelling.of(names, list(dict.fromkeys(every)), background, found.file)
    else:
        main = Relabelling.of(names, class_map, background, found.file)
    by_folder = {
        path.parent: replace(main, names=dict(enumerate(own)))
        for path, own in reversed(list(found.lists.items()) if further_lists else [])
        if own
    }
    classes = main.classes(found.file)
    options: dict[str, Any] = {"masks": masks, "background": background}
    options |= {} if class_map is None else {"class_map": main.class_map}

    def source(polygons: bool) -> Source:
        readers = {own: LineReader(labels, shape, polygons) for own, labels in by_folder.items()}
        usual, samples = LineReader(main, shape, polygons), []
        for image, file in zip(found.images, files, strict=True):
            folders = [file.parent, image.parent, *file.parents] if readers else []
            nearest = next((readers[folder] for folder in folders if folder in readers), usual)
            samples.append((image, partial(nearest.read, file)))
        keys = {"keypoints": Field("points", dtype="float32", shape=shape)} if shape else {}
        keys |= {"masks": Field("planes")} if masks and polygons else {}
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
        if annotated and 2 * (absent := sum(not os.path.exists(f) for f in files)) > len(files):
            warn(
                f"{absent:,} of {len(files):,} images have no label file, and count as background."
            )
        if class_map is None:
            _compare_lists(found, names)
        contents = (source(True) if polygons else plain).read(scratch)
        return replace(contents, remarks=_unused(found, files))

    whole = replace(plain, read=read)
    if not further_lists:
        return whole
    earlier = replace(whole, files=list(whole.files or ())[: -len(further_lists)])
    return replace(whole, earlier=Earlier(f"named all folders' classes by {found.file}", earlier))


def _keypoint_shape(found: yolo_files.Layout) -> tuple[int, ...]:
    if (shape := found.settings.get("kpt_shape")) is None:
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
        path: own
        for path, own in found.lists.items()
        if found.file not in found.lists or path != firsts[path.parent]
    }
    training = table_files.training_path(found.file) if found.file in found.lists else None
    if training and training not in found.lists:
        with suppress(SourceError):  # its own conversion tells what is wrong
            others[training] = yolo_files.names_in(training)
    for path, own in others.items():
        warn_of_other_numbers(names, found.file, dict(enumerate(own)), path)


def _classes(settings: Mapping[str, Any], file: Path | None) -> tuple[str, ...]:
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
        tally.add(name, ["label files without an image"] * name.endswith(".txt"))
    settings = {key: own for key, own in found.settings.items() if not splits.is_split(key)}
    if found.file:
        tally.add(found.file.name, unread(settings, {*_SETTINGS, found.split}, "file"))
    return tally
