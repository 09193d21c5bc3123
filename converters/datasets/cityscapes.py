"""Cityscapes, with fine or coarse annotations."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from PIL import Image

from dali_pipes.converters.annotations import integers, objects_field, read_mask, stated_size
from dali_pipes.converters.discovery import layouts, splits, trees
from dali_pipes.converters.formats import text
from dali_pipes.converters.source import Earlier, Request, SampleTargets, Source
from dali_pipes.converters.writing.pixels import decode
from dali_pipes.errors import SourceError, one_of
from dali_pipes.fields import Field, Size
from dali_pipes.fields.regions import Regions

CLASSES = (
    "unlabeled", "ego vehicle", "rectification border", "out of roi", "static", "dynamic",
    "ground", "road", "sidewalk", "parking", "rail track", "building", "wall", "fence",
    "guard rail", "bridge", "tunnel", "pole", "polegroup", "traffic light", "traffic sign",
    "vegetation", "terrain", "sky", "person", "rider", "car", "truck", "bus", "caravan",
    "trailer", "train", "motorcycle", "bicycle",
)  # fmt: skip
#: The raw ids of the 19 classes that the benchmark scores.
_SCORED = (7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33)
_VOID = 255
_TRAIN_IDS = np.full(65536, _VOID, np.uint8)
_TRAIN_IDS[list(_SCORED)] = range(len(_SCORED))
TARGETS = {"semantic": "mask", "instance": "objects", "color": "color", "polygon": "polygons"}
_SUFFIXES = {
    "mask": "labelIds.png",
    "objects": "instanceIds.png",
    "color": "color.png",
    "polygons": "polygons.json",
}
FIELDS = {
    "mask": Field("mask", CLASSES),
    "objects": objects_field(CLASSES, masks=Field("planes"), instance_id=integers()),
    "color": Field("planes", shape=(3,)),
    "polygons": Field("polygons"),
}


def cityscapes(
    request: Request,
    *,
    mode: str = "fine",
    target_type: layouts.TargetTypes = None,
    train_ids: bool = False,
) -> Source:
    """Street scenes with class masks and instances; splits train, val, test and train_extra."""
    kind = f"gt{one_of('mode', mode, ('fine', 'coarse')).title()}"
    target = layouts.chosen_targets("target_type", target_type, TARGETS)
    root = layouts.locate(request, "", "leftImg8bit", "https://www.cityscapes-dataset.com")
    split = splits.choose(
        request.split, trees.subfolders(root / "leftImg8bit"), root / "leftImg8bit"
    )
    names = [entry.name for entry in trees.walk(root / "leftImg8bit" / split).entries]
    stems = [f"{root / kind / split / name.partition('_leftImg8bit')[0]}_{kind}_" for name in names]
    fields = {
        name: FIELDS[name]
        for name, suffix in _SUFFIXES.items()
        if any(Path(stem + suffix).exists() for stem in stems)
    }
    if names and not fields and split != "test":
        raise SourceError(
            f"{root / kind / split} holds no annotations for {names[0]} and the rest."
        )
    if train_ids:
        scored = tuple(CLASSES[raw] for raw in _SCORED)
        for name in fields.keys() & {"mask", "objects"}:
            fields[name] = msgspec.structs.replace(fields[name], classes=scored)
    samples = [
        (root / "leftImg8bit" / split / name, partial(_read, stem, tuple(fields), train_ids))
        for name, stem in zip(names, stems, strict=True)
    ]
    files = [Path(stem + _SUFFIXES[name]) for stem in stems for name in fields]
    fields = fields or {name: Field(FIELDS[name].kind, annotated=False) for name in FIELDS}
    source = layouts.files_source(
        root, split, fields, samples, files, target, mode=mode, train_ids=train_ids
    )
    if not (train_ids and "objects" in fields and fields["objects"].annotated):
        return source
    return replace(source, earlier=Earlier("gave its objects raw ids despite train_ids", source))


def target_of(name: str, value: Any, where: object) -> object:
    """A field's target, from the image or the JSON document that holds it."""
    if name == "objects":
        return _instances(np.asarray(value))
    if name == "color":
        return _colours(value)
    if name == "mask":
        return np.asarray(value)
    try:
        polygons = [
            (str(entry["label"]), np.array(entry["polygon"], float)) for entry in value["objects"]
        ]
        return [(label, points.reshape(-1, 2)) for label, points in polygons]
    except (KeyError, TypeError, ValueError) as error:
        raise SourceError(f"{where} needs objects with a label and a polygon: {error!r}") from None


def _instances(values: np.ndarray) -> SampleTargets:
    from scipy.ndimage import find_objects

    ids, present = Regions.of_values(values)
    return {
        "boxes": [(x.start, y.start, x.stop, y.stop) for y, x in find_objects(ids)],
        "labels": np.where(present >= 1000, present // 1000, present),
        "instance_id": present,
        "masks": Regions(ids, np.eye(len(present), len(present) + 1, 1, np.uint8)),
    }


def _colours(image: Image.Image) -> Regions:
    packed = np.asarray(image.convert("RGB")) @ np.array([65536, 256, 1])
    ids, present = Regions.of_values(packed)
    colours = np.insert(present, 0, 0)  # the id 0 is black
    return Regions(ids, np.stack([colours >> 16, (colours >> 8) & 255, colours & 255]))


def _read(stem: str, names: tuple[str, ...], train_ids: bool, size: Size) -> SampleTargets:
    targets: SampleTargets = {}
    for name in names:
        path = Path(stem + _SUFFIXES[name])
        if name == "polygons":
            value = text.parse_json(text.read(path), path)
            stated = None
            if isinstance(value, dict):
                stated = stated_size(value.get("imgHeight"), value.get("imgWidth"))
            if stated not in (None, size):
                raise SourceError(f"{path} is for an image of {stated}, but the file has {size}")
        else:
            value = decode(text.read(path)) if name == "color" else read_mask(path)
        targets[name] = target_of(name, value, path)
    if train_ids and "mask" in targets:
        targets["mask"] = _TRAIN_IDS[targets["mask"]]
    if train_ids and "objects" in targets:
        targets["objects"] = _scored_objects(targets["objects"])
    return targets


def _scored_objects(objects: SampleTargets) -> SampleTargets:
    labels = _TRAIN_IDS[objects["labels"]]
    kept, (ids, table) = labels != _VOID, objects["masks"]
    return {
        "boxes": np.array(objects["boxes"])[kept],
        "labels": labels[kept],
        "instance_id": objects["instance_id"][kept],
        "masks": Regions(ids, table[kept]),
    }
