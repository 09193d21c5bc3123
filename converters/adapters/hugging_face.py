"""Converting a Hugging Face `datasets` object that has an image column."""

import dataclasses
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from dali_pipes.converters.adapters import unwrap
from dali_pipes.converters.adapters.pairs import from_object
from dali_pipes.converters.columns import FILE_KINDS, RECORD, RESERVED, free_names, warn_left_out
from dali_pipes.converters.discovery import splits
from dali_pipes.converters.source import Contents, Sample, Source
from dali_pipes.converters.writing.field_files import inferred_kind
from dali_pipes.errors import OptionError, listing
from dali_pipes.fields import Field


def is_hugging_face(dataset: Any) -> bool:
    return any(cls.__module__.startswith("datasets.") for cls in type(dataset).__mro__)


def from_hugging_face(
    dataset: Any,
    split: str | None,
    kinds: Mapping[str, str],
    *,
    image_column: str | None = None,
    label_column: str | None = None,
    classes: Any = None,
    exif: str = "apply",
) -> Source:
    if isinstance(dataset, dict):
        split = splits.choose(split, list(map(str, dataset)), "The DatasetDict")
        dataset = dataset[split]
    features: Any = dataset.features or {}
    undeclared = {
        name: own for name, own in features.items() if name == "image" or name not in kinds
    }
    image = _column(features, undeclared, image_column, "Image", "image_column")
    if image is None or not unwrap.is_a(features[image], "Image"):
        raise OptionError(f"The dataset needs a column of type Image; it has {listing(features)}.")
    pictures = [name for name in features if unwrap.is_a(features[name], "Image")]
    label = _column(features, undeclared, label_column, "ClassLabel", "label_column")
    usual = (name for name in ("label", "labels") if name in undeclared and name not in pictures)
    label = label or next(usual, None)
    schema = features.arrow_schema
    binary = [n for n in features if n not in pictures and "binary" in str(schema.field(n).type)]
    plain = dataset.with_format(None).select_columns([n for n in features if n not in binary])
    for name in pictures:
        plain = plain.cast_column(name, dataclasses.replace(features[name], decode=False))
    used = [image, label] if kinds.get(label or "", "label") == "label" else [image]
    own, records = _further_columns(plain, image, used, kinds)
    warn_left_out(features.keys() - {*used, *own, *records}, "the dataset")
    has_label = label is not None and label not in (*own, *records)
    #: The rows whose image and label have been taken, and whose other columns have not.
    waiting: deque[dict[str, Any]] = deque()

    def pairs() -> Iterator[tuple[Any, Any]]:
        for row in plain:
            waiting.append(row)
            yield _file(row[image]) or b"", row[label] if has_label else None

    names = classes or getattr(features.get(label), "names", None)
    of_pairs = {"image": kinds["image"]} if "image" in kinds else {}
    source = from_object(pairs(), of_pairs, classes=names, exif=exif)

    def read(scratch: Path) -> Contents:
        contents = source.read(scratch)
        fields = dict(contents.fields) if has_label or "label" not in (*own, *records) else {}
        free = free_names(own, fields)

        def extended(sample: Sample) -> Sample:
            row = waiting.popleft()
            if isinstance(sample.targets, Exception):
                return sample
            values = {free[name]: _value(row[name], field) for name, field in own.items()}
            record = {name: row[name] for name in records}
            return sample._replace(targets={**sample.targets, **values, RECORD: record})

        declared = [name for name in kinds if name != "image"]
        as_usual = has_label or (fields and not declared)
        target = contents.target if as_usual else declared or ["label"]
        fields |= {free[name]: field for name, field in own.items()}
        return dataclasses.replace(
            contents,
            fields=fields,
            samples=map(extended, contents.samples),
            target=target,
            records=records,
        )

    return dataclasses.replace(
        source,
        split=split,
        read=read,
        label_column=label if has_label and label != "label" else None,
        columns=[name for name in (*own, *records) if name not in RESERVED],
    )


def _further_columns(
    dataset: Any, image: str, used: Collection[str | None], kinds: Mapping[str, str]
) -> tuple[dict[str, Field], dict[str, str | None]]:
    """The fields of pictures and of classes, and the other columns with any declared kind."""
    fields, records = {}, {}
    for name, feature in dataset.features.items():
        kind, is_picture = kinds.get(name), unwrap.is_a(feature, "Image")
        if name in used:
            continue
        if kind is None and is_picture:
            first: dict[str, Any] = next(iter(dataset), {})
            kind = inferred_kind(name, _file(first.get(name)), _file(first.get(image)))
        if kind in FILE_KINDS or (kind in (None, "label") and unwrap.is_a(feature, "ClassLabel")):
            fields[name] = Field(kind or "label", tuple(getattr(feature, "names", ())))
        elif not is_picture:
            records[name] = kind
    return fields, records


def _column(features: Any, among: Any, given: str | None, kind: str, option: str) -> str | None:
    """The column that is given, or the only one of this type, or the one with the usual name."""
    found = [name for name, feature in among.items() if unwrap.is_a(feature, kind)]
    found = [name for name in found if name == option.removesuffix("_column")] or found
    if (given is None and len(found) > 1) or (given is not None and given not in features):
        raise OptionError(f"Choose one of the columns {listing(features)} with {option}=.")
    return given or next(iter(found), None)


def _file(image: dict[str, Any] | None) -> bytes | str | None:
    return (image.get("bytes") or image.get("path")) if image else None


def _value(value: Any, field: Field) -> Any:
    if field.kind == "label":
        return -1 if value is None else value
    return _file(value) if isinstance(value, dict) else value
