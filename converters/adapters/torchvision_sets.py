"""What torchvision's and timm's dataset classes give, and which files lie behind them."""

import os
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dali_pipes.aliases import Record, StrPath
from dali_pipes.converters.adapters.unwrap import UserDataset
from dali_pipes.converters.datasets import (
    caltech,
    celeba,
    cityscapes,
    coco_objects,
    kitti,
    pets,
    voc,
    voc_xml,
    widerface,
)
from dali_pipes.converters.discovery.classes import class_names, names_by_label
from dali_pipes.converters.discovery.relabelling import Relabelling
from dali_pipes.converters.source import SampleTargets
from dali_pipes.errors import SourceError
from dali_pipes.fields import Field, as_array


@dataclass(frozen=True)
class Adapter:
    """`path` gives a row's image file.

    Where the class's targets are not plain ones, `read` turns a row and its target into `fields`.
    `is_native` tells whether a subclass has kept that form. `target` gives a row's target without
    opening the image.
    """

    path: Callable[[int], StrPath | None]
    classes: Sequence[str] = ()
    fields: Mapping[str, Field] | None = None
    read: Callable[[int, Any], object] = lambda row, target: target
    is_native: Callable[[object], bool] = lambda target: True
    target: Callable[[int], object] | None = None


def _records_with(key: str) -> Callable[[object], bool]:
    def check(target: object) -> bool:
        listed = isinstance(target, list) and all(
            isinstance(entry, dict) and key in entry for entry in target
        )
        return target is None or listed

    return check


def _by_type(
    path: Callable[[int], StrPath | None],
    names: Sequence[str],
    fields: Mapping[str, Field],
    read: Callable[[int, str, Any], object],
) -> Adapter:
    """For classes whose target has one part for each `target_type`."""

    def read_all(row: int, target: Any) -> SampleTargets:
        parts = target if len(names) > 1 else [target]
        return {name: read(row, name, part) for name, part in zip(names, parts, strict=True)}

    def is_native(target: object) -> bool:
        parts = target if isinstance(target, tuple) else (target,)
        has_boxes = any(isinstance(part, dict) and "boxes" in part for part in parts)
        return len(parts) == len(names) and not has_boxes

    return Adapter(path, (), {name: fields[name] for name in names} or None, read_all, is_native)


def _as_it_is(row: int, name: str, value: object) -> np.ndarray:
    return as_array(value)


def _folder(dataset: UserDataset) -> Adapter:
    samples = dataset.samples
    plain = getattr(dataset.loader, "__name__", "") in ("default_loader", "pil_loader")
    return Adapter(
        lambda row: samples[row][0], target=(lambda row: samples[row][1]) if plain else None
    )


def _timm_folder(dataset: UserDataset) -> Adapter:
    """Where a file is unreadable, timm's own `__getitem__` would give the next one."""
    reader = dataset.reader
    classes = class_names(names_by_label(reader.class_to_idx))
    if type(reader).__name__ != "ReaderImageFolder":  # its files lie in archives
        return Adapter(lambda row: None, classes)
    if dataset.input_img_mode not in ("RGB", None):  # only its `__getitem__` converts them
        return Adapter(lambda row: reader.samples[row][0], classes)
    return Adapter(
        lambda row: reader.samples[row][0], classes, target=lambda row: reader.samples[row][1]
    )


def _coco(dataset: UserDataset, captions: bool = False) -> Adapter:
    index = dataset.coco

    def path(row: int) -> str:
        return os.path.join(dataset.root, index.imgs[dataset.ids[row]]["file_name"])

    def target(row: int) -> object:
        return dataset._load_target(dataset.ids[row])

    if captions:
        return Adapter(path, target=target)
    labels = Relabelling(coco_objects.category_names(list(index.cats.values()), "annFile"))
    field = coco_objects.field_for(labels.classes("annFile"), index.anns.values(), True)

    def read(row: int, entries: Sequence[Record]) -> object:
        image = index.imgs[dataset.ids[row]]
        return coco_objects.stated_objects(field, labels, "annFile", image, entries)

    return Adapter(path, field.classes, {"objects": field}, read, _records_with("bbox"), target)


def _voc_detection(dataset: UserDataset) -> Adapter:
    def read(row: int, target: Any) -> object:
        return voc_xml.stated_objects(target["annotation"], voc.LABELS, Path(dataset.targets[row]))

    def is_native(target: object) -> bool:
        return isinstance(target, dict) and "annotation" in target

    fields = {"objects": voc_xml.field_for(voc.LABELS)}
    return Adapter(dataset.images.__getitem__, voc.CLASSES, fields, read, is_native)


def _sbd(dataset: UserDataset) -> Adapter:
    names = ["mask" if dataset.mode == "segmentation" else "boundaries"]
    return _by_type(dataset.images.__getitem__, names, voc.SBD_FIELDS, _as_it_is)


def _caltech101(dataset: UserDataset) -> Adapter:
    def path(row: int) -> Path:
        folder = Path(dataset.root, "101_ObjectCategories", dataset.categories[dataset.y[row]])
        return folder / f"image_{dataset.index[row]:04d}.jpg"

    def read(row: int, name: str, value: Any) -> object:
        if name == "label":
            return int(value)
        folder = Path(dataset.root, "Annotations", dataset.annotation_categories[dataset.y[row]])
        return caltech.outline(folder / f"annotation_{dataset.index[row]:04d}.mat")

    fields = {"label": Field("label", tuple(dataset.categories)), "outline": Field("points")}
    return _by_type(path, [caltech.TARGETS[kind] for kind in dataset.target_type], fields, read)


def _caltech256(dataset: UserDataset) -> Adapter:
    def path(row: int) -> Path:
        label = dataset.y[row]
        folder = Path(dataset.root, "256_ObjectCategories", dataset.categories[label])
        return folder / f"{label + 1:03d}_{dataset.index[row]:04d}.jpg"

    return Adapter(path, dataset.categories)


def _celeba(dataset: UserDataset) -> Adapter:
    if "bbox" in dataset.target_type:
        raise SourceError(celeba.MISPLACED_BOXES)
    folder = Path(dataset.root, dataset.base_folder, "img_align_celeba")
    fields = celeba.fields_for(dataset.attr_names)
    return _by_type(
        lambda row: folder / dataset.filename[row],
        dataset.target_type,
        fields,
        _as_it_is,
    )


def _kitti(dataset: UserDataset) -> Adapter:
    def read(row: int, entries: Sequence[Record]) -> object:
        return kitti.objects_of(entries, Path(dataset.targets[row])) if dataset.train else {}

    fields = {"objects": kitti.field_for(dataset.train)}
    return Adapter(dataset.images.__getitem__, kitti.CLASSES, fields, read, _records_with("type"))


def _pets(dataset: UserDataset) -> Adapter:
    names = [pets.TARGETS[kind] for kind in dataset._target_types]
    fields = pets.fields_for(tuple(dataset.classes))
    return _by_type(dataset._images.__getitem__, names, fields, _as_it_is)


def _cityscapes(dataset: UserDataset) -> Adapter:
    def read(row: int, name: str, value: Any) -> object:
        return cityscapes.target_of(name, value, dataset.images[row])

    names = [cityscapes.TARGETS[kind] for kind in dataset.target_type]
    return _by_type(dataset.images.__getitem__, names, cityscapes.FIELDS, read)


def _widerface(dataset: UserDataset) -> Adapter:
    def read(row: int, target: Any) -> object:
        if not target:
            return {}
        names = widerface.TORCHVISION_ATTRIBUTES
        rows = np.column_stack([as_array(target[key]) for key in ("bbox", *names)])
        return widerface.objects_of(rows, names)

    def is_native(target: object) -> bool:
        return target is None or (isinstance(target, dict) and {"bbox", "blur"} <= target.keys())

    fields = {"objects": widerface.field_for(dataset.split != "test")}
    return Adapter(lambda row: dataset.img_info[row]["img_path"], (), fields, read, is_native)


ADAPTERS: dict[str, Callable[[UserDataset], Adapter]] = {
    "Caltech101": _caltech101,
    "Caltech256": _caltech256,
    "CelebA": _celeba,
    "Cityscapes": _cityscapes,
    "CocoCaptions": partial(_coco, captions=True),
    "CocoDetection": _coco,
    "DatasetFolder": _folder,
    "GTSRB": lambda dataset: Adapter(lambda row: dataset._samples[row][0]),
    "ImageDataset": _timm_folder,
    "Kitti": _kitti,
    "OxfordIIITPet": _pets,
    "SBDataset": _sbd,
    "VOCDetection": _voc_detection,
    "VOCSegmentation": lambda dataset: Adapter(dataset.images.__getitem__, voc.CLASSES),
    "WIDERFace": _widerface,
}
#: The classes that hold all images in one array: how to get it as `N×H×W×C`, and the labels.
ARRAYS: dict[str, Callable[[UserDataset], tuple[np.ndarray, ArrayLike]]] = {
    "CIFAR10": lambda dataset: (dataset.data, dataset.targets),
    "MNIST": lambda dataset: (as_array(dataset.data)[..., None], dataset.targets),
    "SVHN": lambda dataset: (dataset.data.transpose(0, 2, 3, 1), dataset.labels),
}


def ancestor(dataset: UserDataset, known: Container[str]) -> type | None:
    """The nearest of torchvision's or timm's own classes that is `known`."""
    found = (
        cls
        for cls in type(dataset).__mro__
        if cls.__module__.startswith(("torchvision.datasets", "timm.data"))
        and cls.__name__ in known
    )
    return next(found, None)


def is_stock(dataset: UserDataset, cls: type) -> bool:
    """Whether the object's class overrides none of the methods that fetch `cls`'s samples."""
    methods = [name for name in ("__getitem__", "__len__", "_load_image") if hasattr(cls, name)]
    return all(getattr(type(dataset), name) is getattr(cls, name) for name in methods)
