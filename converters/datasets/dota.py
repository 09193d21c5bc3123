"""DOTA's text files of oriented boxes."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from dali_pipes.converters.annotations import integers, objects_field
from dali_pipes.converters.discovery import layouts, splits, trees
from dali_pipes.converters.discovery.classes import (
    ClassMap,
    Labelling,
    class_names,
    names_by_label,
    normalized,
)
from dali_pipes.converters.formats import shapes, text
from dali_pipes.converters.remarks import REMARKS, Tally
from dali_pipes.converters.source import Request, SampleTargets, Source
from dali_pipes.errors import SourceError, listing
from dali_pipes.fields import Size
from dali_pipes.fields.objects import CORNERS, CORNERS_FIELD

#: In the order of Ultralytics' models. Version 1.0 has the first 15, and 1.5 the first 16.
CLASSES = (
    "plane", "ship", "storage-tank", "baseball-diamond", "tennis-court", "basketball-court",
    "ground-track-field", "harbor", "bridge", "large-vehicle", "small-vehicle", "helicopter",
    "roundabout", "soccer-ball-field", "swimming-pool", "container-crane", "airport", "helipad",
)  # fmt: skip
_COUNTS_BY_VERSION = (15, 16, 18)


def dota(
    request: Request, *, labels: str | None = None, class_map: ClassMap | None = None
) -> Source:
    """Oriented boxes in DOTA's text files: a folder images beside a folder labelTxt."""
    root, split = request.existing_root(), request.split
    if not (root / "images").is_dir():
        split = splits.choose(split, trees.subfolders(root), root)
        root = root / split
    images = [root / "images" / entry.name for entry in trees.walk(root / "images").entries]
    files = _label_files(root, labels)
    if not files and splits.canonical(root.name) != "test":
        raise SourceError(f"{root} has no folder labelTxt with text files; name it with labels=.")

    labelling = Labelling.of(class_map, None)
    numbers = labelling.class_map or _numbers(files.values(), root, labels, labelling)
    classes = class_names(names_by_label(numbers))
    field = objects_field(classes, bool(files), difficult=integers(), **{CORNERS: CORNERS_FIELD})
    samples: list[tuple[Path, object]] = []
    for image in images:
        if image.stem in files:
            samples.append((image, partial(_read, files[image.stem], numbers)))
        else:  # a test split has none
            samples.append((image, SourceError(f"{root} has no text file for it") if files else {}))
    stems = {image.stem for image in images}
    spare = (os.path.relpath(path, root) for stem, path in files.items() if stem not in stems)
    return layouts.files_source(
        root,
        split,
        {"objects": field},
        samples,
        files.values(),
        remarks=Tally.of_files(spare, "without an image"),
        class_map=labelling.class_map,
        folder=labels,
    )


def _label_files(root: Path, given: str | None) -> dict[str, Path]:
    """By their stems. DOTA's archives hold several versions, and upright boxes too."""
    subfolders = [name for name in trees.subfolders(root) if name.startswith(("labelTxt", "annf"))]
    files = [
        path
        for name in ([given] if given else subfolders)
        for path in (root / name).rglob("[!.]*.txt")
    ]
    folders = sorted({os.path.relpath(path.parent, root) for path in files})
    if len(folders) > 1:
        raise SourceError(f"{root} has text files in {listing(folders)}; choose with labels=.")
    return {path.stem: path for path in sorted(files)}


def _numbers(
    files: Iterable[Path], root: Path, given: str | None, labelling: Labelling
) -> dict[str, int]:
    """DOTA's own classes have fixed labels. Others are sorted, alike in all splits."""
    found = _names_in(files)
    if found <= set(CLASSES):
        count = next(count for count in _COUNTS_BY_VERSION if found <= set(CLASSES[:count]))
        return {name: label for label, name in enumerate(CLASSES[:count])}
    training = splits.match("train", trees.subfolders(root.parent))
    is_other_split = training and splits.canonical(root.name) in ("val", "test")
    trained = _label_files(root.parent / training, given) if training and is_other_split else {}
    return labelling.labels(found, _names_in(trained.values()))


def _names_in(files: Iterable[Path]) -> set[str]:
    names = set()
    for path in files:
        with suppress(SourceError):  # its image is skipped in its turn
            names |= {name for _, name, _ in _lines(path)}
    return names


def _lines(path: Path) -> list[tuple[list[float], str, int]]:
    """Each object's eight coordinates, its class, and whether it is difficult."""
    objects = []
    for number, cells in text.rows(path):
        if cells[0].startswith(("imagesource:", "gsd:", "acquisition")):
            continue
        where = f"{path}, line {number},"
        if len(cells) < 9:
            raise SourceError(f"{where} holds {cells!r:.100}, not eight numbers and a class")
        has_flag = len(cells) > 9 and cells[-1].isdecimal()
        name = normalized(" ".join(cells[8:-1] if has_flag else cells[8:]))
        objects.append((text.numbers(cells[:8], 8, where), name, int(cells[-1]) if has_flag else 0))
    return objects


def _read(path: Path, numbers: Mapping[str, int], size: Size) -> SampleTargets:
    lines = _lines(path)
    kept = [line for line in lines if line[1] in numbers]
    objects = {
        "boxes": [shapes.around(corners) for corners, _, _ in kept],
        CORNERS: np.reshape([corners for corners, _, _ in kept], (-1, 4, 2)),
        "labels": [numbers[name] for _, name, _ in kept],
        "difficult": [difficult for _, _, difficult in kept],
    }
    omitted = [name for _, name, _ in lines if name not in numbers]
    remarks = [f"objects of the class {name!r}, which class_map omits" for name in omitted]
    return {"objects": objects, REMARKS: remarks}
