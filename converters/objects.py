"""Converting any map-style or iterable dataset of `(image, target)`."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dali_pipes.converters.source import Contents, Sample, Source, Span
from dali_pipes.errors import OptionError, SourceError, one_of
from dali_pipes.store.manifest import Field

_TRANSFORMS = ("transform", "target_transform", "transforms")


def from_object(
    dataset: Any, *, classes: Sequence[str] | None = None, exif: str = "ignore"
) -> Source:
    """`classes` names the labels, and defaults to the dataset's attribute of that name."""
    if not (_is_map_style(dataset) or isinstance(dataset, Iterable)):
        raise OptionError(
            f"A {type(dataset).__name__} cannot be converted; pass a catalog name, or a dataset "
            "that has __getitem__ and __len__, or __iter__."
        )
    one_of("exif", exif, ("apply", "ignore"))
    inner = _innermost(dataset)
    given = getattr(inner, "classes", None) if classes is None else classes
    names = tuple(map(_class_name, given)) if isinstance(given, Iterable) else ()

    def read(scratch: Path) -> Contents:
        return Contents(
            {"label": Field("label", names)},
            _samples(_without_transforms(dataset), {name: i for i, name in enumerate(names)}),
            length=len(dataset) if _is_map_style(dataset) else None,
            mode="L" if "MNIST" in _class_names(inner) else "RGB",
            exif=exif,
        )

    return Source(None, None, None, read, {"exif": exif})


def _class_names(value: Any) -> set[str]:
    """Names stand in for `isinstance`, which would mean importing torch."""
    return {cls.__name__ for cls in type(value).__mro__}


def _class_name(name: Any) -> str:
    return ", ".join(name) if isinstance(name, tuple) else str(name)


def _is_map_style(dataset: Any) -> bool:
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    return indexed and "IterableDataset" not in _class_names(dataset)


def _innermost(dataset: Any) -> Any:
    if "Subset" in _class_names(dataset):
        return _innermost(dataset.dataset)
    if "ConcatDataset" in _class_names(dataset):
        return _innermost(dataset.datasets[0])
    return dataset


def _without_transforms(dataset: Any) -> Any:
    """A shallow copy that gives untransformed samples; the user's object stays as it is."""
    changes: dict[str, Any] = {}
    for name in _TRANSFORMS:
        if callable(getattr(dataset, "__dict__", {}).get(name)):
            changes[name] = _identity
    if "Subset" in _class_names(dataset):
        changes["dataset"] = _without_transforms(dataset.dataset)
    if "ConcatDataset" in _class_names(dataset):
        changes["datasets"] = [_without_transforms(part) for part in dataset.datasets]
    if not changes:
        return dataset
    bare = copy.copy(dataset)
    vars(bare).update(changes)
    return bare


def _identity(*values: Any, **named: Any) -> Any:
    """Unlike None, this also suits classes that call their transform without checking it."""
    return named or (values[0] if len(values) == 1 else values)


def _samples(dataset: Any, labels: Mapping[str, int]) -> Iterator[Sample]:
    kind = type(dataset).__name__
    for row, item in enumerate(_items(dataset)):
        name = f"{kind}#{row}"
        if isinstance(item, Exception):
            yield Sample(name, SourceError(f"{type(item).__name__}: {item}"), {})
            continue
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise SourceError(f"{name} is {_describe(item)}, not a pair (image, target).")
        image, target = item
        targets = {"label": _label(target, labels, name)}
        if isinstance(image, str | os.PathLike):
            yield Sample(os.path.abspath(image), Span(os.path.abspath(image)), targets)
        else:
            yield Sample(name, _image(image, name), targets)


def _items(dataset: Any) -> Iterator[Any]:
    """Each item, or the exception that fetching it raised. User code runs on this thread only."""
    if _is_map_style(dataset):
        for row in range(len(dataset)):
            try:
                yield dataset[row]
            except Exception as error:
                yield error
        return
    count = 0
    try:
        for item in dataset:
            yield item
            count += 1
    except Exception as error:  # an iterator cannot go on, so skipping would lose the rest
        raise SourceError(
            f"The {type(dataset).__name__} failed after {count:,} samples: {error!r}."
        ) from error


def _image(image: Any, name: str) -> Any:
    """A copy that later items cannot change, in a form that `images.prepare` takes."""
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, Image.Image):
        try:
            return _unread_jpeg(image) or image.copy()
        except Exception as error:  # a lazily opened file turns out to be broken
            return SourceError(str(error))
    is_tensor = "Tensor" in _class_names(image)
    if not (is_tensor or isinstance(image, np.ndarray)):
        raise SourceError(
            f"{name} has {_describe(image)} as its image; give a PIL image, an array, a tensor, "
            "encoded bytes or a path."
        )
    pixels = image.detach().cpu().numpy() if is_tensor else image
    if pixels.ndim == 3:
        first, last = (side in (1, 3, 4) for side in pixels.shape[::2])
        pixels = pixels.transpose(1, 2, 0) if first and (is_tensor or not last) else pixels
    if pixels.ndim != 2 and pixels.shape[2:] not in ((1,), (3,), (4,)):
        raise SourceError(f"{name} has shape {tuple(image.shape)}; give H×W, H×W×C or C×H×W.")
    if pixels.dtype == np.uint8 or not pixels.size:
        return pixels.astype(np.uint8)
    white = 65535 if pixels.dtype == np.uint16 else 255 if pixels.dtype.kind in "iu" else 1
    if not (pixels.min() >= 0 and pixels.max() <= white):
        raise SourceError(
            f"{name} has {pixels.dtype} values from {pixels.min():g} to {pixels.max():g}, outside "
            f"0 to {white}. Give images before normalization, and normalize in the Loader."
        )
    return np.rint(pixels * (255 / white)).astype(np.uint8)


def _unread_jpeg(image: Image.Image) -> bytes | None:
    """The bytes behind a JPEG that has been opened and nothing else, so they can be kept."""
    file = getattr(image, "fp", None)
    if image.format != "JPEG" or file is None or getattr(image, "decoderconfig", None):
        return None
    position = file.tell()
    file.seek(0)
    data: bytes = file.read()
    file.seek(position)
    return data


def _label(target: Any, labels: Mapping[str, int], name: str) -> int:
    if target is None:
        return -1
    if isinstance(target, str):
        if target not in labels:
            raise SourceError(
                f"{name} has the target {target!r}, which is not among the classes; "
                "pass classes=[...] with every name in label order."
            )
        return labels[target]
    value = target.item() if getattr(target, "shape", None) in ((), (1,)) else target
    if isinstance(value, int | float) and -1 <= value < 2**63 and value == int(value):
        return int(value)
    raise SourceError(
        f"{name} has {_describe(target)} as its target; a label is a whole number from 0, "
        "a class name, or None."
    )


def _describe(value: Any) -> str:
    return f"a {type(value).__name__} ({repr(value)[:60]})"
