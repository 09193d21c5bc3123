"""What the members of a WebDataset sample become."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from dali_pipes.aliases import JsonObject
from dali_pipes.converters.columns import RECORD
from dali_pipes.converters.discovery.classes import class_names, names_by_label
from dali_pipes.converters.formats import dense, text
from dali_pipes.converters.formats.names import is_raster_name
from dali_pipes.converters.remarks import Tally
from dali_pipes.converters.source import Request, Sample, SampleTargets, Span
from dali_pipes.converters.writing.field_files import inferred_kind, size_of
from dali_pipes.errors import SourceError
from dali_pipes.fields import Field, Size, kinds_given_as

#: A sample's members, by what follows the first dot of their names.
Members = Mapping[str, Span | SourceError]
Group = tuple[str, Members]
_TEXT, _NUMBER = ("txt", "text", "caption", "transcript"), ("cls", "cls2", "id", "index", "inx")


@dataclass(frozen=True)
class SampleReader:
    """`files` holds the member from which each field of images, masks or dense values is read."""

    request: Request
    labels: Mapping[str, int]
    fields: dict[str, Field]
    files: dict[str, str]

    @classmethod
    def like(
        cls, head: Sequence[Group], request: Request, labels: Mapping[str, int]
    ) -> "SampleReader":
        """A further file is a field if it is declared, or if the first samples all have one."""
        first, declared, fields = head[0][1] if head else {}, request.fields, {}
        if declared.get("label", "label") == "label":
            fields["label"] = Field("label", class_names(names_by_label(labels)))
        if "txt" in first and "txt" not in declared:
            fields["captions"] = Field("text" if declared.get("captions") == "text" else "texts")
        reader = cls(request, labels, fields, {})
        image = reader._image(first)
        if image is None:
            return reader
        for member in sorted(first.keys() - {image}):
            name = reader._name(member)
            kind = declared.get(name)
            is_file = is_raster_name(f".{member}") and name not in (*fields, "image")
            if kind is None and is_file and all(member in members for _, members in head):
                kind = reader._inferred_kind(head[0], member, image)
            if kind in kinds_given_as("file") and is_file:
                reader.fields[name], reader.files[name] = Field(kind), member
        return reader

    def default_target(self, first: Members) -> list[str]:
        """Captions, or the label. Where a sample has neither, the fields that are declared."""
        if "captions" in self.fields and "cls" not in first:
            return ["captions"]
        declared = [name for name in self.request.fields if name != "image"]
        with suppress(SourceError, ValueError):
            if "label" in self.fields and self._targets("", first, (0, 0))["label"] != -1:
                return ["label"]
        return declared or ["label"]

    def records(self, head: Sequence[Group]) -> dict[str, str | None]:
        """The keys of these samples' records, with any declared kind."""
        keys: dict[str, str | None] = {}
        for key, members in head:
            with suppress(SourceError, ValueError):  # the sample is skipped in its turn
                record = self._targets(key, members, (0, 0))[RECORD]
                keys |= {name: self.request.fields.get(name) for name in record}
        return {
            name: None if kind in kinds_given_as("file") else kind for name, kind in keys.items()
        }

    def samples(self, groups: Iterable[Group], remarks: Tally) -> Iterator[Sample]:
        for key, members in groups:
            image = self._image(members)
            if image is None:
                yield Sample(key, SourceError("it has no image"), {})
                continue
            for member in members:
                if member not in (image, *self.files.values()) and not _is_value(member):
                    remark = f".{member} members"
                    if is_raster_name(f".{member}"):
                        remark += ", unless fields= names their kind"
                    remarks.add(f"{key}.{member}", [remark])
            yield Sample(f"{key}.{image}", members[image], partial(self._targets, key, members))

    def _inferred_kind(self, group: Group, member: str, image: str) -> str | None:
        """The kind of a further file, beside the member that is the main image."""
        key, members = group
        kind = inferred_kind(self._name(member), members[member], members[image])
        size = size_of(members[member])
        if kind is not None or not size or not self.request.is_image(f".{member}"):
            return kind
        if size != size_of(members[image]):
            raise SourceError(
                f"{key} has the images {image} and {member}, whose sizes do not fit each other; "
                f"drop one with leave_out=[{member!r}]."
            )
        return "dense"  # which keeps the values, whatever they mean

    def _image(self, members: Members) -> str | None:
        """The main image: a member that is not declared as a field, and by preference a JPEG."""
        images = [
            member
            for member in members
            if self.request.is_image(f".{member}")
            and (self._name(member) == "image" or self._name(member) not in self.request.fields)
        ]
        return min(
            images, key=lambda name: (not name.endswith(("jpg", "jpeg")), len(name)), default=None
        )

    def _name(self, member: str) -> str:
        """`depth.png` is the field `depth`, unless it is declared with its extension."""
        return member if member in self.request.fields else member.rpartition(".")[0] or member

    def _targets(self, key: str, members: Members, size: Size) -> SampleTargets:
        record: JsonObject = {}
        image = self._image(members)
        for member, content in members.items():
            if member != image and member not in self.files.values() and _is_value(member):
                value = _value(f"{key}.{member}", content)
                if member != "json" or not isinstance(value, dict):
                    record[self._name(member)] = value
                    continue
                for name, item in value.items():  # a key gives way to a member of the same name
                    record[f"json.{name}" if name in members else name] = item
        targets = {
            name: members.get(member, SourceError(f"it has no {member}"))
            for name, member in self.files.items()
        }
        return {
            **targets,
            **self._label(key, members, record),
            **self._captions(record),
            RECORD: record,
        }

    def _label(self, key: str, members: Members, record: JsonObject) -> dict[str, int]:
        if "label" not in self.fields or "label" in self.files:
            return {}
        name = "cls" if "cls" in members or "label" not in record else "label"
        label = record.pop(name, None)
        if record.get("label", label) == label:
            record.pop("label", None)
        if "cls" in members or isinstance(label, str):
            label = self.labels.get(str(label), label)
        where = f"{key}.{'cls' if 'cls' in members else 'json'}"
        return {"label": text.integers([-1 if label is None else label], 1, where)[0]}

    def _captions(self, record: JsonObject) -> SampleTargets:
        if "captions" not in self.fields:
            return {}
        caption = record.pop("txt", None)
        if self.fields["captions"].kind == "text":
            return {"captions": caption or ""}
        return {"captions": [] if caption is None else [caption]}


def _is_value(member: str) -> bool:
    return member.rpartition(".")[2] in (*_TEXT, *_NUMBER, "json", "npy")


def _value(name: str, content: Span | SourceError) -> object:
    if isinstance(content, Exception):
        raise content
    data, extension = content.read(), name.rpartition(".")[2].lower()
    if extension == "json":
        return text.parse_json(data, name)
    if extension == "npy":
        return dense.numpy_array(data)
    value = text.decode(data, name).strip()
    is_number = extension in _NUMBER and re.fullmatch(r"0|-?[1-9]\d{0,17}", value)
    return int(value) if is_number else value
