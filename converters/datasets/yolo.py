"""YOLO's text files of boxes, polygons or poses."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dali_pipes.converters.annotations import objects_field
from dali_pipes.converters.discovery import layouts, splits, yolo_files
from dali_pipes.converters.discovery.classes import numbered_classes
from dali_pipes.converters.formats import shapes, text
from dali_pipes.converters.remarks import Tally
from dali_pipes.converters.source import Contents, Request, Source
from dali_pipes.errors import SourceError, one_of, warn
from dali_pipes.fields import Field, Size
from dali_pipes.fields.boxes import to_corners

#: How far a coordinate may lie outside 0 to 1 before it is taken for pixels or a mistake.
_SLACK = 0.25


def yolo(
    request: Request, *, masks: bool = True, background: bool = False, exif: str = "apply"
) -> Source:
    """Boxes, polygons or poses in YOLO's text files, with a data.yaml or a list of classes."""
    found = yolo_files.locate(request)
    classes = _classes(found.settings, found.file)
    files = list(map(yolo_files.label_file, found.images))
    annotated = any(map(os.path.exists, files))
    if files and not annotated and splits.canonical(found.split) != "test":
        raise SourceError(f"{found.images[0]} and the rest have no label file, such as {files[0]}.")
    keys, shape = {}, found.settings.get("kpt_shape")
    if shape is not None:
        count, width = text.integers(shape, 2, f"{found.file}, kpt_shape,")
        if count < 1 or width not in (2, 3):
            raise SourceError(f"{found.file} has the kpt_shape {shape}, not [K, 2] or [K, 3].")
        keys["keypoints"] = Field("points", dtype="float32", shape=(count, width))
    reader = _Reader(len(classes), int(bool(background)), keys["keypoints"].shape if keys else ())
    names = ("__background__",) * bool(background and classes) + classes
    source = layouts.files_source(
        found.root,
        found.split,
        {"objects": objects_field(names, annotated, **keys)},
        [
            (image, partial(reader.read, file))
            for image, file in zip(found.images, files, strict=True)
        ],
        [*files, *filter(None, [found.file])],
        masks=masks,
        background=background,
        exif=one_of("exif", exif, ("apply", "ignore")),
    )

    def read(scratch: Path) -> Contents:
        own = dict(keys)
        if masks and not keys and any(map(_has_polygons, files)):
            shapes.rasterizer()
            own["masks"] = Field("planes")
        if annotated and 2 * (absent := sum(not os.path.exists(f) for f in files)) > len(files):
            warn(
                f"{absent:,} of {len(files):,} images have no label file, and count as background."
            )
        fields = {"objects": objects_field(names, annotated, **own)}
        return replace(source.read(scratch), fields=fields, remarks=_unused(found, files))

    return replace(source, read=read)


@dataclass(frozen=True)
class _Reader:
    """`classes` is their number, or 0 if that is unknown. `first` is the label of class 0."""

    classes: int
    first: int
    keypoints: tuple[int, ...]

    def read(self, path: Path, size: Size) -> dict[str, Any]:
        rows: dict[str, list[Any]] = {"boxes": [], "labels": [], "keypoints": []}
        outlines, scale = [], np.array(size[::-1])
        for number, (kind, *cells) in text.rows(path) if os.path.lexists(path) else ():
            where = f"{path}, line {number},"
            (label,) = text.integers([kind], 1, where)
            if label < 0 or label >= (self.classes or label + 1):
                raise SourceError(f"{where} has the class {label}, but {self.classes} are named")
            values = np.array(text.numbers(cells, self._count(cells, where), where))
            is_polygon = len(values) > 4 and not self.keypoints
            own = values if is_polygon else values[:4]
            if own.min() < -_SLACK or own.max() > 1 + _SLACK:
                raise SourceError(f"{where} holds {cells[:4]}, but YOLO's coordinates are 0 to 1")
            points = (own if is_polygon else to_corners(own, "cxcywh")).reshape(-1, 2) * scale
            rows["boxes"].append(shapes.around(points) if is_polygon else points.ravel())
            rows["labels"].append(label + self.first)
            outlines.append(
                (points.ravel() if is_polygon else shapes.outline(points.ravel().tolist()), where)
            )
            if self.keypoints:
                rows["keypoints"].append(values[4:].reshape(self.keypoints))
                rows["keypoints"][-1][:, :2] *= scale
        masks = (
            shapes.filled([list(map(float, outline))], size, where) for outline, where in outlines
        )
        return {"objects": {**rows, "masks": masks, "image_id": layouts.id_in(path.stem)}}

    def _count(self, cells: Sequence[str], where: str) -> int:
        if self.keypoints:
            return 4 + self.keypoints[0] * self.keypoints[1]
        # A pose has visibilities of 0, 1 or 2 in every third place, which a polygon hardly has.
        flags = {
            cell.partition(".")[0] + cell.partition(".")[2].rstrip("0") for cell in cells[6::3]
        }
        if len(cells) % 3 == 1 and "2" in flags and flags <= {"0", "1", "2"}:
            raise SourceError(f"{where} looks like a pose, which needs kpt_shape in data.yaml")
        return max(len(cells) // 2 * 2, 4) if len(cells) > 5 else 4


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


def _has_polygons(path: Path) -> bool:
    with suppress(SourceError):
        return any(len(cells) > 6 and len(cells) % 2 for _, cells in text.rows(path))
    return False


def _unused(found: yolo_files.Layout, files: list[Path]) -> Tally:
    """The label files that no image has, and the other files among a folder's images."""
    used = {*files, *found.images}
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
    return tally
