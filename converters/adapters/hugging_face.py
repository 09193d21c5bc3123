"""Converting a Hugging Face `datasets` object that has an image column."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from dali_pipes.converters import box_records
from dali_pipes.converters.adapters import unwrap
from dali_pipes.converters.adapters.pairs import from_object
from dali_pipes.converters.columns import FILE_KINDS, LOOK_AHEAD, RECORD, RESERVED, free_names
from dali_pipes.converters.discovery import splits
from dali_pipes.converters.remarks import Tally
from dali_pipes.converters.source import Contents, Sample, Source
from dali_pipes.converters.writing.field_files import inferred_kind, size_of
from dali_pipes.errors import OptionError, SourceError, is_bug, listing
from dali_pipes.fields import Field

#: Many projects have a package of their own that is called `datasets`.
_MODULES = ("datasets.arrow_dataset", "datasets.iterable_dataset", "datasets.dataset_dict")


def is_hugging_face(dataset: Any) -> bool:
    return any(cls.__module__ in _MODULES for cls in type(dataset).__mro__)


def from_hugging_face(
    dataset: Any,
    split: str | None,
    kinds: Mapping[str, str],
    *,
    image_column: str | None = None,
    label_column: str | None = None,
    classes: Any = None,
    box_format: str | None = None,
    exif: str = "apply",
) -> Source:
    others = []
    if isinstance(dataset, dict):
        split = splits.choose(split, list(map(str, dataset)), "The DatasetDict")
        others = [own for name, own in dataset.items() if name != split]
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
    remarks = Tally()
    for name in [name for name in features if name not in (*used, *own, *records)]:
        remarks.add(name, ["columns" + ", unless fields= names their kind" * (name in pictures)])
    boxed = next((n for n in records if n not in kinds and _has_boxes(features[n])), None)
    reader = (
        None if boxed is None else _box_reader(plain, others, image, boxed, box_format, classes)
    )
    if boxed is None and box_format is not None:
        raise OptionError(
            f"box_format needs a column of objects, but there is {listing(features)}."
        )
    records.pop(boxed or "", None)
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
            targets = {**sample.targets, **values, RECORD: record}
            if reader and boxed:
                objects = box_records.records_in(row[boxed]) or ()
                return sample._replace(targets=partial(reader.read, objects, targets))
            return sample._replace(targets=targets)

        declared = [name for name in kinds if name != "image"]
        as_usual = has_label or (fields and not declared)
        target = contents.target if as_usual else declared or ["label"]
        fields |= {free[name]: field for name, field in own.items()}
        if reader:
            fields["objects"], target = reader.field, target if has_label else ["objects"]
        return dataclasses.replace(
            contents,
            fields=fields,
            samples=map(extended, contents.samples),
            target=target,
            records=records,
            remarks=remarks,
        )

    return dataclasses.replace(
        source,
        split=split,
        read=read,
        label_column=label if has_label and label != "label" else None,
        columns=[name for name in (*own, *records) if name not in RESERVED]
        + ["objects"] * bool(reader),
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


def _inner(feature: Any) -> Any:
    """The feature of a list's items."""
    return feature[0] if isinstance(feature, list) else getattr(feature, "feature", feature)


def _has_boxes(feature: Any) -> bool:
    return isinstance(keys := _inner(feature), dict) and bool(keys.keys() & box_records.BOX_KEYS)


def _box_reader(
    dataset: Any, others: list[Any], image: str, name: str, box_format: str | None, classes: Any
) -> box_records.BoxReader:
    """Classes that are plain text are numbered together with those of the other splits."""

    def objects(row: Mapping[str, Any]) -> box_records.Records:
        return box_records.records_in(row[name]) or ()

    where = f"the column {name!r}"
    if box_format is None:
        head = itertools.islice(filter(objects, dataset), LOOK_AHEAD)
        box_format = box_records.format_of(
            [(objects(r), size_of(_file(r[image]))) for r in head], where
        )
    keys = _inner(dataset.features[name])
    category = _inner(keys.get(box_records.class_key(keys)))
    names, more = classes or getattr(category, "names", ()), set()
    if not names and "string" in getattr(category, "dtype", ""):
        for other in (own for own in others if name in (own.features or ())):
            more |= box_records.classes_in(
                map(objects, other.with_format(None).select_columns([name]))
            )
    records = (record for row in dataset.select_columns([name]) for record in objects(row))
    return box_records.BoxReader.like(records, box_format, where, more_classes=more, names=names)


def _column(features: Any, among: Any, given: str | None, kind: str, option: str) -> str | None:
    """The column that is given, or the only one of this type, or the one with the usual name."""
    found = [name for name, feature in among.items() if unwrap.is_a(feature, kind)]
    found = [name for name in found if name == option.removesuffix("_column")] or found
    if (given is None and len(found) > 1) or (given is not None and given not in features):
        raise OptionError(f"Choose one of the columns {listing(features)} with {option}=.")
    return given or next(iter(found), None)


def _file(image: dict[str, Any] | None) -> bytes | str | SourceError | None:
    file = (image.get("bytes") or image.get("path")) if image else None
    if not (isinstance(file, str) and "://" in file):
        return file
    from datasets.utils.file_utils import xopen

    try:  # such as zip://a.jpg::data.zip
        with xopen(file, "rb") as opened:
            return bytes(opened.read())
    except Exception as error:  # each file system has its own
        if is_bug(error):
            raise
        return SourceError(f"{file} cannot be read: {error}")


def _value(value: Any, field: Field) -> Any:
    if field.kind == "label":
        return -1 if value is None else value
    return _file(value) if isinstance(value, dict) else value
