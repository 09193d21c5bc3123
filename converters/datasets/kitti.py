"""KITTI's object benchmark."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from dali_pipes.aliases import Record
from dali_pipes.converters.annotations import floats, integers, objects_field
from dali_pipes.converters.discovery import layouts, trees
from dali_pipes.converters.formats import text
from dali_pipes.converters.remarks import REMARKS, Tally
from dali_pipes.converters.source import Request, SampleTargets, Source
from dali_pipes.errors import SourceError, listing
from dali_pipes.fields import Field, Size

CLASSES = (
    "Car",
    "Van",
    "Truck",
    "Pedestrian",
    "Person_sitting",
    "Cyclist",
    "Tram",
    "Misc",
    "DontCare",
)
_KEYS = {
    "truncated": floats(),
    "occluded": integers(),
    "alpha": floats(),
    "dimensions": floats(3),
    "location": floats(3),
    "rotation_y": floats(),
}
#: Where each value stands among a line's 14 numbers.
_COLUMNS = {
    "truncated": slice(0, 1),
    "occluded": slice(1, 2),
    "alpha": slice(2, 3),
    "bbox": slice(3, 7),
    "dimensions": slice(7, 10),
    "location": slice(10, 13),
    "rotation_y": slice(13, 14),
}


def kitti(request: Request, *, train: bool | None = None) -> Source:
    """Street scenes with 2-D and 3-D boxes; splits train and test."""
    split = layouts.train_or_test(request, train)
    home = "https://www.cvlibs.net/datasets/kitti"
    root = layouts.locate(request, f"Kitti/raw/{split}ing", "image_2", home)
    images = [root / "image_2" / entry.name for entry in trees.walk(root / "image_2").entries]
    files = [root / "label_2" / f"{path.stem}.txt" for path in images]
    field = field_for(split == "train" or (root / "label_2").is_dir())
    samples = [(image, partial(_read, file)) for image, file in zip(images, files, strict=True)]
    strays = sorted(set((root / "label_2").glob("[!.]*.txt")) - set(files))
    remarks = Tally.of_files((f"label_2/{path.name}" for path in strays), "without an image")
    return layouts.files_source(root, split, {"objects": field}, samples, files, remarks=remarks)


def field_for(annotated: bool) -> Field:
    return objects_field(CLASSES, annotated, **_KEYS)


def objects_of(entries: Sequence[Record], path: Path) -> SampleTargets:
    for number, entry in enumerate(entries, 1):
        if entry["type"] not in CLASSES:
            raise SourceError(
                f"{path}, object {number}, has the class {entry['type']!r}, which is not among "
                f"{listing(CLASSES, 9)}"
            )
    rows = {key: [entry[key] for entry in entries] for key in _KEYS}
    rows["boxes"] = [entry["bbox"] for entry in entries]
    rows["labels"] = [CLASSES.index(entry["type"]) for entry in entries]
    return {"objects": {**rows, "image_id": layouts.id_in(path.stem)}}


def _read(path: Path, size: Size) -> SampleTargets:
    entries, remarks = [], []
    for number, (kind, *cells) in text.rows(path):
        values = text.numbers(cells[:14], 14, f"{path}, line {number},")
        if len(cells) > 14:
            remarks.append("numbers after each line's 14, such as a score")
        entries.append(
            {"type": kind, **{key: values[columns] for key, columns in _COLUMNS.items()}}
        )
    return {**objects_of(entries, path), REMARKS: remarks}
