"""Caltech 101 and Caltech 256."""

from functools import partial
from pathlib import Path

import numpy as np

from dali_pipes.converters.discovery import layouts, trees
from dali_pipes.converters.discovery.downloads import Download
from dali_pipes.converters.formats import mat, text
from dali_pipes.converters.source import Request, SampleTargets, Source
from dali_pipes.fields import Field, Size

_HOME = "https://data.caltech.edu/records"
DOWNLOADS = {
    "caltech101": Download(
        f"{_HOME}/mzrjq-6wc02/files/caltech-101.zip",
        "md5:3138e1922a9193bfa496528edbbc45d0",
        "caltech101",
    ),
    "caltech256": Download(
        f"{_HOME}/nyy15-4j048/files/256_ObjectCategories.tar",
        "md5:67b4f42ca05d46448c6bb8ecd2220f6d",
        "caltech256",
    ),
}
TARGETS = {"category": "label", "annotation": "outline"}
#: The classes whose annotation folders have other names.
_RENAMED = {
    "Faces": "Faces_2",
    "Faces_easy": "Faces_3",
    "Motorbikes": "Motorbikes_16",
    "airplanes": "Airplanes_Side_2",
}


def caltech101(request: Request, *, target_type: layouts.TargetTypes = "category") -> Source:
    """101 classes, with each object's outline where the annotations are there."""
    root, classes, images = _categories(request, "101_ObjectCategories")
    fields = {"label": Field("label", classes)}
    target = layouts.chosen_targets("target_type", target_type, TARGETS)
    if not (root / "Annotations").is_dir():
        samples: list[tuple[Path, object]] = [(path, {"label": label}) for path, label in images]
        return layouts.files_source(root, None, fields, samples, (), target)
    files = [_annotation_file(root, classes[label], path) for path, label in images]
    samples = [
        (path, partial(_with_outline, label, file))
        for (path, label), file in zip(images, files, strict=True)
    ]
    return layouts.files_source(
        root, None, {**fields, "outline": Field("points")}, samples, files, target
    )


def caltech256(request: Request) -> Source:
    """256 classes and clutter."""
    root, classes, images = _categories(request, "256_ObjectCategories")
    samples = [(path, {"label": label}) for path, label in images]
    return layouts.files_source(root, None, {"label": Field("label", classes)}, samples)


def outline(path: Path) -> np.ndarray:
    """An object's outline in image coordinates. The file counts from its box's corner."""
    found = mat.load(
        text.read(path), path, ["obj_contour", "box_coord"], "get the annotations again"
    )
    top, _, left, _ = text.numbers(found["box_coord"].ravel().tolist(), 4, f"{path}, box_coord,")
    return found["obj_contour"].T + [left, top]  # noqa: RUF005


def _annotation_file(root: Path, class_name: str, image: Path) -> Path:
    folder = root / "Annotations" / _RENAMED.get(class_name, class_name)
    return folder / f"{image.stem.replace('image', 'annotation')}.mat"


def _with_outline(label: int, path: Path, size: Size) -> SampleTargets:
    return {"label": label, "outline": outline(path)}


def _categories(
    request: Request, name: str
) -> tuple[Path, tuple[str, ...], list[tuple[Path, int]]]:
    layouts.one_split(request)
    if request.root and request.root.name == name and request.root.is_dir():
        root = request.root.parent
    else:
        root = layouts.locate(request, request.name, name, [DOWNLOADS[request.name]])
    tree = trees.walk(root / name)
    classes = tuple(sorted(tree.folders - {"BACKGROUND_Google"}))
    images = [
        (root / name / entry.name, classes.index(entry.folders[0]))
        for entry in tree.entries
        if entry.folders and entry.folders[0] in classes
    ]
    return root, classes, images
