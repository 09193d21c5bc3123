"""WIDER FACE."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dali_pipes.converters.annotations import integers, objects_field
from dali_pipes.converters.discovery import layouts, splits, trees
from dali_pipes.converters.formats import text
from dali_pipes.converters.formats.names import is_image_name
from dali_pipes.converters.source import Request, Source
from dali_pipes.errors import SourceError
from dali_pipes.fields import Field
from dali_pipes.fields.boxes import to_corners

#: In the order of the dataset's own readme. torchvision gives the last three other names.
ATTRIBUTES = ("blur", "expression", "illumination", "invalid", "occlusion", "pose")
TORCHVISION_ATTRIBUTES = (*ATTRIBUTES[:3], "occlusion", "pose", "invalid")


def widerface(request: Request) -> Source:
    """Faces with boxes and six attributes; splits train, val and test."""
    split = splits.choose(request.split, ("train", "val", "test"), "widerface")
    inside = f"WIDER_{split}/images"
    root = layouts.locate(request, "widerface", inside, "http://shuoyang1213.me/WIDERFACE")
    folder, lists = root / inside, root / "wider_face_split"
    if split == "test":
        path = lists / "wider_face_test_filelist.txt"
        listed = text.lines(text.read(path), path) if path.exists() else []
        names = [name for _, name in listed] or [entry.name for entry in trees.walk(folder).entries]
        samples: list[tuple[Path, object]] = [(folder / name, {}) for name in names]
    else:
        path = lists / f"wider_face_{split}_bbx_gt.txt"
        samples = [(folder / name, targets) for name, targets in _records(path)]
    fields = {"objects": field_for(split != "test")}
    return layouts.files_source(folder, split, fields, samples, [path])


def field_for(annotated: bool) -> Field:
    return objects_field(
        ["__background__", "face"], annotated, **dict.fromkeys(TORCHVISION_ATTRIBUTES, integers())
    )


def objects_of(rows: np.ndarray, names: tuple[str, ...] = ATTRIBUTES) -> dict[str, object]:
    """From `N×10` rows of a box and its attributes."""
    attributes = dict(zip(names, rows[:, 4:].T, strict=True))
    return {"objects": {"boxes": to_corners(rows[:, :4]), "labels": [1] * len(rows), **attributes}}


def _records(path: Path) -> Iterator[tuple[str, object]]:
    """Each image's name with its targets or their error. A name starts each record."""
    lines = text.lines(text.read(path), path)
    starts = [index for index, (_, line) in enumerate(lines) if is_image_name(line)]
    if starts[:1] != [0]:
        raise SourceError(f"{path} must start with the name of an image.")
    for start, stop in zip(starts, [*starts[1:], len(lines)], strict=True):
        (number, name), rest = lines[start], lines[start + 1 : stop]
        try:
            (count,) = text.integers(
                [line for _, line in rest[:1]], 1, f"{path}, after line {number},"
            )
            rows = [text.integers(line.split(), 10, f"{path}, line {n},") for n, line in rest[1:]]
            if not count and rows == [[0] * 10]:  # the published filler
                rows = []
            if len(rows) != count:
                raise SourceError(
                    f"{path}, line {rest[0][0]}, announces {count} faces, but {len(rows)} follow"
                )
            yield name.replace("\\", "/"), objects_of(np.reshape(rows, (-1, 10)))
        except SourceError as error:
            yield name, error
