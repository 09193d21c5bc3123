"""CIFAR-10 and CIFAR-100, in the Python or the binary version, unpacked or not."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dali_pipes.aliases import Record
from dali_pipes.converters.discovery import splits
from dali_pipes.converters.discovery.classes import check_labels
from dali_pipes.converters.discovery.downloads import Download, download_root, first_file, obtain
from dali_pipes.converters.formats import archives, pickles, text
from dali_pipes.converters.formats.sniff import really
from dali_pipes.converters.source import Block, Contents, Request, Source
from dali_pipes.errors import SourceError, listing
from dali_pipes.fields import Field

DOWNLOADS = {
    f"cifar{count}": Download(f"https://www.cs.toronto.edu/~kriz/cifar-{count}-python.tar.gz", md5)
    for count, md5 in [
        (10, "md5:c58f30108f718f92721af3b95e74349a"),
        (100, "md5:eb9058c3a382ffc7106e4002c42a8d85"),
    ]
}
_PIXELS = 3 * 32 * 32


class _Labels(NamedTuple):
    classes: int
    key: str  # in a pickled batch
    names_key: str  # in the pickled metadata
    byte: int  # in a binary record
    names_file: str  # of the binary version


@dataclass(frozen=True)
class _Layout:
    archive: str
    folders: tuple[str, ...]
    batches: Mapping[str, list[str]]
    meta: str
    labels: Mapping[str, _Labels]


_CIFAR10 = _Layout(
    "cifar-10",
    ("cifar-10-batches-py", "cifar-10-batches-bin"),
    {"train": [f"data_batch_{i}" for i in range(1, 6)], "test": ["test_batch"]},
    "batches.meta",
    {"label": _Labels(10, "labels", "label_names", 0, "batches.meta.txt")},
)
_CIFAR100 = _Layout(
    "cifar-100",
    ("cifar-100-python", "cifar-100-binary"),
    {"train": ["train"], "test": ["test"]},
    "meta",
    {
        "label": _Labels(100, "fine_labels", "fine_label_names", 1, "fine_label_names.txt"),
        "coarse_label": _Labels(
            20, "coarse_labels", "coarse_label_names", 0, "coarse_label_names.txt"
        ),
    },
)


def cifar10(request: Request) -> Source:
    """Ten classes, 3×32×32; splits train and test."""
    return _source(request, _CIFAR10)


def cifar100(request: Request) -> Source:
    """100 classes and 20 coarse ones, 3×32×32; splits train and test."""
    return _source(request, _CIFAR100)


def _source(request: Request, layout: _Layout) -> Source:
    split = splits.choose(request.split, layout.batches, request.name)
    root = download_root(request)
    batches = layout.batches[split]
    wanted = [*batches, *(f"{name}.bin" for name in batches), layout.meta]
    wanted += [labels.names_file for labels in layout.labels.values()]
    folders = [*(root / name for name in layout.folders), root]
    for folder in folders:
        if all(first_file([folder], [name, f"{name}.bin"]) for name in batches):
            return _unpacked(folder, wanted, layout, split)
    absent = [name for name in batches if not first_file(folders, [name, f"{name}.bin"])]
    missing = (
        f"{request.name}'s split {split!r} needs {listing(absent or batches)}, which neither "
        f"{folders[0]} nor {root} holds."
    )
    tars = [f"{layout.archive}-{version}.tar.gz" for version in ("python", "binary")]
    archive = first_file([root], tars) or obtain(request, DOWNLOADS[request.name], root, missing)

    def read(scratch: Path) -> Contents:
        return _contents(
            archives.read_members(archive, wanted.__contains__), archive, layout, split
        )

    return Source(root, split, [archive], read)


def _unpacked(folder: Path, wanted: list[str], layout: _Layout, split: str) -> Source:
    paths = [folder / name for name in wanted if (folder / name).is_file()]

    def read(scratch: Path) -> Contents:
        return _contents({path.name: text.read(path) for path in paths}, folder, layout, split)

    return Source(folder, split, paths, read)


def _contents(files: Mapping[str, bytes], where: Path, layout: _Layout, split: str) -> Contents:
    blocks = []
    for batch in layout.batches[split]:
        name = batch if batch in files else f"{batch}.bin"
        if name not in files:
            raise SourceError(f"{where} lacks {batch}; get it again.")
        parse = _pickled if name == batch else _binary
        planes, targets = parse(files[name], where / name, layout)
        for field, labels in targets.items():
            if labels.shape != (len(planes),):
                raise SourceError(
                    f"{where / name} holds {labels.size:,} labels but {len(planes):,} images; "
                    "get it again."
                )
            check_labels(labels, 0, layout.labels[field].classes, where / name)
        blocks.append(Block(name, planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), targets))
    fields = {
        field: Field("label", _class_names(files, where, layout.meta, labels))
        for field, labels in layout.labels.items()
    }
    return Contents(fields, blocks=blocks, length=sum(len(block.images) for block in blocks))


def _entries(data: bytes, name: Path) -> Record:
    found = pickles.parse(data, name)
    if not isinstance(found, dict):
        raise SourceError(f"{name} holds a {type(found).__name__}, not CIFAR's dict.")
    return {_string(key): value for key, value in found.items()}


def _string(value: object) -> str:
    return value.decode("latin1") if isinstance(value, bytes) else str(value)


def _pickled(data: bytes, name: Path, layout: _Layout) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    entries = _entries(data, name)
    keys = ["data", *(labels.key for labels in layout.labels.values())]
    if absent := [key for key in keys if key not in entries]:
        raise SourceError(f"{name} lacks {listing(absent)}; check that it is {layout.archive}'s.")
    planes = entries["data"]
    if not isinstance(planes, np.ndarray) or (planes.dtype, planes.shape[1:]) != ("u1", (_PIXELS,)):
        raise SourceError(f"{name} does not hold its data as uint8 of N×{_PIXELS}; get it again.")
    return planes, {
        field: np.asarray(entries[stored.key]) for field, stored in layout.labels.items()
    }


def _binary(data: bytes, name: Path, layout: _Layout) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    record = len(layout.labels) + _PIXELS
    if not data or len(data) % record:
        raise SourceError(
            f"{name} has {len(data):,} bytes{really(data)}, which is no whole number of "
            f"{record:,}-byte records; get it again."
        )
    records = np.frombuffer(data, np.uint8).reshape(-1, record)
    targets = {field: records[:, labels.byte] for field, labels in layout.labels.items()}
    return records[:, -_PIXELS:], targets


def _class_names(
    files: Mapping[str, bytes], where: Path, meta: str, labels: _Labels
) -> tuple[str, ...]:
    names: list[object] = []
    if meta in files:
        names = _entries(files[meta], where / meta).get(labels.names_key, [])
    elif labels.names_file in files:
        meta = labels.names_file
        names = [line for _, line in text.lines(files[meta], where / meta)]
    if names and len(names) != labels.classes:
        raise SourceError(f"{where / meta} names {len(names)} classes, not {labels.classes}.")
    return tuple(map(_string, names or range(labels.classes)))
