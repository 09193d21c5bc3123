"""Converting a Hugging Face `datasets` object that has an image column."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from dali_pipes.aliases import Record
from dali_pipes.converters import box_records
from dali_pipes.converters.adapters import unwrap
from dali_pipes.converters.adapters.pairs import from_object
from dali_pipes.converters.columns import LOOK_AHEAD, RECORD, RESERVED, free_names
from dali_pipes.converters.discovery import splits
from dali_pipes.converters.remarks import Tally
from dali_pipes.converters.source import Contents, Sample, Source
from dali_pipes.converters.writing.field_files import inferred_kind, size_of
from dali_pipes.errors import OptionError, SourceError, is_bug, listing
from dali_pipes.fields import Field, kinds_given_as

#: Many projects have a package of their own that is called `datasets`.
_MODULES = ("datasets.arrow_dataset", "datasets.iterable_dataset", "datasets.dataset_dict")
#: A `datasets.Dataset` or `IterableDataset`. The package is never imported, so it has no types.
HfDataset: TypeAlias = Any


def is_hugging_face(dataset: object) -> bool:
    return any(cls.__module__ in _MODULES for cls in type(dataset).__mro__)


def from_hugging_face(
    dataset: HfDataset,
    split: str | None,
    kinds: Mapping[str, str],
    *,
    image_column: str | None = None,
    label_column: str | None = None,
    classes: Sequence[str] | None = None,
    box_format: str | None = None,
    exif: str = "apply",
) -> Source:
    """The images and the label pass through `from_object`. The other columns are added to that."""
    other_splits = []
    if isinstance(dataset, dict):
        split = splits.choose(split, list(map(str, dataset)), "The DatasetDict")
        other_splits = [other for name, other in dataset.items() if name != split]
        dataset = dataset[split]
    features = dataset.features or {}
    image, label = _main_columns(features, kinds, image_column, label_column)
    names = classes or getattr(features.get(label), "names", None)
    dataset = _undecoded(dataset)

    if label is not None and kinds.get(label, "label") != "label":  # it is a further column
        label = None
    fields, records = _further_columns(dataset, image, [image, label], kinds)
    remarks = _left_out(features, {image, label, *fields, *records})
    objects = next(
        (name for name in records if name not in kinds and _has_boxes(features[name])), None
    )
    box_reader = None
    if objects is not None:
        box_reader = _box_reader(dataset, other_splits, image, objects, box_format, classes)
        del records[objects]
    elif box_format is not None:
        raise OptionError(
            f"box_format needs a column of objects, but there is {listing(features)}."
        )

    rows = _Rows(dataset, image, label, fields, records, objects, box_reader)
    image_kind = {"image": kinds["image"]} if "image" in kinds else {}
    source = from_object(rows.pairs(), image_kind, classes=names, exif=exif)

    def read(scratch: Path) -> Contents:
        declared = [name for name in kinds if name != "image"]
        contents = rows.with_further_columns(source.read(scratch), declared)
        return dataclasses.replace(contents, remarks=remarks)

    columns = [name for name in (*fields, *records) if name not in RESERVED]
    if box_reader:
        columns.append("objects")
    alias = None if label == "label" else label
    return dataclasses.replace(source, split=split, read=read, label_column=alias, columns=columns)


@dataclasses.dataclass
class _Rows:
    """Reads each row once: first its image and label, and then its other columns."""

    dataset: HfDataset
    image: str
    label: str | None
    #: The columns of pictures and of classes, and the others with any declared kind.
    fields: dict[str, Field]
    records: dict[str, str | None]
    #: The column of boxes.
    objects: str | None
    box_reader: box_records.BoxReader | None
    #: The rows whose image and label have been taken, and whose other columns have not.
    _waiting: deque[Record] = dataclasses.field(default_factory=deque)

    def pairs(self) -> Iterator[tuple[object, object]]:
        for row in self.dataset:
            self._waiting.append(row)
            label = None if self.label is None else row[self.label]
            yield _file(row[self.image]) or b"", label

    def with_further_columns(self, contents: Contents, declared: list[str]) -> Contents:
        """`contents` are those of `pairs`. `declared` are the fields that the user has named."""
        has_label = self.label is not None
        fields = dict(contents.fields)
        if not has_label and "label" in (*self.fields, *self.records):
            fields = {}  # that column takes the name of the label, which is -1 throughout
        target = contents.target
        if not has_label and (declared or not fields):
            target = declared or ["label"]

        names = free_names(self.fields, fields)
        fields |= {names[column]: field for column, field in self.fields.items()}
        if self.box_reader:
            fields["objects"] = self.box_reader.field
            if not has_label:
                target = ["objects"]
        samples = (self._extended(sample, names) for sample in contents.samples)
        return dataclasses.replace(
            contents, fields=fields, samples=samples, target=target, records=self.records
        )

    def _extended(self, sample: Sample, names: Mapping[str, str]) -> Sample:
        row = self._waiting.popleft()
        if isinstance(sample.targets, Exception):
            return sample
        targets = dict(sample.targets)
        for column, field in self.fields.items():
            targets[names[column]] = _value(row[column], field)
        targets[RECORD] = {column: row[column] for column in self.records}
        if self.box_reader and self.objects:
            objects = box_records.records_in(row[self.objects]) or ()
            return sample._replace(targets=partial(self.box_reader.read, objects, targets))
        return sample._replace(targets=targets)


def _main_columns(
    features: Record, kinds: Mapping[str, str], image_column: str | None, label_column: str | None
) -> tuple[str, str | None]:
    """The column of the main image, and that of the label if there is one."""
    undeclared = {
        name: feature for name, feature in features.items() if name == "image" or name not in kinds
    }
    image = _column(features, undeclared, image_column, "Image", "image_column")
    if image is None or not _is_picture(features[image]):
        raise OptionError(f"The dataset needs a column of type Image; it has {listing(features)}.")
    if label := _column(features, undeclared, label_column, "ClassLabel", "label_column"):
        return image, label
    for name in ("label", "labels"):
        if name in undeclared and not _is_picture(features[name]):
            return image, name
    return image, None


def _undecoded(dataset: HfDataset) -> HfDataset:
    """A view that gives plain values, and pictures as their files. Other bytes are left out."""
    features = dataset.features
    schema = features.arrow_schema
    pictures = [name for name in features if _is_picture(features[name])]
    kept = [
        name
        for name in features
        if name in pictures or "binary" not in str(schema.field(name).type)
    ]
    dataset = dataset.with_format(None).select_columns(kept)
    for name in pictures:
        dataset = dataset.cast_column(name, dataclasses.replace(features[name], decode=False))
    return dataset


def _left_out(features: Record, kept: Collection[str | None]) -> Tally:
    remarks = Tally()
    for name, feature in features.items():
        if name not in kept:
            advice = ", unless fields= names their kind" if _is_picture(feature) else ""
            remarks.add(name, [f"columns{advice}"])
    return remarks


def _is_picture(feature: object) -> bool:
    return unwrap.is_a(feature, "Image")


def _further_columns(
    dataset: HfDataset, image: str, used: Collection[str | None], kinds: Mapping[str, str]
) -> tuple[dict[str, Field], dict[str, str | None]]:
    """The fields of pictures and of classes, and the other columns with any declared kind."""
    fields, records = {}, {}
    for name, feature in dataset.features.items():
        kind, is_picture = kinds.get(name), _is_picture(feature)
        if name in used:
            continue
        if kind is None and is_picture:
            first: Record = next(iter(dataset), {})
            kind = inferred_kind(name, _file(first.get(name)), _file(first.get(image)))
        is_class = kind in (None, "label") and unwrap.is_a(feature, "ClassLabel")
        if is_class or kind in kinds_given_as("file"):
            fields[name] = Field(kind or "label", tuple(getattr(feature, "names", ())))
        elif not is_picture:
            records[name] = kind
    return fields, records


def _inner(feature: Any) -> Any:
    """The feature of a list's items."""
    return feature[0] if isinstance(feature, list) else getattr(feature, "feature", feature)


def _has_boxes(feature: object) -> bool:
    keys = _inner(feature)
    return isinstance(keys, dict) and any(key in keys for key in box_records.BOX_KEYS)


def _box_reader(
    dataset: HfDataset,
    others: list[HfDataset],
    image: str,
    name: str,
    box_format: str | None,
    classes: Sequence[str] | None,
) -> box_records.BoxReader:
    """Classes that are plain text are numbered together with those of the other splits."""

    def objects(row: Record) -> box_records.Records:
        return box_records.records_in(row[name]) or ()

    where = f"the column {name!r}"
    if box_format is None:
        head = itertools.islice(filter(objects, dataset), LOOK_AHEAD)
        samples = [(objects(row), size_of(_file(row[image]))) for row in head]
        box_format = box_records.format_of(samples, where)
    keys = _inner(dataset.features[name])
    category = _inner(keys.get(box_records.class_key(keys)))
    names, more = classes or getattr(category, "names", ()), set()
    if not names and "string" in getattr(category, "dtype", ""):
        for other in others:
            if name in (other.features or ()):
                rows = other.with_format(None).select_columns([name])
                more |= box_records.classes_in(map(objects, rows))
    records = (record for row in dataset.select_columns([name]) for record in objects(row))
    return box_records.BoxReader.like(records, box_format, where, more_classes=more, names=names)


def _column(
    features: Record, among: Record, given: str | None, kind: str, option: str
) -> str | None:
    """The column that is given, or the only one of this type, or the one with the usual name."""
    found = [name for name, feature in among.items() if unwrap.is_a(feature, kind)]
    found = [name for name in found if name == option.removesuffix("_column")] or found
    if (given is None and len(found) > 1) or (given is not None and given not in features):
        raise OptionError(f"Choose one of the columns {listing(features)} with {option}=.")
    return given or next(iter(found), None)


def _file(image: Record | None) -> bytes | str | SourceError | None:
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


def _value(value: object, field: Field) -> object:
    if field.kind == "label":
        return -1 if value is None else value
    return _file(value) if isinstance(value, dict) else value
