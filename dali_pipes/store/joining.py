"""What the images and fields of several data sources become when those are joined."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np

from dali_pipes.errors import OptionError, listing, warn
from dali_pipes.fields import Field, kind_of
from dali_pipes.store.manifest import Images
from dali_pipes.store.source import DataSource

#: For each column of one part: the functions that adapt its values to the whole.
Changes = dict[str, list[Callable[[Any], Any]]]
#: Sources can be joined if their storage has the same description here.
_CONTENTS = {
    **dict.fromkeys(("array", "encoded", "raw"), "8-bit images"),
    "dense": "dense images",
    "frames": "video as JPEG frames",
    "vp9": "video as VP9",
    "packets": "video as its own packets, or as H.264",
}


def joined_images(parts: Sequence[DataSource]) -> Images:
    """8-bit images that are stored in different ways are all read as files."""
    every = [part.images for part in parts]
    for part in parts:
        first, other = (_CONTENTS[one.images.storage] for one in (parts[0], part))
        if first != other:
            raise _misfit(parts[0], part, f"the first holds {first}, and the second {other}")
    forms = {
        (part.images.axes, part.read_column("image", np.zeros(1, int)).shape)
        if part.images.storage == "array"
        else part.images.storage
        for part in parts
    }
    heights, widths = zip(*(s for one in every for s in (one.smallest, one.largest)), strict=True)
    return Images(
        every[0].storage if len(forms) == 1 else "encoded",
        every[0].axes if len(forms) == 1 else "HWC",
        "L" if all(one.mode == "L" for one in every) else "RGB",
        (min(heights), min(widths)),
        (max(heights), max(widths)),
    )


def joined_fields(
    parts: Sequence[DataSource],
) -> tuple[dict[str, Field], list[Changes], dict[str, str]]:
    """The shared fields, each part's changes, and why each other field is left out."""
    fields, refused = {}, {}
    changes: list[Changes] = [defaultdict(list) for _ in parts]
    for name in dict.fromkeys(name for part in parts for name in part.fields):
        states = [name in part.fields and part.fields[name].annotated for part in parts]
        if any(states) and not all(states):
            has, lacks = (parts[states.index(state)].title for state in (True, False))
            refused[name] = f"{name!r} is left out, since {has} has it but {lacks} does not."
        elif all(name in part.fields for part in parts):
            fields[name] = _joined(name, parts, changes)
    left_out = [
        *refused,
        *dict.fromkeys(
            f"{name}.{key}"
            for name, field in fields.items()
            for part in parts
            for key in part.fields[name].keys
            if key not in field.keys
        ),
    ]
    if left_out:
        warn(f"concat leaves out {listing(left_out, 20)}, which not all of the stores have.")
    inherited = {name: why for part in parts for name, why in part.refused_targets.items()}
    return fields, changes, inherited | refused


def _joined(name: str, parts: Sequence[DataSource], changes: list[Changes]) -> Field:
    every = [part.fields[name] for part in parts]
    first = every[0]
    for part, field in zip(parts, every, strict=True):
        if _form(field) != _form(first):
            raise _misfit(
                parts[0],
                part,
                f"{name!r} is {_form(first)} in the first, and {_form(field)} in the second; "
                "with_columns can replace a column, or leave it out",
            )
    classes = _joined_classes(name, parts, changes)
    dtype = max((field.dtype for field in every), key=[None, "bool", "int64", "float32"].index)
    for field, own in zip(every, changes, strict=True):
        if field.dtype != dtype:
            own[kind_of(name, field).stem].append(partial(np.asarray, dtype=dtype))
    return msgspec.structs.replace(
        first,
        classes=classes,
        dtype=dtype,
        shape=(len(classes),) if first.shape == (len(first.classes),) else first.shape,
        keys={k: key for k, key in first.keys.items() if all(f.keys.get(k) == key for f in every)},
        wide=any(field.wide for field in every),
    )


def _joined_classes(
    name: str, parts: Sequence[DataSource], changes: list[Changes]
) -> tuple[str, ...]:
    """The first part's classes, and then each further one in the order of its appearance."""
    named = [part for part in parts if part.fields[name].classes]
    if not named:
        return ()
    first = named[0].fields[name].classes
    distinct = dict.fromkeys(one for part in named for one in part.fields[name].classes)
    classes = (*first, *list(distinct)[len(set(first)) :])
    labels = {one: label for label, one in reversed(list(enumerate(classes)))}
    for part, own in zip(parts, changes, strict=True):
        kind = kind_of(name, part.fields[name])
        names = kind.field.classes
        if names == classes or not kind.field.annotated:
            continue
        if not names:
            if kind.is_class and part.read_column(kind.stem).max() < 0:
                continue
            cause = f"only the first names the classes of {name!r}; convert with classes= too"
            raise _misfit(named[0], part, cause)
        if names == classes[: len(names)]:
            renumbered = np.arange(len(names))
        elif len(set(names)) == len(names):
            renumbered = np.array([labels[one] for one in names])
        else:
            raise _misfit(named[0], part, f"the second gives two classes of {name!r} one name")
        try:
            for column, change in kind.renumbering(renumbered, len(classes)).items():
                own[column].append(change)
        except OptionError as error:
            lists = f"({listing(first, 4)}) and ({listing(names, 4)})"
            raise _misfit(named[0], part, f"{name!r} has the classes {lists}: {error}") from None
    return classes


def _form(field: Field) -> str:
    """What must be the same in all parts, in words."""
    if field.kind == "array" and field.shape == (len(field.classes),):
        return "an array with a value for each class"
    shape = f" of shape {field.shape}" * bool(field.shape)
    return f"{field.kind}{shape}" + f" at {field.scale} times the image's size" * (field.scale > 1)


def _misfit(first: DataSource, second: DataSource, cause: str) -> OptionError:
    return OptionError(f"{first.title} and {second.title} cannot be joined: {cause}.")
