"""A source from any map-style or iterable dataset."""

import functools
import hashlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from dali_pipes.aliases import JsonObject
from dali_pipes.converters.adapters import torchvision_sets, unwrap
from dali_pipes.converters.adapters.digests import digest
from dali_pipes.converters.adapters.items import split_item
from dali_pipes.converters.adapters.pictures import picture
from dali_pipes.converters.adapters.targets import PlainTargets, has_content
from dali_pipes.converters.adapters.torchvision_sets import ADAPTERS, ARRAYS, Adapter, ancestor
from dali_pipes.converters.adapters.unwrap import UserDataset
from dali_pipes.converters.columns import LOOK_AHEAD
from dali_pipes.converters.remarks import Tally
from dali_pipes.converters.source import Block, Contents, MaybeFile, Sample, Source, Span
from dali_pipes.converters.writing.field_files import size_of
from dali_pipes.errors import OptionError, SourceError, one_of
from dali_pipes.fields import Field, as_array, describe, kind_of

#: So many items miss a flip that half of them get only once in 65,536 conversions.
_READ_TWICE = 16


class _Item(NamedTuple):
    name: str
    image: Any
    target: Any
    row: int
    adapter: Adapter | None


def from_object(
    dataset: object,
    kinds: Mapping[str, str],
    *,
    classes: Sequence[str] | None = None,
    exif: str | None = None,
) -> Source:
    """`classes` names the labels, and defaults to the dataset's attribute of that name.

    `kinds` are those that the user has declared.
    """
    if not (unwrap.is_map_style(dataset) or isinstance(dataset, Iterable)):
        raise OptionError(
            f"A {type(dataset).__name__} cannot be converted; pass a catalog name, or a dataset "
            "that has __getitem__ and __len__, or __iter__."
        )
    reuse_key: JsonObject = {"exif": one_of("exif", exif or "ignore", ("apply", "ignore"))}
    parts = unwrap.inner_datasets(dataset)
    first = parts[0][0] if parts else dataset
    distinct = {id(inner): inner for inner, _ in parts}
    adapters = {key: _adapter(inner) for key, inner in distinct.items()}
    adapter = adapters.get(id(first))
    if classes is None:
        classes = (
            adapter.classes if adapter and adapter.classes else getattr(first, "classes", None)
        )
    names = tuple(map(_class_name, classes)) if isinstance(classes, Iterable) else ()
    root = _root_of(first) if adapter else None
    dense = "image" in kinds
    remarks = Tally()

    def items_of(part: UserDataset, rows: Sequence[int] | None) -> Iterator[_Item]:
        return _items(part, rows, adapters[id(part)], root, dense)

    items = _read_twice(parts, items_of, remarks)

    files = None
    if parts and all(_is_plain_folder(part, adapters[id(part)]) for part, _ in parts):
        listed = [part.samples[row] for part, rows in parts if rows for row in rows]
        files = [os.path.abspath(path) for path, _ in listed]
        labelling = repr((names, [label for _, label in listed]))
        reuse_key["labels"] = hashlib.sha256(labelling.encode()).hexdigest()[:16]

    def read(scratch: Path) -> Contents:
        counts = [len(rows) for _, rows in parts if rows is not None]
        contents = _arrays(parts, names) or _contents(items, names, type(first).__name__, kinds)
        return replace(
            contents,
            length=sum(counts) if len(counts) == len(parts) else None,
            mode="L" if unwrap.is_a(first, "MNIST") else "RGB",
            exif=exif or "unsure",
            remarks=remarks,
            alpha="drop" if adapter and adapter.target else "white",
        )

    return Source(root, None, files, read, reuse_key)


def _root_of(dataset: object) -> Path | None:
    """timm keeps it in the dataset's reader."""
    root = getattr(getattr(dataset, "reader", dataset), "root", None)
    return None if root is None else Path(os.path.abspath(root))


def _class_name(name: object) -> str:
    """A class name as text. ImageNet has a tuple of synonyms, and Cityscapes a named tuple."""
    name = getattr(name, "name", name)
    return ", ".join(map(str, name)) if isinstance(name, tuple) else str(name)


def _adapter(dataset: object) -> Adapter | None:
    cls = ancestor(dataset, ADAPTERS)
    if cls is None:
        return None
    try:
        adapter = ADAPTERS[cls.__name__](dataset)
    except AttributeError:  # a subclass that never ran its parent's `__init__`
        return None
    return adapter if torchvision_sets.is_stock(dataset, cls) else replace(adapter, target=None)


def _is_plain_folder(dataset: object, adapter: Adapter | None) -> bool:
    return bool(adapter and adapter.target) and unwrap.is_a(dataset, "DatasetFolder")


def _arrays(parts: list[unwrap.InnerDataset], classes: tuple[str, ...]) -> Contents | None:
    """The contents of one object that holds all its images in an array, taken in one piece."""
    cls = ancestor(parts[0][0], ARRAYS) if len(parts) == 1 else None
    if cls is None or not torchvision_sets.is_stock(parts[0][0], cls):
        return None
    dataset, rows = parts[0]
    images, labels = ARRAYS[cls.__name__](dataset)
    if images.dtype != np.uint8:
        return None
    chosen = slice(None) if isinstance(rows, range) else rows
    block = Block(type(dataset).__name__, images[chosen], {"label": as_array(labels)[chosen]})
    return Contents({"label": Field("label", classes)}, blocks=[block])


def _items(
    dataset: UserDataset,
    rows: Sequence[int] | None,
    adapter: Adapter | None,
    root: Path | None,
    dense: bool,
) -> Iterator[_Item]:
    """Fetch each sample. This stays on one thread, since few datasets are thread-safe."""
    if adapter and adapter.target and rows is not None:  # the images need not be opened
        for row in rows:
            name, file = _file_of(dataset, row, adapter, root)
            yield _Item(name, file, adapter.target(row), row, adapter)
        return

    for row, item in unwrap.items(unwrap.without_transforms(dataset), rows):
        name, file = _file_of(dataset, row, adapter, root)
        if isinstance(item, Exception):
            yield _Item(name, SourceError(f"{type(item).__name__}: {item}"), None, row, adapter)
            continue

        given, target = split_item(item)
        if dense and not isinstance(given, str | os.PathLike):
            image = kind_of("image", Field("dense")).parse(given)
        else:
            image = picture(given, name)
            if isinstance(image, Span):
                name = image.path
            elif file is not None and isinstance(image, Image.Image | np.ndarray):
                image = MaybeFile(image, file)
        yield _Item(name, image, target, row, adapter)


def _file_of(
    dataset: object, row: int, adapter: Adapter | None, root: Path | None
) -> tuple[str, Span | None]:
    """A sample's name, and the file behind it if that is known."""
    path = None
    if adapter:
        with suppress(LookupError, TypeError):  # a subclass with rows of its own
            path = adapter.path(row)
    if path is None:
        return f"{type(dataset).__name__}#{row}", None
    absolute = os.path.abspath(path)
    return absolute.removeprefix(f"{root}/"), Span(absolute)


def _read_twice(
    parts: list[unwrap.InnerDataset],
    items_of: Callable[[UserDataset, Sequence[int] | None], Iterator[_Item]],
    remarks: Tally,
) -> Iterator[_Item]:
    """All items. A few are read again, last, so that a dataset's random numbers stay the same."""
    firsts: list[tuple[UserDataset, int, bytes]] = []
    for part, rows in parts:
        may_vary = rows is not None and not _is_known(part)
        for item in items_of(part, rows):
            if may_vary and len(firsts) < _READ_TWICE:
                firsts.append((part, item.row, digest((item.image, item.target))))
            yield item
    for part, row, first in firsts:
        (item,) = items_of(part, [row])
        if digest((item.image, item.target)) != first:
            remarks.add(item.name, ["unsteady item"])


def _is_known(dataset: object) -> bool:
    """Whether its items come from code that draws no random numbers."""
    cls = ancestor(dataset, {**ADAPTERS, **ARRAYS})
    is_stock = cls is not None and torchvision_sets.is_stock(dataset, cls)
    return is_stock or type(dataset) in (list, tuple)


def has_known_files(dataset: object) -> bool:
    """Whether a store of it holds what its `__getitem__` would give before any transform."""
    cls = ancestor(dataset, {**ADAPTERS, **ARRAYS})
    if cls is None or not torchvision_sets.is_stock(dataset, cls):
        return False
    has_own_loader = cls.__name__ == "DatasetFolder"
    return not has_own_loader or _is_plain_folder(dataset, _adapter(dataset))


def _contents(
    items: Iterator[_Item], classes: tuple[str, ...], owner: str, kinds: Mapping[str, str]
) -> Contents:
    seen: list[_Item] = []
    for item in items:
        seen.append(item)
        if has_content(item.target) or len(seen) == LOOK_AHEAD:
            break
    readable = [item for item in seen if not isinstance(item.image, Exception)]
    example, adapter = (readable[-1].target, readable[-1].adapter) if readable else (None, None)
    fields: Mapping[str, Field]
    read: Callable[[_Item], object]
    records = target = None
    if adapter and adapter.fields and adapter.is_native(example):
        fields, read = adapter.fields, functools.partial(_native_targets, adapter)
    else:
        size = functools.cache(lambda: size_of(readable[-1].image))
        plain = PlainTargets.like(example, classes, owner, kinds, size)
        records, target = plain.records, plain.default
        fields, read = plain.fields, lambda item: plain.read(item.target)
    samples = (_sample(item, read) for item in itertools.chain(seen, items))
    return Contents(fields, samples, target=target or list(fields), records=records)


def _native_targets(first_adapter: Adapter, item: _Item) -> object:
    return (item.adapter or first_adapter).read(item.row, item.target)


def _sample(item: _Item, read: Callable[[_Item], object]) -> Sample:
    if isinstance(item.image, Exception):
        return Sample(item.name, item.image, {})
    try:
        return Sample(item.name, item.image, read(item))
    except SourceError as error:
        return Sample(item.name, item.image, error)
    except (AttributeError, LookupError, OSError, TypeError, ValueError) as error:
        cause = f"its target, {describe(item.target)}, is not like the others: {error!r}"
        return Sample(item.name, item.image, SourceError(cause))
