"""Converting a Hugging Face `datasets` object that has an image column."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from dali_pipes.converters.adapters import unwrap
from dali_pipes.converters.adapters.pairs import from_object
from dali_pipes.converters.discovery import splits
from dali_pipes.converters.source import Source
from dali_pipes.errors import OptionError, listing


def is_hugging_face(dataset: Any) -> bool:
    return any(cls.__module__.startswith("datasets.") for cls in type(dataset).__mro__)


def from_hugging_face(
    dataset: Any,
    split: str | None,
    *,
    image_column: str | None = None,
    label_column: str | None = None,
    classes: Any = None,
    exif: str = "apply",
) -> Source:
    if isinstance(dataset, dict):
        split = splits.choose(split, list(map(str, dataset)), "The DatasetDict")
        dataset = dataset[split]
    features = dataset.features or {}
    image = _column(features, image_column, "Image", "image_column")
    if image is None or not unwrap.is_a(features[image], "Image"):
        raise OptionError(f"The dataset needs a column of type Image; it has {listing(features)}.")
    label = _column(features, label_column, "ClassLabel", "label_column")
    label = label or next((name for name in ("label", "labels") if name in features), None)
    plain = dataset.with_format(None).select_columns([image, *filter(None, [label])])
    plain = plain.cast_column(image, dataclasses.replace(features[image], decode=False))

    def pairs() -> Iterator[tuple[Any, Any]]:
        for row in plain:
            file = row[image] or {}
            yield file.get("bytes") or file.get("path") or b"", row.get(label)

    names = classes or getattr(features.get(label), "names", None)
    return dataclasses.replace(from_object(pairs(), classes=names, exif=exif), split=split)


def _column(features: Any, given: str | None, kind: str, option: str) -> str | None:
    found = [name for name, feature in features.items() if unwrap.is_a(feature, kind)]
    if (given is None and len(found) > 1) or (given is not None and given not in features):
        raise OptionError(f"Choose one of the columns {listing(features)} with {option}=.")
    return given or next(iter(found), None)
